"""Tables as people save them, read one way for HTTP and the command line.

Only `address`, `names` and `options` are light. The other modules load PyArrow, so import them when a table arrives.
"""
