"""The store is the only truth; a process only caches it. One schema and one set of queries serve both databases."""

import os

from bn_engine.errors import SetupError
from bn_engine.store.database import Database
from bn_engine.store.migrations import migrate
from bn_engine.store.sqlite import SqliteDatabase


def is_postgres(location: str | os.PathLike[str]) -> bool:
    return os.fspath(location).startswith(("postgresql://", "postgres://"))


def open_store(location: str | os.PathLike[str], *, create: bool = True, followed: bool = False) -> Database:
    """Open a SQLite file or a PostgreSQL URL, and bring it to this release's format.

    A store whose changes will be `followed` by a cache must first show that they arrive.
    """
    database = _connect(os.fspath(location), create, followed)
    try:
        migrate(database, create=create)
    except BaseException:
        database.close()
        raise
    return database


def _connect(location: str, create: bool, followed: bool) -> Database:
    if is_postgres(location):
        try:
            from bn_engine.store.postgres import PostgresDatabase
        except ImportError:
            raise SetupError("store_unusable", "a PostgreSQL store needs this package's extra `postgres`") from None
        return PostgresDatabase(location, followed=followed)
    if "://" in location:
        scheme = location.partition("://")[0]
        raise SetupError("store_unusable", f"the store is a file path or postgresql://..., not {scheme}://")
    return SqliteDatabase(location, create=create)
