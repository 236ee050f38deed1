"""Traffic as seen from one reference: sums in its σ, and ranks among its points. Both simply add up."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bn_core.arrays import Floats
from bn_core.profile.moments import COUNT, MEAN, SQUARES, Moments
from bn_core.profile.profile import Profile
from bn_core.profile.quantiles import Quantiles
from bn_engine.jit import per_channel, pool_into
from bn_engine.layers.baseline import FENCE, Baseline
from bn_engine.layers.state import MAX_COUNT
from bn_engine.monitor.drift.ranks import add_to_tally, empty_tally, kuiper_distance
from bn_engine.monitor.record.tails import ABOVE, BELOW, FAR, FOURTHS, TAME_MEAN, TAME_SQUARES, Tails
from bn_engine.tuning import TUNING

_ASSUMED_KURTOSIS = TUNING.values.assumed_kurtosis
# The rows of the table after the moments. The sums are Σz, Σz² and Σz⁴ of the tame values, and the counts of the wild
# ones: below, above and far.
_MISSING, _SUMS = 3, 4
_ROUNDING = 0.999  # a sum of squares may come out this much too small
_LARGEST_SHIFT = 1e30  # in σ, so that a fourth power stays finite


class Reference:
    """What traffic is held against: the statistics that serve it, and a baseline if there is one."""

    def __init__(self, statistics: Floats, eps: Floats, threshold: float, baseline: Baseline | None) -> None:
        self.statistics = statistics  # the mean and the divisor, [2, C]
        self.eps, self.threshold, self.baseline = eps, threshold, baseline
        self.yardstick = baseline.yardstick if baseline else statistics
        self.quantiles = baseline.profile.quantiles if baseline else None
        # The layer's width. Margins grow with it, to bound false alarms for each layer.
        self.channels: int = statistics.shape[1]

    @property
    def layout(self) -> Hashable:
        """What two references must share to be judged side by side."""
        points = self.quantiles and self.quantiles.points.shape
        return self.channels, self.threshold, self.baseline and self.baseline.eps, points

    @classmethod
    def side_by_side(cls, parts: Sequence["Reference"]) -> "Reference":
        first, baselines = parts[0], [part.baseline for part in parts if part.baseline]
        baseline = Baseline.side_by_side(baselines) if baselines else None
        statistics, eps = (
            np.concatenate(x, axis=-1) for x in zip(*((p.statistics, p.eps) for p in parts), strict=True)
        )
        joined = cls(statistics, eps, first.threshold, baseline)
        joined.channels = first.channels
        return joined

    def serving(self, running: Floats) -> "Reference":
        """Return this reference with the running mean and variance of another time."""
        sigma = np.sqrt(running[1] + self.eps)
        return Reference(np.array([running[0], np.where(sigma > 0, sigma, 1)]), self.eps, self.threshold, self.baseline)

    def channel(self, index: int) -> "Reference":
        one, baseline = slice(index, index + 1), self.baseline and self.baseline.channel(index)
        return Reference(self.statistics[:, one].copy(), self.eps[one], self.threshold, baseline)


class Tamed(NamedTuple):
    """The traffic's moments in the reference's σ. The first few wild values are left out, and the rest moved in."""

    count: Floats  # type: ignore[assignment]
    shift: Floats
    var: Floats
    fourth: Floats  # the mean fourth power about the reference's mean
    wild: Floats
    far: Floats


class Deviations:
    """Some traffic, measured against one reference. The deviations of several stretches add up."""

    def __init__(self, reference: Reference, traffic: Iterable[Profile] = ()) -> None:
        channels = reference.yardstick.shape[1]
        self.reference = reference
        self.samples: Any = 0  # the rows. Side by side, an array with a number for each channel
        self.served_at = 0.0  # when the latest of them came
        self._table = np.zeros((_SUMS + 6, channels))
        self._ranks = empty_tally(reference.quantiles.points) if reference.quantiles else np.zeros(0)
        self._ranked = np.zeros((2, channels))  # the weight behind the ranks, and Σ weight²·noise
        self._parts: Sequence[Deviations] = ()
        for profile in traffic:
            self.add(profile)

    @classmethod
    def side_by_side(cls, parts: Sequence["Deviations"]) -> "Deviations":
        """Join several layers' deviations as those of one wide layer, so that the rules take one pass for them all.

        Nothing can be added to the result.
        """
        joined = cls.__new__(cls)
        joined.reference = Reference.side_by_side([part.reference for part in parts])
        joined.samples = np.repeat([float(part.samples) for part in parts], joined.reference.channels)
        joined._table = np.concatenate([part._table for part in parts], axis=1)
        joined._ranked = np.concatenate([part._ranked for part in parts], axis=1)
        joined._parts = parts  # their ranks are far larger than the rest, so they are not copied
        return joined

    @property
    def rows(self) -> int:
        return int(min(self.samples, MAX_COUNT))

    @property
    def moments(self) -> Moments:
        return Moments(self._table[:_MISSING])

    @property
    def missing(self) -> Floats:
        return self._table[_MISSING, :]

    def add(self, traffic: Profile) -> None:
        self.samples += traffic.rows
        _add(
            self._table,
            traffic.moments.table,
            traffic.missing,
            traffic.parts[Tails.name].table,
            self.reference.yardstick,
        )
        self.add_quantiles(traffic.quantiles)

    def add_quantiles(self, quantiles: Quantiles | None) -> None:
        if quantiles and (normal := self.reference.quantiles):
            add_to_tally(self._ranks, normal.points, self.reference.yardstick[1], quantiles.points, quantiles.weight)
            self._ranked += quantiles.weight, quantiles.weight**2 * quantiles.noise

    def absorb(self, other: "Deviations") -> None:
        self.samples += other.samples
        self.served_at = max(self.served_at, other.served_at)
        pool_into(self._table, other._table)
        self._table[_MISSING:] += other._table[_MISSING:]
        self._ranked += other._ranked
        self._ranks += other._ranks

    def tamed(self) -> Tamed:
        first, second, fourth = self._table[_SUMS : _SUMS + 3]
        sides, far = self._table[_SUMS + 3 : _SUMS + 5], self._table[_SUMS + 5]
        count = self.moments.count
        most_left_out = TUNING.values.wild_left_out
        left_out = np.minimum(1 + count // TUNING.values.rows_for_each_left_out, most_left_out)
        below, above = np.maximum(sides - left_out, 0)
        wild, kept = sides[0] + sides[1], below + above
        count = np.where(count - wild + kept > 0.5, count - wild + kept, np.nan)
        shift = (first + (above - below) * FENCE) / count
        var = np.maximum((second + kept * FENCE**2) / count - shift**2, 0)
        return Tamed(count, shift, var, (fourth + kept * FENCE**4) / count, wild, np.maximum(far - most_left_out, 0))

    def distance(self) -> tuple[Floats, Floats]:
        """Return Kuiper's distance from the baseline and its sampling error. Both are NaN without quantiles."""
        baseline = self.reference.baseline
        weight, noise = self._ranked
        if baseline is None or baseline.profile.quantiles is None:
            return np.full_like(weight, np.nan), np.full_like(weight, np.nan)
        known = baseline.profile.has_quantiles & (2 * weight > self.moments.count)
        weight = np.where(known & (weight > 0), weight, np.nan)
        parts = self._parts or [self]
        weights = weight.reshape(len(parts), -1)
        distances = [kuiper_distance(part._ranks, own) for part, own in zip(parts, weights, strict=True)]
        return np.concatenate(distances), np.sqrt(noise / weight**2 + baseline.profile.quantiles.noise)


@per_channel
def _add(table: Floats, moments: Floats, missing: Floats, tails: Floats, yardstick: Floats) -> None:
    pool_into(table, moments)
    for c in range(table.shape[1]):
        table[_MISSING, c] += missing[c]
        center, sigma, count = yardstick[0, c], yardstick[1, c], moments[COUNT, c]
        below, above, far = tails[BELOW, c], tails[ABOVE, c], tails[FAR, c]
        tame = max(count - below - above, 0.0)
        first, second = _about(tame, tails[TAME_MEAN, c] - center, tails[TAME_SQUARES, c], sigma)
        fourth = min(tails[FOURTHS, c] / sigma**2 / sigma**2, second * second)
        whole_first, whole_second = _about(count, moments[MEAN, c] - center, moments[SQUARES, c], sigma)
        if whole_second < _ROUNDING * (second + (below + above) * FENCE**2):
            # Wild by the yardstick of their time, such as an unfitted layer's, but not by this one.
            first, second, below, above, far = whole_first, whole_second, 0.0, 0.0, 0.0
            fourth = _ASSUMED_KURTOSIS * second * second / count
        for row, value in enumerate((first, second, fourth if fourth >= 0 else second * second, below, above, far)):
            table[_SUMS + row, c] += value


@per_channel
def _about(count: float, gap: float, squares: float, sigma: float) -> tuple[float, float]:
    """Return Σz and Σz² of values whose mean lies `gap` from the centre."""
    shift = min(max(gap / sigma, -_LARGEST_SHIFT), _LARGEST_SHIFT)
    return count * shift, count * shift * shift + min(squares / sigma / sigma, count * _LARGEST_SHIFT**2)
