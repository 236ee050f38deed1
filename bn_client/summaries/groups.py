"""A table's rows by step and key: each group's moments, and a uniform sample of its rows.

Each row draws a lot, and a group's sample is the rows with its lowest lots. So the parts of a table merge into the very
sample that the whole would have given, in any order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bn_client.arrays import Array
from bn_client.documents import Shard
from bn_client.summaries import moments
from bn_client.summaries.moments import COUNT, MEAN, SQUARES

ANY = -1  # as a group's start or key, it takes in every step or every key. No step starts then

_MOST_VALUES = 1 << 22  # in all samples together, unless that leaves a group with under the fewest rows
_FEWEST_ROWS = 32
_MOST_CHANNELS = 1024  # the server judges a wider table by its moments alone
_POINTS = 256  # the most that a shard may have


@dataclass(frozen=True, eq=False)
class RowGroups:
    """G groups, in the order of their starts and then their keys."""

    starts: Array  # [G], of each group's step
    keys: Array  # [G], each group's place in `labels`
    labels: Sequence[str]
    rows: Array  # [G]
    moments: Array  # [G, 3, C]
    sampled: Array  # [G], how many of each group's rows are in the sample
    sample: Array  # [N, C], one group's rows after another's
    lots: Array  # [N]
    room: int  # the most rows in one group's sample

    @classmethod
    def whole(cls, values: Array, random: np.random.Generator, room: int, below: float = 1.0) -> "RowGroups":
        """Return rows [n, C] as one group. Lots from `below` on are known to lose against other parts' lots."""
        rows, table = np.array([len(values)]), moments.of_rows(values)[np.newaxis]
        room = affordable(rows, room, values.shape[1])
        contenders = random.binomial(len(values), below)
        lots = below * _draw_lowest(random, contenders, min(room, contenders))
        sample = values[random.choice(len(values), len(lots), replace=False)].astype(np.float64, copy=False)
        return cls(np.array([ANY]), np.array([ANY]), (), rows, table, np.array([len(lots)]), sample, lots, room)

    @classmethod
    def of(
        cls, values: Array, lots: Array, room: int, starts: Array, keys: Array, labels: Sequence[str]
    ) -> "RowGroups":
        """Return rows [n, C] in groups, given each row's start and key."""
        own_starts, own_keys, places = _distinct(starts, keys, len(labels))
        rows, order = np.bincount(places), np.argsort(places + lots)
        in_order = values[order].astype(np.float64, copy=False)
        room = affordable(rows, room, values.shape[1])
        kept, table = _ranks(rows) < room, moments.of_runs(in_order, rows)
        sampled = np.minimum(rows, room)
        return cls(own_starts, own_keys, labels, rows, table, sampled, in_order[kept], lots[order[kept]], room)

    @classmethod
    def merged(cls, parts: Sequence["RowGroups"]) -> "RowGroups":
        if len(parts) == 1:
            return parts[0]
        labels: dict[str, int] = {}
        all_keys = np.concatenate([part.keys_among(labels) for part in parts])
        starts, keys, places = _distinct(np.concatenate([part.starts for part in parts]), all_keys, len(labels))
        tables = np.concatenate([part.moments for part in parts])[np.argsort(places, kind="stable")]
        rows = np.bincount(places, np.concatenate([part.rows for part in parts])).astype(np.int64)
        room = affordable(rows, min(part.room for part in parts), tables.shape[2])
        lots = np.concatenate([part.lots for part in parts])
        owners = np.repeat(places, np.concatenate([part.sampled for part in parts]))
        sizes = np.bincount(owners, minlength=len(rows))
        kept = _lowest(lots, room) if len(rows) == 1 else np.argsort(owners + lots)[_ranks(sizes) < room]
        sample = np.concatenate([part.sample for part in parts]).take(kept, axis=0)
        table = moments.pooled(tables, np.bincount(places))
        return cls(starts, keys, list(labels), rows, table, np.minimum(sizes, room), sample, lots[kept], room)

    @property
    def size(self) -> int:
        """The numbers that it holds, roughly."""
        return self.moments.size + self.sample.size

    def keys_among(self, labels: dict[str, int]) -> Array:
        """Return each group's key as a place in `labels`, which gains the keys that it lacks."""
        places = [labels.setdefault(label, len(labels)) for label in self.labels]
        return np.asarray(np.array([*places, ANY])[self.keys])

    def with_columns(self, places: Sequence[int | None]) -> "RowGroups":
        """Return these columns, in this order. None stands for one whose values are all missing."""
        if list(places) == list(range(self.moments.shape[2])):
            return self
        channels = [channel for channel, place in enumerate(places) if place is not None]
        known = [place for place in places if place is not None]
        table = np.zeros((len(self.rows), 3, len(places)))
        table[:, :, channels] = self.moments[:, :, known]
        sample = np.full((len(self.sample), len(places)), np.nan)
        sample[:, channels] = self.sample[:, known]
        return replace(self, moments=table, sample=sample)

    def shards(self, unchosen: Sequence[int] = ()) -> list[Shard]:
        """Return a shard for each group. The values of `unchosen` channels are unknown, and not missing."""
        samples = np.split(self.sample, self.sampled.cumsum()[:-1])
        return [_shard(*group, unchosen) for group in zip(self.rows.tolist(), self.moments, samples, strict=True)]


class Pile:
    """Merges any number of parts. They wait until they outweigh what has been merged, so a row is seldom copied."""

    _FEWEST_VALUES = 1 << 16  # a smaller merge would be all overhead
    _VALUES_A_PART = 1 << 8  # what its Python objects weigh

    def __init__(self) -> None:
        self.ceiling = 1.0  # for one whole group: no higher lot can still enter the sample
        self._parts: list[RowGroups] = []
        self._waiting = 0

    def add(self, part: RowGroups) -> None:
        self._parts.append(part)
        self._waiting += part.size + self._VALUES_A_PART
        if self._waiting > max(self._parts[0].size, self._FEWEST_VALUES):
            self.merged()

    def merged(self) -> RowGroups:
        whole = RowGroups.merged(self._parts)
        self._parts, self._waiting = [whole], 0
        if whole.sampled.tolist() == [whole.room]:
            self.ceiling = whole.lots.max(initial=0)
        return whole

    @property
    def fewest_groups(self) -> int:
        """How many groups it has at least, known without a merge."""
        return len(self._parts[0].rows)


def _distinct(starts: Array, keys: Array, labels: int) -> tuple[Array, Array, Array]:
    """Return the starts and the keys of the distinct pairs, and each pair's place among those."""
    pairs, places = np.unique(starts * (labels + 1) + (keys - ANY), return_inverse=True)
    return pairs // (labels + 1), pairs % (labels + 1) + ANY, places


def _ranks(sizes: Array) -> Array:
    """Return each row's place within its run."""
    firsts: Array = np.repeat(sizes.cumsum() - sizes, sizes)
    return np.arange(len(firsts)) - firsts


def _draw_lowest(random: np.random.Generator, rows: int, count: int) -> Array:
    """Return the lowest of so many rows' lots without drawing the others: the gaps between them are exponential."""
    sums = random.standard_exponential(count).cumsum()
    return np.asarray(sums / (sums[-1:].sum() + random.standard_gamma(rows + 1 - count)))


def _lowest(lots: Array, room: int) -> Array:
    """Return the places of the lowest lots, in ascending order of place."""
    return np.arange(len(lots)) if len(lots) <= room else np.sort(np.argpartition(lots, room)[:room])


def affordable(rows: Array, room: int, channels: int) -> int:
    """Return how many rows each group may sample, given the rows that the groups have."""
    if channels > _MOST_CHANNELS:
        return 0
    while room > _FEWEST_ROWS and np.minimum(rows, room).sum() * channels > _MOST_VALUES:
        room //= 2
    return room


def _shard(rows: int, table: Array, sample: Array, unchosen: Sequence[int]) -> Shard:
    count = table[COUNT].astype(np.int64)
    missing = rows - count
    missing[list(unchosen)] = 0
    points = None
    if len(sample):
        ordered = np.sort(np.ascontiguousarray(sample.T), axis=1)  # missing values come last
        points = [_spaced(column[: np.count_nonzero(~np.isnan(column))]) for column in ordered]
    return Shard(count, table[MEAN], table[SQUARES] / np.maximum(count, 1), rows or None, missing, points)


def _spaced(ordered: Array) -> Array:
    if len(ordered) <= _POINTS:
        return ordered
    return np.asarray(ordered[((np.arange(_POINTS) + 0.5) * len(ordered) / _POINTS).astype(np.intp)])
