"""The routes that take a batch, or its moments."""
