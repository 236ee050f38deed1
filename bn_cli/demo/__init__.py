"""`bnserve demo`."""
