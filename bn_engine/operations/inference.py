"""Inference, here or elsewhere, counted towards drift."""

import math
from collections.abc import Mapping, Sequence

from bn_engine.arrays import Array
from bn_engine.baseline import Profile
from bn_engine.batch import Batch
from bn_engine.config import check_name
from bn_engine.core import Core
from bn_engine.errors import InvalidInput, naming
from bn_engine.layer import CURRENT, Layer, Pin
from bn_engine.monitor.drift.assessment import assess_batch
from bn_engine.monitor.drift.verdicts import Drift
from bn_engine.monitor.drift.versions import Versions
from bn_engine.monitor.record.recorder import Seen
from bn_engine.monitor.record.traffic import PLAIN, Series, Traffic
from bn_engine.shards import Shard, merge_shards


def infer(
    core: Core,
    layer: Layer,
    pin: Pin,
    batch: Batch,
    clip: float = math.inf,
    source: str | None = None,
    record: bool = True,
) -> Array:
    """Normalize with the layer's statistics. The output is written over the batch."""
    if not clip > 0:
        raise InvalidInput("invalid_value", f"clip must be above 0, got {clip}")
    check_source(source, record)
    if batch.grid.size:
        series = PLAIN if source is None and pin == CURRENT else Series(pin, source)
        seen: Seen | None
        if batch.is_few_rows:  # the recorder measures many such batches at once
            seen = batch.grid.tobytes()
            core.normalizer.apply_to_few(batch, layer.transform, float(clip))
        else:
            measured = core.normalizer.measure(batch)
            seen = core.recorder.look_at(layer, series, measured) if record else None
            measured.apply(layer.transform, float(clip))
        if record and seen:
            core.recorder.count(layer, series, batch, seen)
    core.on_rows(layer, "infer", batch.samples)
    return batch.values


def watch(
    core: Core,
    traffic: Mapping[Layer, Sequence[Shard]],
    pin: Pin = CURRENT,
    source: str | None = None,
    own_pins: Mapping[str, Pin] | None = None,
    unmeasured: int = 0,
) -> dict[Layer, int]:
    """Count inference that ran elsewhere: all of it, or none. Returns each layer's rows.

    `unmeasured` are further rows that the sender's sample left out. They count for its volume alone.
    """
    check_source(source)
    merged = {}
    for layer, shards in traffic.items():
        with naming(layer.name):
            merged[layer] = merge_shards(layer.config, shards)
    for layer, profile in merged.items():
        core.recorder.record_shards(layer, Series((own_pins or {}).get(layer.name, pin), source), profile, unmeasured)
        core.on_rows(layer, "infer", profile.samples)
    return {layer: profile.samples for layer, profile in merged.items()}


def compare(core: Core, layer: Layer, pin: Pin, rows: Batch | Sequence[Shard]) -> tuple[Drift, Profile]:
    """The drift of these rows alone, and what they look like. Records nothing."""
    yardstick = core.recorder.yardstick(layer)
    if isinstance(rows, Batch):
        rows.require_values(1, "compare")
        measured, traffic = core.normalizer.measure(rows), Traffic.empty(layer.config.num_features)
        cells = rows.grid.size // layer.config.num_features
        traffic.add(measured.moments, measured.operand.survey(yardstick), yardstick, cells, rows.samples, 0)
        profile = measured.profile()
        traffic.summary = profile.summary
    else:
        profile = merge_shards(layer.config, rows)
        traffic = Traffic.of_shards(profile, yardstick)
    return assess_batch(Versions(core.cache, core.cache.get(layer.name), pin), layer, traffic), profile


def check_source(source: str | None, record: bool = True) -> None:
    if source is not None:
        check_name(source, "source")
        if not record:
            raise InvalidInput("invalid_value", "a source names recorded traffic, so it needs record=true")
