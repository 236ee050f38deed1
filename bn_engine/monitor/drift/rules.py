"""When a channel has drifted. Each rule asks for a change that is both large and beyond chance."""

import math
from typing import NamedTuple

import numpy as np

from bn_core.arrays import Floats
from bn_engine.jit import per_value
from bn_engine.layers.baseline import FAR_FENCE, FENCE, Baseline
from bn_engine.monitor.drift.deviations import Deviations
from bn_engine.monitor.score import misfit, score
from bn_engine.tuning import TUNING

_TUNED = TUNING.drift
_ANSCOMBE = 3 / 8  # added to a count, it makes the arcsine's noise level for a few rows too


class Shift(NamedTuple):
    """One rule's result for each channel, as multiples of the least change that counts.

    A channel has drifted if its change is larger than its margin.
    """

    change: Floats
    margin: Floats


class _Rules:
    """The numbers that the rules with and without a baseline share."""

    def __init__(self, deviations: Deviations) -> None:
        moments = deviations.moments
        missing = deviations.missing
        self.reference = deviations.reference
        self.threshold = deviations.reference.threshold
        self.tamed = deviations.tamed()
        self.samples = deviations.samples
        self.rows = np.minimum(self.tamed.count, self.samples)
        self.missing_rate = missing / (moments.count + missing)
        self.distance, self.rank_noise = deviations.distance()
        self._whole_var = moments.var / self.reference.yardstick[1] ** 2

    def _variance_without_ranks(self, mean: Floats, var: Floats) -> Floats:
        """Return the variance to judge a narrowing by, for a reference with this mean and variance but no quantiles.

        Much of the reference's variance may come from rare values. Several wild values in the traffic may be just
        those, so only a lone one is left out. A flag that is too rare to expect counts as unchanged.
        """
        is_flag = np.abs(var - mean * (1 - mean)) < var * _TUNED.flag_tolerance
        too_rare = is_flag & (np.minimum(mean, 1 - mean) * self.tamed.count < _TUNED.fewest_flags)
        has_lone_wild_value = np.rint(self.tamed.wild) <= 1
        return np.where(too_rare, 1, np.where(has_lone_wild_value, self.tamed.var, self._whole_var))


class WithoutBaseline(_Rules):
    """The rules for traffic that is held against the statistics that serve it."""

    def shifts(self) -> dict[str, Shift]:
        """The score, less what a few outliers could account for, must pass the threshold by the sampling error."""
        tamed = self.tamed
        mean, sigma = self.reference.statistics
        eps = self.reference.eps / sigma**2
        largest_square = np.sqrt(tamed.fourth * tamed.count)  # no single squared deviation exceeds this
        shift = np.maximum(np.abs(tamed.shift) - np.sqrt(largest_square) / tamed.count, 0)
        widening = np.sqrt(np.maximum(tamed.var + eps - 2 * largest_square / tamed.count, 1)) - 1
        narrowing = 1 - np.sqrt(self._variance_without_ranks(mean, sigma**2 - self.reference.eps) + eps)
        spread = np.maximum(widening, narrowing)
        both = score(shift, 1 + spread)
        margin = 1 + _TUNED.errors_without_baseline / np.sqrt(self.rows) / self.threshold
        empty = np.isnan(tamed.count) & (self.missing_rate > 0) & (self.samples >= _TUNED.fewest_rows)
        return {  # the larger part answers for the whole score
            "missing": Shift(empty / _TUNED.missing_change, np.ones_like(both)),
            "mean": Shift(np.where(shift >= spread, both, shift) / self.threshold, margin),
            "spread": Shift(np.where(spread >= shift, both, spread) / self.threshold, margin),
        }


class WithBaseline(_Rules):
    """The rules for traffic that is held against a baseline."""

    def __init__(self, deviations: Deviations, baseline: Baseline) -> None:
        super().__init__(deviations)
        self._baseline = baseline
        self._normal = baseline.profile
        count = self._normal.moments.count
        self._normal_rows = np.where(count > 0, np.minimum(count, self._normal.rows), np.nan)
        # So many standard errors keep the whole layer quiet, however wide it is.
        self._errors = math.sqrt(2 * math.log(_TUNED.windows_per_false_alarm * self.reference.channels))
        self._noise = np.sqrt(1 / self.rows + 1 / self._normal_rows)
        self._chance = self._errors * self._noise
        self._ratio = np.sqrt(self.tamed.var)

    def shifts(self) -> dict[str, Shift]:
        spread = np.where(self._ratio > 1, self._widening(), self._narrowing())
        far = self._far_values()
        return {
            "missing": self._missing(),
            "shape": self._shape(),
            "mean": self._in_sigmas(np.abs(self.tamed.shift), self._chance * np.maximum(self._ratio, 1)),
            "spread": Shift(*np.where(far.change > far.margin, far, spread)),
            "statistics": self._statistics(),
        }

    def _missing(self) -> Shift:
        """Compare the missing shares after an arcsine, which gives a share the same noise at every level."""
        rate = (self.missing_rate * self.samples + _ANSCOMBE) / (self.samples + 2 * _ANSCOMBE)
        was = self._normal.missing_rate
        nearest_normal = np.clip(rate, was - _TUNED.missing_change, was + _TUNED.missing_change)
        gap = 2 * np.abs(np.arcsin(np.sqrt(rate)) - np.arcsin(np.sqrt(nearest_normal)))
        beyond_chance = gap > self._errors * np.sqrt(1 / np.float64(self.samples) + 1 / self._normal.rows)
        known = self._normal.moments.count + self._normal.missing > 0  # a baseline may leave a channel out
        change = np.where(known, np.abs(self.missing_rate - was), 0)
        return Shift(change / _TUNED.missing_change, np.where(beyond_chance, 1, np.inf))

    def _shape(self) -> Shift:
        least = _TUNED.distance_per_sigma * self.threshold
        errors = math.sqrt((math.log(self.reference.channels) + _TUNED.shape_surprise) / 2)
        return Shift(self.distance / least, np.maximum(least + self.rank_noise, errors * self.rank_noise) / least)

    def _widening(self) -> Shift:
        tamed = self.tamed
        central_fourth = np.maximum(tamed.fourth - 6 * tamed.shift**2 * tamed.var - tamed.shift**4, tamed.var**2)
        for_tails = _TUNED.widening_errors * self._noise * np.sqrt(central_fourth) / (2 * self._ratio)
        return self._in_sigmas(self._ratio - 1, np.maximum(for_tails, self._chance))

    def _narrowing(self) -> Shift:
        without_ranks = self._variance_without_ranks(self._normal.moments.mean, self._normal.moments.var)
        sigma = np.sqrt(np.where(self._normal.has_quantiles, self.tamed.var, without_ranks))
        return self._in_sigmas(1 - sigma / _dependable_sigma(self._baseline, self._chance), self._chance)

    def _far_values(self) -> Shift:
        """Count the values beyond the far fence, against the most that the baseline leaves room for.

        Moved in to the fence, a few values in a thousand would change nothing. But the baseline's variance allows
        hardly any far ones, by Chebyshev's inequality, and its rows allow only a thin tail that they happened to miss.
        """
        by_variance = np.where(self._baseline.has_outliers, 1 / TUNING.values.points_that_show_tails, FAR_FENCE**-2)
        possible = by_variance + _TUNED.unseen_rows / self._normal_rows
        share = self.tamed.far / self.tamed.count
        beyond_chance = 2 * (np.sqrt(share * self.rows) - np.sqrt(possible * self.rows)) > self._errors
        return Shift(np.sqrt(share) * FAR_FENCE / self.threshold, np.where(beyond_chance, 1, np.inf))

    def _statistics(self) -> Shift:
        """Measure how much worse the serving statistics fit than those under which the baseline was taken.

        They must fit worse for the baseline's rows, which have the tails, and for the traffic too.
        """
        center, sigma = self._baseline.yardstick
        eps, moments = self.reference.eps, self._normal.moments
        usual = np.array([moments.mean, np.sqrt(moments.var + eps)])
        live = np.array([center + self.tamed.shift * sigma, np.sqrt(self.tamed.var * sigma**2 + eps)])
        now, then = self.reference.statistics, self._baseline.statistics
        worse = np.minimum(misfit(usual, now) - misfit(usual, then), misfit(live, now) - misfit(live, then))
        return self._in_sigmas(worse, self._chance)

    def _in_sigmas(self, change: Floats, chance: Floats) -> Shift:
        return Shift(change / self.threshold, 1 + chance / self.threshold)


def _dependable_sigma(baseline: Baseline, margin: Floats) -> Floats:
    """Return the share of the baseline's σ that is sure to turn up. The rest comes from values too rare to expect."""
    whole = np.sqrt(baseline.profile.moments.var) / baseline.yardstick[1]
    quantiles = baseline.profile.quantiles
    if quantiles is None:
        is_constant = np.rint(whole) == 0  # then the yardstick's σ is a stand-in, and the channel cannot narrow
        return np.where(is_constant, np.nan, whole)
    rare = np.ceil(margin**2 * quantiles.points.shape[1] + 2)
    common = _sigma_without_tails(quantiles.points, baseline.yardstick, rare)
    dependable = np.where(baseline.profile.has_quantiles, common, whole)
    return np.where(dependable > _TUNED.least_dependable_sigma, dependable, np.nan)


@per_value
def _sigma_without_tails(points: Floats, yardstick: Floats, rare: Floats) -> Floats:
    """Return σ, in the yardstick's σ, with the `rare` points at each end moved to the mean. NaN if none is left."""
    k, sigma = points.shape[1], np.full(len(points), np.nan)
    for c in range(len(points)):
        if 2 * rare[c] < k:
            common, first, second = points[c, int(rare[c]) : k - int(rare[c])], 0.0, 0.0
            for i in range(len(common)):
                z = min(max((common[i] - yardstick[0, c]) / yardstick[1, c], -FENCE), FENCE)
                first, second = first + z, second + z * z
            sigma[c] = math.sqrt(max(second - first * first / len(common), 0.0) / k)
    return sigma
