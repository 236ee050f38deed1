"""Traffic as seen from one reference: sums in its σ, and ranks among its points. Both simply add up."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.baseline import FENCE, Baseline, Profile
from bn_engine.jit import per_channel, per_value
from bn_engine.moments import COUNT, MEAN, SQUARES, Moments
from bn_engine.monitor.traffic import ABOVE, ASSUMED_KURTOSIS, BELOW, FAR, TAILS, TAME_MEAN, TAME_SQUARES, Traffic
from bn_engine.summary import Summary

_MOST_LEFT_OUT = 3  # wild values on each side
_LARGEST_SHIFT = 1e30  # in σ, so that a fourth power stays finite


class Reference:
    """What traffic is held against: the statistics that serve it, and a baseline if there is one."""

    def __init__(self, statistics: Floats, eps: Floats, threshold: float, baseline: Baseline | None) -> None:
        self.statistics = statistics  # the mean and the divisor, [2, C]
        self.eps, self.threshold, self.baseline = eps, threshold, baseline
        self.yardstick = baseline.yardstick if baseline else statistics
        self.channels: int = statistics.shape[1]  # of one layer, which is as a whole to raise few false alarms

    @property
    def layout(self) -> Hashable:
        """References that agree on this can stand side by side."""
        summary = self.baseline and self.baseline.profile.summary
        return self.channels, self.threshold, self.baseline and self.baseline.eps, summary and summary.points.shape

    @classmethod
    def side_by_side(cls, parts: Sequence["Reference"]) -> "Reference":
        first, baseline = parts[0], None
        if baselines := [part.baseline for part in parts if part.baseline]:
            samples, moments, missing, summaries = zip(*(each.profile for each in baselines), strict=True)
            profile = Profile(
                np.repeat(np.array(samples, float), first.channels),  # type: ignore[arg-type]
                Moments(np.hstack([each.table for each in moments])),
                np.hstack(missing),
                summaries[0] and Summary(*map(np.concatenate, zip(*summaries, strict=True))),
            )
            baseline = Baseline(0, profile, np.hstack([each.statistics for each in baselines]), baselines[0].eps)
        statistics, eps = (
            np.concatenate(x, axis=-1) for x in zip(*((p.statistics, p.eps) for p in parts), strict=True)
        )
        joined = cls(statistics, eps, first.threshold, baseline)
        joined.channels = first.channels
        return joined

    def serving(self, running: Floats) -> "Reference":
        """The same, but for a running mean and variance of another time."""
        sigma = np.sqrt(running[1] + self.eps)
        return Reference(np.array([running[0], np.where(sigma > 0, sigma, 1)]), self.eps, self.threshold, self.baseline)

    @cached_property
    @np.errstate(over="ignore")
    def bounds(self) -> Floats | None:
        """Around each of the baseline's points, the values that count as equal to it, [2, C, k].

        A price of 0.1 that was fitted in float64 must still be the same price when it is served in float32.
        """
        if not (self.baseline and (summary := self.baseline.profile.summary)):
            return None
        points, sigma = summary.points, self.yardstick[1]
        extent = points[:, -1] - points[:, 0]
        slack = np.minimum(np.abs(points) / 256, np.where(extent > 0, np.minimum(sigma, extent) / 100, sigma)[:, None])
        slack += 1e-5 * sigma[:, None]  # a 0 that has been through arithmetic
        return np.array([points - slack, points + slack])

    def channel(self, index: int) -> "Reference":
        one, baseline = slice(index, index + 1), self.baseline
        if baseline:
            samples, moments, missing, summary = baseline.profile
            summary = summary and Summary(*(field[one] for field in summary))
            profile = Profile(samples, Moments(moments.table[:, one]), missing[one], summary)
            baseline = Baseline(baseline.taken_at, profile, baseline.statistics[:, one], baseline.eps)
        return Reference(self.statistics[:, one].copy(), self.eps[one], self.threshold, baseline)


class Tamed(NamedTuple):
    """In the reference's σ, with the first few wild values left out and the others moved in to the fence."""

    count: Floats  # type: ignore[assignment]
    shift: Floats
    var: Floats
    fourth: Floats  # the mean fourth power about the reference's mean
    wild: Floats
    far: Floats


class Evidence:
    def __init__(self, reference: Reference, traffic: Iterable[Traffic] = ()) -> None:
        channels, bounds = reference.yardstick.shape[1], reference.bounds
        self.reference, self.traffic = reference, Traffic.empty(channels)
        self._sums = np.zeros((6, channels))  # Σz, Σz² and Σz⁴ of the tame values; the wild ones: below, above and far
        self._ranks: Floats = np.zeros((2, 0, 0) if bounds is None else bounds.shape)  # the weight under each bound
        self._summarized = np.zeros((2, channels))  # the weight behind the ranks, and Σ weight²·noise
        for stretch in traffic:
            self.add(stretch)

    @classmethod
    def side_by_side(cls, parts: Sequence["Evidence"]) -> "Evidence":
        """As one wide layer, with a number of rows for each channel. The rules then cost one pass for them all."""
        joined = cls.__new__(cls)
        joined.reference = Reference.side_by_side([part.reference for part in parts])
        samples = np.repeat([float(part.traffic.samples) for part in parts], joined.reference.channels)
        joined.traffic = Traffic(np.concatenate([part.traffic.table for part in parts], axis=1), samples)  # type: ignore[arg-type]
        joined._sums = np.concatenate([part._sums for part in parts], axis=1)
        joined._summarized = np.concatenate([part._summarized for part in parts], axis=1)
        joined._ranks = np.concatenate([part._ranks for part in parts], axis=1)
        return joined

    def add(self, traffic: Traffic) -> None:
        self.traffic.absorb(traffic)
        _add_sums(self._sums, traffic.table, self.reference.yardstick)
        self.add_summary(traffic.summary)

    def add_summary(self, summary: Summary | None) -> None:
        if summary and (bounds := self.reference.bounds) is not None:
            _add_ranks(self._ranks, bounds, summary.points, summary.weight)
            self._summarized += summary.weight, summary.weight**2 * summary.noise

    def absorb(self, other: "Evidence") -> None:
        self.traffic.absorb(other.traffic)
        self._sums += other._sums
        self._summarized += other._summarized
        self._ranks += other._ranks

    def tamed(self) -> Tamed:
        (first, second, fourth), sides, far = self._sums[:3], self._sums[3:5], self._sums[5]
        count = self.traffic.moments.count
        below, above = np.maximum(sides - np.minimum(1 + count // 10, _MOST_LEFT_OUT), 0)
        wild, kept = sides[0] + sides[1], below + above
        count = np.where(count - wild + kept > 0.5, count - wild + kept, np.nan)
        shift = (first + (above - below) * FENCE) / count
        var = np.maximum((second + kept * FENCE**2) / count - shift**2, 0)
        return Tamed(count, shift, var, (fourth + kept * FENCE**4) / count, wild, np.maximum(far - _MOST_LEFT_OUT, 0))

    def distance(self) -> tuple[Floats, Floats]:
        """Kuiper's distance from the baseline, or NaN, and the size of its sampling error.

        It adds the largest gaps between the two distribution functions upwards and downwards. So it sees a new spike
        or another spread, of which Kolmogorov and Smirnov's one gap sees half.
        """
        baseline, (weight, noise) = self.reference.baseline, self._summarized
        if baseline is None or baseline.profile.summary is None:
            return np.full_like(weight, np.nan), np.full_like(weight, np.nan)
        known = baseline.profile.summarized & (2 * weight > self.traffic.moments.count)
        weight, k = np.where(known & (weight > 0), weight, np.nan), self._ranks.shape[2]
        gaps = self._ranks / weight[:, None] - np.arange(k) / k
        distance = np.maximum(gaps[0].max(axis=1), 0) + np.maximum(1 / k - gaps[1].min(axis=1), 0)
        return np.minimum(distance, 1), np.sqrt(noise / weight**2 + baseline.profile.summary.noise)


@per_channel
def _add_sums(sums: Floats, traffic: Floats, yardstick: Floats) -> None:
    for c in range(sums.shape[1]):
        center, sigma, count = yardstick[0, c], yardstick[1, c], traffic[COUNT, c]
        below, above, far = traffic[BELOW, c], traffic[ABOVE, c], traffic[FAR, c]
        tame = max(count - below - above, 0.0)
        first, second = _about(tame, traffic[TAME_MEAN, c] - center, traffic[TAME_SQUARES, c], sigma)
        fourth = min(traffic[TAILS, c] / sigma**2 / sigma**2, second * second)
        whole_first, whole_second = _about(count, traffic[MEAN, c] - center, traffic[SQUARES, c], sigma)
        if whole_second < 0.999 * (second + (below + above) * FENCE**2):
            # Wild by the yardstick of their time, such as an unfitted layer's, but not by this one.
            first, second, below, above, far = whole_first, whole_second, 0.0, 0.0, 0.0
            fourth = ASSUMED_KURTOSIS * second * second / count
        for row, value in enumerate((first, second, fourth if fourth >= 0 else second * second, below, above, far)):
            sums[row, c] += value


@per_channel
def _about(count: float, gap: float, squares: float, sigma: float) -> tuple[float, float]:
    """Σz and Σz² of values whose mean lies `gap` from the centre."""
    shift = min(max(gap / sigma, -_LARGEST_SHIFT), _LARGEST_SHIFT)
    return count * shift, count * shift * shift + min(squares / sigma / sigma, count * _LARGEST_SHIFT**2)


@per_value
def _add_ranks(ranks: Floats, bounds: Floats, points: Floats, weight: Floats) -> None:
    k = points.shape[1]
    for c in range(len(points)):
        under, up_to, each = 0, 0, weight[c] / k
        for j in range(ranks.shape[2]):
            while under < k and points[c, under] < bounds[0, c, j]:
                under += 1
            while up_to < k and points[c, up_to] <= bounds[1, c, j]:
                up_to += 1
            ranks[0, c, j] += under * each
            ranks[1, c, j] += up_to * each
