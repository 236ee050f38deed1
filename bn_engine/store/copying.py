"""Copying one store into another. Backing up, restoring and moving to PostgreSQL are all this."""

import errno
import os
import tempfile
from contextlib import closing
from itertools import islice
from pathlib import Path

from bn_engine.errors import SetupError
from bn_engine.store import is_postgres, layers, marks, open_store, read_only
from bn_engine.store.database import Database, Session, placeholders
from bn_engine.store.migrations import MIGRATIONS, migrate, stored_format
from bn_engine.store.sqlite import SqliteDatabase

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


def back_up(store: str, file: Path) -> int:
    """Write one moment of the store to a new SQLite file, and return the number of layers.

    The file is a store of the same format, so the release that wrote the source can serve it. It appears only once it
    is whole. Writers on the source go on meanwhile.
    """
    if file.exists():
        raise SetupError("store_unusable", f"{file} exists; a backup never overwrites a file")
    try:
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}-") as scratch:
            count = _copy_to_file(store, Path(scratch) / file.name)
            (Path(scratch) / file.name).rename(file)
        _sync_directory(file.parent)
    except OSError as error:
        raise SetupError("store_unusable", f"cannot write {file}: {error.strerror}") from None
    return count


def restore(file: Path, store: str) -> int:
    """Copy a backup into an empty store of this release's format. A scratch copy is migrated, and the file stays."""
    beside_store = None if is_postgres(store) else Path(store).expanduser().parent
    try:
        if beside_store:
            beside_store.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=beside_store, prefix=".restore-") as scratch:
            _copy_to_file(str(file), draft := Path(scratch) / file.name)
            with (
                closing(open_store(draft)) as source,
                closing(open_store(store)) as target,
                source.reading() as reader,
            ):
                return _copy(reader, target)
    except OSError as error:
        raise SetupError("store_unusable", f"cannot make a scratch copy of {file}: {error.strerror}") from None


def _copy_to_file(store: str, file: Path) -> int:
    with read_only(store) as (reader, its_format), closing(SqliteDatabase(str(file))) as target:
        migrate(target, its_format)
        count = _copy(reader, target)
    if Path(f"{file}-wal").exists():  # closing moves the log into the file, if there is room
        raise OSError(errno.ENOSPC, "the disk is full")
    return count


def _copy(reader: Session, target: Database) -> int:
    """Copy all or nothing into a store of the same format that has never held a layer. Returns the layers."""
    with target.writing() as writer:
        writer.lock_catalog()
        if layers.revisions(writer):
            raise SetupError("store_unusable", f"the store {target.label} is in use; restore into a new, empty one")
        for table in filter(reader.has_table, _TABLES):
            with closing(reader.stream(f"SELECT * FROM {table}")) as rows:
                while some := list(islice(rows, _ROWS_AT_ONCE)):
                    writer.run_many(f"INSERT INTO {table} VALUES ({placeholders(len(some[0]))})", some)
        if reader.has_table("bn_marks") and marks.has(reader, marks.SERVED_WITH_KEYS):
            marks.add(writer, marks.SERVED_WITH_KEYS)  # an empty target may have been served with keys too
        revisions = layers.revisions(writer)
        if stored_format(writer, target.label) == len(MIGRATIONS):
            for name in revisions:
                layers.read_head(writer, name)  # verifies its checksums, the baseline's too
        else:
            layers.require_intact(writer)
        writer.announce(revisions)
        return layers.count(writer)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
