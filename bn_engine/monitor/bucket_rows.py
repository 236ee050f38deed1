"""Time buckets as rows. Rows only add up, so processes append theirs without waiting for each other."""

from collections.abc import Iterable, Sequence

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.layer import Layer, Pin
from bn_engine.monitor.buckets import Bucket
from bn_engine.monitor.traffic import Traffic
from bn_engine.store.database import Row, Session, placeholders

_COLUMNS = (
    "name, first_version, tier, starts_at, ends_at, version, batch_shift, "
    "samples, served_at, pinned_snapshot, pinned_version, statistics, traffic"
)


def insert(session: Session, buckets: Iterable[Bucket]) -> None:
    session.run_many(f"INSERT INTO bn_buckets ({_COLUMNS}) VALUES ({placeholders(13)})", map(_to_row, buckets))


def read(session: Session, layer: Layer, since: float) -> list[Bucket]:
    """The layer's buckets that reach past `since`, oldest first."""
    rows = session.run(
        f"SELECT {_COLUMNS} FROM bn_buckets WHERE name = ? AND ends_at > ? AND first_version = ?",
        [layer.name, int(since), layer.first_version],
    )
    return sorted(map(_from_row, rows), key=lambda bucket: bucket.starts_at)


def names_with_traffic(session: Session, since: float, tiers: int) -> list[str]:
    rows = session.run(
        f"SELECT DISTINCT name FROM bn_buckets WHERE tier IN ({placeholders(tiers)}) AND ends_at > ? AND samples > 0",
        [*range(tiers), int(since)],
    )
    return [name for (name,) in rows]


def names_older_than(session: Session, tier: int, moment: int) -> list[str]:
    sql = "SELECT DISTINCT name FROM bn_buckets WHERE tier = ? AND ends_at <= ? ORDER BY name"
    return [name for (name,) in session.run(sql, [tier, moment])]


def take(session: Session, name: str, tier: int, moment: int) -> list[Bucket]:
    """Delete and return a tier's buckets up to `moment`. Of two processes that try, one gets them."""
    # `+tier` keeps SQLite on the index by layer; the one by age would visit every layer's rows.
    sql = f"DELETE FROM bn_buckets WHERE name = ? AND ends_at <= ? AND +tier = ? RETURNING {_COLUMNS}"
    return [_from_row(row) for row in session.run(sql, [name, moment, tier])]


def _to_row(bucket: Bucket) -> Sequence[object]:
    traffic = bucket.traffic
    return (
        bucket.name,
        bucket.first_version,
        bucket.tier,
        bucket.starts_at,
        bucket.ends_at,
        bucket.version,
        bucket.batch_shift,
        *((float(traffic.samples), traffic.served_at, *traffic.pin) if traffic else (0.0, 0.0, None, None)),
        _to_blob(bucket.statistics),
        _to_blob(traffic.table) if traffic else None,
    )


def _from_row(row: Row) -> Bucket:
    *head, samples, served_at, snapshot, version, statistics, table = row
    traffic = Traffic(_from_blob(table, 4), samples, Pin(snapshot, version), served_at) if table else None
    return Bucket(*head, _from_blob(statistics, 2), traffic)  # type: ignore[call-arg]


def _to_blob(table: Floats) -> bytes:
    return table.astype("<f8", copy=False).tobytes()


def _from_blob(blob: bytes, rows: int) -> Floats:
    return np.frombuffer(bytearray(blob), "<f8").reshape(rows, -1)
