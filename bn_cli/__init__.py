"""`bnserve`. Each module adds its commands, and imports what is slow to load only when one of them runs."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence
from importlib.metadata import version

from bn_cli import backup, incidents, layers, serve
from bn_cli.checkpoints import commands as checkpoints
from bn_cli.demo import command as demo
from bn_cli.display import printable
from bn_cli.failure import Failure
from bn_cli.tables import commands as tables
from bn_core.errors import BatchNormError

_MODULES = (serve, layers, tables, incidents, checkpoints, demo, backup)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="bnserve", description="Batch Normalization as a service.")
    parser.add_argument("--version", action="version", version=version("batchnorm-service"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _MODULES:
        module.add_commands(commands)
    arguments = parser.parse_args(argv)
    atexit.register(gc.freeze)  # or Python spends 0.4 s on the way out, searching numba's objects for garbage
    try:
        return arguments.run(arguments) or 0
    except (Failure, BatchNormError) as error:
        print("bnserve:", printable(" ".join(str(error).split())), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
