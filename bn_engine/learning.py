"""A batch on its way through a write: measured before, folded during, normalized after the commit."""

import math
from enum import Enum

from bn_engine.averaging import fewest_values
from bn_engine.batch import Batch
from bn_engine.catalog import writes
from bn_engine.catalog.draft import Draft
from bn_engine.jit import Array
from bn_engine.layer import Layer
from bn_engine.normalizer import Normalizer
from bn_engine.transform import Transform


class Output(Enum):
    """Which statistics normalize the batch that a layer learns from."""

    NONE = "none"
    BATCH = "batch"
    RUNNING = "running"  # the ones that the batch has just updated


class Lesson:
    """Only `change` runs inside the transaction, and only an output near overflow makes it read the batch."""

    def __init__(self, normalizer: Normalizer, batch: Batch, output: Output, clip: float = math.inf) -> None:
        batch.require_values(2 if output is Output.BATCH else fewest_values(batch.config))
        self.batch = batch
        self._normalizer = normalizer
        self._output = output
        self._clip = clip
        self._measured = normalizer.measure(batch)
        self._fold = writes.folding(batch.config, self._measured.require_finite())
        self._checked: Transform | None = None

    def change(self, draft: Draft) -> Layer:
        layer = self._fold(draft)
        if self._output is not Output.NONE:  # an output that overflows is refused while nothing has changed
            self._checked = self._transform(layer)
            self._normalizer.require_fit(self._measured, self._checked, self._clip)
        return layer

    def output(self, layer: Layer) -> Array:
        """The batch, normalized by the version that the write made or, for a replay, once made."""
        self._measured.apply(self._checked or self._transform(layer), self._clip)
        return self.batch.values

    def _transform(self, layer: Layer) -> Transform:
        if self._output is Output.BATCH:
            return Transform.of_batch(layer.config, layer.state, self._measured.moments)
        return Transform.running(layer.config, layer.state)
