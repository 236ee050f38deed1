"""`bnserve backup` and `bnserve restore`. They work on the store itself, not through a server."""

import argparse
from pathlib import Path

from bn_cli.display import counted, print_line
from bn_cli.serve import read_settings


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    for name, summary, run in (
        ("backup", "copy the store to a new file, while servers go on using it", _backup),
        ("restore", "copy a backup, or any SQLite store, into an empty store", _restore),
    ):
        parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        parser.add_argument("file", type=Path, metavar="FILE")
        parser.add_argument("--store", help="a SQLite file or a postgresql:// URL (default: BN_STORE, as for serve)")
        parser.set_defaults(run=run)


def _backup(arguments: argparse.Namespace) -> None:
    from bn_engine.store.copying import back_up

    count = back_up(read_settings(arguments).store, arguments.file)
    print_line(f"backed up {counted(count, 'layer')} to {arguments.file}")


def _restore(arguments: argparse.Namespace) -> None:
    from bn_engine.store.copying import restore

    count = restore(arguments.file, read_settings(arguments).store)
    print_line(f"restored {counted(count, 'layer')} from {arguments.file}")
