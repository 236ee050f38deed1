"""Time buckets as rows. Rows only add up, so processes append theirs without waiting for each other."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from bn_core.arrays import Array, Floats
from bn_core.profile.moments import COUNT, MEAN, Missing, Moments
from bn_core.profile.profile import Profile
from bn_core.profile.quantiles import MOST_CHANNELS, Quantiles
from bn_engine.jit import per_channel
from bn_engine.layers.layer import Layer, Pin
from bn_engine.layers.state import MAX_COUNT
from bn_engine.monitor.record.buckets import TIERS, Bucket
from bn_engine.monitor.record.series import PLAIN, Series
from bn_engine.monitor.record.tails import BELOW, FOURTHS, TAME_MEAN, TAME_SQUARES, Tails
from bn_engine.store.database import Row, Session, placeholders, run_for_each

_FACTS = (
    "name, first_version, tier, starts_at, ends_at, version, batch_shift, "
    "samples, served_at, pinned_snapshot, pinned_version, source"
)
_ARRAYS = "statistics, traffic, irregular, summary"
_BYTES_AT_ONCE = 32 << 20
_LARGEST_STORED = 3e38
_TAME = slice(TAME_MEAN, TAME_SQUARES + 1)
# The tails and the missing values, kept only for the channels that had missing or wild values.
_IRREGULAR = np.dtype([("channel", "<u2"), ("tame", "<f8", 2), ("counts", "<f4", 4)])


class Stretch:
    """A stored bucket. Its arrays are decoded when they are asked for, and not kept."""

    __slots__ = ("_arrays", "_row", "ends_at", "samples", "series", "starts_at", "tier", "version")

    def __init__(self, row: Row, arrays: Callable[[], Row] | None = None) -> None:
        self._row, self._arrays = row, arrays
        self.tier, self.starts_at, self.ends_at, self.version, _, self.samples = row[2:8]
        self.series = PLAIN if row[9:12] == (None, None, None) else Series(_pin_of(*row[9:11]), row[11])

    @property
    def serving_version(self) -> int | None:
        """The version that served its last rows. Before format 4, a tag's was not kept."""
        return self.version if self._row[9:11] == (None, None) else self._row[10]  # type: ignore[no-any-return]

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
    def has_quantiles(self) -> bool:
        return bool(self._blobs()[3])

    def statistics(self) -> Floats:
        return np.frombuffer(self._blobs()[0], "<f8").reshape(2, -1).copy()

    @property
    def served_at(self) -> float:
        return float(self._row[8])

    def traffic(self, with_quantiles: bool = True) -> Profile:
        _, sums, irregular, packed = self._blobs()
        stored = np.frombuffer(sums, "<f8").reshape(4, -1)
        moments, missing, tails = stored[:3].copy(), np.zeros(stored.shape[1]), np.zeros((6, stored.shape[1]))
        tails[FOURTHS], tails[_TAME] = stored[3], moments[MEAN:]
        if irregular is None:  # format 1 did not count missing values
            missing = max(moments[COUNT].max(), self.samples) - moments[COUNT]
        elif irregular:
            odd = np.frombuffer(irregular, _IRREGULAR)
            channels, counts = odd["channel"], odd["counts"].T
            tails[_TAME, channels], missing[channels], tails[BELOW:, channels] = odd["tame"].T, counts[0], counts[1:]
        quantiles = _unpacked(packed, len(missing)) if packed and with_quantiles else None
        return Profile.of(self.rows, Moments(moments), Missing(missing), Tails(tails), quantiles)

    def bucket(self) -> Bucket:
        traffic = self.traffic() if self.samples else None
        own = self.statistics(), traffic, self.series, self.served_at, self._row[10]
        return Bucket(*self._row[:7], *own)  # type: ignore[call-arg]

    def _blobs(self) -> Row:
        return self._arrays() if self._arrays else self._row[12:]


def _pin_of(tag: str | None, version: int | None) -> Pin:
    """Beside a tag, the version is the one that the tag held."""
    return Pin(version=version) if tag is None else Pin(tag)


def insert(session: Session, buckets: Iterable[Bucket]) -> None:
    sql = f"INSERT INTO bn_buckets ({_FACTS}, {_ARRAYS}) VALUES ({placeholders(16)})"
    session.run_many(sql, map(to_row, buckets))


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


def to_row(bucket: Bucket) -> Sequence[object]:
    head = (bucket.name, bucket.first_version, bucket.tier, bucket.starts_at, bucket.ends_at, bucket.version)
    if (traffic := bucket.traffic) is None:
        return (*head, bucket.batch_shift, 0.0, 0.0, None, None, None, _to_blob(bucket.statistics), None, None, None)
    (pin, source), moments, tails = bucket.series, traffic.moments.table, traffic.parts[Tails.name].table
    version = pin.version if pin.snapshot is None else bucket.tagged_version
    return (
        *(*head, bucket.batch_shift, float(traffic.rows), bucket.served_at, pin.snapshot, version, source),
        *(_to_blob(bucket.statistics), _to_blob(moments) + _to_blob(tails[FOURTHS])),
        _irregular(moments, traffic.missing, tails),
        traffic.quantiles and _packed(traffic.quantiles),
    )


def _irregular(moments: Floats, missing: Floats, tails: Floats) -> bytes:
    has_counts = np.count_nonzero(missing) or np.count_nonzero(tails[BELOW:])
    if not has_counts and tails[_TAME].tobytes() == moments[MEAN:].tobytes():
        return b""
    counts = np.vstack([missing, tails[BELOW:]])
    odd = np.flatnonzero(counts.any(axis=0) | (tails[_TAME] != moments[MEAN:]).any(axis=0))
    irregular = np.empty(len(odd), _IRREGULAR)
    irregular["channel"], irregular["tame"], irregular["counts"] = odd, tails[_TAME, odd].T, counts[:, odd].T
    return irregular.tobytes()


def _packed(quantiles: Quantiles) -> bytes:
    """Return quantiles in float32, as offsets from the point nearest 0, so that 0 and timestamps stay exact."""
    origin, rest = np.empty(len(quantiles.points)), np.empty((len(quantiles.points), 2 + quantiles.size), np.float32)
    _pack(np.ascontiguousarray(quantiles.points), quantiles.weight, quantiles.noise, origin, rest)
    return _to_blob(origin) + rest.astype("<f4", copy=False).tobytes()


def _unpacked(data: bytes, channels: int) -> Quantiles:
    origin = np.frombuffer(data, "<f8", channels)
    rest = np.frombuffer(data, "<f4", offset=origin.nbytes).reshape(channels, -1).astype(np.float64)
    return Quantiles(rest[:, 2:] + origin[:, None], rest[:, 0].copy(), rest[:, 1].copy())


@per_channel
def _pack(points: Floats, weight: Floats, noise: Floats, origin: Floats, rest: Array) -> None:
    for c in range(len(points)):
        origin[c], rest[c, 0], rest[c, 1] = points[c, 0], min(weight[c], _LARGEST_STORED), noise[c]
        for point in points[c]:
            origin[c] = point if abs(point) < abs(origin[c]) else origin[c]
        for i in range(points.shape[1]):
            rest[c, 2 + i] = min(max(points[c, i] - origin[c], -_LARGEST_STORED), _LARGEST_STORED)


def _to_blob(table: Floats) -> bytes:
    return table.astype("<f8", copy=False).tobytes()
