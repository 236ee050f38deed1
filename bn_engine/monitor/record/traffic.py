"""What a stretch of inference traffic looked like."""

from typing import NamedTuple, Self

import numpy as np

from bn_engine import backends
from bn_engine.arrays import Array, Floats
from bn_engine.backends.fused import FusedOperand
from bn_engine.baseline import FENCE, Profile
from bn_engine.jit import per_channel
from bn_engine.layer import CURRENT, Pin
from bn_engine.moments import COUNT, MEAN, SQUARES, Moments, pooled
from bn_engine.state import MAX_COUNT
from bn_engine.summary import Summary
from bn_engine.tuning import TUNING

# The rows after the moments' three. Wild values are counted as BELOW or ABOVE, and kept out of the tame sums,
# because one of 1e100 could never be subtracted again. TAILS is the tame values' Σ(x - yardstick's mean)⁴.
TAILS, TAME_MEAN, TAME_SQUARES, MISSING, BELOW, ABOVE, FAR = range(3, 10)
ROWS = 10

_FARTHEST = 1e150  # a mean is kept within this, so that its square stays finite


class Series(NamedTuple):
    """The pin that some traffic asked for, and the source that sent it."""

    pin: Pin = CURRENT
    source: str | None = None


PLAIN = Series()


class Traffic:
    """The sums that describe some traffic. They merge. A summary of its distribution is attached when it is stored."""

    __slots__ = ("samples", "series", "served_at", "summary", "table")

    def __init__(self, table: Floats, samples: float = 0, series: Series = PLAIN, served_at: float = 0) -> None:
        self.table = table
        self.samples = samples  # rows, not values: an image's pixels are not independent
        self.series = series
        self.served_at = served_at
        self.summary: Summary | None = None

    @classmethod
    def empty(cls, channels: int, series: Series = PLAIN) -> Self:
        return cls(np.zeros((ROWS, channels)), series=series)

    @classmethod
    @np.errstate(all="ignore")
    def of_shards(cls, profile: Profile, yardstick: Floats) -> Self:
        """Return the traffic that some shards describe. Their points, if there are enough, stand in for the values."""
        moments, summary = profile.moments, profile.summary
        gap_squared, var = (moments.mean - yardstick[0]) ** 2, moments.var
        traffic = cls.empty(moments.channels)
        survey = np.zeros((len(backends.SURVEY), moments.channels))
        survey[backends.SUM_FOURTHS] = moments.count * (
            TUNING.values.assumed_kurtosis * var**2 + 6 * var * gap_squared + gap_squared**2
        )
        traffic.add(moments, survey, yardstick, 0, profile.samples, 0)
        traffic.table[MISSING], traffic.summary = profile.missing, summary
        sigma = np.sqrt(var)
        reaches_fence = np.sqrt(gap_squared) + sigma > FENCE * yardstick[1]
        if reaches_fence.any():  # taken as tame, one such value would drown all the others in its noise
            two_points = np.column_stack([moments.mean - sigma, moments.mean + sigma])
            traffic._take_tails(two_points, yardstick, reaches_fence)
        if summary and summary.points.shape[1] >= min(TUNING.values.points_that_show_tails, moments.count.max()):
            traffic._take_tails(summary.points, yardstick, profile.summarized)
        return traffic

    def _take_tails(self, points: Floats, yardstick: Floats, channels: Array) -> None:
        """In the chosen channels, let points [C, k] stand in for the values, to tell the wild from the tame."""
        stand_in, operand = self.empty(len(points)), FusedOperand(points[np.newaxis])
        stand_in.add(operand.moments(False), operand.survey(yardstick), yardstick, 0, 0, 0)
        stand_in.table[[TAILS, TAME_SQUARES, BELOW, ABOVE, FAR]] *= self.table[COUNT] / points.shape[1]
        for row in (TAILS, TAME_MEAN, TAME_SQUARES, BELOW, ABOVE, FAR):
            np.copyto(self.table[row], stand_in.table[row], where=channels)

    @property
    def rows(self) -> int:
        return int(min(self.samples, MAX_COUNT))

    @property
    def moments(self) -> Moments:
        return Moments(self.table[:TAILS])

    def add(self, moments: Moments, survey: Floats, yardstick: Floats, cells: int, samples: int, now: float) -> None:
        """Count a batch of `samples` rows. Each channel has `cells` places in it, of which some may be missing."""
        _add(self.table, moments.table, survey, yardstick, cells)
        self.samples += samples
        self.served_at = now

    def absorb(self, other: "Traffic") -> None:
        """Add other traffic to this one, except for its summary."""
        _absorb(self.table, other.table)
        self.samples += other.samples
        self.served_at = max(self.served_at, other.served_at)

    def channel(self, index: int) -> "Traffic":
        one = Traffic(self.table[:, index : index + 1].copy(), self.samples)
        one.summary = self.summary and self.summary.channel(index)
        return one


_SUM, _SUM_SQUARES, _SUM_FOURTHS, _BELOW, _ABOVE, _FAR = backends.SURVEY


@per_channel
def _add(table: Floats, moments: Floats, survey: Floats, yardstick: Floats, cells: int) -> None:
    batch = np.empty_like(table)
    for c in range(table.shape[1]):
        count, mean, squares = moments[COUNT, c], moments[MEAN, c], moments[SQUARES, c]
        # Overflow would turn to NaN in the merge, and blind the channel for the whole window.
        if not abs(mean) <= _FARTHEST:
            mean = -_FARTHEST if mean < 0 else _FARTHEST
        if np.isnan(squares):
            squares = np.inf
        batch[COUNT, c], batch[MEAN, c], batch[SQUARES, c], batch[MISSING, c] = count, mean, squares, cells - count
        batch[BELOW, c], batch[ABOVE, c], batch[FAR, c] = survey[_BELOW, c], survey[_ABOVE, c], survey[_FAR, c]
        wild = survey[_BELOW, c] + survey[_ABOVE, c]
        if wild > 0:
            offset = survey[_SUM, c] / max(count - wild, 1.0)
            mean, squares = yardstick[0, c] + offset, max(survey[_SUM_SQUARES, c] - survey[_SUM, c] * offset, 0.0)
        batch[TAME_MEAN, c], batch[TAME_SQUARES, c], batch[TAILS, c] = mean, squares, survey[_SUM_FOURTHS, c]
    _absorb(table, batch)


@per_channel
def _absorb(total: Floats, part: Floats) -> None:
    for c in range(total.shape[1]):
        before, added = total[COUNT, c], part[COUNT, c]
        total[TAME_MEAN, c], total[TAME_SQUARES, c] = pooled(
            (before - total[BELOW, c] - total[ABOVE, c], total[TAME_MEAN, c], total[TAME_SQUARES, c]),
            (added - part[BELOW, c] - part[ABOVE, c], part[TAME_MEAN, c], part[TAME_SQUARES, c]),
        )
        total[MEAN, c], total[SQUARES, c] = pooled(
            (before, total[MEAN, c], total[SQUARES, c]), (added, part[MEAN, c], part[SQUARES, c])
        )
    for row in (COUNT, TAILS, MISSING, BELOW, ABOVE, FAR):
        for c in range(total.shape[1]):
            total[row, c] += part[row, c]
