"""Measuring a table's rows a chunk at a time: as a whole, by key, by step, and by both."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from bn_core.arrays import Array
from bn_core.errors import InvalidInput
from bn_core.profile.groups import ANY, Groups, Room

Split = Literal["whole", "keys", "steps", "steps and keys"]
Splits = Mapping[Split, Groups]  # a table without its rows

WHOLE_ROOM = Room(1 << 16)  # the quantiles are then within 0.005 in rank
GROUP_ROOM = Room(2048)  # as many as the server samples of a live step
MOST_KEYS = 9_999  # with the table's own layer, as many as one update takes

_MOST_CELLS = 1 << 22  # steps × keys × columns of a history
_VALUES_AT_ONCE = 1 << 19  # grouping needs about ten copies of these
_FEWEST_VALUES = 1 << 16  # a smaller merge would be all overhead
_VALUES_A_CHUNK = 1 << 8  # what a measured chunk's Python objects weigh


class Keys(NamedTuple):
    """Each row's key."""

    labels: Sequence[str]  # distinct
    codes: Array  # for each row a place in `labels`, or ANY for a row without a key

    @classmethod
    def of(cls, texts: Iterable[str | None], codes: Array | None = None) -> "Keys":
        """Return the keys, given each row's text, or texts that may repeat and each row's place among them."""
        labels: dict[str, int] = {}
        places = np.array([ANY if text is None else labels.setdefault(text, len(labels)) for text in texts], np.intp)
        return cls(list(labels), places if codes is None else places[codes])


class Accumulator:
    """Takes rows in any order, in memory that grows with their steps and keys but not with their number."""

    def __init__(self, whole: Room | None = WHOLE_ROOM, group: Room = GROUP_ROOM, seed: int | None = None) -> None:
        """Without room for the `whole`, only the groups are measured."""
        self._whole, self._group = whole, group
        self._random = np.random.default_rng(seed)
        self._chunks: dict[Split, list[Groups]] = {}  # the first has all that has been merged
        self._waiting = Counter[Split]()  # the values in the others
        self._ceiling = 1.0  # no higher lot can still enter the whole table's sample

    def add(self, values: Array, starts: Array | None = None, keys: Keys | None = None) -> None:
        """Add rows [n, C], perhaps with the start of each row's step, and its key."""
        size = max(_VALUES_AT_ONCE // max(values.shape[1], 1), 1)
        for rows in (slice(first, first + size) for first in range(0, max(len(values), 1), size)):
            own_keys = keys and Keys(keys.labels, keys.codes[rows])
            self.absorb(self.measure(values[rows], None if starts is None else starts[rows], own_keys))
            if self._whole:
                self._check_size()

    def measure(self, values: Array, starts: Array | None = None, keys: Keys | None = None) -> Splits:
        """Do the work of `add` that changes nothing, so threads may do it at once. The result is for `absorb` alone."""
        splits: dict[Split, Groups] = {}
        if self._whole:
            splits["whole"] = Groups.whole(values, self._random, self._whole, self._ceiling)
        if not len(values) or (starts is None and keys is None):
            return splits
        lots, room = self._random.random(len(values)), self._group
        if starts is not None:
            splits["steps"] = Groups.of(values, lots, room, starts, np.full(len(values), ANY), ())
        if keys and keys.codes.max() > ANY:
            keyed = slice(None) if keys.codes.min() > ANY else keys.codes > ANY
            values, lots, codes = values[keyed], lots[keyed], keys.codes[keyed]
            splits["keys"] = Groups.of(values, lots, room, np.full(len(values), ANY), codes, keys.labels)
            if starts is not None:
                splits["steps and keys"] = Groups.of(values, lots, room, starts[keyed], codes, keys.labels)
        return splits

    def absorb(self, splits: Splits) -> None:
        """Add measured rows. They wait until they outweigh what has been merged, so a row is seldom copied."""
        for split, groups in splits.items():
            self._chunks.setdefault(split, []).append(groups)
            self._waiting[split] += groups.size + _VALUES_A_CHUNK
            if self._waiting[split] > max(self._chunks[split][0].size, _FEWEST_VALUES):
                self._merge(split)

    def _check_size(self) -> None:
        """Refuse a table that is already too large to be fitted. Chunks that still wait do not count yet."""
        counts = {split: len(chunks[0].rows) for split, chunks in self._chunks.items()}
        if counts.get("keys", 0) > MOST_KEYS:
            raise InvalidInput("invalid_value", f"there are over {MOST_KEYS:,} keys, which is the limit of one update")
        channels = self._chunks["whole"][0].moments.shape[2]
        check_history(counts.get("steps", 0) + counts.get("steps and keys", 0), channels)

    def finished(self) -> Splits:
        return {split: self._merge(split) for split in self._chunks}

    def checked(self) -> Splits:
        """Return the table, unless it is too large to be fitted."""
        splits = self.finished()
        self._check_size()
        return splits

    def _merge(self, split: Split) -> Groups:
        groups = Groups.merged(self._chunks[split])
        self._chunks[split], self._waiting[split] = [groups], 0
        if split == "whole" and groups.sampled[0] == groups.room.rows:
            self._ceiling = groups.lots.max(initial=0)
        return groups


def check_history(groups: int, channels: int) -> None:
    if groups * channels > _MOST_CELLS:
        raise InvalidInput(
            "invalid_value",
            f"steps × keys × columns is over {_MOST_CELLS:,}, which is the limit of a history; "
            "take a longer step, fewer columns or a shorter time",
        )
