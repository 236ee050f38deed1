"""Moments that were measured elsewhere."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bn_engine.arrays import Array, Floats, as_array
from bn_engine.averaging import fewest_values
from bn_engine.baseline import Accumulation, Profile
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput, whole_number
from bn_engine.moments import Moments
from bn_engine.state import channel_counter, channel_vector, require_finite_result
from bn_engine.summary import MOST_CHANNELS, MOST_POINTS, ROUNDING, Summary

_FEWEST_POINTS = 16  # unless they are all the values; fewer would be taken for a change of shape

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
    accumulation, resolution = Accumulation(config.num_features), MOST_POINTS
    for index, shard in enumerate(shards):
        part = _profile(config, f"shards[{index}]", shard)
        accumulation.add(part)
        resolution = min(resolution, part.resolution)
    total = accumulation.profile(resolution)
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
    sizes = np.array([*map(len, lists)])
    sizes[sizes < np.minimum(count, _FEWEST_POINTS)] = 0
    if not sizes.any() or len(lists) > MOST_CHANNELS:
        return None
    padded = np.full((len(lists), sizes.max()), np.nan)
    for channel in np.flatnonzero(sizes).tolist():
        padded[channel, : sizes[channel]] = lists[channel]
    # The points are the ranks of all the shard's values, so only their fewness adds to those values' noise.
    noise = 1 / np.clip(count, 1, max(rows, 1)) + (sizes < count) * (ROUNDING / np.maximum(sizes, 1)) ** 2
    coarsest = sizes[(sizes > 0) & (sizes < count)].min(initial=MOST_POINTS)
    return Summary.of(padded, count, rows, int(coarsest))._replace(noise=noise)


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
