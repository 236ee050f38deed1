"""The drift score: how far some values lie from the statistics that normalize them, in those statistics' σ."""

import math
import sys
from typing import Any

import numpy as np
from numba.extending import register_jitable

from bn_core.arrays import Floats
from bn_core.profile.moments import COUNT, MEAN, SQUARES, Moments
from bn_engine.jit import per_channel
from bn_engine.layers.layer import Layer
from bn_engine.layers.scaling import padding
from bn_engine.layers.state import RUNNING_MEAN, RUNNING_VAR
from bn_engine.tuning import TUNING

_LARGEST = sys.float_info.max


@register_jitable  # type: ignore[untyped-decorator]
def score(mean_shift: Any, std_ratio: Any) -> Any:
    """Return the Wasserstein-2 distance between the standard Gaussian and one with this mean and σ.

    It takes numbers or arrays, from Python or from a compiled loop.
    """
    return np.hypot(mean_shift, std_ratio - 1)


def misfit(values: Floats, statistics: Floats) -> Floats:
    """Return the score of some values against some statistics. Each is given as a mean and a σ."""
    mean_shift = (values[0] - statistics[0]) / statistics[1]
    return np.asarray(score(mean_shift, values[1] / statistics[1]))


def spoilage(values: Floats, statistics: Floats, trusted: Floats, rows: int) -> Floats:
    """Return by how many σ some statistics fit these values worse than the trusted ones do, or 0 unless clearly."""
    least = TUNING.blame.spoiling_misfit
    worse = misfit(values, statistics) - misfit(values, trusted)
    has_moved = misfit(trusted, statistics) > least
    is_spoilt = has_moved & (worse > least + TUNING.blame.spoiling_errors / np.sqrt(rows))
    return np.where(is_spoilt, worse, 0)


def batch_shift(layer: Layer, batch: Moments) -> float:
    """Return the worst channel's score for a training batch, against the statistics that the batch meets."""
    return _worst_score(layer.state.table, batch.table, padding(layer.config, layer.state))


@per_channel
def _worst_score(state: Floats, batch: Floats, padding: Floats) -> float:
    """Compiled, because every training request needs it."""
    worst = 0.0
    for c in range(min(state.shape[1], batch.shape[1])):
        if batch[COUNT, c] > 0:
            sigma = math.sqrt(state[RUNNING_VAR, c] + padding[c])
            batch_sigma = math.sqrt(batch[SQUARES, c] / batch[COUNT, c] + padding[c])
            worst = max(worst, score((batch[MEAN, c] - state[RUNNING_MEAN, c]) / sigma, batch_sigma / sigma))
    return min(worst, _LARGEST)
