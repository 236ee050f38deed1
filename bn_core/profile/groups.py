"""A table's rows by step and key: each group's moments, and a uniform sample of its rows.

Each row draws a lot, and a group's sample is the rows with its lowest lots. So the parts of a table merge into the very
sample that the whole would have given, in any order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bn_core.arrays import Array, Flags, Floats
from bn_core.profile.categories import Categories
from bn_core.profile.moments import COUNT, Missing, Moments, merged_tables, moments_of_rows, moments_of_runs
from bn_core.profile.part import PARTS
from bn_core.profile.profile import Profile
from bn_core.profile.quantiles import MOST_CHANNELS, MOST_POINTS, Quantiles
from bn_core.profile.relations import Copies, Relations
from bn_core.profile.shard import Shard

ANY = -1  # as a group's start or key, it takes in every step or every key. No step starts then

_FEWEST_ROWS = 32  # in a group's sample. Fewer hardly show a distribution


class Room(NamedTuple):
    """How much is sampled."""

    rows: int  # of each group
    values: int = 1 << 22  # of all groups together,
    fewest_rows: int = _FEWEST_ROWS  # unless that leaves a group with fewer than this

    def shared(self, rows: Array, channels: int) -> "Room":
        """Return the room that is left for each of these groups, given their numbers of rows."""
        room = self.rows if channels <= MOST_CHANNELS else 0
        while room > self.fewest_rows and np.minimum(rows, room).sum() * channels > self.values:
            room //= 2
        return self._replace(rows=room)


@dataclass(frozen=True, eq=False)
class Groups:
    """What is known of G groups of rows."""

    starts: Array  # [G], of each group's step
    keys: Array  # [G], each group's place in `labels`
    labels: Sequence[str]
    rows: Array  # [G]
    moments: Floats  # [G, 3, C]
    sampled: Array  # [G], how many of each group's rows are in the sample
    sample: Floats  # [N, C], one group's rows after another's
    lots: Floats  # [N]
    room: Room
    unchosen: Sequence[int] = ()  # the channels whose values are unknown, and not missing
    categories: Mapping[int, Categories] = field(default_factory=dict)  # of all the keys together, by start

    @classmethod
    def whole(cls, values: Array, random: np.random.Generator, room: Room, below: float = 1.0) -> "Groups":
        """Return rows [n, C] as one group. Lots from `below` on are known to lose against other parts' lots."""
        rows, anything = np.array([len(values)]), np.array([ANY])
        room, contenders = room.shared(rows, values.shape[1]), random.binomial(len(values), below)
        lots = below * _draw_lowest(random, contenders, min(room.rows, contenders))
        sample = values[random.choice(len(values), len(lots), replace=False)].astype(np.float64, copy=False)
        moments = moments_of_rows(values)[np.newaxis]
        return cls(anything, anything, (), rows, moments, np.array([len(lots)]), sample, lots, room)

    @classmethod
    def of(cls, values: Array, lots: Floats, room: Room, starts: Array, keys: Array, labels: Sequence[str]) -> "Groups":
        """Return rows [n, C] in groups, given each row's lot, start and key."""
        starts, keys, places = _distinct(starts, keys, len(labels))
        rows, order = np.bincount(places), np.argsort(places + lots)
        in_order, room = values[order].astype(np.float64, copy=False), room.shared(rows, values.shape[1])
        kept, moments = _ranks(rows) < room.rows, moments_of_runs(in_order, rows)
        sampled = np.minimum(rows, room.rows)
        return cls(starts, keys, labels, rows, moments, sampled, in_order[kept], lots[order[kept]], room)

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, Array], labels: Sequence[str], unchosen: Sequence[int] = ()) -> "Groups":
        """Undo `tensors`. A sample of a tenth of a group stands for its rows with lots under a tenth."""
        rows, sampled, sample = tensors["rows"], tensors["sampled"], tensors["sample"]
        lots = np.random.default_rng().random(len(sample)) * np.repeat(sampled / rows, sampled)
        room = Room(max(int(sampled[sampled < rows].min(initial=len(sample) << 16)), _FEWEST_ROWS))
        moments = tensors["moments"]
        return cls(tensors["start"], tensors["key"], labels, rows, moments, sampled, sample, lots, room, unchosen)

    @classmethod
    def chained(cls, parts: Sequence["Groups"]) -> "Groups":
        """Return the parts' groups one after another, without merging any."""
        labels: dict[str, int] = {}
        places = [np.array([*(labels.setdefault(x, len(labels)) for x in part.labels), ANY]) for part in parts]
        keys = np.concatenate([own[part.keys] for own, part in zip(places, parts, strict=True)])
        fields = ("starts", "rows", "moments", "sampled", "sample", "lots")
        arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in fields}
        room = Room(*map(min, zip(*(part.room for part in parts), strict=True)))
        return replace(parts[0], keys=keys, labels=list(labels), room=room, **arrays)

    @classmethod
    def merged(cls, parts: Sequence["Groups"]) -> "Groups":
        """Return the groups of all the parts' rows. Within one part, no two groups may have the same start and key."""
        if len(parts) == 1:
            return parts[0]
        chain = cls.chained(parts)
        starts, keys, places = _distinct(chain.starts, chain.keys, len(chain.labels))
        rows, moments = (
            np.bincount(places, chain.rows).astype(np.int64),
            np.zeros((len(starts), *chain.moments.shape[1:])),
        )
        by_moment = moments.swapaxes(0, 1)
        for part, own in zip(parts, np.split(places, np.cumsum([len(x.rows) for x in parts])), strict=False):
            by_moment[:, own] = merged_tables([by_moment[:, own], part.moments.swapaxes(0, 1)])
        room, owners = chain.room.shared(rows, moments.shape[2]), np.repeat(places, chain.sampled)
        sizes = np.bincount(owners, minlength=len(rows))
        if len(rows) == 1:
            kept = _lowest(chain.lots, room.rows)
        else:
            kept = np.argsort(owners + chain.lots)[_ranks(sizes) < room.rows]
        sample, sampled = chain.sample.take(kept, axis=0), np.minimum(sizes, room.rows)
        return cls(starts, keys, chain.labels, rows, moments, sampled, sample, chain.lots[kept], room)

    def tensors(self) -> dict[str, Array]:
        """Return the groups as a request carries them."""
        return {"start": self.starts, "key": self.keys} | {
            x: getattr(self, x) for x in ("rows", "moments", "sampled", "sample")
        }

    def only(self, chosen: Flags) -> "Groups":
        """Return the chosen groups."""
        in_sample = np.repeat(chosen, self.sampled)
        arrays = {name: getattr(self, name)[chosen] for name in ("starts", "keys", "rows", "moments", "sampled")}
        return replace(self, sample=self.sample[in_sample], lots=self.lots[in_sample], **arrays)

    def with_columns(self, places: Sequence[int | None], unchosen: Sequence[int] = ()) -> "Groups":
        """Return these columns, in this order. None stands for a column without values."""
        if list(places) == list(range(self.moments.shape[2])):
            return self
        channels = [channel for channel, place in enumerate(places) if place is not None]
        known = [place for place in places if place is not None]
        moments, sample = np.zeros((len(self.rows), 3, len(places))), np.full((len(self.sample), len(places)), np.nan)
        moments[:, :, channels], sample[:, channels] = self.moments[:, :, known], self.sample[:, known]
        return replace(self, moments=moments, sample=sample, unchosen=unchosen)

    def profile(self, group: int, of_columns: bool = False) -> Profile:
        """With `of_columns`, it has only what each column shows by itself, which takes a third of the time."""
        profile = Profile.of(int(self.rows[group]), Moments(self.moments[group]), Missing(self._missing(group)))
        if self.keys[group] != ANY:  # a table can have thousands of keys, and they are judged column by column
            return profile.with_sample(self._sample_of(group), Quantiles)
        if of_columns:
            kinds = (kind for kind in PARTS.values() if kind not in (Relations, Copies))
            return profile.with_sample(self._sample_of(group), *kinds)
        return profile.with_sample(self._sample_of(group)).having(self.categories.get(int(self.starts[group])))

    def of_rows(self, group: int) -> Profile:
        """Return the parts that need whole rows."""
        return Profile.of(int(self.rows[group])).with_sample(self._sample_of(group), Relations, Copies)

    def shard(self, group: int, samples: int | None = None) -> Shard:
        moments, sample, points = Moments(self.moments[group]), self._sample_of(group), None
        if len(sample):
            ordered = np.sort(np.ascontiguousarray(sample.T), axis=1)  # missing values come last
            points = [_spaced(column[: np.count_nonzero(~np.isnan(column))]) for column in ordered]
        count, missing = moments.count.astype(np.int64), self._missing(group).astype(np.int64)
        return Shard(count, moments.mean, moments.var, samples or int(self.rows[group]) or None, missing, points)

    def by_label(self) -> dict[str, int]:
        """Return each key's group, where the groups are whole keys."""
        return {self.labels[key]: group for group, key in enumerate(self.keys.tolist())}

    @cached_property
    def first(self) -> int:
        """The start of the earliest step."""
        return int(self.starts.min())

    @cached_property
    def last(self) -> int:
        return int(self.starts.max())

    @property
    def size(self) -> int:
        """The numbers that the groups hold, roughly."""
        return self.moments.size + self.sample.size

    def _missing(self, group: int) -> Floats:
        missing: Floats = self.rows[group] - self.moments[group, COUNT]
        if self.unchosen:
            missing[list(self.unchosen)] = 0
        return missing

    def _sample_of(self, group: int) -> Floats:
        return self.sample[self._ends[group] - self.sampled[group] : self._ends[group]]

    @cached_property
    def _ends(self) -> Array:
        return self.sampled.cumsum()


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


def _spaced(ordered: Array) -> Array:
    if len(ordered) <= MOST_POINTS:
        return ordered
    return np.asarray(ordered[((np.arange(MOST_POINTS) + 0.5) * len(ordered) / MOST_POINTS).astype(np.intp)])
