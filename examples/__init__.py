"""Runnable examples. Each needs a server, which `make run` starts."""
