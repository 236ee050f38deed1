"""What the store needs of a database."""

import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

Row = tuple[Any, ...]
Revisions = Mapping[str, int]  # by layer name

PATIENCE_SECONDS = 8.0  # for a lock; a caller then has its refusal within 10 s
CATALOG = ""  # the catalog's lock, among the names of locked layers

_MOST_NAMES = 10_000


class Session(Protocol):
    """One transaction. Statements use `?` placeholders and the SQL that both databases share."""

    row_id: str  # finds a row again within this transaction
    row_lock: str  # ends a SELECT whose rows no other writer may touch before this transaction ends

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]: ...

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def stream(self, sql: str) -> Generator[Row]:
        """Like `run`, without holding every row in memory."""

    def has_table(self, name: str) -> bool: ...

    def lock_catalog(self) -> None:
        """Take turns at what no row can guard: migrating, and creating layers."""

    def announce(self, revisions: Revisions) -> None:
        """Tell the other processes, if this transaction commits, which layers it changed."""


class Database(Protocol):
    """Every failure surfaces as `Unavailable`, with the transaction rolled back."""

    label: str  # safe to log
    blob_type: str
    name_type: str  # text that sorts and compares by byte

    def reading(self) -> AbstractContextManager[Session]:
        """A transaction that sees one consistent moment and blocks no writer."""

    def writing(self, patience: float = PATIENCE_SECONDS) -> AbstractContextManager[Session]:
        """A transaction that is on disk when the block ends. It is `Contended` after so many seconds behind a lock."""

    def held(self, names: Collection[str]) -> set[str]:
        """Those of the layers that others have locked now. It also frees what a frozen process of ours holds."""

    def changes(self, stop: threading.Event) -> Iterator[Revisions | None]:
        """What is announced, at least once a second even if that is nothing.

        None means that announcements may have been missed, and always comes first.
        """

    def close(self) -> None: ...


def placeholders(count: int) -> str:
    return ", ".join("?" * count)


def run_for_each(session: Session, sql: str, names: Sequence[str | int], before: Sequence[Any] = ()) -> Iterator[Row]:
    """Run a statement whose `{}` stands for a list of names, in as few parts as the databases allow."""
    for start in range(0, len(names), _MOST_NAMES):
        some = names[start : start + _MOST_NAMES]
        yield from session.run(sql.format(placeholders(len(some))), [*before, *some])
