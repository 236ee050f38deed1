"""Learning from a batch, or from its shards' moments: measured before the commit, and answered after it."""

import math
from collections.abc import Container, Mapping, Sequence
from enum import Enum

from bn_core.arrays import Array
from bn_core.profile.shard import Shard
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.errors import naming
from bn_engine.layers.averaging import fewest_values
from bn_engine.layers.batch import Batch
from bn_engine.layers.layer import Layer
from bn_engine.layers.shards import merge_shards, require_enough
from bn_engine.layers.transform import Transform
from bn_engine.monitor.record.series import Series
from bn_engine.operations import baselines, writes
from bn_engine.operations.changes import Described
from bn_engine.operations.conditions import Conditions


class Output(Enum):
    """Which statistics normalize the batch that a layer learns from."""

    NONE = "none"
    BATCH = "batch"
    RUNNING = "running"  # the ones that the batch has just updated


class BatchUpdate:
    """Commit `write`, then `finish`. Only an output near overflow makes the transaction read the batch."""

    def __init__(
        self,
        core: Core,
        layer: Layer,
        batch: Batch,
        output: Output,
        conditions: Conditions,
        clip: float = math.inf,
        record_as: Series | None = None,
    ) -> None:
        """With `record_as`, the batch also counts as inference traffic."""
        self._record_as = record_as
        batch.require_values(2 if output is Output.BATCH else fewest_values(batch.config))
        self._core, self._layer, self._batch, self._output, self._clip = core, layer, batch, output, clip
        self._measured = core.normalizer.measure(batch)
        self._measured.require_finite()
        self._checked: Transform | None = None
        if conditions.key is not None:
            conditions = conditions._replace(fingerprint=self._fingerprint(conditions))
        self._conditions = conditions

    @property
    def write(self) -> Write[writes.Outcome]:
        """Not kept, because it refers back to this object, and the batch must not wait for the garbage collector."""
        change = Described(self._change, "train" if self._output is Output.BATCH else "observe", {})
        return writes.update(self._layer.name, change, self._conditions)

    def finish(self, outcome: writes.Outcome) -> Array:
        """The batch, normalized as asked by the version that the write made or, for a replay, once made."""
        if not outcome.replayed:
            self._core.on_rows(self._layer, "train", self._batch.samples)
        if self._output is not Output.NONE:
            layer, recorder = outcome.layer, self._core.recorder
            series = None if outcome.replayed else self._record_as
            if series:
                seen = recorder.look_at(layer, series, self._measured)
            self._measured.apply(self._checked or self._transform(layer), self._clip)
            if series:
                recorder.count(layer, series, self._batch, seen)
        return self._batch.values

    def _change(self, draft: Draft) -> Layer:
        layer = writes.folded(draft.layer, self._batch.config, self._measured.moments)
        if self._output is not Output.NONE:  # an output that overflows is refused while nothing has changed
            self._checked = self._transform(layer)
            self._core.normalizer.require_fit(self._measured, self._checked, self._clip)
        return layer

    def _transform(self, layer: Layer) -> Transform:
        if self._output is Output.BATCH:
            return Transform.of_batch(layer.config, layer.state, self._measured.moments)
        return Transform.running(layer.config, layer.state)

    def _fingerprint(self, conditions: Conditions) -> bytes:
        digest, if_version = self._batch.digest(str(self._output)), conditions.if_version
        if conditions.offsets:
            digest.update(f"{conditions.offsets}".encode(errors="replace"))
        if (if_version, self._clip) != (None, math.inf):
            digest.update(f"{if_version} {self._clip}".encode())
        return digest.digest()


class ShardsUpdate:
    """Each layer learns from its shards as from one batch: all, or none. Commit `write`, then `finish`."""

    def __init__(
        self,
        core: Core,
        shards: Mapping[Layer, Sequence[Shard]],
        conditions: Conditions,
        into_baseline: Container[str] = (),
    ) -> None:
        """The layers named in `into_baseline` also merge their shards into their baselines."""
        self._core = core
        self._prepared = {
            layer: shards_change(layer, parts, layer.name in into_baseline) for layer, parts in shards.items()
        }
        self.write = writes.update_all({x.name: change for x, (change, _) in self._prepared.items()}, conditions)

    def finish(self, outcomes: Mapping[str, writes.Outcome]) -> dict[str, int]:
        """The version that each layer made."""
        for layer, (_, rows) in self._prepared.items():
            if not outcomes[layer.name].replayed:
                self._core.on_rows(layer, "train", rows)
        return {name: outcome.version for name, outcome in outcomes.items()}


def shards_change(layer: Layer, shards: Sequence[Shard], into_baseline: bool = False) -> tuple[writes.Change, int]:
    """The change that learns from shards as from one batch, and the rows behind them."""
    with naming(layer.name):
        profile = merge_shards(layer.config, shards)
        require_enough(layer.config, profile.moments)
    change = writes.folding(layer.config, profile.moments)
    return baselines.extending(change, profile) if into_baseline else change, profile.rows
