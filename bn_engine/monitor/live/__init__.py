"""The live alarm: the timeline, fed from the store and written back to it, once for all processes."""
