"""How far a training batch lies from the statistics that it meets."""

import math
import sys

from bn_engine.arrays import Floats
from bn_engine.jit import per_channel
from bn_engine.layer import Layer
from bn_engine.moments import COUNT, MEAN, SQUARES, Moments
from bn_engine.state import RUNNING_MEAN, RUNNING_VAR

_LARGEST = sys.float_info.max


def batch_shift(layer: Layer, batch: Moments) -> float:
    config = layer.config
    return _worst_score(layer.state.table, batch.table, 0.0 if config.scaling == "standard" else float(config.eps))


@per_channel
def _worst_score(state: Floats, batch: Floats, eps: float) -> float:
    """The worst channel's drift score, compiled because every training request needs it."""
    worst = 0.0
    for c in range(min(state.shape[1], batch.shape[1])):
        if batch[COUNT, c] > 0:
            constant = state[RUNNING_VAR, c] <= (1e-15 * state[RUNNING_MEAN, c]) ** 2
            padding = 1.0 if constant and not eps else eps
            reference_var = state[RUNNING_VAR, c] + padding
            gap = batch[MEAN, c] - state[RUNNING_MEAN, c]
            ratio = math.sqrt((batch[SQUARES, c] / batch[COUNT, c] + padding) / reference_var)
            worst = max(worst, gap * gap / reference_var + (ratio - 1) ** 2)
    return min(math.sqrt(worst), _LARGEST)
