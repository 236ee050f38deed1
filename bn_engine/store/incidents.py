"""Incidents as rows. One is open for as long as it has no end."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from bn_core.names import key_of, matches
from bn_engine.store.database import Row, Session, run_for_each

_END = (
    "UPDATE bn_incidents SET state = 'ended', ends_at = CASE WHEN starts_at > ? THEN starts_at ELSE ? END, "
    "ended_by = ? "
    "WHERE ends_at IS NULL"
)
_COLUMNS = "id, name, kind, label, state, starts_at, ends_at, details, opened_at, ended_by, what, accepted_by, note"
_LAST_CHARACTER = "\x7f"  # it sorts after any that a name can have


class StoredIncident(NamedTuple):
    id: str
    name: str
    kind: str  # of its feed,
    label: str  # which this names
    state: str
    starts_at: int
    ends_at: float | None
    details: dict[str, Any]  # what it showed, in words and numbers
    opened_at: float
    ended_by: str | None
    what: str  # in a few words, as it was when the incident opened
    accepted_by: str | None = None
    note: str | None = None

    @classmethod
    def of(cls, row: Row) -> "StoredIncident":
        stored = cls(*row)
        return stored._replace(details=json.loads(row[7]), note=stored.note and json.loads(stored.note))


class Filter(NamedTuple):
    prefix: str = ""
    visible: str = ""  # the prefix of the caller's key
    open_only: bool = False
    since: float | None = None
    until: float | None = None
    after: tuple[int, str] | None = None  # the start and id of the last one on the page before
    name: str | None = None
    key_label: str | None = None  # the last part of a key's layer name
    text: str = ""  # that is in the name, or in that of the feed


def write(session: Session, incidents: Sequence[tuple[StoredIncident, dict[str, Any]]]) -> None:
    """Store new incidents with their evidence, and the latest news of those that are still open."""
    session.run_many(
        "INSERT INTO bn_incidents VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL, ?, ?, ?, ?) "
        "ON CONFLICT (id) DO UPDATE SET state = excluded.state, ends_at = excluded.ends_at, "
        "ended_by = excluded.ended_by, details = excluded.details, evidence = excluded.evidence, "
        "what = excluded.what "  # it changes only if another delivery has replaced the one that opened it
        "WHERE bn_incidents.ends_at IS NULL",
        [
            (
                *each[:6],
                None if each.ends_at is None else float(each.ends_at),
                json.dumps(each.details),
                json.dumps(evidence, separators=(",", ":")),
                *(float(each.opened_at), each.ended_by, each.what),
            )
            for each, evidence in incidents
        ],
    )


def read(session: Session, incident: str) -> StoredIncident | None:
    rows = session.run(f"SELECT {_COLUMNS} FROM bn_incidents WHERE id = ?", [incident])
    return StoredIncident.of(rows[0]) if rows else None


def evidence(session: Session, incident: str) -> str:
    """Return the evidence of an incident that exists, as JSON."""
    return str(session.run("SELECT evidence FROM bn_incidents WHERE id = ?", [incident])[0][0])


def search(session: Session, wanted: Filter, limit: int) -> list[StoredIncident]:
    """Return the incidents that pass the filter, the newest first."""
    conditions: list[tuple[str, list[Any]]] = []
    if wanted.prefix:
        conditions.append(("name >= ? AND name < ?", [wanted.prefix, wanted.prefix + _LAST_CHARACTER]))
    if wanted.visible:  # the prefix `m.` also covers the name `m`
        bounds = [wanted.visible, wanted.visible + _LAST_CHARACTER, wanted.visible.removesuffix(".")]
        conditions.append(("((name >= ? AND name < ?) OR name = ?)", bounds))
    if wanted.name is not None:
        conditions.append(("name = ?", [wanted.name]))
    if wanted.key_label is not None:
        conditions.append(("kind = 'key' AND label = ?", [wanted.key_label]))
    if wanted.open_only:
        conditions.append(("ends_at IS NULL", []))
    if wanted.since is not None:
        conditions.append(("(ends_at IS NULL OR ends_at >= ?)", [wanted.since]))
    if wanted.until is not None:
        conditions.append(("starts_at <= ?", [int(wanted.until)]))
    if wanted.after:
        conditions.append(("(starts_at, id) < (?, ?)", list(wanted.after)))
    where = " AND ".join(sql for sql, _ in conditions) or "1 = 1"
    values = [value for _, own in conditions for value in own]
    rest = f"FROM bn_incidents WHERE {where} ORDER BY starts_at DESC, id DESC"
    if not wanted.text:
        return [StoredIncident.of(row) for row in session.run(f"SELECT {_COLUMNS} {rest} LIMIT ?", [*values, limit])]
    rows = session.run(f"SELECT id, name, kind, label {rest}", values)  # a key's label is encoded, so SQL cannot tell
    titles = ((id, name, key_of(label) if kind == "key" else label) for id, name, kind, label in rows)
    found = (id for id, *own in titles if matches(wanted.text, *own))
    return [*filter(None, (read(session, id) for id in islice(found, limit)))]


def open_feeds(session: Session) -> list[Row]:
    """Return the name, the kind and the label of each open incident."""
    return session.run("SELECT name, kind, label FROM bn_incidents WHERE ends_at IS NULL")


def open_counts(session: Session) -> dict[str, int]:
    return dict(session.run("SELECT name, COUNT(*) FROM bn_incidents WHERE ends_at IS NULL GROUP BY name"))


def oldest_open(session: Session, most: int) -> list[Row]:
    """Return the name, the id and the `what` of the open incidents that were noticed first."""
    return session.run(
        "SELECT name, id, what FROM bn_incidents WHERE ends_at IS NULL ORDER BY opened_at, id LIMIT ?", [most]
    )


def feeds_with_one_open(session: Session, name: str) -> list[Row]:
    """Return the kind and label of each of an alarm's feeds that has an open incident."""
    return session.run("SELECT DISTINCT kind, label FROM bn_incidents WHERE ends_at IS NULL AND name = ?", [name])


def end_all(session: Session, names: Sequence[str], now: float, ended_by: str) -> None:
    list(run_for_each(session, f"{_END} AND name IN ({{}})", names, [float(now), float(now), ended_by]))


def end(session: Session, ids: Sequence[str], now: float, ended_by: str) -> None:
    list(run_for_each(session, f"{_END} AND id IN ({{}})", ids, [float(now), float(now), ended_by]))


def end_of_feed(session: Session, names: Sequence[str], kind: str, label: str, now: float) -> None:
    sql = f"{_END} AND kind = ? AND label = ? AND name IN ({{}})"
    list(run_for_each(session, sql, names, [float(now), float(now), "deleted", kind, label]))


def accept(session: Session, incident: str, by: str | None, now: float) -> None:
    session.run(f"{_END} AND id = ?", [float(now), float(now), "accepted", incident])
    session.run("UPDATE bn_incidents SET state = 'accepted', accepted_by = ? WHERE id = ?", [by, incident])


def annotate(session: Session, incident: str, note: str) -> None:
    """The note is kept as JSON, which has no character that a database could refuse."""
    session.run("UPDATE bn_incidents SET note = ? WHERE id = ?", [json.dumps(note), incident])


def delete_ended_before(session: Session, moment: float, most: int) -> int:
    """Delete up to `most`, so that writers never wait long, and return how many went."""
    sql = "DELETE FROM bn_incidents WHERE id IN (SELECT id FROM bn_incidents WHERE ends_at < ? LIMIT ?) RETURNING 1"
    return len(session.run(sql, [moment, most]))
