"""Tables as people save them, read one way for HTTP and the command line.

Only `options` and `files.address` are light. The other modules load PyArrow, so import them when a table arrives.
"""
