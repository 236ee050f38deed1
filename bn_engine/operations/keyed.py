"""Statistics for each key: a table's rows go to the layers `MODEL.KEY`, and the layer `MODEL` stands behind them."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bn_core.arrays import Array, Floats
from bn_core.coefficients import coefficients, scaled, serving_keys
from bn_core.errors import Conflict, InvalidInput, NotFound
from bn_core.names import check_source, within
from bn_core.profile.accumulator import Keys
from bn_core.profile.categories import Carried
from bn_core.profile.moments import Moments
from bn_engine.backends.fused import FusedOperand
from bn_engine.catalog import pins
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.layers.averaging import fewest_values
from bn_engine.layers.batch import Batch
from bn_engine.layers.layer import Layer, Pin
from bn_engine.layers.scaling import divisor
from bn_engine.monitor.record.series import Series
from bn_engine.operations import models, writes
from bn_engine.operations.changes import Described
from bn_engine.operations.conditions import Conditions
from bn_engine.operations.keyed_tables import drop_order, is_keyed_table, key_config


class KeyedUpdate:
    """Commit `write`, then `finish`. The model's own layer holds the receipt and the stream's position."""

    def __init__(self, core: Core, layer: Layer, batch: Batch, keys: Keys, conditions: Conditions) -> None:
        batch.require_values(fewest := fewest_values(layer.config))
        if len(keys.labels) >= (limit := core.writer.policy.max_layers):
            raise Conflict(
                "limit_reached", f"the table has {len(keys.labels)} keys, and the limit of layers is {limit}"
            )
        self._core, self._layer, self._rows = core, layer, batch.samples
        self._was_put_whole = core.cache.heads[layer.name].place is not None
        whole = writes.folding(layer.config, core.normalizer.measure(batch).require_finite())
        self._parts = {}
        for name, rows, moments in _moments_by_key(batch.values, keys):
            if rows < fewest:
                raise InvalidInput(
                    "batch_too_small",
                    f"{name!r} has one row, and only averaging 'exact' or 'decay' can learn from that",
                )
            self._parts[name] = moments
        if conditions.key is not None:
            digest = batch.digest(f"by {keys.labels} {conditions.if_version} {conditions.offsets}")
            digest.update(keys.codes.astype("<i8").tobytes())
            conditions = conditions._replace(fingerprint=digest.digest())
        self._own = writes.update(layer.name, Described(whole, "observe", {}), conditions)

    @property
    def write(self) -> Write[writes.Outcome]:
        names = [self._layer.name, *self._parts]
        model = self._layer.name if self._was_put_whole else None
        return Write(names, self._apply, self._own.idempotency_key, creates=True, model=model, compound=True)

    def finish(self, outcome: writes.Outcome) -> None:
        if not outcome.replayed:
            self._core.on_rows(self._layer, "train", self._rows)

    def _apply(self, drafts: Mapping[str, Draft]) -> writes.Outcome:
        outcome = self._own.apply(drafts)
        if outcome.replayed:
            return outcome
        table, own = outcome.layer, drafts[self._layer.name]
        if self._was_put_whole:
            members = [draft.head for name, draft in drafts.items() if draft.head.layer and within(name, table.name)]
            if is_keyed_table(own.head, members, gets_keys=True):
                drop_order(drafts, table.name, members)
        if new := sum(drafts[name].head.layer is None for name in self._parts):
            own.ledger.require_room(new)
        of_new_keys = key_config(table.config)
        for name, moments in self._parts.items():
            draft = drafts[name]
            layer = writes.unfrozen(draft.head.layer or draft.create(of_new_keys))
            _require_same_channels(layer, table)
            draft.advance(writes.learnt(layer, key_config(table.config, layer.config), moments), "observe")
        return outcome


def layers_of(core: Core, model: str, keys: Sequence[str], snapshot: str | None) -> tuple[Layer, list[Layer | None]]:
    """The model's own layer and each key's, at one moment. A key has none if it is unknown, or came after the tag."""
    while True:  # again only if the tag moves, and its version goes, between the two reads
        heads = core.cache.heads_of([model, *keys])
        own = pins.current(heads[0])
        if snapshot is None:
            return own, [head.layer for head in heads[1:]]
        pins.pinned_version(heads[0], Pin(snapshot))
        try:
            holding = models.holding(model, [head for head in heads if head.layer], snapshot)
        except NotFound as error:  # or an older key would be served as an unknown one is
            raise NotFound(
                error.code,
                f"{error.detail}, though {model!r} has. Only a snapshot of the whole model holds the keys too: "
                f"`bnserve snapshot {model} {snapshot} --model --replace`, or PUT /v1/models/{model}/snapshots/TAG",
            ) from None
        tagged = [(pins.current(head), head.tags[snapshot].version) for head in holding]
        if found := core.cache.at_versions(tagged):
            by_name = {layer.name: layer for layer in found}
            return found[0], [by_name.get(name) for name in keys]
        core.cache.refresh([model])


def _coefficients(own: Layer, layers: Sequence[Layer | None], min_count: int) -> Floats:
    """Return [3, keys, C]: the statistics that serve each key, with the γ, β and ε of the table's own layer."""

    def statistics(layer: Layer) -> Floats:
        _require_same_channels(layer, own)
        if layer.config.eps == own.config.eps:
            return layer.yardstick
        config = layer.config.model_copy(update={"eps": own.config.eps})
        return np.array([layer.state.running_mean, divisor(config, layer.state)])

    serving = [layer or own for layer in layers]
    of_keys, counts = np.array([*map(statistics, serving)]), np.array([layer.state.count for layer in serving])
    return coefficients(*serving_keys(of_keys, counts, own.yardstick, min_count), own.state.weight, own.state.bias)


def _moments_by_key(rows: Array, keys: Keys) -> Iterator[tuple[str, int, Moments]]:
    """Yield each key's layer, its number of rows, and their moments."""
    in_order = np.ascontiguousarray(rows[np.argsort(keys.codes, kind="stable")], np.float64)[:, :, np.newaxis]
    ends = np.bincount(keys.codes, minlength=len(keys.labels)).cumsum().tolist()
    for name, start, end in zip(keys.labels, [0, *ends], ends, strict=False):
        yield name, end - start, FusedOperand(in_order[start:end]).moments(True)


def infer(
    core: Core,
    own: Layer,
    layers: Sequence[Layer | None],
    batch: Batch,
    keys: Keys,
    min_count: int,
    series: Series,
    clip: float = math.inf,
    record: bool = True,
    categories: Carried | None = None,
) -> Array:
    """Over the batch. All the rows count as traffic of the model's own layer, and each in its key's feed."""
    check_source(series.source, record)
    if batch.grid.size:
        measured = core.normalizer.measure(batch)
        if record:
            seen, rows = core.recorder.look_at(own, series, measured), batch.values.copy()
        _apply_by_key(batch, keys.codes, _coefficients(own, layers, min_count), clip)
        if record:
            core.recorder.count(own, series, batch, seen, categories)
            core.recorder.steps.add_keys(own, series.pin.snapshot, keys, layers, rows)
    core.on_rows(own, "infer", batch.samples)
    return batch.values


def _apply_by_key(batch: Batch, codes: Array, by_key: Floats, clip: float) -> None:
    present = ~np.isnan(batch.values)
    with np.errstate(all="ignore"):
        batch.values[:] = scaled(batch.values, (each[codes] for each in by_key)).clip(-clip, clip)
    if (present & ~np.isfinite(batch.values)).any():
        raise batch.overflow()
    batch.require_narrower_fit()


def _require_same_channels(layer: Layer, own: Layer) -> None:
    if not layer.config.reads_batches_like(own.config):
        raise Conflict("config_conflict", f"layer {layer.name!r} has other channels than {own.name!r}; delete it")
