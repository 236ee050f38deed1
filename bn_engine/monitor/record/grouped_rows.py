"""Rows that belong to many groups, such as keys or steps: each group's moments, and a uniform sample of its rows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from bn_engine.arrays import Array, Flags, Floats
from bn_engine.baseline import Profile
from bn_engine.jit import per_value
from bn_engine.moments import COUNT, MEAN, SQUARES, Moments, merge_into
from bn_engine.summary import MOST_CHANNELS, Summary

Group = TypeVar("Group", bound=Hashable)

_MOST_ROWS_A_GROUP = 2048  # as many as are sampled of a whole feed's step
_FEWEST_ROWS_A_GROUP = 32  # fewer hardly show a distribution
_OVERDRAFT = 2  # the samples may take this many times their share, before a group gives up any of those rows


@dataclass(frozen=True)
class Groups:
    """What is known of G groups' rows."""

    rows: Array  # [G]
    moments: Floats  # [G, 3, C]
    sampled: Array  # [G], how many of each group's rows are in the sample
    sample: Floats  # [N, C], one group's rows after another's
    unchosen: Sequence[int] = ()  # the channels whose values are unknown, and not missing

    @cached_property
    def _ends(self) -> Array:
        return self.sampled.cumsum()

    def only(self, chosen: Flags) -> "Groups":
        sample = self.sample[np.repeat(chosen, self.sampled)]
        return Groups(self.rows[chosen], self.moments[chosen], self.sampled[chosen], sample, self.unchosen)

    def profile(self, group: int) -> Profile:
        rows, table, end = int(self.rows[group]), self.moments[group], self._ends[group]
        sample = self.sample[end - self.sampled[group] : end]
        summary = Summary.of(sample.T, table[COUNT], rows) if len(sample) else None
        missing = rows - table[COUNT]
        if self.unchosen:
            missing[list(self.unchosen)] = 0
        return Profile(rows, Moments(table), missing, summary)


class GroupedRows(Generic[Group]):
    """Takes rows of any groups in any order, at a cost that does not depend on the number of groups.

    Each row draws a lot, and a group's sample is the rows with its lowest lots. When the samples outgrow
    `most_values`, every group keeps fewer.
    """

    def __init__(self, channels: int, most_values: int, seed: int = 0) -> None:
        self.places: dict[Group, int] = {}
        self._most_rows = most_values // channels if channels <= MOST_CHANNELS else 0
        self._random = np.random.default_rng(seed)
        self._rows = np.zeros(0, np.int64)
        self._moments = np.zeros((0, 3, channels))
        self._highest_lots = np.zeros(0)  # that can still enter each group's sample
        self._room = _MOST_ROWS_A_GROUP
        self._sample = [(np.zeros(0, np.intp), np.zeros(0), np.zeros((0, channels)))]  # places, lots and rows
        self._sampled = 0
        self._thin_at = self._most_rows

    def add(self, groups: Sequence[Group], codes: Array, rows: Array) -> None:
        """Add rows [n, C]. Each row's code is its group's place in `groups`."""
        places = self._places_of(groups)[codes]
        rows = np.ascontiguousarray(rows, np.float64)
        _add_rows(self._rows, self._moments, places, rows)
        self._offer(places, self._random.random(len(rows)), rows)

    def absorb(self, groups: Sequence[Group], measured: Groups) -> None:
        """Add groups that were measured elsewhere. A sample of a tenth stands for the rows with lots under a tenth."""
        places = self._places_of(groups)
        np.add.at(self._rows, places, measured.rows)
        _add_moments(self._moments, places, np.ascontiguousarray(measured.moments))
        shares = measured.sampled / measured.rows
        np.minimum.at(self._highest_lots, places, shares)
        lots = self._random.random(len(measured.sample)) * np.repeat(shares, measured.sampled)
        self._offer(np.repeat(places, measured.sampled), lots, measured.sample)

    def finished(self) -> Groups:
        """Return the groups, in the order of `places`."""
        self._thin()
        [(places, _, sample)] = self._sample
        count = len(self.places)
        return Groups(self._rows[:count], self._moments[:count], np.bincount(places, minlength=count), sample)

    def _places_of(self, groups: Sequence[Group]) -> Array:
        known = self.places
        places = np.array([known.setdefault(group, len(known)) for group in groups], np.intp)
        self._grow(len(known))
        return places

    def _offer(self, places: Array, lots: Floats, rows: Floats) -> None:
        if self._most_rows:
            drawn = lots < self._highest_lots[places]
            self._sample.append((places[drawn], lots[drawn], rows[drawn]))
            self._sampled += len(self._sample[-1][0]) + 1  # each piece costs memory too
            if self._sampled > self._thin_at:
                self._thin()

    def _grow(self, groups: int) -> None:
        if groups > len(self._rows):
            more = max(groups - len(self._rows), len(self._rows) // 2)
            self._rows = np.concatenate([self._rows, np.zeros(more, np.int64)])
            self._moments = np.concatenate([self._moments, np.zeros((more, *self._moments.shape[1:]))])
            self._highest_lots = np.concatenate([self._highest_lots, np.ones(more)])

    def _thin(self) -> None:
        places, lots, rows = (np.concatenate(pieces) for pieces in zip(*self._sample, strict=True))
        drawn = lots < self._highest_lots[places]
        places, lots, rows = places[drawn], lots[drawn], rows[drawn]
        sizes = np.bincount(places, minlength=len(self._rows))
        for fewest, most_rows in ((_FEWEST_ROWS_A_GROUP, self._most_rows), (1, _OVERDRAFT * self._most_rows)):
            while self._room > fewest and np.minimum(sizes, self._room).sum() > most_rows:
                self._room //= 2
        order = np.argsort(places + lots)  # by place, and then by lot
        ranks = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
        first_left_out = order[ranks == self._room]
        self._highest_lots[places[first_left_out]] = lots[first_left_out]
        kept = order[ranks < self._room]
        self._sample = [(places[kept], lots[kept], rows[kept])]
        self._sampled = len(kept)
        self._thin_at = max(self._most_rows, len(kept) * 3 // 2)


@per_value
def _add_rows(counts: Array, moments: Floats, places: Array, rows: Floats) -> None:
    """Welford's update of each row's group. Missing values are left out."""
    for i in range(len(rows)):
        table = moments[places[i]]
        counts[places[i]] += 1
        for c in range(rows.shape[1]):
            value = rows[i, c]
            if value == value:
                table[COUNT, c] += 1
                gap = value - table[MEAN, c]
                table[MEAN, c] += gap / table[COUNT, c]
                table[SQUARES, c] += gap * (value - table[MEAN, c])


@per_value
def _add_moments(moments: Floats, places: Array, parts: Floats) -> None:
    for i in range(len(parts)):
        merge_into(moments[places[i]], parts[i])
