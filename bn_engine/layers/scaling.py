"""What a channel is divided by."""

import numpy as np

from bn_core.arrays import Array, Floats
from bn_core.profile.moments import Moments
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.state import State

_ROUNDING = np.finfo(np.float64).eps


def divisor(config: LayerConfig, statistics: State | Moments) -> Floats:
    var = _variance(statistics)
    if config.scaling == "standard":
        return np.where(_is_constant(config, statistics), 1.0, np.sqrt(var))
    return np.sqrt(var + config.eps)


def padding(config: LayerConfig, statistics: State | Moments) -> Floats:
    """What to add to a variance before comparing it with these, so that a constant channel has a σ too."""
    if config.scaling == "standard":
        return _is_constant(config, statistics).astype(np.float64)
    return np.full(config.num_features, config.eps)


def _is_constant(config: LayerConfig, statistics: State | Moments) -> Array:
    """Where rounding in a sum of so many values could explain all the variance. It is the bound that sklearn uses."""
    mean = statistics.running_mean if isinstance(statistics, State) else statistics.mean
    summed = statistics.count if config.averaging == "exact" or isinstance(statistics, Moments) else 1
    return np.asarray(np.sqrt(_variance(statistics)) <= summed * _ROUNDING * np.abs(mean))


def _variance(statistics: State | Moments) -> Floats:
    return statistics.running_var if isinstance(statistics, State) else statistics.var
