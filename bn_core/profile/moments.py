"""Each channel's count, mean and sum of squared deviations, and the count of its missing values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from bn_core.arrays import Array, Floats
from bn_core.profile.part import Part
from bn_core.tiles import tiles

if TYPE_CHECKING:
    from bn_core.profile.profile import Profile

COUNT, MEAN, SQUARES = range(3)


@dataclass(slots=True, eq=False)
class Moments(Part):
    """Each channel's count, mean and sum of squared deviations.

    Deviations are kept, not raw squares: E[x²] - E[x]² cancels to noise once the mean dwarfs the spread.
    Attributes:
        table: Those three as the rows of a [3, C] array. `count`, `mean`, `var` and `channels` read it.
    >>> Moments(np.array([[4.0], [2.0], [12.0]])).var
    array([3.])
    """

    name: ClassVar = "moments"

    table: Floats

    @classmethod
    def of(cls, count: ArrayLike, mean: ArrayLike, var: ArrayLike) -> "Moments":
        """Make moments from a variance.

        Args:
            count: The number of values: one number, or one for each channel.
            mean, var: Each channel's mean and biased variance.
        >>> Moments.of(4, [2.0], [3.0]).table.tolist()
        [[4.0], [2.0], [12.0]]
        """
        table = np.array(np.broadcast_arrays(count, mean, var), dtype=np.float64)
        with np.errstate(over="ignore"):
            table[SQUARES] *= table[COUNT]
        return cls(table)

    @classmethod
    def merged(cls, profiles: Sequence["Profile"]) -> "Moments":
        return cls(merged_tables(profile.moments.table for profile in profiles))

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


@dataclass(slots=True, eq=False)
class Missing(Part):
    name: ClassVar = "missing"

    count: Floats  # [C]

    @classmethod
    def merged(cls, profiles: Sequence["Profile"]) -> "Missing":
        return cls(reduce(np.add, (profile.missing for profile in profiles)))


def pooled(first: tuple[Any, Any, Any], second: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """Return the count, mean and squares of two sets of values together, by Chan, Golub and LeVeque's formula.

    This is the only merge of moments. It takes numbers, arrays or tensors, and the engine compiles it for its loops.
    """
    (count, mean, squares), (added, other_mean, other_squares) = first, second
    total = count + added
    share, gap = added / (total + (total == 0)), other_mean - mean
    return total, mean + gap * share, squares + (other_squares + gap * count * share * gap)


@np.errstate(all="ignore")
def merged_tables(tables: Iterable[Any]) -> Floats:
    """Return the [3, ...] table of moments for all these tables' values."""
    return np.array(reduce(pooled, tables), np.float64)


@np.errstate(all="ignore")
def moments_of_rows(values: Array) -> Floats:
    """Return [3, C] for rows [n, C], in which NaN is a missing value."""
    by_first_row: dict[int, Floats] = {}
    for tile in tiles(values):
        if tile.rows.start not in by_first_row:
            by_first_row[tile.rows.start] = np.empty((3, tile.abreast, values.shape[1]))
        by_first_row[tile.rows.start][:, :, tile.columns] = _of_tile(tile.of(values)).reshape(3, tile.abreast, -1)
    parts = np.concatenate([np.zeros((3, 0 if len(values) else 1, values.shape[1])), *by_first_row.values()], axis=1)
    while half := parts.shape[1] // 2:
        pairs = merged_tables([parts[:, :half], parts[:, half : 2 * half]])
        parts = np.concatenate([pairs, parts[:, 2 * half :]], axis=1)
    return parts[:, 0]


@np.errstate(all="ignore")
def moments_of_runs(values: Floats, sizes: Array) -> Floats:
    """Return [G, 3, C] for rows [n, C] that lie in G runs of these sizes."""
    firsts, missing = sizes.cumsum() - sizes, np.isnan(values)
    count = sizes[:, np.newaxis] - np.add.reduceat(missing, firsts, dtype=np.float64)
    rough = np.add.reduceat(np.where(missing, 0, values / np.repeat(count, sizes, axis=0)), firsts)
    gaps = np.where(missing, 0, values - np.repeat(rough, sizes, axis=0))
    return _corrected(count, rough, np.add.reduceat(gaps, firsts), np.add.reduceat(gaps * gaps, firsts))


def _of_tile(rows: Array) -> Floats:
    """Measure from each column's first value, which is near enough to its mean."""
    origin = rows[0].astype(np.float64)
    unknown = np.flatnonzero(np.isnan(origin))
    if len(unknown):
        origin[unknown] = np.nan_to_num(np.fmax.reduce(rows[:, unknown], axis=0), posinf=np.inf, neginf=-np.inf)
    gaps = rows - origin
    count = np.full(len(origin), float(len(rows)))
    flat = gaps.ravel("K")  # the same memory, by row or by column
    missing = np.flatnonzero(np.isnan(flat))
    if len(missing):
        flat[missing] = 0
        columns = missing % len(origin) if gaps.flags.c_contiguous else missing // len(rows)
        count -= np.bincount(columns, minlength=len(origin))
    return _corrected(count, origin, np.einsum("nc->c", gaps), np.einsum("nc,nc->c", gaps, gaps))


def _corrected(count: Floats, rough: Floats, gaps: Floats, squares: Floats) -> Floats:
    """Return the moments, given a rough mean, and the sums of the values' gaps to it and of those gaps' squares."""
    offset = gaps / np.maximum(count, 1)
    return np.stack([count, rough + offset, np.maximum(squares - count * offset * offset, 0)], axis=-2)
