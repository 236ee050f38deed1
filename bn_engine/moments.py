"""Per-channel moments: the small, mergeable value behind training, shards, exact averaging and drift."""

import math
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from bn_engine.arrays import Floats
from bn_engine.jit import per_channel

COUNT, MEAN, SQUARES = range(3)


class Moments:
    """Count, mean and sum of squared deviations of each channel, as the rows of one [3, C] table.

    Deviations are kept, not raw squares: E[x²] - E[x]² cancels to noise once the mean dwarfs the spread.
    """

    __slots__ = ("table",)

    def __init__(self, table: Floats) -> None:
        self.table = table

    @classmethod
    def empty(cls, channels: int) -> Self:
        return cls(np.zeros((3, channels)))

    @classmethod
    def of(cls, count: ArrayLike, mean: ArrayLike, var: ArrayLike) -> Self:
        """From a count (one, or one a channel), a mean and a biased variance."""
        table = np.array(np.broadcast_arrays(count, mean, var), dtype=np.float64)
        with np.errstate(over="ignore"):
            table[SQUARES] *= table[COUNT]
        return cls(table)

    @classmethod
    def merged(cls, parts: Iterable["Moments"], channels: int) -> Self:
        """The moments of all the parts' values together."""
        total = cls.empty(channels)
        for part in parts:
            total.absorb(part)
        return total

    def absorb(self, other: "Moments") -> None:
        """Merge `other` into this accumulator, in place."""
        if other.table.shape != self.table.shape:
            raise ValueError(f"cannot merge {other.channels} channels into {self.channels}")
        merge_into(self.table, other.table)

    @property
    def channels(self) -> int:
        return int(self.table.shape[1])

    @property
    def count(self) -> Floats:
        return self.table[COUNT, :]

    @property
    def mean(self) -> Floats:
        return self.table[MEAN, :]

    @property
    def var(self) -> Floats:
        """The biased variance; 0 for a channel without values."""
        return self.table[SQUARES, :] / np.maximum(self.count, 1.0)

    def is_finite(self) -> bool:
        return all_finite(self.table)


@per_channel
def merge_into(total: Floats, part: Floats) -> None:
    for c in range(total.shape[1]):
        total[MEAN, c], total[SQUARES, c] = pooled(
            (total[COUNT, c], total[MEAN, c], total[SQUARES, c]), (part[COUNT, c], part[MEAN, c], part[SQUARES, c])
        )
        total[COUNT, c] += part[COUNT, c]


@per_channel
def pooled(first: tuple[float, float, float], second: tuple[float, float, float]) -> tuple[float, float]:
    """The mean and squares of two sets of values together, by Chan, Golub and LeVeque's update."""
    (before, mean, squares), (added, other_mean, other_squares) = first, second
    if not added > 0:
        return mean, squares
    share, gap = added / (before + added), other_mean - mean
    return mean + gap * share, squares + (other_squares + gap * before * share * gap)


@per_channel
def all_finite(table: Floats) -> bool:
    finite = True
    for value in table.ravel():
        finite &= math.isfinite(value)
    return finite
