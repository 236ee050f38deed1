"""A layer's coefficients, as the backends apply them."""

from typing import Self

import numpy as np

from bn_core.arrays import Floats
from bn_core.coefficients import CENTER, SCALE, SHIFT, coefficients, require_invertible
from bn_core.profile.moments import COUNT, MEAN, SQUARES, Moments
from bn_engine.jit import per_channel
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.scaling import divisor
from bn_engine.layers.state import BIAS, WEIGHT, State


class Transform:
    """The center, scale and shift of each channel, as one [3, C] table."""

    __slots__ = ("__weakref__", "table")

    def __init__(self, table: Floats) -> None:
        self.table = table

    @classmethod
    def running(cls, config: LayerConfig, state: State) -> Self:
        """Inference: normalize with the stored statistics."""
        return cls(coefficients(state.running_mean, divisor(config, state), state.weight, state.bias))

    @classmethod
    def of_batch(cls, config: LayerConfig, state: State, batch: Moments) -> Self:
        """Training: normalize with the batch's own mean and biased variance."""
        if config.scaling == "standard":
            return cls(coefficients(batch.mean, divisor(config, batch), state.weight, state.bias))
        return cls(_batch_coefficients(state.table, batch.table, float(config.eps)))

    @classmethod
    def inverse(cls, config: LayerConfig, state: State) -> Self:
        require_invertible(state.weight, config.feature_names)
        return cls(coefficients(state.running_mean, divisor(config, state), state.weight, state.bias, inverse=True))

    def keeps_within(self, limit: float, batch: Moments) -> bool:
        """True if no value of a batch with these moments can come out beyond ±`limit`."""
        return _keeps_within(self.table, batch.table, limit)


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
