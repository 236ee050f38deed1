"""`python -m bn_cli` is `bnserve`."""

import sys

from bn_cli import main

if __name__ == "__main__":
    sys.exit(main())
