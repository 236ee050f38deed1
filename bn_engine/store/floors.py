"""What is left of long-deleted layers: the heights from which a new layer's version and revision must start.

A deleted layer first keeps its row. Beyond the latest few, those rows are folded into floors. All the names directly
under one parent, such as a table's keys, share a floor for versions, and all names share one for revisions.
"""

import xxhash

from bn_engine.store.database import CATALOG, Session, run_for_each

MOST_DELETED = 1000  # layers that keep their rows, so that recreating one continues its versions exactly

_SLOTS = 1 << 20  # bounds the table. Parents that share a slot only start higher than they need to
_REVISIONS = -1  # the slot


def slot_of(name: str) -> int:
    parent, dot, own = name.rpartition(".")
    return xxhash.xxh3_64_intdigest((parent + dot or own).encode()) % _SLOTS


def version(session: Session, slot: int) -> int:
    """Return the highest version that a forgotten layer in this slot has had, or -1."""
    rows = session.run("SELECT height FROM bn_floors WHERE slot = ?", [slot])
    return int(rows[0][0]) if rows else -1


def revision(session: Session) -> int:
    """Return the highest revision that any forgotten layer has had, or 0."""
    return max(version(session, _REVISIONS), 0)


def surplus(session: Session, most: int) -> list[str]:
    """Return up to `most` of the deleted layers that are not among the latest."""
    sql = "SELECT name FROM bn_layers WHERE config IS NULL ORDER BY created_at DESC LIMIT ? OFFSET ?"
    return [name for (name,) in session.run(sql, [most, MOST_DELETED])]


def fold(session: Session, most: int) -> int:
    """Replace the rows of up to `most` deleted layers with floors, and return how many went."""
    session.lock_catalog()  # so that none of them is being created again
    names = surplus(session, most)
    sql = "DELETE FROM bn_layers WHERE name IN ({}) RETURNING name, version, revision"
    heights: dict[int, int] = {}
    for name, last_version, last_revision in run_for_each(session, sql, names):
        for slot, height in ((slot_of(name), last_version), (_REVISIONS, last_revision)):
            heights[slot] = max(height, heights.get(slot, 0))
    if heights:
        session.run_many(
            "INSERT INTO bn_floors VALUES (?, ?) ON CONFLICT (slot) DO UPDATE SET height = excluded.height "
            "WHERE bn_floors.height < excluded.height",
            heights.items(),
        )
        session.announce({CATALOG: heights[_REVISIONS]})
    return len(names)
