"""SQLite in WAL mode, synced at every commit. Any number of processes on one machine may share the file."""

import queue
import sqlite3
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from bn_engine.errors import SetupError, Unavailable
from bn_engine.store.database import Revisions, Row, Session

_LOCK_WAIT_SECONDS = 10
_POLL_SECONDS = 0.1
_ANNOUNCEMENTS_KEPT = 10_000
_CODES = {
    sqlite3.SQLITE_FULL: "store_full",
    sqlite3.SQLITE_CORRUPT: "store_corrupt",
    sqlite3.SQLITE_NOTADB: "store_corrupt",
}


class _Session:
    row_lock = ""  # BEGIN IMMEDIATE holds the whole file

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return self._connection.execute(sql, parameters).fetchall()

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(sql, rows)

    def stream(self, sql: str) -> Generator[Row]:
        yield from self._connection.execute(sql)

    def has_table(self, name: str) -> bool:
        return bool(self.run("SELECT 1 FROM sqlite_master WHERE name = ?", [name]))

    def lock_catalog(self) -> None:
        pass

    def announce(self, revisions: Revisions) -> None:
        [(last,)] = self.run("SELECT COALESCE(MAX(position), 0) FROM bn_changes")
        rows = [(position, *change) for position, change in enumerate(revisions.items(), last + 1)]
        self.run_many("INSERT INTO bn_changes VALUES (?, ?, ?)", rows)
        if last // 1000 < (last + len(rows)) // 1000:
            self.run("DELETE FROM bn_changes WHERE position <= ?", [last + len(rows) - _ANNOUNCEMENTS_KEPT])


class SqliteDatabase:
    blob_type = "BLOB"
    name_type = "TEXT"

    def __init__(self, path: str, *, create: bool = True) -> None:
        self.label = path
        self._path = Path(path).expanduser().absolute()
        self._idle: queue.LifoQueue[sqlite3.Connection] = queue.LifoQueue()
        self._turn = threading.Lock()  # SQLite's own wait sleeps in steps; threads need not
        if not create and not self._path.is_file():
            raise SetupError("store_unusable", f"there is no store at {path}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = self._open_checked()
        except (OSError, sqlite3.Error) as error:
            raise SetupError("store_unusable", f"cannot open the store {path}: {error}") from None

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with self._translating_errors():
            try:
                connection = self._idle.get_nowait()
            except queue.Empty:
                connection = self._connect()
            try:
                with _transaction(connection, "BEGIN"):
                    yield _Session(connection)
            finally:
                self._idle.put(connection)

    @contextmanager
    def writing(self) -> Iterator[Session]:
        with self._turn, self._translating_errors(), _transaction(self._writer, "BEGIN IMMEDIATE"):
            yield _Session(self._writer)

    def changes(self, stop: threading.Event) -> Iterator[Revisions | None]:
        """SQLite cannot notify, so writers append to a short log, and this polls its end."""
        with self.reading() as session:
            [(seen,)] = session.run("SELECT COALESCE(MAX(position), 0) FROM bn_changes")
        yield None
        while not stop.wait(_POLL_SECONDS):
            with self.reading() as session:
                rows = session.run(
                    "SELECT name, MAX(revision), MAX(position) FROM bn_changes WHERE position > ? GROUP BY name", [seen]
                )
            before, seen = seen, max((row[2] for row in rows), default=seen)
            yield None if seen - before >= _ANNOUNCEMENTS_KEPT else {row[0]: row[1] for row in rows}

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()
        self._writer.close()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, _LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)

    def _open_checked(self) -> sqlite3.Connection:
        """Nothing is written to a file until it is known to be sound, and empty or ours."""
        with closing(self._connect()) as probe:
            [(verdict,)] = probe.execute("PRAGMA quick_check(1)")
            tables = [name for (name,) in probe.execute("SELECT name FROM sqlite_master")]
        if verdict != "ok":
            raise sqlite3.DatabaseError(f"it is corrupt ({' '.join(verdict.split())}); restore a backup")
        if tables and "bn_format" not in tables:
            raise sqlite3.DatabaseError("it is another program's database")
        connection = self._connect()
        connection.execute("PRAGMA page_size = 16384")  # for a new file; a version is kilobytes, and a page two writes
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        connection.execute("PRAGMA secure_delete = OFF")  # some builds would zero every expired version
        connection.execute(f"PRAGMA journal_size_limit = {64 << 20}")
        return connection

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = _CODES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, "store_unavailable")
            raise Unavailable(code, f"the store failed: {error}") from error


@contextmanager
def _transaction(connection: sqlite3.Connection, begin: str) -> Iterator[None]:
    connection.execute(begin)
    try:
        yield
        connection.execute("COMMIT")
    except BaseException:
        with suppress(sqlite3.Error):  # after some failures SQLite has rolled back already
            connection.execute("ROLLBACK")
        raise
