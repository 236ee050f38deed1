"""The HTTP service around `bn_engine`."""
