"""Time buckets as rows. Rows only add up, so processes append theirs without waiting for each other."""

from collections.abc import Iterable, Sequence

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.layer import Layer, Pin
from bn_engine.moments import COUNT, MEAN, SQUARES
from bn_engine.monitor.buckets import Bucket
from bn_engine.monitor.traffic import MISSING, ROWS, TAME_MEAN, TAME_SQUARES, Series, Traffic
from bn_engine.store.database import Row, Session, placeholders
from bn_engine.summary import Summary

_COLUMNS = (
    "name, first_version, tier, starts_at, ends_at, version, batch_shift, "
    "samples, served_at, pinned_snapshot, pinned_version, statistics, traffic, source, irregular, summary"
)
_ALL, _TAME = slice(MEAN, SQUARES + 1), slice(TAME_MEAN, TAME_SQUARES + 1)
# The rest of a traffic table, kept only for the channels that had missing or wild values.
_IRREGULAR = np.dtype([("channel", "<u2"), ("tame", "<f8", 2), ("counts", "<f4", 4)])


def insert(session: Session, buckets: Iterable[Bucket]) -> None:
    session.run_many(f"INSERT INTO bn_buckets ({_COLUMNS}) VALUES ({placeholders(16)})", map(_to_row, buckets))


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
    head = (bucket.name, bucket.first_version, bucket.tier, bucket.starts_at, bucket.ends_at, bucket.version)
    if (traffic := bucket.traffic) is None:
        return (*head, bucket.batch_shift, 0.0, 0.0, None, None, _to_blob(bucket.statistics), None, None, None, None)
    table, (pin, source) = traffic.table, traffic.series
    odd = np.flatnonzero(table[MISSING:].any(axis=0) | (table[_TAME] != table[_ALL]).any(axis=0))
    irregular = np.empty(len(odd), _IRREGULAR)
    if len(odd):
        irregular["channel"], irregular["tame"], irregular["counts"] = odd, table[_TAME, odd].T, table[MISSING:, odd].T
    return (
        *(*head, bucket.batch_shift, float(traffic.samples), traffic.served_at, *pin),
        *(_to_blob(bucket.statistics), _to_blob(table[:TAME_MEAN]), source, irregular.tobytes()),
        traffic.summary and traffic.summary.to_bytes(),
    )


def _from_row(row: Row) -> Bucket:
    *head, samples, served_at, snapshot, version, statistics, sums, source, irregular, summary = row
    bucket = Bucket(*head, _from_blob(statistics, 2), None)  # type: ignore[call-arg]
    if sums:
        table = np.zeros((ROWS, bucket.statistics.shape[1]))
        table[:TAME_MEAN] = _from_blob(sums, TAME_MEAN)
        table[_TAME] = table[_ALL]
        if irregular is None:  # format 1 did not count missing values
            table[MISSING] = max(table[COUNT].max(), samples) - table[COUNT]
        elif irregular:
            odd = np.frombuffer(irregular, _IRREGULAR)
            table[_TAME, odd["channel"]], table[MISSING:, odd["channel"]] = odd["tame"].T, odd["counts"].T
        bucket.traffic = Traffic(table, samples, Series(Pin(snapshot, version), source), served_at)
        bucket.traffic.summary = summary and Summary.from_bytes(summary, table.shape[1])
    return bucket


def _to_blob(table: Floats) -> bytes:
    return table.astype("<f8", copy=False).tobytes()


def _from_blob(blob: bytes, rows: int) -> Floats:
    return np.frombuffer(bytearray(blob), "<f8").reshape(rows, -1)
