"""Counting a table's rows that were scaled elsewhere, by a version that was fetched some time ago."""

from contextlib import suppress

from bn_core.errors import Conflict, InvalidInput, NotFound
from bn_core.profile.categories import Categories
from bn_core.profile.groups import Groups
from bn_engine.core import Core
from bn_engine.layers.layer import Layer, Pin
from bn_engine.operations import inference, keyed
from bn_engine.operations.measured_table import MeasuredTable


def record(core: Core, layer: Layer, pin: Pin, source: str | None, table: MeasuredTable) -> None:
    """Count the table as the traffic of `layer`, and of each of its keys. It may read the store."""
    if not layer.config.reads_batches_like(table.config):
        raise Conflict("config_conflict", f"layer {layer.name!r} now has other channels; fetch it again")
    if table.history:
        raise InvalidInput("invalid_value", "traffic is dated on arrival, so it has no steps")
    watchlist = core.cache.heads[layer.name].alarm.watchlist  # the sender's may be older
    parts = [Categories.of(x.counts(), watchlist) if isinstance(x, Categories) else x for x in table.parts]
    inference.watch(core, {layer: [table.whole]}, pin, source, notes=inference.Notes(others=parts))
    if table.by_key:
        served = _served(core, layer, pin, table.by_key)
        core.recorder.steps.add_key_groups(layer, pin.snapshot, table.by_key, served)


def _served(core: Core, layer: Layer, pin: Pin, by_key: Groups) -> list[Layer | None]:
    """Return the version of each key that served, or None for all if the pin has moved since the table was fetched."""
    with suppress(NotFound):
        own, layers = keyed.layers_of(core, layer.name, by_key.labels, pin.snapshot)
        if own.version == layer.version:
            return [key if key and key.config.reads_batches_like(own.config) else None for key in layers]
    return [None] * len(by_key.labels)
