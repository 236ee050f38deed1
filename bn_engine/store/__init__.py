"""The store is the only truth; a process only caches it. One schema and one set of queries serve both databases."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from bn_engine.errors import SetupError
from bn_engine.store.database import Database, Session
from bn_engine.store.migrations import migrate, stored_format
from bn_engine.store.sqlite import SqliteDatabase, reading_file


def is_postgres(location: str | os.PathLike[str]) -> bool:
    return os.fspath(location).startswith(("postgresql://", "postgres://"))


def open_store(location: str | os.PathLike[str], *, followed: bool = False) -> Database:
    """Open or create a SQLite file or a PostgreSQL URL, and bring it to this release's format.

    A store whose changes will be `followed` by a cache must first show that they arrive.
    """
    location = os.fspath(location)
    database = _postgres(location, followed) if is_postgres(location) else SqliteDatabase(_file(location))
    try:
        migrate(database)
    except BaseException:
        database.close()
        raise
    return database


@contextmanager
def read_only(location: str) -> Iterator[tuple[Session, int]]:
    """Give one moment of an existing store, and its format. Nothing is written to the store, or beside it."""
    with ExitStack() as stack:
        if is_postgres(location):
            database = stack.enter_context(closing(_postgres(location, followed=False)))
            session, label = stack.enter_context(database.reading()), database.label
        else:
            session, label = stack.enter_context(reading_file(_file(location))), location
        if not (found := stored_format(session, label)):
            raise SetupError("store_unusable", f"there is no store at {label}")
        yield session, found


def _postgres(url: str, followed: bool) -> Database:
    try:
        from bn_engine.store.postgres import PostgresDatabase
    except ImportError:
        raise SetupError("store_unusable", "a PostgreSQL store needs this package's extra `postgres`") from None
    return PostgresDatabase(url, followed=followed)


def _file(location: str) -> str:
    if "://" in location:
        scheme = location.partition("://")[0]
        raise SetupError("store_unusable", f"the store is a file path or postgresql://..., not {scheme}://")
    return location
