"""Measuring a table's rows, a chunk at a time: as a whole, by key, by step, and by both."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from bn_client.arrays import Array
from bn_client.errors import InvalidInput
from bn_client.summaries.groups import ANY, Pile, RowGroups, affordable

Split = Literal["whole", "keys", "steps", "steps and keys"]
Measured = Mapping[Split, RowGroups]

MOST_KEYS = 9_999  # with the table's own layer, as many as one update takes
_MOST_CELLS = 1 << 22  # steps × keys × columns, which is the most history that the server takes


class Keys(NamedTuple):
    labels: Sequence[str]  # distinct
    codes: Array  # for each row a place in `labels`, or ANY for a row without a key

    @classmethod
    def of(cls, texts: Sequence[str | None], codes: Array | None = None) -> "Keys":
        """From each row's key, or from texts that may repeat and each row's place among them."""
        labels: dict[str, int] = {}
        places = np.array([ANY if text is None else labels.setdefault(text, len(labels)) for text in texts], np.intp)
        return cls(list(labels), places if codes is None else places[codes])

    def of_rows(self, rows: slice) -> "Keys":
        return Keys(self.labels, self.codes[rows])


class Rooms(NamedTuple):
    """How many rows are sampled."""

    whole: int = 1 << 16  # the quantiles are then within 0.005 in rank
    group: int = 2048  # as many as the server samples of a live step

    @classmethod
    def for_width(cls, channels: int) -> "Rooms":
        """For a table whose channels are measured a few at a time, within the memory that they share."""
        return cls(affordable(np.array([cls().whole]), cls().whole, channels))


class Measuring:
    """Takes rows in any order, in memory that grows with their steps and keys but not with their number."""

    def __init__(self, rooms: Rooms | None = None, seed: int | None = None) -> None:
        self._rooms = rooms or Rooms()
        self._random = np.random.default_rng(seed)
        self._piles: defaultdict[Split, Pile] = defaultdict(Pile)

    def add(self, values: Array, starts: Array | None = None, keys: Keys | None = None) -> None:
        """Add rows [n, C], perhaps with the start of each one's step, and its key."""
        self.absorb(self.measure(values, starts, keys))
        check_size({split: pile.fewest_groups for split, pile in self._piles.items()}, values.shape[1])

    def measure(self, values: Array, starts: Array | None = None, keys: Keys | None = None) -> Measured:
        """Do the work of `add` that changes nothing, so threads may do it at once. Its result is for `absorb` alone."""
        ceiling = self._piles["whole"].ceiling if self._piles else 1.0
        parts: dict[Split, RowGroups] = {"whole": RowGroups.whole(values, self._random, self._rooms.whole, ceiling)}
        if not len(values) or (starts is None and keys is None):
            return parts
        lots, room = self._random.random(len(values)), self._rooms.group
        if starts is not None:
            parts["steps"] = RowGroups.of(values, lots, room, starts, np.full(len(values), ANY), ())
        if keys and keys.labels:
            keyed = slice(None) if keys.codes.min() > ANY else keys.codes > ANY
            values, lots, codes = values[keyed], lots[keyed], keys.codes[keyed]
            parts["keys"] = RowGroups.of(values, lots, room, np.full(len(values), ANY), codes, keys.labels)
            if starts is not None:
                parts["steps and keys"] = RowGroups.of(values, lots, room, starts[keyed], codes, keys.labels)
        return parts

    def absorb(self, parts: Measured) -> None:
        for split, part in parts.items():
            self._piles[split].add(part)

    def finished(self) -> Measured:
        return {split: pile.merged() for split, pile in self._piles.items()}


def merged(tables: Iterable[Measured]) -> Measured:
    """Return what is known of these tables together. They have the same columns."""
    by_split: defaultdict[Split, list[RowGroups]] = defaultdict(list)
    for table in tables:
        for split, groups in table.items():
            by_split[split].append(groups)
    return checked({split: RowGroups.merged(parts) for split, parts in by_split.items()})


def checked(table: Measured) -> Measured:
    check_size({split: len(groups.rows) for split, groups in table.items()}, table["whole"].moments.shape[2])
    return table


def with_columns(table: Measured, places: Sequence[int | None]) -> Measured:
    return {split: groups.with_columns(places) for split, groups in table.items()}


def check_size(groups: Mapping[Split, int], channels: int) -> None:
    if groups.get("keys", 0) > MOST_KEYS:
        raise InvalidInput("invalid_value", f"there are over {MOST_KEYS:,} keys, which is the limit of one update")
    if (groups.get("steps", 0) + groups.get("steps and keys", 0)) * channels > _MOST_CELLS:
        raise InvalidInput(
            "invalid_value",
            f"steps × keys × columns is over {_MOST_CELLS:,}, which is the limit of a history; "
            "take a longer step, fewer columns or a shorter time",
        )
