"""What a stretch of inference traffic looked like."""

from typing import Self

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.jit import per_channel
from bn_engine.layer import CURRENT, Pin
from bn_engine.moments import MEAN, SQUARES, Moments, merge_into
from bn_engine.state import MAX_COUNT

TAILS = 3  # the row after the moments' three
_FARTHEST = 1e150


class Traffic:
    """A mergeable accumulator: moments, and Σ(x - served mean)⁴, as one [4, C] table."""

    __slots__ = ("pin", "samples", "served_at", "table")

    def __init__(self, table: Floats, samples: float = 0, pin: Pin = CURRENT, served_at: float = 0) -> None:
        self.table = table
        self.samples = samples  # rows, not values: an image's pixels are not independent
        self.pin = pin  # of the latest request
        self.served_at = served_at

    @classmethod
    def empty(cls, channels: int) -> Self:
        return cls(np.zeros((4, channels)))

    @property
    def rows(self) -> int:
        return int(min(self.samples, MAX_COUNT))

    @property
    def moments(self) -> Moments:
        return Moments(self.table[:TAILS])

    @property
    def tails(self) -> Floats:
        return self.table[TAILS, :]

    def add(self, moments: Floats, tails: Floats, samples: float, pin: Pin, served_at: float) -> None:
        _add(self.table, moments, tails)
        self.samples += samples
        if served_at >= self.served_at:
            self.pin, self.served_at = pin, served_at

    def absorb(self, other: "Traffic") -> None:
        self.add(other.table[:TAILS], other.tails, other.samples, other.pin, other.served_at)


@per_channel
def _add(table: Floats, moments: Floats, tails: Floats) -> None:
    bounded = moments.copy()
    for c in range(table.shape[1]):
        # Overflow would turn to NaN in the merge, and blind the channel for the whole window.
        if not abs(bounded[MEAN, c]) <= _FARTHEST:
            bounded[MEAN, c] = -_FARTHEST if bounded[MEAN, c] < 0 else _FARTHEST
        if np.isnan(bounded[SQUARES, c]):
            bounded[SQUARES, c] = np.inf
        table[TAILS, c] += tails[c]
    merge_into(table, bounded)
