"""Moments that were measured elsewhere."""

from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from bn_engine.averaging import fewest_values
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput, whole_number
from bn_engine.moments import Moments
from bn_engine.state import channel_counter, channel_vector, require_finite_result


class Shard(NamedTuple):
    count: ArrayLike  # type: ignore[assignment]  # values: one number, or one a channel
    mean: ArrayLike
    var: ArrayLike  # biased
    samples: int | None = None  # the rows behind the values; by default one value a row


def merge_shards(config: LayerConfig, shards: Sequence[Shard]) -> tuple[Moments, int]:
    """The shards as one batch, and the rows behind it."""
    total, samples = Moments.empty(config.num_features), 0
    for index, shard in enumerate(shards):
        count = channel_counter(config, f"shards[{index}].count", shard.count)
        mean = channel_vector(config, f"shards[{index}].mean", shard.mean)
        var = channel_vector(config, f"shards[{index}].var", shard.var, signed=False)
        total.absorb(Moments.of(count, mean, var))
        samples += (
            int(count.max()) if shard.samples is None else whole_number(f"shards[{index}].samples", shard.samples, 1)
        )
    require_finite_result(config, "the shards' mean", total.mean)
    require_finite_result(config, "the shards' variance", total.var)
    if not total.count.any():
        raise InvalidInput("empty_batch", "the shards hold no values")
    return total, samples


def require_enough(config: LayerConfig, batch: Moments) -> None:
    """Refuse merged shards that would be too small as a tensor."""
    fewest = fewest_values(config)
    channel = int(batch.count.argmax() if config.missing == "skip" else batch.count.argmin())
    if batch.count[channel] < fewest:
        raise InvalidInput(
            "batch_too_small",
            f"the shards need at least {fewest} values a channel, "
            f"and {config.describe_channel(channel)} has {batch.count[channel]:.0f}",
        )
