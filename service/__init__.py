"""The HTTP service around `bn_engine`, and the `bnserve` command."""
