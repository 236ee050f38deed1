"""A layer that scales in the caller's process, and reports its traffic in the background."""
