"""Moments that were measured elsewhere."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from bn_core.arrays import Floats, as_array
from bn_core.errors import InvalidInput, whole_number
from bn_core.profile.moments import Missing, Moments
from bn_core.profile.profile import Merger, Profile
from bn_core.profile.quantiles import MOST_CHANNELS, MOST_POINTS, ROUNDING, Quantiles
from bn_core.profile.shard import Shard
from bn_engine.layers.averaging import fewest_values
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.state import channel_counter, channel_vector, require_finite_result

_FEWEST_POINTS = 16  # unless they are all the values; fewer would be taken for a change of shape


def merge_shards(config: LayerConfig, shards: Sequence[Shard]) -> Profile:
    """The shards as one batch."""
    if not shards:
        raise InvalidInput("empty_batch", "the shards hold no values")
    merger, resolution = Merger(), MOST_POINTS
    for index, shard in enumerate(shards):
        merger.add(part := _profile(config, f"shards[{index}]", shard))
        resolution = min(resolution, part.resolution)
    total = merger.profile(resolution)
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
    quantiles = None if shard.points is None else _quantiles(config, f"{name}.points", shard.points, count, rows)
    return Profile.of(rows, Moments.of(count, mean, var), Missing(missing), quantiles)


def _quantiles(
    config: LayerConfig, name: str, points: Sequence[ArrayLike | None], count: Floats, rows: int
) -> Quantiles | None:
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
    return replace(Quantiles.of(padded, count, rows, int(coarsest)), noise=noise)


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
