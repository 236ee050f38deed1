"""What a caller can do, each thing written once and with no transport in it.

A read is a function of the core. A write is a value, checked before anything waits, that says what to commit and
how to answer: `Engine` waits for it with a thread, and the server with `await`.
"""
