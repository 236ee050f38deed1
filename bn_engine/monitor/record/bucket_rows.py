"""Time buckets as rows. Rows only add up, so processes append theirs without waiting for each other."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.layer import Layer, Pin
from bn_engine.moments import COUNT, MEAN, SQUARES
from bn_engine.monitor.record.buckets import TIERS, Bucket
from bn_engine.monitor.record.traffic import MISSING, PLAIN, ROWS, TAME_MEAN, TAME_SQUARES, Series, Traffic
from bn_engine.state import MAX_COUNT
from bn_engine.store.database import Row, Session, placeholders, run_for_each
from bn_engine.summary import MOST_CHANNELS, Summary

_FACTS = (
    "name, first_version, tier, starts_at, ends_at, version, batch_shift, "
    "samples, served_at, pinned_snapshot, pinned_version, source"
)
_ARRAYS = "statistics, traffic, irregular, summary"
_BYTES_AT_ONCE = 32 << 20
_ALL, _TAME = slice(MEAN, SQUARES + 1), slice(TAME_MEAN, TAME_SQUARES + 1)
# The rest of a traffic table, kept only for the channels that had missing or wild values.
_IRREGULAR = np.dtype([("channel", "<u2"), ("tame", "<f8", 2), ("counts", "<f4", 4)])


class Stretch:
    """A stored bucket. Its arrays are decoded when they are asked for, and not kept."""

    __slots__ = ("_arrays", "_row", "ends_at", "samples", "series", "starts_at", "tier", "version")

    def __init__(self, row: Row, arrays: Callable[[], Row] | None = None) -> None:
        self._row, self._arrays = row, arrays
        self.tier, self.starts_at, self.ends_at, self.version, _, self.samples = row[2:8]
        self.series = PLAIN if row[9:12] == (None, None, None) else Series(Pin(*row[9:11]), row[11])

    @property
    def rows(self) -> int:
        return int(min(self.samples, MAX_COUNT))

    @property
    def first_version(self) -> int:
        return int(self._row[1])

    @property
    def row_id(self) -> str:
        """Only for a bucket that was read without its arrays."""
        return str(self._row[12])

    @property
    def batch_shift(self) -> float | None:
        return self._row[6]  # type: ignore[no-any-return]

    @property
    def summarized(self) -> bool:
        return bool(self._blobs()[3])

    def statistics(self) -> Floats:
        return np.frombuffer(self._blobs()[0], "<f8").reshape(2, -1).copy()

    def traffic(self, summarized: bool = True) -> Traffic:
        _, sums, irregular, summary = self._blobs()
        stored = np.frombuffer(sums, "<f8").reshape(TAME_MEAN, -1)
        table = np.zeros((ROWS, stored.shape[1]))
        table[:TAME_MEAN], table[_TAME] = stored, stored[_ALL]
        if irregular is None:  # format 1 did not count missing values
            table[MISSING] = max(table[COUNT].max(), self.samples) - table[COUNT]
        elif irregular:
            odd = np.frombuffer(irregular, _IRREGULAR)
            table[_TAME, odd["channel"]], table[MISSING:, odd["channel"]] = odd["tame"].T, odd["counts"].T
        traffic = Traffic(table, self.samples, self.series, self._row[8])
        if summary and summarized:
            traffic.summary = Summary.from_bytes(summary, table.shape[1])
        return traffic

    def bucket(self) -> Bucket:
        return Bucket(*self._row[:7], self.statistics(), self.traffic() if self.samples else None)  # type: ignore[call-arg]

    def _blobs(self) -> Row:
        return self._arrays() if self._arrays else self._row[12:]


def insert(session: Session, buckets: Iterable[Bucket]) -> None:
    sql = f"INSERT INTO bn_buckets ({_FACTS}, {_ARRAYS}) VALUES ({placeholders(16)})"
    session.run_many(sql, map(_to_row, buckets))


def read(session: Session, layer: Layer, since: float, until: float | None = None) -> list[Stretch]:
    """Return the layer's buckets that reach past `since` and start before `until`, oldest first.

    They last as long as the session. If they are too large to hold together, each fetches its arrays anew for
    every use.
    """
    where = "FROM bn_buckets WHERE name = ? AND ends_at > ? AND first_version = ?"
    parameters, most = [layer.name, int(since), layer.first_version], rows_at_once(layer.config.num_features)
    if until is not None:
        where += " AND starts_at < ?"
        parameters.append(math.ceil(until))
    stretches = [*map(Stretch, session.run(f"SELECT {_FACTS}, {_ARRAYS} {where} LIMIT ?", [*parameters, most]))]
    if len(stretches) == most:
        rows = session.run(f"SELECT {_FACTS}, CAST({session.row_id} AS TEXT) {where}", parameters)
        stretches = [Stretch(row, partial(_fetch_arrays, session, row[-1])) for row in rows]
    return sorted(stretches, key=lambda stretch: stretch.starts_at)


def rows_at_once(channels: int) -> int:
    points = TIERS[0].points if channels <= MOST_CHANNELS else 0
    return max(_BYTES_AT_ONCE // (512 + channels * (48 + 4 * points)), 8)


def marks(session: Session, names: Sequence[str], since: float) -> dict[str, Row]:
    """Return a mark for each of these layers that has buckets past `since`. It reads only an index.

    A mark starts with the number of those buckets, and changes when they do.
    """
    columns = "name, COUNT(*), MIN(ends_at), MAX(ends_at)"
    sql = f"SELECT {columns} FROM bn_buckets WHERE ends_at > ? AND name IN ({{}}) GROUP BY name"
    return {row[0]: row[1:] for row in run_for_each(session, sql, names, [int(since)])}


def names_older_than(session: Session, tier: int, moment: int) -> list[str]:
    sql = "SELECT DISTINCT name FROM bn_buckets WHERE tier = ? AND ends_at <= ? ORDER BY name"
    return [name for (name,) in session.run(sql, [tier, moment])]


def aged(session: Session, name: str, tier: int, moment: int, most: int) -> list[Stretch]:
    """Return up to `most` of a tier's oldest buckets up to `moment`, without their arrays. It locks them."""
    # `+tier` keeps SQLite on the index by layer; the one by age would visit every layer's rows.
    where = "WHERE name = ? AND ends_at <= ? AND +tier = ?"
    sql = f"SELECT {_FACTS}, CAST({session.row_id} AS TEXT) FROM bn_buckets {where} ORDER BY ends_at LIMIT ?"
    return [Stretch(row) for row in session.run(f"{sql} {session.row_lock}", [name, moment, tier, most])]


def take(session: Session, stretches: Sequence[Stretch]) -> list[Bucket]:
    """Delete and return some of the buckets that `aged` has listed in this transaction."""
    sql = f"DELETE FROM bn_buckets WHERE {session.row_id} IN ({{}}) RETURNING {_FACTS}, {_ARRAYS}"
    return [Stretch(row).bucket() for row in run_for_each(session, sql, [stretch.row_id for stretch in stretches])]


def _fetch_arrays(session: Session, row_id: str) -> Row:
    return session.run(f"SELECT {_ARRAYS} FROM bn_buckets WHERE {session.row_id} = ?", [row_id])[0]


def _to_row(bucket: Bucket) -> Sequence[object]:
    head = (bucket.name, bucket.first_version, bucket.tier, bucket.starts_at, bucket.ends_at, bucket.version)
    if (traffic := bucket.traffic) is None:
        return (*head, bucket.batch_shift, 0.0, 0.0, None, None, None, _to_blob(bucket.statistics), None, None, None)
    table, (pin, source) = traffic.table, traffic.series
    return (
        *(*head, bucket.batch_shift, float(traffic.samples), traffic.served_at, *pin, source),
        *(_to_blob(bucket.statistics), _to_blob(table[:TAME_MEAN]), _irregular(table)),
        traffic.summary and traffic.summary.to_bytes(),
    )


def _irregular(table: Floats) -> bytes:
    if table[_TAME].tobytes() == table[_ALL].tobytes() and not np.count_nonzero(table[MISSING:]):
        return b""
    odd = np.flatnonzero(table[MISSING:].any(axis=0) | (table[_TAME] != table[_ALL]).any(axis=0))
    irregular = np.empty(len(odd), _IRREGULAR)
    irregular["channel"], irregular["tame"], irregular["counts"] = odd, table[_TAME, odd].T, table[MISSING:, odd].T
    return irregular.tobytes()


def _to_blob(table: Floats) -> bytes:
    return table.astype("<f8", copy=False).tobytes()
