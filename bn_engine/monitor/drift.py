"""How far traffic lies from a layer's statistics, and whether chance explains it."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.jit import per_channel
from bn_engine.layer import Layer
from bn_engine.moments import COUNT, MEAN, SQUARES, Moments
from bn_engine.monitor.traffic import Traffic
from bn_engine.state import RUNNING_MEAN, RUNNING_VAR

_LARGEST = sys.float_info.max
_NOISE_MARGIN = 4.0  # standard errors of a mean
_SPREAD_MARGIN = 2.0  # standard errors of a variance
_ASSUMED_KURTOSIS = 6.0  # between a Gaussian's 3 and an exponential's 9


@dataclass(frozen=True)
class Comparison:
    """Per channel, in units of the reference σ. NaN where a channel had no values."""

    mean: Floats
    var: Floats
    mean_shift: Floats
    std_ratio: Floats
    score: Floats  # the Wasserstein-2 distance between the two Gaussians
    drifted: np.typing.NDArray[np.bool_]

    @property
    def worst_score(self) -> float | None:
        worst = float(np.fmax.reduce(self.score))
        return None if math.isnan(worst) else worst

    @property
    def culprit(self) -> int:
        """The worst of the channels that have drifted or, if none has, of all."""
        scores = np.where(self.drifted, self.score, np.nan) if self.drifted.any() else self.score
        return int(np.nanargmax(scores))


@np.errstate(all="ignore")
def compare(traffic: Traffic, statistics: Floats, eps: float, threshold: float) -> Comparison:
    """`statistics` starts with the rows running_mean and running_var.

    A channel has drifted if its score stays above the threshold after two allowances for chance. The first
    takes out what a few outliers could account for, judged from the fourth powers; without it, skewed data
    raises false alarms at any sample size. The second is the plain sampling error of that many rows.
    """
    moments = traffic.moments
    count = np.where(moments.count > 0, moments.count, np.nan)
    mean, var = np.where(moments.count > 0, [moments.mean, np.fmin(moments.var, _LARGEST)], np.nan)
    sigma = np.sqrt(statistics[RUNNING_VAR] + eps)
    mean_shift = np.clip((mean - statistics[RUNNING_MEAN]) / sigma, -_LARGEST, _LARGEST)
    std_ratio = np.minimum(np.sqrt(var + eps) / sigma, _LARGEST)
    score = np.minimum(np.hypot(mean_shift, std_ratio - 1), _LARGEST)

    largest_square = np.sqrt(traffic.tails) / sigma**2  # no single squared deviation exceeds this
    firm_shift = np.maximum(np.abs(mean_shift) - np.sqrt(largest_square) / count, 0)
    firm_ratio = np.sqrt(np.maximum(std_ratio**2 - _SPREAD_MARGIN * largest_square / count, 1))
    firm_score = np.hypot(firm_shift, np.minimum(std_ratio, firm_ratio) - 1)
    firm_score = np.where(np.isfinite(largest_square), firm_score, score)  # beyond any outlier of real data
    rows = np.minimum(count, traffic.samples)
    drifted = firm_score > threshold + _NOISE_MARGIN / np.sqrt(rows)
    return Comparison(mean, var, mean_shift, std_ratio, score, drifted)


@np.errstate(all="ignore")
def assumed_tails(moments: Moments, center: Floats) -> Floats:
    """Σ(x - center)⁴ for traffic that is known only by its moments."""
    gap_squared, var = (moments.mean - center) ** 2, moments.var
    return moments.count * (_ASSUMED_KURTOSIS * var**2 + 6 * var * gap_squared + gap_squared**2)


@np.errstate(over="ignore")
def onset(stretches: Sequence[Traffic], channel: int, reference: Layer) -> int:
    """The stretch at which `channel` most likely changed: the suffix that departs most significantly."""
    statistics = np.ascontiguousarray(reference.state.table[:, channel : channel + 1])
    suffix, evidence = Moments.empty(1), []
    for stretch in reversed(stretches):
        suffix.absorb(Moments(stretch.moments.table[:, channel : channel + 1].copy()))
        evidence.append(_worst_score(statistics, suffix.table, reference.config.eps) * suffix.count[0] ** 0.5)
    return len(stretches) - 1 - int(np.argmax(evidence))


def batch_shift(layer: Layer, batch: Moments) -> float:
    """The score of a training batch against the statistics that it meets."""
    return _worst_score(layer.state.table, batch.table, float(layer.config.eps))


@per_channel
def _worst_score(state: Floats, batch: Floats, eps: float) -> float:
    """The largest of `compare`'s scores, compiled because every training request needs it."""
    worst = 0.0
    for c in range(min(state.shape[1], batch.shape[1])):
        if batch[COUNT, c] > 0:
            reference_var = state[RUNNING_VAR, c] + eps
            gap = batch[MEAN, c] - state[RUNNING_MEAN, c]
            ratio = math.sqrt((batch[SQUARES, c] / batch[COUNT, c] + eps) / reference_var)
            worst = max(worst, gap * gap / reference_var + (ratio - 1) ** 2)
    return min(math.sqrt(worst), _LARGEST)
