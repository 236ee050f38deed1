"""Inference, here or elsewhere, counted towards drift."""

import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from bn_core.arrays import Array
from bn_core.errors import InvalidInput
from bn_core.names import check_source
from bn_core.profile.categories import Carried
from bn_core.profile.part import Part
from bn_core.profile.profile import Profile
from bn_core.profile.shard import Alteration, Shard
from bn_engine.core import Core
from bn_engine.errors import naming
from bn_engine.layers.batch import Batch
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.layers.shards import merge_shards
from bn_engine.monitor.drift.assessment import assess_batch
from bn_engine.monitor.drift.verdicts import Drift
from bn_engine.monitor.drift.versions import Versions
from bn_engine.monitor.parts import Altered, BatchMeans, Blank, Unmeasured
from bn_engine.monitor.record.recorder import Seen
from bn_engine.monitor.record.series import PLAIN, Series
from bn_engine.monitor.record.tails import Totals, with_tails


def infer(
    core: Core,
    layer: Layer,
    pin: Pin,
    batch: Batch,
    clip: float = math.inf,
    source: str | None = None,
    record: bool = True,
    categories: Carried | None = None,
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
            core.recorder.count(layer, series, batch, seen, categories)
    core.on_rows(layer, "infer", batch.samples)
    return batch.values


class Notes(NamedTuple):
    """What a sender tells the alarm, besides its moments."""

    unmeasured: int = 0  # further rows that its sample left out. With those, a layer needs no shards
    blank: int = 0  # of the measured rows
    altered: Mapping[str, Alteration] = MappingProxyType({})  # by layer
    others: Sequence[Part | None] = ()  # of a table, such as its categories

    def parts(self, layer: str) -> Iterator[Part | None]:
        yield Unmeasured(self.unmeasured) if self.unmeasured else None
        yield from self.others
        yield Blank(self.blank) if self.blank else None
        yield Altered(self.altered[layer]) if layer in self.altered else None


def watch(
    core: Core,
    traffic: Mapping[Layer, Sequence[Shard]],
    pin: Pin = CURRENT,
    source: str | None = None,
    own_pins: Mapping[str, Pin] | None = None,
    notes: Notes | None = None,
) -> dict[Layer, int]:
    """Count inference that ran elsewhere: all of it, or none. Returns each layer's rows."""
    check_source(source)
    notes, merged = notes or Notes(), {}
    for layer, shards in traffic.items():
        with naming(layer.name):
            is_empty = not shards and notes.unmeasured > 0
            profile = Profile.empty(layer.config.num_features) if is_empty else merge_shards(layer.config, shards)
            merged[layer] = profile.having(*notes.parts(layer.name))
    for layer, profile in merged.items():
        core.recorder.record_shards(layer, Series((own_pins or {}).get(layer.name, pin), source), profile)
        core.on_rows(layer, "infer", profile.rows)
    return {layer: profile.rows for layer, profile in merged.items()}


def compare(core: Core, layer: Layer, pin: Pin, rows: Batch | Sequence[Shard]) -> tuple[Drift, Profile]:
    """The drift of these rows alone, and what they look like. Records nothing."""
    yardstick = core.recorder.yardstick(layer)
    if isinstance(rows, Batch):
        rows.require_values(1, "compare")
        measured, totals = core.normalizer.measure(rows), Totals(layer.config.num_features)
        cells = rows.grid.size // layer.config.num_features
        totals.add(measured.moments, measured.operand.survey(yardstick), yardstick, cells, rows.samples)
        profile = measured.profile()
        traffic = totals.profile().having(profile.quantiles)
    else:
        profile = merge_shards(layer.config, rows).without(BatchMeans)
        traffic = with_tails(profile, yardstick)
    return assess_batch(Versions(core.cache, core.cache.get(layer.name), pin), layer, traffic), profile
