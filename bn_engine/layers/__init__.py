"""A layer as a value: its config, its state, its baseline, and the maths that updates them."""
