"""`bnserve`. Each module adds its commands, and imports what is slow to load only when one of them runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from service.cli import serve
from service.cli.failure import Failure

_MODULES = (serve,)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="bnserve", description="Batch Normalization as a service.")
    parser.add_argument("--version", action="version", version=version("batchnorm-service"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _MODULES:
        module.add_commands(commands)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except Failure as error:
        print("bnserve:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
