"""A large write, worked out ahead of its transaction, so that other writes wait only for its statements.

A rehearsal reads from a snapshot of the store, and only notes what it would write. The transaction then repeats every
statement. If each one answers as it did before, the write would have done just the same inside that transaction.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from bn_engine.store.database import Revisions, Row, Session


class Outdated(Exception):
    """The store has changed since the rehearsal, in a way that the write depends on."""


class Unrehearsable(Exception):
    """The write depends on what its own statements do, so only a real transaction can work it out."""


class Rehearsal:
    """A session that changes nothing."""

    def __init__(self, reader: Session) -> None:
        self.row_id, self.row_lock = reader.row_id, reader.row_lock
        self.has_written = False  # then a later read may have missed that
        self._reader = reader
        self._script: list[tuple[Callable[[Session], object], object]] = []  # each step, and the answer that it had

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        if "RETURNING" in sql:
            raise Unrehearsable
        is_read = sql.startswith("SELECT")
        rows = self._reader.run(sql.removesuffix(self.row_lock), parameters) if is_read else []
        self.has_written |= not is_read
        self._script.append((lambda session: session.run(sql, parameters), rows))
        return list(rows)

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        listed = list(rows)
        self.has_written = True
        self.later(lambda session: session.run_many(sql, listed))

    def stream(self, sql: str) -> Generator[Row]:
        yield from self.run(sql)

    def has_table(self, name: str) -> bool:
        return self._reader.has_table(name)

    def lock_catalog(self) -> None:
        self.later(lambda session: session.lock_catalog())

    def announce(self, revisions: Revisions) -> None:
        self.later(lambda session: session.announce(revisions))

    def later(self, step: Callable[[Session], None]) -> None:
        """Leave a step for the transaction alone. The write must not depend on an answer from it."""
        self._script.append((step, None))

    def perform(self, session: Session) -> None:
        for step, expected in self._script:
            if step(session) != expected:
                raise Outdated
