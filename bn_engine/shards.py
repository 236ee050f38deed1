"""Moments that were measured elsewhere."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bn_engine.arrays import Array, Floats, as_array
from bn_engine.averaging import fewest_values
from bn_engine.baseline import Profile
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput, whole_number
from bn_engine.moments import Moments
from bn_engine.state import channel_counter, channel_vector, require_finite_result
from bn_engine.summary import MOST_CHANNELS, MOST_POINTS, ROUNDING, Summary

Points = Sequence[ArrayLike | None] | Array


class Shard(NamedTuple):
    count: ArrayLike  # type: ignore[assignment]  # values: one number, or one a channel
    mean: ArrayLike
    var: ArrayLike  # biased
    samples: int | None = None  # the rows behind the values; by default one value a row
    missing: ArrayLike | None = None  # one count a channel; by default, what it has fewer than the fullest one
    points: Points | None = None  # for each channel, k values, the i-th at the rank (i + ½)/k


def merge_shards(config: LayerConfig, shards: Sequence[Shard]) -> Profile:
    """The shards as one batch."""
    parts = [_profile(config, f"shards[{index}]", shard) for index, shard in enumerate(shards)]
    total = Profile.merged(parts, config.num_features)
    require_finite_result(config, "the shards' mean", total.moments.mean)
    require_finite_result(config, "the shards' variance", total.moments.var)
    if not (total.moments.count.any() or total.missing.any()):
        raise InvalidInput("empty_batch", "the shards hold no values")
    return total


def _profile(config: LayerConfig, name: str, shard: Shard) -> Profile:
    count = channel_counter(config, f"{name}.count", shard.count)
    mean = channel_vector(config, f"{name}.mean", shard.mean)
    var = channel_vector(config, f"{name}.var", shard.var, signed=False)
    rows = None if shard.samples is None else whole_number(f"{name}.samples", shard.samples, 1)
    if shard.missing is None:
        missing = max(count.max(), rows or 0) - count
    else:
        missing = channel_counter(config, f"{name}.missing", shard.missing)
    rows = rows or int((count + missing).max())
    summary = None if shard.points is None else _summary(config, f"{name}.points", shard.points, count, rows)
    return Profile(rows, Moments.of(count, mean, var), missing, summary)


def _summary(config: LayerConfig, name: str, points: Points, count: Floats, rows: int) -> Summary | None:
    if len(points) != config.num_features:
        raise InvalidInput(
            "shape_mismatch", f"{name} needs {config.num_features} lists, one a channel; got {len(points)}"
        )
    lists = [as_array([] if values is None else values, name).astype(np.float64) for values in points]
    for channel, values in enumerate(lists):
        if values.ndim != 1 or len(values) > MOST_POINTS or (values[1:] < values[:-1]).any():
            rule = f"up to {MOST_POINTS} numbers in ascending order"
            raise InvalidInput("invalid_value", f"{name} needs {rule} at {config.describe_channel(channel)}")
        if not np.isfinite(values).all():
            raise InvalidInput("non_finite_input", f"{name} must be finite at {config.describe_channel(channel)}")
    if not (k := max(map(len, lists))) or len(lists) > MOST_CHANNELS:
        return None
    padded = np.full((len(lists), k), np.nan)
    for channel, values in enumerate(lists):
        padded[channel, : len(values)] = values
    # The points are the ranks of all the shard's values, so only their fewness adds to those values' noise.
    sizes = np.array([max(len(values), 1) for values in lists])
    noise = 1 / np.clip(count, 1, max(rows, 1)) + (sizes < count) * (ROUNDING / sizes) ** 2
    return Summary.of(padded, count, rows)._replace(noise=noise)


def require_enough(config: LayerConfig, batch: Moments) -> None:
    """Refuse merged shards that would be too small as a tensor."""
    if not batch.count.any():
        raise InvalidInput("empty_batch", "the shards hold no values")
    fewest = fewest_values(config)
    channel = int(batch.count.argmax() if config.missing == "skip" else batch.count.argmin())
    if batch.count[channel] < fewest:
        raise InvalidInput(
            "batch_too_small",
            f"the shards need at least {fewest} values a channel, "
            f"and {config.describe_channel(channel)} has {batch.count[channel]:.0f}",
        )
