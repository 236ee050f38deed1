"""`bnserve backup` and `bnserve restore`. They work on the store itself, not through a server."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bn_cli.display import counted, print_line, print_note
from bn_cli.failure import Failure
from bn_cli.serve import read_settings

_PIPE = Path("-")


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    for name, summary, run in (
        ("backup", "copy the store to a new file, while servers go on using it", _backup),
        ("restore", "copy a backup, or any SQLite store, into an empty store", _restore),
    ):
        parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        parser.add_argument("file", type=Path, metavar="FILE", help="or - for a pipe, as into or out of a container")
        parser.add_argument("--store", help="a SQLite file or a postgresql:// URL (default: BN_STORE, as for serve)")
        parser.set_defaults(run=run)


def _backup(arguments: argparse.Namespace) -> None:
    from bn_engine.store.copying import back_up

    store = read_settings(arguments).store
    if arguments.file != _PIPE:
        print_line(f"backed up {counted(back_up(store, arguments.file), 'layer')} to {arguments.file}")
        return
    if sys.stdout.isatty():
        raise Failure("a backup is not for a terminal; redirect it to a file, and give `docker compose run` -T")
    with _scratch_file("the backup") as file:
        count = back_up(store, file)
        with file.open("rb") as backup:
            shutil.copyfileobj(backup, sys.stdout.buffer)
        sys.stdout.flush()
    print_note(f"backed up {counted(count, 'layer')}")


def _restore(arguments: argparse.Namespace) -> None:
    from bn_engine.store.copying import restore

    store = read_settings(arguments).store
    if arguments.file != _PIPE:
        print_line(f"restored {counted(restore(arguments.file, store), 'layer')} from {arguments.file}")
        return
    with _scratch_file("standard input") as file:
        with file.open("wb") as backup:
            shutil.copyfileobj(sys.stdin.buffer, backup)
        print_line(f"restored {counted(restore(file, store), 'layer')}")


@contextmanager
def _scratch_file(name: str) -> Iterator[Path]:
    """SQLite cannot work on a pipe. Messages show the file's name, so that says what it stands for."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder) / name
    except OSError as error:
        raise Failure(f"cannot copy {name}: {error.strerror}") from None
