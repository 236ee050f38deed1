"""`bnserve import` and `export`, and the formats of checkpoints."""
