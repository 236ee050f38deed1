"""Where the `bnserve` script of an earlier installation looks for its `main`."""

from bn_cli import main

__all__ = ["main"]
