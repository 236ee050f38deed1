"""SQLite in WAL mode, synced at every commit. Any number of processes on one machine may share the file."""

import logging
import os
import queue
import sqlite3
import stat
import threading
import time
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from bn_core.errors import Unavailable
from bn_engine.errors import Contended, SetupError
from bn_engine.store.database import PATIENCE_SECONDS, Revisions, Row, Session

log = logging.getLogger(__name__)

_OLDEST = (3, 35, 0)  # for RETURNING
_WAL_RESET_FIXES = ((3, 44, 6), (3, 50, 7), (3, 51, 3))
_ONE_TRY_MILLISECONDS = 100
_POLL_SECONDS = 0.1
_WRITER_CACHE_KIB = 16 << 10  # a write to thousands of keys then spills no page before its commit
_ANNOUNCEMENTS_KEPT = 10_000
_CODES = {
    sqlite3.SQLITE_FULL: "store_full",
    sqlite3.SQLITE_CORRUPT: "store_corrupt",
    sqlite3.SQLITE_NOTADB: "store_corrupt",
}


class _Session:
    row_id = "rowid"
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

    def __init__(self, path: str) -> None:
        self.label = path
        self._path = Path(path).expanduser().absolute()
        self._idle: queue.LifoQueue[sqlite3.Connection] = queue.LifoQueue()
        self._turn = threading.Lock()  # SQLite's own wait sleeps in steps; threads need not
        if sqlite3.sqlite_version_info < _OLDEST:
            raise SetupError(
                "store_unusable",
                f"this Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.35 or later; "
                "use a newer Python, or PostgreSQL",
            )
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            _require_access(self._path, os.R_OK | os.W_OK)
            self._writer = self._open_checked()
            self._alone_at = self._data_version() if has_wal_reset_bug() else None
        except (OSError, sqlite3.Error) as error:
            raise _unusable(path, error) from None

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with self._translating_errors():
            try:
                connection = self._idle.get_nowait()
            except queue.Empty:
                connection = self._connect()
            try:
                connection.execute("BEGIN")
                with _ending(connection):
                    yield _Session(connection)
            finally:
                self._idle.put(connection)

    @contextmanager
    def writing(self, patience: float = PATIENCE_SECONDS) -> Iterator[Session]:
        deadline = time.monotonic() + patience
        if not self._turn.acquire(timeout=patience):
            raise _contended()
        try:
            with self._translating_errors():
                self._begin_by(deadline)
                with _ending(self._writer):
                    if self._alone_at is not None and self._data_version() != self._alone_at:
                        self._alone_at = None
                        warn_of_sharing()
                    yield _Session(self._writer)
        finally:
            self._turn.release()

    def held(self, names: Collection[str]) -> set[str]:
        return set()  # a lock is on the whole file, or on nothing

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

    def _begin_by(self, deadline: float) -> None:
        while True:
            try:
                self._writer.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
            if time.monotonic() > deadline:
                raise _contended()

    def _data_version(self) -> int:
        """It changes when another connection commits, and this process writes through one alone."""
        return int(self._writer.execute("PRAGMA data_version").fetchall()[0][0])

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, PATIENCE_SECONDS, isolation_level=None, check_same_thread=False)

    def _open_checked(self) -> sqlite3.Connection:
        """Nothing is written to a file until it is known to be sound, and empty or ours."""
        with closing(self._connect()) as probe:
            _require_sound(probe)
        connection = self._connect()
        connection.execute("PRAGMA page_size = 16384")  # for a new file; a version is kilobytes, and a page two writes
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        connection.execute("PRAGMA secure_delete = OFF")  # some builds would zero every expired version
        connection.execute(f"PRAGMA cache_size = -{_WRITER_CACHE_KIB}")
        connection.execute(f"PRAGMA journal_size_limit = {64 << 20}")
        connection.execute(f"PRAGMA busy_timeout = {_ONE_TRY_MILLISECONDS}")
        return connection

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = _CODES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, "store_unavailable")
            raise Unavailable(code, f"the store failed: {error}") from error


@contextmanager
def reading_file(path: str) -> Iterator[Session]:
    """Give one moment of a store's file, and write nothing to it or beside it."""
    try:
        file = Path(path).expanduser().resolve()
        if not file.is_file():
            raise SetupError("store_unusable", f"there is no store at {path}")
        _require_access(file, os.R_OK)
        # SQLite makes a log beside a file that has none, unless the file is declared immutable.
        has_log, modified = Path(f"{file}-wal").exists(), file.stat().st_mtime_ns
        uri = f"{file.as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
        with closing(sqlite3.connect(uri, PATIENCE_SECONDS, isolation_level=None, uri=True)) as connection:
            connection.execute("BEGIN")
            _require_sound(connection)
            yield _Session(connection)
        if not has_log and file.stat().st_mtime_ns != modified:
            raise sqlite3.OperationalError("a server started to write it meanwhile; try again")
    except (OSError, sqlite3.Error) as error:
        raise _unusable(path, error) from None


def _require_access(file: Path, mode: int) -> None:
    """SQLite would only say that it is unable to open the file. A writer also needs the folder, for its log."""
    needs = [(file, mode), *([(file.parent, os.W_OK)] if mode & os.W_OK else [])]
    for path, wanted in needs:
        if path.exists() and not os.access(path, wanted):
            status, verb = path.stat(), "write" if wanted & os.W_OK else "read"
            owner = f"belongs to user {status.st_uid} with mode {stat.S_IMODE(status.st_mode):o}"
            raise PermissionError(f"user {os.getuid()} has no permission to {verb} {path}, which {owner}")


def _require_sound(connection: sqlite3.Connection) -> None:
    [(verdict,)] = connection.execute("PRAGMA quick_check(1)")
    tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
    if verdict != "ok":
        raise sqlite3.DatabaseError(f"it is corrupt ({' '.join(verdict.split())}); restore a backup")
    if tables and "bn_format" not in tables:
        raise sqlite3.DatabaseError("it is another program's database")


def _unusable(path: str, error: Exception) -> SetupError:
    return SetupError("store_unusable", f"cannot open the store {path}: {error}")


def has_wal_reset_bug() -> bool:
    version = sqlite3.sqlite_version_info
    return version < _WAL_RESET_FIXES[-1] and not any(v[:2] == version[:2] and v <= version for v in _WAL_RESET_FIXES)


def warn_of_sharing() -> None:
    if has_wal_reset_bug():
        log.warning(
            "several processes write this file, and SQLite %s has the WAL-reset bug, which can then corrupt it in "
            "rare cases; use SQLite 3.51.3, 3.50.7 or 3.44.6, one process, or PostgreSQL",
            sqlite3.sqlite_version,
        )


def _contended() -> Contended:
    return Contended("store_unavailable", "the store failed: its file is locked by another writer")


@contextmanager
def _ending(connection: sqlite3.Connection) -> Iterator[None]:
    try:
        yield
        connection.execute("COMMIT")
    except BaseException:
        with suppress(sqlite3.Error):  # after some failures SQLite has rolled back already
            connection.execute("ROLLBACK")
        raise
