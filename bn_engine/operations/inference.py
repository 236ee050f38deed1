"""Inference, here or elsewhere, counted towards drift."""

import math
from collections.abc import Mapping, Sequence

from bn_engine.arrays import Array
from bn_engine.batch import Batch
from bn_engine.core import Core
from bn_engine.errors import InvalidInput, naming
from bn_engine.layer import CURRENT, Layer, Pin
from bn_engine.monitor.drift import assumed_tails
from bn_engine.shards import Shard, merge_shards


def infer(core: Core, layer: Layer, pin: Pin, batch: Batch, clip: float = math.inf) -> Array:
    """Normalize with the layer's statistics. The output is written over the batch."""
    if not clip > 0:
        raise InvalidInput("invalid_value", f"clip must be above 0, got {clip}")
    if batch.grid.size:
        measured = core.normalizer.measure(batch)
        tails = measured.apply(layer.transform, float(clip))
        core.recorder.record(layer, pin, measured.moments, tails, batch.samples)
    core.on_rows(layer, "infer", batch.samples)
    return batch.values


def watch(core: Core, traffic: Mapping[Layer, Sequence[Shard]], pin: Pin = CURRENT) -> dict[Layer, int]:
    """Count inference that ran elsewhere: all of it, or none. Returns each layer's rows."""
    merged = {}
    for layer, shards in traffic.items():
        with naming(layer.name):
            merged[layer] = merge_shards(layer.config, shards)
    for layer, (moments, rows) in merged.items():
        core.recorder.record(layer, pin, moments, assumed_tails(moments, layer.state.running_mean), rows)
        core.on_rows(layer, "infer", rows)
    return {layer: rows for layer, (_, rows) in merged.items()}
