"""When a channel has drifted. Each rule asks for a change that is both large and beyond chance."""

import math
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.baseline import FAR_FENCE, FENCE, FEWEST_ROWS, POINTS_THAT_SHOW_TAILS, Baseline
from bn_engine.jit import per_value
from bn_engine.monitor.evidence import Evidence
from bn_engine.monitor.traffic import MISSING

_MISSING_CHANGE = 0.05
_DISTANCE_PER_SIGMA = 0.4  # the default threshold of 0.25 σ asks for a distance of 0.1
_WIDENING_MARGIN = 2.5  # standard errors; these come from the traffic's own tails, and so grow with a false lead
_UNSEEN_ROWS = 12  # a baseline misses a tail in which it should have had this many once in 160,000 times
_FEWEST_FLAGS = 30  # that a window must expect, before their absence counts
_MARGIN_WITHOUT_BASELINE = 4.0


class Finding(NamedTuple):
    """For each channel, as multiples of the least change that counts. It has drifted if the first is larger."""

    change: Floats
    margin: Floats


def misfit(values: Floats, statistics: Floats) -> Floats:
    """The score of some values against the statistics that normalize them. Both are a mean and a σ."""
    return np.asarray(np.hypot((values[0] - statistics[0]) / statistics[1], values[1] / statistics[1] - 1))


class _Rules:
    def __init__(self, evidence: Evidence) -> None:
        moments, missing = evidence.traffic.moments, evidence.traffic.table[MISSING]
        self.reference, self.threshold = evidence.reference, evidence.reference.threshold
        self.tamed, self.samples = evidence.tamed(), evidence.traffic.samples
        self.rows = np.minimum(self.tamed.count, self.samples)
        self.missing_rate = missing / (moments.count + missing)
        self.distance, self.rank_noise = evidence.distance()
        self._whole_var = moments.var / self.reference.yardstick[1] ** 2

    def _variance_without_ranks(self, mean: Floats, var: Floats) -> Floats:
        """To judge a narrowing by, where nothing tells how much of the normal variance comes from rare values.

        Several wild values may be just those, so only a lone one is left out. A flag shows by its variance, p(1 - p).
        """
        is_flag = np.abs(var - mean * (1 - mean)) < var / 20
        too_rare = is_flag & (np.minimum(mean, 1 - mean) * self.tamed.count < _FEWEST_FLAGS)
        return np.where(too_rare, 1, np.where(self.tamed.wild < 1.5, self.tamed.var, self._whole_var))


class WithoutBaseline(_Rules):
    def findings(self) -> dict[str, Finding]:
        """The score, less what a few outliers could account for, must pass the threshold by the sampling error."""
        tamed, (mean, sigma) = self.tamed, self.reference.statistics
        eps = self.reference.eps / sigma**2
        largest_square = np.sqrt(tamed.fourth * tamed.count)  # no single squared deviation exceeds this
        shift = np.maximum(np.abs(tamed.shift) - np.sqrt(largest_square) / tamed.count, 0)
        widening = np.sqrt(np.maximum(tamed.var + eps - 2 * largest_square / tamed.count, 1)) - 1
        narrowing = 1 - np.sqrt(self._variance_without_ranks(mean, sigma**2 - self.reference.eps) + eps)
        spread = np.maximum(widening, narrowing)
        score, margin = np.hypot(shift, spread), 1 + _MARGIN_WITHOUT_BASELINE / np.sqrt(self.rows) / self.threshold
        empty = np.isnan(tamed.count) & (self.missing_rate > 0) & (self.samples >= FEWEST_ROWS)
        return {  # the larger part answers for the whole score
            "missing": Finding(empty / _MISSING_CHANGE, np.ones_like(score)),
            "mean": Finding(np.where(shift >= spread, score, shift) / self.threshold, margin),
            "spread": Finding(np.where(spread >= shift, score, spread) / self.threshold, margin),
        }


class WithBaseline(_Rules):
    def __init__(self, evidence: Evidence, baseline: Baseline) -> None:
        super().__init__(evidence)
        self._baseline, self._normal, count = baseline, baseline.profile, baseline.profile.moments.count
        self._normal_rows = np.where(count > 0, np.minimum(count, self._normal.samples), np.nan)
        self._errors = math.sqrt(
            2 * math.log(300 * self.reference.channels)
        )  # so many standard errors keep the whole layer quiet
        self._noise = np.sqrt(1 / self.rows + 1 / self._normal_rows)
        self._chance = self._errors * self._noise
        self._ratio = np.sqrt(self.tamed.var)

    def findings(self) -> dict[str, Finding]:
        spread = np.where(self._ratio > 1, self._widening(), self._narrowing())
        far = self._far_values()
        return {
            "missing": self._missing(),
            "shape": self._shape(),
            "mean": self._in_sigmas(np.abs(self.tamed.shift), self._chance * np.maximum(self._ratio, 1)),
            "spread": Finding(*np.where(far.change > far.margin, far, spread)),
            "statistics": self._statistics(),
        }

    def _missing(self) -> Finding:
        """The arcsine makes a share's noise the same at every level; the 3/8 holds that for a few rows too."""
        rate, was = (self.missing_rate * self.samples + 3 / 8) / (self.samples + 3 / 4), self._normal.missing_rate
        nearest_normal = np.clip(rate, was - _MISSING_CHANGE, was + _MISSING_CHANGE)
        gap = 2 * np.abs(np.arcsin(np.sqrt(rate)) - np.arcsin(np.sqrt(nearest_normal)))
        beyond_chance = gap > self._errors * np.sqrt(1 / np.float64(self.samples) + 1 / self._normal.samples)
        return Finding(np.abs(self.missing_rate - was) / _MISSING_CHANGE, np.where(beyond_chance, 1, np.inf))

    def _shape(self) -> Finding:
        least, errors = _DISTANCE_PER_SIGMA * self.threshold, math.sqrt((math.log(self.reference.channels) + 12.5) / 2)
        return Finding(self.distance / least, np.maximum(least + self.rank_noise, errors * self.rank_noise) / least)

    def _widening(self) -> Finding:
        _, shift, var, fourth, *_ = self.tamed
        central_fourth = np.maximum(fourth - 6 * shift**2 * var - shift**4, var**2)
        for_tails = _WIDENING_MARGIN * self._noise * np.sqrt(central_fourth) / (2 * self._ratio)
        return self._in_sigmas(self._ratio - 1, np.maximum(for_tails, self._chance))

    def _narrowing(self) -> Finding:
        without_ranks = self._variance_without_ranks(self._normal.moments.mean, self._normal.moments.var)
        sigma = np.sqrt(np.where(self._normal.summarized, self.tamed.var, without_ranks))
        return self._in_sigmas(1 - sigma / _dependable_sigma(self._baseline, self._chance), self._chance)

    def _far_values(self) -> Finding:
        """At the fence, a few values in a thousand move nothing, however far they really are.

        But the baseline's variance leaves hardly any room for far ones, by Chebyshev's inequality, and its rows
        leave little for a tail that they happened to miss.
        """
        possible = np.where(self._baseline.has_outliers, 1 / POINTS_THAT_SHOW_TAILS, FAR_FENCE**-2)
        possible, share = possible + _UNSEEN_ROWS / self._normal_rows, self.tamed.far / self.tamed.count
        beyond_chance = 2 * (np.sqrt(share * self.rows) - np.sqrt(possible * self.rows)) > self._errors
        return Finding(np.sqrt(share) * FAR_FENCE / self.threshold, np.where(beyond_chance, 1, np.inf))

    def _statistics(self) -> Finding:
        """The baseline stands in for the traffic's tails, and the traffic has to bear the misfit out."""
        (center, sigma), eps, moments = self._baseline.yardstick, self.reference.eps, self._normal.moments
        usual = np.array([moments.mean, np.sqrt(moments.var + eps)])
        live = np.array([center + self.tamed.shift * sigma, np.sqrt(self.tamed.var * sigma**2 + eps)])
        now, then = self.reference.statistics, self._baseline.statistics
        worse = np.minimum(misfit(usual, now) - misfit(usual, then), misfit(live, now) - misfit(live, then))
        return self._in_sigmas(worse, self._chance)

    def _in_sigmas(self, change: Floats, chance: Floats) -> Finding:
        return Finding(change / self.threshold, 1 + chance / self.threshold)


def _dependable_sigma(baseline: Baseline, margin: Floats) -> Floats:
    """How much of the baseline's σ is sure to turn up. The rest comes from values too rare for so few rows."""
    whole = np.sqrt(baseline.profile.moments.var) / baseline.yardstick[1]
    if (summary := baseline.profile.summary) is None:
        return np.where(whole > 0.5, whole, np.nan)  # a constant cannot narrow
    rare = np.ceil(margin**2 * summary.points.shape[1] + 2)
    common = _sigma_without_tails(summary.points, baseline.yardstick, rare)
    dependable = np.where(baseline.profile.summarized, common, whole)
    return np.where(dependable > 0.01, dependable, np.nan)


@per_value
def _sigma_without_tails(points: Floats, yardstick: Floats, rare: Floats) -> Floats:
    """In the yardstick's σ, if so many points at each end were at the others' mean. NaN if that leaves none."""
    k, sigma = points.shape[1], np.full(len(points), np.nan)
    for c in range(len(points)):
        if 2 * rare[c] < k:
            common, first, second = points[c, int(rare[c]) : k - int(rare[c])], 0.0, 0.0
            for i in range(len(common)):
                z = min(max((common[i] - yardstick[0, c]) / yardstick[1, c], -FENCE), FENCE)
                first, second = first + z, second + z * z
            sigma[c] = math.sqrt(max(second - first * first / len(common), 0.0) / k)
    return sigma
