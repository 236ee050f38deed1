"""Folding a batch's moments into the running statistics: the one step that a layer's writes take in turn."""

import math

import numpy as np

from bn_core.arrays import Floats
from bn_core.errors import InvalidInput
from bn_core.profile.moments import COUNT, MEAN, SQUARES, Moments
from bn_engine.jit import all_finite, per_channel, pool
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.state import BATCHES, MAX_COUNT, RUNNING_MEAN, RUNNING_VAR, SEEN, State, require_finite_result


def fewest_values(config: LayerConfig) -> int:
    """How many values a channel needs to update its statistics. A batch's own variance takes two."""
    return 1 if config.weighs_values else 2


def fold(config: LayerConfig, state: State, batch: Moments) -> State:
    """The state after `batch`. Channels with too few values keep their statistics and counters."""
    if batch.channels != config.num_features:
        raise InvalidInput("shape_mismatch", f"expected {config.num_features} channels, got {batch.channels}")
    table = state.table.copy()
    ddof = 1.0 if config.variance == "unbiased" else 0.0
    if config.averaging == "exact":
        _pool(table, batch.table, ddof)
    elif config.half_life:
        _decay(table, batch.table, max(-math.log(2) / config.half_life, -1e3))
    else:
        momentum = math.nan if config.momentum is None else float(config.momentum)
        _blend(table, batch.table, ddof, momentum, config.init == "first_batch")
    updated, largest_counter = _count(table, batch.table, fewest_values(config))
    if not all_finite(table):
        require_finite_result(config, "running_mean", table[RUNNING_MEAN])
        require_finite_result(config, "running_var", table[RUNNING_VAR])
    if max(largest_counter, state.num_batches_tracked + 1) >= MAX_COUNT:
        raise InvalidInput("non_finite_result", "a counter would reach 2**53; reset the layer first")
    return State(table, state.num_batches_tracked + updated)


@per_channel
def _blend(state: Floats, batch: Floats, ddof: float, momentum: float, first_batch_whole: bool) -> None:
    """`ema`, or `cumulative` when the momentum is NaN."""
    for c in range(state.shape[1]):
        if batch[COUNT, c] < 2:
            continue
        new = momentum
        if np.isnan(momentum) or (first_batch_whole and state[BATCHES, c] == 0):
            new = 1 / (state[BATCHES, c] + 1)
        var = batch[SQUARES, c] / (batch[COUNT, c] - ddof)
        state[RUNNING_MEAN, c] = (1 - new) * state[RUNNING_MEAN, c] + new * batch[MEAN, c]
        state[RUNNING_VAR, c] = (1 - new) * state[RUNNING_VAR, c] + new * var


@per_channel
def _pool(state: Floats, batch: Floats, ddof: float) -> None:
    """`exact`: the state is itself a set of moments, and merges as they do."""
    for c in range(state.shape[1]):
        before, added = state[SEEN, c], batch[COUNT, c]
        if added == 0:
            continue
        own = (before, state[RUNNING_MEAN, c], state[RUNNING_VAR, c] * (before - ddof)) if before else (0.0, 0.0, 0.0)
        total, mean, squares = pool(own, (added, batch[MEAN, c], batch[SQUARES, c]))
        state[RUNNING_MEAN, c] = mean
        state[RUNNING_VAR, c] = squares / (total - ddof) if total > 1 else 0.0


@per_channel
def _decay(state: Floats, batch: Floats, log_factor: float) -> None:
    """Each value fades those before it by the factor λ. `expm1` keeps 1 - λⁿ accurate for a long half-life."""
    for c in range(state.shape[1]):
        before, added = state[SEEN, c], batch[COUNT, c]
        if added == 0:
            continue
        whole = math.expm1(log_factor * (before + added))
        new = math.expm1(log_factor * added) / whole
        old = math.exp(log_factor * added) * math.expm1(log_factor * before) / whole
        gap = batch[MEAN, c] - state[RUNNING_MEAN, c]
        state[RUNNING_MEAN, c] = state[RUNNING_MEAN, c] + new * gap if new < 0.5 else batch[MEAN, c] - old * gap
        state[RUNNING_VAR, c] = old * (state[RUNNING_VAR, c] + new * gap * gap) + new * batch[SQUARES, c] / added


@per_channel
def _count(state: Floats, batch: Floats, fewest: int) -> tuple[bool, float]:
    updated, largest = False, 0.0
    for c in range(state.shape[1]):
        if batch[COUNT, c] >= fewest:
            state[SEEN, c] += batch[COUNT, c]
            state[BATCHES, c] += 1
            updated, largest = True, max(largest, state[SEEN, c], state[BATCHES, c])
    return updated, largest
