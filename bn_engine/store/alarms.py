"""Each alarm's progress, its feeds, and the traffic that waits to be judged, as rows.

Whoever changes an alarm's feeds or incidents first gives it a new revision, which also locks its row. Judging works
outside any lock, and its result is stored only if the revision is still the one that it read.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bn_core.names import deliveries_of
from bn_engine.store import incidents
from bn_engine.store.database import Row, Session, placeholders, run_for_each

LONGEST_WAIT_SECONDS = 900  # until an alarm is due again. Within a longer step, its arrivals are then merged

_FEED_TABLES = ("bn_feeds", "bn_memories", "bn_trails")
_FEED = "name = ? AND kind = ? AND label = ?"


class Alarm(NamedTuple):
    name: str
    revision: int
    identity: str | None  # of the subject that its feeds belong to; None while it has none
    judged_until: int  # the start of the next step to judge
    due_at: int
    accepted: bytes | None  # what its other feeds are yet to hear of


class ArrivalRow(NamedTuple):
    name: str  # of the alarm
    id: int
    layer: str
    first_version: int
    starts_at: int  # of its step
    source: str | None
    tag: str | None
    key: str | None
    profile: bytes
    lineage: int


def new_id() -> int:
    return secrets.randbits(63)


def start(session: Session, alarms: Iterable[tuple[str, int, int]]) -> None:
    """Make those of the alarms that do not exist. Each is a name, and the start and end of its first step."""
    sql = "INSERT INTO bn_alarms VALUES (?, ?, NULL, ?, ?, NULL) ON CONFLICT (name) DO NOTHING"
    rows = [(name, new_id(), first, min(end, first + LONGEST_WAIT_SECONDS)) for name, first, end in sorted(alarms)]
    session.run_many(sql, rows)


def read(session: Session, name: str) -> Alarm | None:
    rows = session.run("SELECT * FROM bn_alarms WHERE name = ?", [name])
    return Alarm(*rows[0]) if rows else None


def due(session: Session, moment: float, most: int) -> list[Alarm]:
    """Return the alarms that have work to do by then, those that have waited longest first.

    So has an alarm that is due far later than any can be, since a wrong clock has put it there.
    """
    sql = "SELECT * FROM bn_alarms WHERE due_at {} ? ORDER BY due_at LIMIT ?"
    rows = session.run(sql.format("<="), [int(moment), most])
    return [Alarm(*row) for row in rows or session.run(sql.format(">"), [int(moment) + 2 * LONGEST_WAIT_SECONDS, most])]


def lock(session: Session, name: str) -> Alarm | None:
    """Give an alarm a new revision, and return it. None if there is no such alarm."""
    rows = session.run("UPDATE bn_alarms SET revision = ? WHERE name = ? RETURNING *", [new_id(), name])
    return Alarm(*rows[0]) if rows else None


def lock_as(session: Session, name: str, identity: str) -> bool:
    """Lock an alarm that exists, and say whether its feeds are those of this identity. This can be rehearsed."""
    session.run("UPDATE bn_alarms SET revision = ? WHERE name = ?", [new_id(), name])
    return bool(session.run("SELECT 1 FROM bn_alarms WHERE name = ? AND identity = ?", [name, identity]))


def update(session: Session, alarm: Alarm) -> bool:
    """Store an alarm under a new revision, unless it has changed since it was read. Returns whether it did."""
    sql = (
        "UPDATE bn_alarms SET revision = ?, identity = ?, judged_until = ?, due_at = ?, accepted = ? "
        "WHERE name = ? AND revision = ? RETURNING 1"
    )
    progress = [alarm.identity, alarm.judged_until, alarm.due_at, alarm.accepted]
    return bool(session.run(sql, [new_id(), *progress, alarm.name, alarm.revision]))


def forget(session: Session, names: Sequence[str], now: float, ended_by: str = "deleted") -> None:
    """Delete these alarms with all that they have learnt, and end their incidents."""
    for table in ("bn_alarms", "bn_parts", *_FEED_TABLES):
        list(run_for_each(session, f"DELETE FROM {table} WHERE name IN ({{}})", [*names, *map(deliveries_of, names)]))
    incidents.end_all(session, names, now, ended_by)


def start_over(session: Session, name: str, identity: str, now: float) -> None:
    """Give an alarm that the caller has locked to another identity, without any feeds."""
    forget_feeds(session, name, now)
    session.run("UPDATE bn_alarms SET identity = ?, accepted = NULL WHERE name = ?", [identity, name])


def forget_feeds(session: Session, name: str, now: float) -> None:
    """Delete the feeds of an alarm that the caller has locked, and end their incidents."""
    for table in _FEED_TABLES:
        session.run(f"DELETE FROM {table} WHERE name IN (?, ?)", [name, deliveries_of(name)])
    incidents.end_all(session, [name], now, "relearnt")


def forget_feed(session: Session, names: Sequence[str], kind: str, label: str, now: float) -> None:
    """Delete one feed from each of these alarms, and end its incident."""
    list(run_for_each(session, "UPDATE bn_alarms SET revision = ? WHERE name IN ({})", names, [new_id()]))
    for table in _FEED_TABLES:
        sql = f"DELETE FROM {table} WHERE kind = ? AND label = ? AND name IN ({{}})"
        list(run_for_each(session, sql, [*names, *map(deliveries_of, names)], [kind, label]))
    incidents.end_of_feed(session, names, kind, label, now)


def insert_arrivals(session: Session, rows: Iterable[ArrivalRow]) -> None:
    session.run_many(f"INSERT INTO bn_parts VALUES ({placeholders(len(ArrivalRow._fields))})", rows)


def arrivals(session: Session, name: str, before: float) -> list[ArrivalRow]:
    """Return the arrivals of the steps that start before then."""
    sql = "SELECT * FROM bn_parts WHERE name = ? AND starts_at < ?"
    return [ArrivalRow(*row) for row in session.run(sql, [name, int(before)])]


def senders(session: Session, name: str) -> list[Row]:
    """Return each source, tag and key that has traffic waiting."""
    return session.run("SELECT DISTINCT source, tag, key FROM bn_parts WHERE name = ?", [name])


def delete_arrivals(session: Session, name: str, ids: Sequence[int]) -> None:
    list(run_for_each(session, "DELETE FROM bn_parts WHERE name = ? AND id IN ({})", ids, [name]))


def delete_arrivals_before(session: Session, name: str, moment: float) -> None:
    session.run("DELETE FROM bn_parts WHERE name = ? AND starts_at < ?", [name, int(moment)])


def feeds(session: Session, name: str) -> list[Row]:
    """Return each feed's kind, label and record."""
    return session.run("SELECT kind, label, record FROM bn_feeds WHERE name = ? ORDER BY kind DESC, label", [name])


def feed(session: Session, name: str, kind: str, label: str) -> bytes | None:
    rows = session.run(f"SELECT record FROM bn_feeds WHERE {_FEED}", [name, kind, label])
    return bytes(rows[0][0]) if rows else None


def feed_states(session: Session, name: str) -> list[Row]:
    """Return each feed's kind, label and state."""
    return session.run("SELECT kind, label, state FROM bn_feeds WHERE name = ? ORDER BY kind, label", [name])


def memory(session: Session, name: str, kind: str, label: str) -> bytes | None:
    rows = session.run(f"SELECT blocks FROM bn_memories WHERE {_FEED}", [name, kind, label])
    return bytes(rows[0][0]) if rows else None


def footprints(session: Session, name: str, kind: str, label: str) -> list[bytes]:
    rows = session.run(f"SELECT footprint FROM bn_trails WHERE {_FEED}", [name, kind, label])
    return [bytes(footprint) for (footprint,) in rows]


def sources_and_keys(session: Session, first: str, last: str) -> list[Row]:
    """Return the name, kind, label and state of those feeds, for the alarms between two names."""
    sql = "SELECT name, kind, label, state FROM bn_feeds WHERE name >= ? AND name <= ? AND kind IN ('source', 'key')"
    return session.run(sql, [first, last])


def feed_counts(session: Session, first: str, last: str) -> list[Row]:
    """Count the feeds of the alarms between two names. Each row has a name, a kind, a state and their number."""
    sql = "SELECT name, kind, state, COUNT(*) FROM bn_feeds WHERE name >= ? AND name <= ? GROUP BY name, kind, state"
    return session.run(sql, [first, last])


def write_feeds(session: Session, rows: Sequence[tuple[str, str, str, str, bytes]]) -> None:
    session.run_many(
        "INSERT INTO bn_feeds VALUES (?, ?, ?, ?, ?) ON CONFLICT (name, kind, label) "
        "DO UPDATE SET state = excluded.state, record = excluded.record",
        rows,
    )


def write_memories(session: Session, rows: Sequence[tuple[str, str, str, bytes]]) -> None:
    session.run_many(
        "INSERT INTO bn_memories VALUES (?, ?, ?, ?) ON CONFLICT (name, kind, label) "
        "DO UPDATE SET blocks = excluded.blocks",
        rows,
    )


def write_footprints(session: Session, rows: Sequence[tuple[str, str, str, int, bytes]]) -> None:
    session.run_many(
        "INSERT INTO bn_trails VALUES (?, ?, ?, ?, ?) ON CONFLICT (name, kind, label, slot) "
        "DO UPDATE SET footprint = excluded.footprint",
        rows,
    )


def delete_feeds(session: Session, name: str, feeds: Sequence[tuple[str, str]]) -> None:
    for table in _FEED_TABLES:
        session.run_many(f"DELETE FROM {table} WHERE {_FEED}", [(name, *each) for each in feeds])
