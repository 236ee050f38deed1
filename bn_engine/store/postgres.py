"""PostgreSQL, for replicas. Row locks order a layer's writes, and LISTEN/NOTIFY keeps every cache fresh."""

import threading
import time
import uuid
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolTimeout

from bn_core.errors import InvalidInput, Unavailable
from bn_engine.errors import Contended, InDoubt, SetupError
from bn_engine.store.database import CATALOG, PATIENCE_SECONDS, Revisions, Row, Session, run_for_each
from bn_engine.store.postgres_connection import SILENCE_SECONDS, Connection, Silent, with_host_first

_CHANNEL = "bn_changes"
_CATALOG_LOCK = 0x626E_6361_7461_6C6F  # an arbitrary key among the database's advisory locks
_POOL_SIZE = 12
_POOL_WAIT_SECONDS = 2
_PING_SECONDS = 0.1
_NOTICE_SECONDS = 5  # a NOTIFY takes milliseconds, even on a busy server
_SLOW_QUERY_SECONDS = 30  # of silence on one connection, while the server answers on another
_UNWATCHED_SECONDS = 600  # the same in a migration or a backup, where nothing tells slow from stopped
_FROZEN_SECONDS = 10  # of silence within a transaction
# Notice within seconds a database that vanished without closing its connections. The URL can override these.
_CONNECTION_DEFAULTS: dict[str, Any] = {
    "application_name": "batchnorm-service",
    "connect_timeout": 3,
    "keepalives_idle": 3,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5000,
}
# A replica that hangs in a transaction must not hold a layer for good, and a commit must wait for the disk.
_SESSION_SETTINGS = f"""
    SET lock_timeout = '4s';
    SET idle_in_transaction_session_timeout = '{_FROZEN_SECONDS}s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
# A replica that froze halfway through sending or receiving counts as active, and no timeout ends its session.
_END_FROZEN_REPLICAS = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND backend_xid IS NOT NULL
        AND application_name = current_setting('application_name')
        AND wait_event_type = 'Client' AND state_change < now() - interval '{_FROZEN_SECONDS}s'
        AND pid IN (SELECT pid FROM pg_locks WHERE relation IN ('bn_layers'::regclass, 'bn_buckets'::regclass))"""
_CODES = {"53100": "store_full", "XX001": "store_corrupt", "XX002": "store_corrupt"}


class _Session:
    row_id = "ctid"
    row_lock = "FOR UPDATE"

    def __init__(self, connection: Connection) -> None:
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

    def __init__(self, url: str, *, followed: bool = False) -> None:
        try:
            self._options: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:  # libpq's own message quotes the URL, password and all
            raise SetupError("store_unusable", "the store's postgresql:// URL is malformed") from None
        self._options["client_encoding"] = "UTF8"  # or a SQL_ASCII database gives bytes for text
        if "," in str(self._options.get("host", "")):
            self._options.setdefault("target_session_attrs", "read-write")
        self._wants_primary = self._options.get("target_session_attrs") in ("read-write", "primary")
        self._heard_at: float | None = None  # by `changes`
        self._silent = False  # then callers are refused at once, until `changes` hears from the server again
        if "@" in str(self._options.get("host", "")) + str(self._options.get("dbname", "")):
            raise SetupError("store_unusable", "the store's URL has a stray '@'; percent-encode its password")
        try:
            with self._translating_errors(), self._connect() as probe:
                self.label = f"postgresql://{probe.info.host}:{probe.info.port}/{probe.info.dbname}"
                if followed:
                    self._require_notices(probe)
        except Unavailable as error:
            raise SetupError("store_unusable", f"cannot open the PostgreSQL store: {error}") from None
        self._pool: ConnectionPool[Connection] = ConnectionPool(
            connection_class=Connection,
            kwargs=lambda: {**self._options, "autocommit": True},
            configure=self._configure,
            min_size=1,
            max_size=_POOL_SIZE,
            timeout=_POOL_WAIT_SECONDS,
            reconnect_timeout=1,  # then the next caller tries afresh, rather than after an ever longer backoff
            open=True,
        )

    def reading(self) -> AbstractContextManager[Session]:
        return self._transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def writing(self, patience: float = PATIENCE_SECONDS) -> AbstractContextManager[Session]:
        begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {int(patience * 1000)}"
        return self._transaction(begin)

    def held(self, names: Collection[str]) -> set[str]:
        with self.writing(_PING_SECONDS) as session:
            session.run(_END_FROZEN_REPLICAS)
            sql = "SELECT name FROM bn_layers WHERE name IN ({})"
            there, free = ({*run_for_each(session, each, [*names])} for each in (sql, f"{sql} FOR UPDATE SKIP LOCKED"))
            if CATALOG in names and not session.run("SELECT pg_try_advisory_xact_lock(?)", [_CATALOG_LOCK])[0][0]:
                there.add((CATALOG,))
        return {name for (name,) in there - free}

    def changes(self, stop: threading.Event) -> Iterator[Revisions | None]:
        with self._translating_errors(), self._connect() as connection:
            announced: dict[str, int] = {}

            def note(notice: psycopg.Notify) -> None:
                name, _, revision = notice.payload.partition(" ")
                if revision.isdigit():
                    announced[name] = int(revision)

            connection.add_notify_handler(note)
            connection.execute(f"LISTEN {_CHANNEL}")
            self._silent, self._heard_at = False, time.monotonic()
            yield None  # after LISTEN, so that no commit falls between the two
            while not stop.wait(_PING_SECONDS):
                # This delivers the notices, and proves that silence means no change.
                if connection.execute("SHOW transaction_read_only").fetchone() == ("on",) and self._wants_primary:
                    raise psycopg.errors.ReadOnlySqlTransaction("the server has become read-only")
                self._silent, self._heard_at = False, time.monotonic()
                yield announced.copy()
                announced.clear()

    def close(self) -> None:
        self._pool.close(timeout=1)

    def _connect(self) -> Connection:
        connection = Connection.connect(**self._options, autocommit=True)
        self._options = with_host_first(self._options, connection)
        return connection

    def _configure(self, connection: Connection) -> None:
        self._options = with_host_first(self._options, connection)
        connection.execute(_SESSION_SETTINGS)

    def _require_notices(self, listener: Connection) -> None:
        """Prove that a NOTIFY reaches another connection. Otherwise every cache would go stale, and seem fresh."""
        channel = f"bn_probe_{uuid.uuid4().hex}"
        listener.execute(f"LISTEN {channel}")
        with self._connect() as sender:
            sender.execute(f"NOTIFY {channel}")
        if not list(listener.notifies(timeout=_NOTICE_SECONDS, stop_after=1)):
            raise SetupError(
                "store_unusable",
                f"a NOTIFY through {self.label} does not arrive, so this server would miss the others' writes. "
                "A pooler in transaction mode does that: use session mode, or connect to PostgreSQL directly",
            )

    def _unheard_for(self, seconds: float) -> bool:
        return self._heard_at is not None and time.monotonic() - self._heard_at > seconds

    def _patience(self) -> float:
        if self._heard_at is None:
            return _UNWATCHED_SECONDS
        return SILENCE_SECONDS if self._unheard_for(SILENCE_SECONDS) else _SLOW_QUERY_SECONDS

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Session]:
        if self._silent:
            raise Unavailable("store_unavailable", "the store failed: PostgreSQL does not answer")
        has_begun_to_commit = False
        with self._translating_errors(lambda: has_begun_to_commit):
            for _ in range(_POOL_SIZE + 1):
                with self._pool.connection() as connection:  # commits at its end, or rolls back on an error
                    connection.patience = self._patience
                    try:
                        connection.execute(begin)
                    except Silent:
                        raise
                    except psycopg.OperationalError:  # it died while idle, as all do when the database restarts
                        connection.close()
                        continue
                    yield _Session(connection)
                    has_begun_to_commit = True
                    return
            raise psycopg.OperationalError("every connection broke")

    @contextmanager
    def _translating_errors(self, has_begun_to_commit: Callable[[], bool] = bool) -> Iterator[None]:
        try:
            yield
        except PoolTimeout:
            self._silent |= self._unheard_for(1)
            raise Unavailable("store_unavailable", "the store failed: no connection to PostgreSQL") from None
        except psycopg.errors.UntranslatableCharacter:
            raise InvalidInput("invalid_value", "the database's encoding lacks a character; use a UTF8 one") from None
        except psycopg.errors.LockNotAvailable:
            raise Contended("store_unavailable", "the store failed: another session holds a lock") from None
        except psycopg.Error as error:
            self._silent |= isinstance(error, Silent) and self._unheard_for(1)
            if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                self._pool.drain()  # only a new connection looks for the host that takes writes
            reason = str(error).partition("\n")[0]
            kind = InDoubt if has_begun_to_commit() and error.diag.severity_nonlocalized != "ERROR" else Unavailable
            raise kind(_CODES.get(error.sqlstate or "", "store_unavailable"), f"the store failed: {reason}") from None
