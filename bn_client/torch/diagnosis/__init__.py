"""Naming a preprocessing bug, by trying each repair on the inputs and seeing whether the statistics return."""
