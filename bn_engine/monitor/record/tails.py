"""The part of a profile that tells wild values from tame ones, for drift.

A value is *wild* if it lies beyond the fence around the yardstick of its time. Wild values are only counted, because
one of 1e100 could never be subtracted from a sum again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from bn_core.arrays import Array, Flags, Floats
from bn_core.profile.moments import COUNT, MEAN, SQUARES, Missing, Moments, merged_tables
from bn_core.profile.part import Part
from bn_core.profile.profile import Profile
from bn_engine import backends
from bn_engine.backends.fused import FusedOperand
from bn_engine.jit import per_channel, pool, pool_into
from bn_engine.layers.baseline import FENCE
from bn_engine.tuning import TUNING

# The rows of the table. FOURTHS is the tame values' Σ(x - yardstick's mean)⁴.
FOURTHS, TAME_MEAN, TAME_SQUARES, BELOW, ABOVE, FAR = range(6)

_MISSING, _TAILS = 3, 4  # where those parts start in a table of totals, after the moments
_FARTHEST = 1e150  # a mean is kept within this, so that its square stays finite
_SUM, _SUM_SQUARES, _SUM_FOURTHS, _BELOW, _ABOVE, _FAR = backends.SURVEY


@dataclass(slots=True, eq=False)
class Tails(Part):
    name: ClassVar = "tails"

    table: Floats  # [6, C]

    @classmethod
    def merged(cls, profiles: Sequence[Profile]) -> "Tails | None":
        tables = [(each.moments.count, own.table) for each in profiles if (own := each.get(cls))]
        if not tables:
            return None
        tame = merged_tables((count - x[BELOW] - x[ABOVE], x[TAME_MEAN], x[TAME_SQUARES]) for count, x in tables)
        with np.errstate(all="ignore"):
            table = reduce(np.add, (own for _, own in tables)).copy()
        table[TAME_MEAN], table[TAME_SQUARES] = tame[MEAN], tame[SQUARES]
        return cls(table)


class Totals:
    """The moments, missing values and tails of some batches. Requests add to them in place."""

    __slots__ = ("rows", "table")

    def __init__(self, channels: int) -> None:
        self.rows = 0
        self.table = np.zeros((10, channels))

    def add(self, moments: Moments, survey: Floats, yardstick: Floats, cells: int, rows: int) -> None:
        """Count a batch of so many rows. Each channel has `cells` places in it, of which some may be missing."""
        _add(self.table, moments.table, survey, yardstick, cells)
        self.rows += rows

    def add_values(self, grid: Array, yardstick: Floats) -> None:
        """Count the values of [before, channels, after], whose rows the caller counts."""
        operand = FusedOperand(grid)
        self.add(operand.moments(True), operand.survey(yardstick), yardstick, grid.size // grid.shape[1], 0)

    def absorb(self, other: "Totals") -> None:
        _absorb(self.table, other.table)
        self.rows += other.rows

    def profile(self) -> Profile:
        table = self.table.copy()
        return Profile.of(self.rows, Moments(table[:_MISSING]), Missing(table[_MISSING]), Tails(table[_TAILS:]))


@np.errstate(all="ignore")
def with_tails(profile: Profile, yardstick: Floats) -> Profile:
    """Return the profile of some shards with its tails. Their points, if there are enough, stand in for the values."""
    moments, quantiles = profile.moments, profile.quantiles
    gap_squared, var = (moments.mean - yardstick[0]) ** 2, moments.var
    survey, totals = np.zeros((len(backends.SURVEY), moments.channels)), Totals(moments.channels)
    fourth = TUNING.values.assumed_kurtosis * var**2 + 6 * var * gap_squared + gap_squared**2
    survey[_SUM_FOURTHS] = moments.count * fourth
    totals.add(moments, survey, yardstick, 0, 0)

    def stand_in(points: Floats, channels: Flags) -> None:
        of_points = Totals(len(points))
        of_points.add_values(points[np.newaxis], yardstick)
        tails = of_points.table[_TAILS:]
        tails[[FOURTHS, TAME_SQUARES, BELOW, ABOVE, FAR]] *= moments.count / points.shape[1]
        np.copyto(totals.table[_TAILS:], tails, where=channels)

    sigma = np.sqrt(var)
    reaches_fence = np.sqrt(gap_squared) + sigma > FENCE * yardstick[1]
    if reaches_fence.any():  # taken as tame, one such value would drown all the others in its noise
        stand_in(np.column_stack([moments.mean - sigma, moments.mean + sigma]), reaches_fence)
    if quantiles and quantiles.size >= min(TUNING.values.points_that_show_tails, moments.count.max()):
        stand_in(quantiles.points, profile.has_quantiles)
    return profile.having(Moments(totals.table[:_MISSING]), Tails(totals.table[_TAILS:]))


@per_channel
def _add(table: Floats, moments: Floats, survey: Floats, yardstick: Floats, cells: int) -> None:
    batch = np.empty_like(table)
    tails = batch[_TAILS:]
    for c in range(table.shape[1]):
        count, mean, squares = moments[COUNT, c], moments[MEAN, c], moments[SQUARES, c]
        # Overflow would turn to NaN in the merge, and blind the channel for the whole window.
        if not abs(mean) <= _FARTHEST:
            mean = -_FARTHEST if mean < 0 else _FARTHEST
        if np.isnan(squares):
            squares = np.inf
        batch[COUNT, c], batch[MEAN, c], batch[SQUARES, c], batch[_MISSING, c] = count, mean, squares, cells - count
        tails[BELOW, c], tails[ABOVE, c], tails[FAR, c] = survey[_BELOW, c], survey[_ABOVE, c], survey[_FAR, c]
        wild = survey[_BELOW, c] + survey[_ABOVE, c]
        if wild > 0:
            offset = survey[_SUM, c] / max(count - wild, 1.0)
            mean, squares = yardstick[0, c] + offset, max(survey[_SUM_SQUARES, c] - survey[_SUM, c] * offset, 0.0)
        tails[TAME_MEAN, c], tails[TAME_SQUARES, c], tails[FOURTHS, c] = mean, squares, survey[_SUM_FOURTHS, c]
    _absorb(table, batch)


@per_channel
def _absorb(total: Floats, part: Floats) -> None:
    """`Profile.merged` for two totals, in place. It is compiled because every large request needs it."""
    tails, added = total[_TAILS:], part[_TAILS:]
    for c in range(total.shape[1]):
        _, tails[TAME_MEAN, c], tails[TAME_SQUARES, c] = pool(
            (total[COUNT, c] - tails[BELOW, c] - tails[ABOVE, c], tails[TAME_MEAN, c], tails[TAME_SQUARES, c]),
            (part[COUNT, c] - added[BELOW, c] - added[ABOVE, c], added[TAME_MEAN, c], added[TAME_SQUARES, c]),
        )
    pool_into(total, part)
    for row in (_MISSING, _TAILS + FOURTHS, _TAILS + BELOW, _TAILS + ABOVE, _TAILS + FAR):
        for c in range(total.shape[1]):
            total[row, c] += part[row, c]
