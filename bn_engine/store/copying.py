"""Copying one store into another. Backing up, restoring and moving to PostgreSQL are all this."""

import os
import tempfile
from contextlib import closing
from itertools import islice
from pathlib import Path

from bn_engine.errors import SetupError
from bn_engine.store import is_postgres, layers, open_store
from bn_engine.store.database import Database, placeholders
from bn_engine.store.sqlite import copy_file

_TABLES = (
    "bn_layers",
    "bn_versions",
    "bn_snapshots",
    "bn_receipts",
    "bn_buckets",
    "bn_baselines",
    "bn_streams",
    "bn_floors",
    "bn_alarms",
    "bn_parts",
    "bn_feeds",
    "bn_memories",
    "bn_trails",
    "bn_incidents",
)  # not bn_runs: the time until a copy is served from is downtime
_ROWS_AT_ONCE = 32  # a row can hold 3 MiB


def copy_store(source: Database, target: Database) -> int:
    """Copy one consistent moment of `source`, all or nothing, and return the number of layers.

    Writers on the source go on meanwhile. The target must never have held a layer.
    """
    with source.reading() as reader, target.writing() as writer:
        writer.lock_catalog()
        if layers.revisions(writer):
            raise SetupError("store_unusable", f"the store {target.label} is in use; restore into a new, empty one")
        for table in _TABLES:
            with closing(reader.stream(f"SELECT * FROM {table}")) as rows:
                while some := list(islice(rows, _ROWS_AT_ONCE)):
                    writer.run_many(f"INSERT INTO {table} VALUES ({placeholders(len(some[0]))})", some)
        revisions = layers.revisions(writer)
        for name in revisions:
            layers.read_head(writer, name)  # verifies its checksum
        writer.announce(revisions)
        return layers.count(writer)


def back_up(store: str, file: Path) -> int:
    """Write the store to a new SQLite file, which is itself a store. It appears only once it is whole."""
    if file.exists():
        raise SetupError("store_unusable", f"{file} exists; a backup never overwrites a file")
    try:
        with (
            closing(open_store(store, create=False)) as source,
            tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}-") as scratch,
        ):
            draft = Path(scratch) / file.name
            with closing(open_store(draft)) as target:
                count = copy_store(source, target)
            if Path(f"{draft}-wal").exists():  # closing moves the log into the file, if there is room
                raise SetupError("store_full", f"cannot write {file}: the disk is full")
            draft.rename(file)
        _sync_directory(file.parent)
    except OSError as error:
        raise SetupError("store_unusable", f"cannot write {file}: {error.strerror}") from None
    return count


def restore(file: Path, store: str) -> int:
    """Copy a backup into an empty store. Opening may migrate, so it works on a scratch copy, and the file stays."""
    if not file.is_file():
        raise SetupError("store_unusable", f"there is no store at {file}")
    beside_store = None if is_postgres(store) else Path(store).expanduser().parent
    try:
        if beside_store:
            beside_store.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=beside_store, prefix=".restore-") as scratch:
            return _restore_through(file, Path(scratch) / file.name, store)
    except OSError as error:
        raise SetupError("store_unusable", f"cannot make a scratch copy of {file}: {error.strerror}") from None


def _restore_through(file: Path, draft: Path, store: str) -> int:
    copy_file(file, draft)
    try:
        source = open_store(draft, create=False)
    except SetupError as error:
        raise SetupError(error.code, error.detail.replace(str(draft), str(file))) from None
    with closing(source), closing(open_store(store)) as target:
        return copy_store(source, target)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
