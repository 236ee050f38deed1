"""The per-channel map y = (x - center)·scale + shift, which normalizes and denormalizes."""

from typing import Self

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput
from bn_engine.jit import per_channel
from bn_engine.moments import COUNT, MEAN, SQUARES, Moments
from bn_engine.scaling import divisor
from bn_engine.state import BIAS, WEIGHT, State

CENTER, SCALE, SHIFT = range(3)


class Transform:
    """The three coefficients as one [3, C] table.

    The center stays apart: folded into the shift, it would cancel against x·scale at a large mean.
    """

    __slots__ = ("__weakref__", "table")

    def __init__(self, table: Floats) -> None:
        self.table = table

    @classmethod
    def running(cls, config: LayerConfig, state: State) -> Self:
        """Inference: normalize with the stored statistics."""
        with np.errstate(over="ignore"):
            scale = state.weight / divisor(config, state)
        return cls(np.array([state.running_mean, scale, state.bias]))

    @classmethod
    def of_batch(cls, config: LayerConfig, state: State, batch: Moments) -> Self:
        """Training: normalize with the batch's own mean and biased variance."""
        if config.scaling == "standard":
            with np.errstate(over="ignore"):
                return cls(np.array([batch.mean, state.weight / divisor(config, batch), state.bias]))
        return cls(_batch_coefficients(state.table, batch.table, float(config.eps)))

    @classmethod
    def inverse(cls, config: LayerConfig, state: State) -> Self:
        require_invertible(config, state)
        with np.errstate(over="ignore"):
            scale = divisor(config, state) / state.weight
        return cls(np.array([state.bias, scale, state.running_mean]))

    def keeps_within(self, limit: float, batch: Moments) -> bool:
        """True if no value of a batch with these moments can come out beyond ±`limit`."""
        return _keeps_within(self.table, batch.table, limit)


def require_invertible(config: LayerConfig, state: State) -> None:
    if not state.weight.all():
        channel = config.describe_channel(int((state.weight == 0).argmax()))
        raise InvalidInput("not_invertible", f"the weight of {channel} is 0, so its input is lost")


@per_channel
def _batch_coefficients(state: Floats, batch: Floats, eps: float) -> Floats:
    table = np.empty((3, state.shape[1]))
    for c in range(state.shape[1]):
        table[CENTER, c] = batch[MEAN, c]
        table[SCALE, c] = state[WEIGHT, c] / np.sqrt(batch[SQUARES, c] / max(batch[COUNT, c], 1.0) + eps)
        table[SHIFT, c] = state[BIAS, c]
    return table


@per_channel
def _keeps_within(transform: Floats, batch: Floats, limit: float) -> bool:
    within = True
    for c in range(transform.shape[1]):
        # No single deviation exceeds the root of all the squared ones; the 2 covers rounding.
        farthest = abs(batch[MEAN, c] - transform[CENTER, c]) + 2 * np.sqrt(batch[SQUARES, c])
        within &= farthest * abs(transform[SCALE, c]) + abs(transform[SHIFT, c]) < limit
    return within
