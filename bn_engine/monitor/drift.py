"""Whether traffic has drifted, and why. Each test asks for a change that is both large and beyond chance."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bn_engine.arrays import Floats
from bn_engine.baseline import FAR_FENCE, FENCE, FEWEST_ROWS, POINTS_THAT_SHOW_TAILS, Baseline
from bn_engine.monitor.evidence import Evidence, Reference, Tamed
from bn_engine.monitor.traffic import MISSING, Traffic

Flags = NDArray[np.bool_]

REASONS = ("missing", "shape", "mean", "spread", "statistics")
_MISSING, _SHAPE, _MEAN, _SPREAD, _STATISTICS = range(len(REASONS))

_LARGEST = sys.float_info.max
_MISSING_CHANGE = 0.05
_DISTANCE_PER_SIGMA = 0.4  # the default threshold of 0.25 σ asks for a distance of 0.1
_WIDENING_MARGIN = 2.5  # standard errors; these come from the traffic's own tails, and so grow with a false lead
_UNSEEN_ROWS = 12  # a baseline misses a tail in which it should have had this many once in 160,000 times
_FEWEST_FLAGS = 30  # that a window must expect, before their absence counts
_MARGIN_WITHOUT_BASELINE = 4.0


@dataclass(frozen=True)
class Comparison:
    """Per channel. NaN where a channel had no values."""

    mean: Floats
    var: Floats
    mean_shift: Floats  # in the reference's σ
    std_ratio: Floats
    score: Floats  # the Wasserstein-2 distance between the two Gaussians
    missing_rate: Floats
    distance: Floats
    reasons: Flags  # [REASONS, C]
    strength: Floats  # the largest of the changes, each as a multiple of the least that counts

    @property
    def drifted(self) -> Flags:
        return np.asarray(self.reasons.any(axis=0))

    @property
    def worst_score(self) -> float | None:
        worst = float(np.fmax.reduce(self.score))
        return None if math.isnan(worst) else worst

    @property
    def culprits(self) -> list[int]:
        """The channels that have drifted, worst first."""
        drifted = np.flatnonzero(self.drifted)
        return [*map(int, drifted[np.argsort(-self.strength[drifted], kind="stable")])]

    @property
    def culprit(self) -> int:
        """The worst of the channels that have drifted or, if none has, the one with the highest score."""
        return next(iter(self.culprits), int(np.nan_to_num(self.score).argmax()))

    def reasons_of(self, channel: int) -> list[str]:
        return [reason for reason, holds in zip(REASONS, self.reasons[:, channel], strict=True) if holds]


@np.errstate(all="ignore")
def compare(evidence: Evidence) -> Comparison:
    """The numbers describe all the values. The verdict leaves out the few wildest."""
    reference, traffic, baseline = evidence.reference, evidence.traffic, evidence.reference.baseline
    moments, missing = traffic.moments, traffic.table[MISSING]
    mean, var = np.where(moments.count > 0, [moments.mean, np.fmin(moments.var, _LARGEST)], np.nan)
    center, sigma = reference.statistics
    if baseline:
        normal = baseline.profile.moments
        center, sigma = np.where(normal.count > 0, [normal.mean, np.sqrt(normal.var + reference.eps)], np.nan)
    mean_shift = np.clip((mean - center) / sigma, -_LARGEST, _LARGEST)
    std_ratio = np.minimum(np.sqrt(var + reference.eps) / sigma, _LARGEST)
    score = np.minimum(np.hypot(mean_shift, std_ratio - 1), _LARGEST)
    missing_rate, (distance, noise), tamed = missing / (moments.count + missing), evidence.distance(), evidence.tamed()
    whole_var = var / reference.yardstick[1] ** 2
    if baseline:
        changes, margins = _against_baseline(evidence, baseline, tamed, whole_var, missing_rate, distance, noise)
    else:
        changes, margins = _against_statistics(evidence, tamed, whole_var, missing_rate)
    reasons = changes > margins
    reasons[_STATISTICS] &= reasons.sum(axis=0) == 1  # the statistics are to blame only if the traffic is as it was
    strength = np.fmax.reduce(changes, axis=0, initial=0)
    return Comparison(mean, var, mean_shift, std_ratio, score, missing_rate, distance, reasons, strength)


def onset(stretches: Sequence[Sequence[Traffic]], channel: int, reference: Reference) -> int:
    """The stretch at which `channel` most likely changed: the suffix that departs most significantly."""
    suffix, significance = Evidence(reference.channel(channel)), []
    for stretch in reversed(stretches):
        for traffic in stretch:
            suffix.add(traffic.channel(channel))
        significance.append(compare(suffix).strength[0] * suffix.traffic.samples**0.5)
    return len(stretches) - 1 - int(np.argmax(significance))


def misfit(values: Floats, statistics: Floats) -> Floats:
    """The score of some values against the statistics that normalize them. Both are a mean and a σ."""
    return np.asarray(np.hypot((values[0] - statistics[0]) / statistics[1], values[1] / statistics[1] - 1))


def _against_baseline(
    evidence: Evidence,
    baseline: Baseline,
    tamed: Tamed,
    whole_var: Floats,
    missing_rate: Floats,
    distance: Floats,
    rank_noise: Floats,
) -> tuple[Floats, Floats]:
    """For each reason and channel, the change as a multiple of the least that counts, and the multiple to beat."""
    reference, normal, samples = evidence.reference, baseline.profile, evidence.traffic.samples
    threshold, channels = reference.threshold, len(distance)
    errors = math.sqrt(2 * math.log(300 * channels))  # so many standard errors keep the whole layer quiet
    normal_rows = np.where(normal.moments.count > 0, np.minimum(normal.moments.count, normal.samples), np.nan)
    noise = np.sqrt(1 / np.minimum(tamed.count, samples) + 1 / normal_rows)
    ratio = np.sqrt(tamed.var)

    # The arcsine makes a share's noise the same at every level; the 3/8 holds that for a few rows too.
    rate, was = (missing_rate * samples + 3 / 8) / (samples + 3 / 4), normal.missing_rate
    nearest_normal = np.clip(rate, was - _MISSING_CHANGE, was + _MISSING_CHANGE)
    missing_errors = 2 * np.abs(np.arcsin(np.sqrt(rate)) - np.arcsin(np.sqrt(nearest_normal)))
    beyond_chance = missing_errors > errors * np.sqrt(1 / np.float64(samples) + 1 / normal.samples)
    missing = np.abs(missing_rate - was) / _MISSING_CHANGE, np.where(beyond_chance, 1, np.inf)

    least = _DISTANCE_PER_SIGMA * threshold
    kuiper_errors = math.sqrt((math.log(channels) + 10.5) / 2)
    shape = distance / least, np.maximum(least + rank_noise, kuiper_errors * rank_noise) / least

    mean = np.abs(tamed.shift) / threshold, 1 + errors * noise * np.maximum(ratio, 1) / threshold

    central_fourth = np.maximum(tamed.fourth - 6 * tamed.shift**2 * tamed.var - tamed.shift**4, tamed.var**2)
    widening_margin = _WIDENING_MARGIN * noise * np.sqrt(central_fourth) / (2 * ratio)
    widening = (ratio - 1) / threshold, 1 + np.maximum(widening_margin, errors * noise) / threshold
    var = np.where(
        normal.summarized, tamed.var, _unless_rare(tamed, whole_var, normal.moments.mean, normal.moments.var)
    )
    narrowed_to = np.sqrt(var)
    narrowing = (
        (1 - narrowed_to / _dependable_sigma(baseline, errors * noise)) / threshold,
        1 + errors * noise / threshold,
    )
    spread = np.where(ratio > 1, widening, narrowing)
    # At the fence, a few values in a thousand move nothing. But the baseline's variance leaves hardly any room for far
    # ones, by Chebyshev's inequality, and its rows little for a tail that they happened to miss.
    possible = np.where(baseline.has_outliers, 1 / POINTS_THAT_SHOW_TAILS, FAR_FENCE**-2) + _UNSEEN_ROWS / normal_rows
    far, rows = tamed.far / tamed.count, np.minimum(tamed.count, samples)
    too_far = 2 * (np.sqrt(far * rows) - np.sqrt(possible * rows)) > errors
    spread = np.where(too_far, [np.sqrt(far) * FAR_FENCE / threshold, np.ones_like(far)], spread)

    # The baseline stands in for the traffic's tails, and the traffic has to bear the misfit out.
    center, sigma = baseline.yardstick
    usual = normal.moments.mean, np.sqrt(normal.moments.var + reference.eps)
    live = center + tamed.shift * sigma, np.sqrt(tamed.var * sigma**2 + reference.eps)
    worse = [
        misfit(values, reference.statistics) - misfit(values, baseline.statistics) for values in np.array([usual, live])
    ]
    statistics = np.minimum(*worse) / threshold, 1 + errors * noise / threshold

    changes, margins = zip(missing, shape, mean, spread, statistics, strict=True)
    return np.array(changes), np.array(margins)


def _unless_rare(tamed: Tamed, whole_var: Floats, mean: Floats, var: Floats) -> Floats:
    """The variance to judge a narrowing by, where no ranks tell how much of the normal one comes from rare values.

    Several wild values may be just those, so only a lone one is left out. A flag shows by its variance, p(1 - p).
    """
    is_flag = np.abs(var - mean * (1 - mean)) < var / 20
    too_rare = is_flag & (np.minimum(mean, 1 - mean) * tamed.count < _FEWEST_FLAGS)
    return np.where(too_rare, 1, np.where(tamed.wild < 1.5, tamed.var, whole_var))


def _dependable_sigma(baseline: Baseline, margin: Floats) -> Floats:
    """How much of the baseline's σ is sure to turn up. The rest comes from values too rare for so few rows."""
    center, sigma = baseline.yardstick
    whole = np.sqrt(baseline.profile.moments.var) / sigma
    if (summary := baseline.profile.summary) is None:
        return np.where(whole > 0.5, whole, np.nan)  # a constant cannot narrow
    k = summary.points.shape[1]
    rare = np.ceil(margin**2 * k + 2)[:, None]
    common = (np.arange(k) >= rare) & (np.arange(k) < k - rare)
    points = np.clip((summary.points - center[:, None]) / sigma[:, None], -FENCE, FENCE) * common
    count = common.sum(axis=1)
    dependable = np.sqrt(np.maximum((points**2).sum(axis=1) - points.sum(axis=1) ** 2 / count, 0) / k)
    dependable = np.where(baseline.profile.summarized, dependable, whole)
    return np.where(dependable > 0.01, dependable, np.nan)


def _against_statistics(
    evidence: Evidence, tamed: Tamed, whole_var: Floats, missing_rate: Floats
) -> tuple[Floats, Floats]:
    """The score, less what a few outliers could account for, must pass the threshold by the sampling error."""
    reference, samples = evidence.reference, evidence.traffic.samples
    eps = reference.eps / reference.statistics[1] ** 2
    largest_square = np.sqrt(tamed.fourth * tamed.count)  # no single squared deviation exceeds this
    shift = np.maximum(np.abs(tamed.shift) - np.sqrt(largest_square) / tamed.count, 0)
    widening = np.sqrt(np.maximum(tamed.var + eps - 2 * largest_square / tamed.count, 1)) - 1
    mean, var = reference.statistics[0], reference.statistics[1] ** 2 - reference.eps
    narrowing = 1 - np.sqrt(_unless_rare(tamed, whole_var, mean, var) + eps)
    spread = np.maximum(widening, narrowing)
    size, larger = np.hypot(shift, spread), np.maximum(shift, spread)
    changes = np.zeros((len(REASONS), len(shift)))
    changes[_MISSING] = np.where(
        np.isnan(tamed.count) & (missing_rate > 0) & (samples >= FEWEST_ROWS), 1 / _MISSING_CHANGE, 0
    )
    changes[[_MEAN, _SPREAD]] = [np.where(part == larger, size, part) / reference.threshold for part in (shift, spread)]
    margin = 1 + _MARGIN_WITHOUT_BASELINE / np.sqrt(np.minimum(tamed.count, samples)) / reference.threshold
    margins = np.tile(margin, (len(REASONS), 1))
    margins[_MISSING] = 1
    return changes, margins
