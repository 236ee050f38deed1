"""PostgreSQL, for replicas. Row locks order a layer's writes, and LISTEN/NOTIFY keeps every cache fresh."""

import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolTimeout

from bn_engine.errors import SetupError, Unavailable
from bn_engine.store.database import Revisions, Row, Session

_CHANNEL = "bn_changes"
_CATALOG_LOCK = 0x626E_6361_7461_6C6F  # an arbitrary key among the database's advisory locks
_POOL_SIZE = 8
_POOL_WAIT_SECONDS = 2
_PING_SECONDS = 0.1
# Notice within seconds a database that vanished without closing its connections. The URL can override these.
_CONNECTION_DEFAULTS: dict[str, Any] = {
    "application_name": "batchnorm-service",
    "connect_timeout": 3,
    "keepalives_idle": 3,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5000,
}
# A replica that hangs in a transaction must not hold a layer for good, and a commit must wait for the disk.
_SESSION_SETTINGS = """
    SET lock_timeout = '10s';
    SET idle_in_transaction_session_timeout = '15s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
_CODES = {"53100": "store_full", "XX001": "store_corrupt", "XX002": "store_corrupt"}


class _Session:
    row_lock = "FOR UPDATE"

    def __init__(self, connection: psycopg.Connection[Row]) -> None:
        self._connection = connection

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        cursor = self._connection.execute(sql.replace("?", "%s"), parameters, binary=True)
        return cursor.fetchall() if cursor.description else []

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.cursor().executemany(sql.replace("?", "%s"), rows)

    def stream(self, sql: str) -> Generator[Row]:
        yield from self._connection.cursor().stream(sql, binary=True)

    def has_table(self, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = ANY(current_schemas(false))"
        return bool(self.run(sql, [name]))

    def lock_catalog(self) -> None:
        self.run("SELECT pg_advisory_xact_lock(?)", [_CATALOG_LOCK])

    def announce(self, revisions: Revisions) -> None:
        if revisions:
            payloads = [f"{name} {revision}" for name, revision in revisions.items()]
            self.run(f"SELECT pg_notify('{_CHANNEL}', payload) FROM unnest(?::text[]) AS payload", [payloads])


class PostgresDatabase:
    blob_type = "BYTEA"
    name_type = 'TEXT COLLATE "C"'

    def __init__(self, url: str) -> None:
        try:
            self._options: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:  # libpq's own message quotes the URL, password and all
            raise SetupError("store_unusable", "the store's postgresql:// URL is malformed") from None
        if "@" in str(self._options.get("host", "")) + str(self._options.get("dbname", "")):
            raise SetupError("store_unusable", "the store's URL has a stray '@'; percent-encode its password")
        try:
            with self._translating_errors(), psycopg.connect(**self._options) as probe:
                self.label = f"postgresql://{probe.info.host}:{probe.info.port}/{probe.info.dbname}"
        except Unavailable as error:
            raise SetupError("store_unusable", f"cannot open the PostgreSQL store: {error}") from None
        self._pool: ConnectionPool[psycopg.Connection[Row]] = ConnectionPool(
            kwargs={**self._options, "autocommit": True},
            configure=_configure,
            min_size=1,
            max_size=_POOL_SIZE,
            timeout=_POOL_WAIT_SECONDS,
            reconnect_timeout=1,  # then the next caller tries afresh, rather than after an ever longer backoff
            open=True,
        )

    def reading(self) -> AbstractContextManager[Session]:
        return self._transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def writing(self) -> AbstractContextManager[Session]:
        return self._transaction("BEGIN ISOLATION LEVEL READ COMMITTED")

    def changes(self, stop: threading.Event) -> Iterator[Revisions | None]:
        with self._translating_errors(), psycopg.connect(**self._options, autocommit=True) as connection:
            announced: dict[str, int] = {}

            def note(notice: psycopg.Notify) -> None:
                name, _, revision = notice.payload.partition(" ")
                if revision.isdigit():
                    announced[name] = int(revision)

            connection.add_notify_handler(note)
            connection.execute(f"LISTEN {_CHANNEL}")
            yield None  # after LISTEN, so that no commit falls between the two
            while not stop.wait(_PING_SECONDS):
                connection.execute("SELECT 1")  # delivers the notices, and proves that silence means no change
                yield announced.copy()
                announced.clear()

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Session]:
        with self._translating_errors():
            for _ in range(_POOL_SIZE + 1):
                with self._pool.connection() as connection:  # commits at its end, or rolls back on an error
                    try:
                        connection.execute(begin)
                    except psycopg.OperationalError:  # it died while idle, as all do when the database restarts
                        connection.close()
                        continue
                    yield _Session(connection)
                    return
            raise psycopg.OperationalError("every connection broke")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except PoolTimeout:
            raise Unavailable("store_unavailable", "the store failed: no connection to PostgreSQL") from None
        except psycopg.Error as error:
            reason = str(error).partition("\n")[0]
            raise Unavailable(
                _CODES.get(error.sqlstate or "", "store_unavailable"), f"the store failed: {reason}"
            ) from None


def _configure(connection: psycopg.Connection[Row]) -> None:
    connection.execute(_SESSION_SETTINGS)
