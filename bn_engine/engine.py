"""The operations as a library: each call blocks its thread until it is done."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from bn_core.arrays import Array, as_array
from bn_core.errors import Conflict, InvalidInput
from bn_core.profile.shard import Shard
from bn_engine.backends.normalizer import Gradients
from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.layers.batch import Batch
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.monitor.drift.verdicts import Drift
from bn_engine.operations import baselines, inference, listing, writes
from bn_engine.operations.conditions import Conditions
from bn_engine.operations.learning import BatchUpdate, Output, ShardsUpdate

T = TypeVar("T")


class Engine(Core):
    """Durable, named BatchNorm layers. The methods that take a name never alter the caller's array."""

    watch = inference.watch
    versions = listing.versions

    def commit(self, write: Write[T]) -> T:
        """Run any of `bn_engine.writes`, and return once it is on disk."""
        return self.writer.submit(write).result()

    def create(self, name: str, **config: Any) -> Layer:
        return self.commit(writes.create(name, LayerConfig.of(**config)))[0]

    def layer(self, name: str, pin: Pin = CURRENT) -> Layer:
        return self.cache.get(name, pin)

    def train(self, name: str, x: ArrayLike, *, key: str | None = None) -> Array:
        """Normalize `x` with its own statistics, and update the running ones, once for each idempotency `key`."""
        return self._on_current(name, lambda layer: self._learn(layer, x, Output.BATCH, key))[0]

    def observe(self, name: str, x: ArrayLike, *, key: str | None = None) -> int:
        """Update the running statistics, and return the version made."""
        return self._on_current(name, lambda layer: self._learn(layer, x, Output.NONE, key))[1]

    def merge(self, name: str, shards: Sequence[Shard], *, key: str | None = None) -> int:
        """`observe` for a batch that is known by its shards' moments."""

        def merge_into(layer: Layer) -> int:
            update = ShardsUpdate(self, {layer: shards}, Conditions(key=key))
            return update.finish(self.commit(update.write))[name]

        return self._on_current(name, merge_into)

    def infer(
        self,
        name: str,
        x: ArrayLike,
        pin: Pin = CURRENT,
        *,
        clip: float = math.inf,
        source: str | None = None,
        record: bool = True,
    ) -> Array:
        layer, batch = self._batch(name, x, pin)
        return inference.infer(self, layer, pin, batch, clip, source, record)

    def put_baseline(self, name: str, x: ArrayLike, *, key: str | None = None) -> int:
        """Take `x` for normal traffic, and return the version made."""

        def take(layer: Layer) -> int:
            change = baselines.taking(self, layer, Batch(as_array(x, "data"), layer.config))
            return self.commit(writes.update(name, change, Conditions(key=key))).version

        return self._on_current(name, take)

    def compare(self, name: str, x: ArrayLike, pin: Pin = CURRENT) -> Drift:
        """The drift of `x` alone. Records nothing."""
        layer, batch = self._batch(name, x, pin)
        return inference.compare(self, layer, pin, batch)[0]

    def inverse(self, name: str, y: ArrayLike, pin: Pin = CURRENT) -> Array:
        return self.normalizer.inverse(*self._batch(name, y, pin))

    def backward(
        self, name: str, x: ArrayLike, grad_output: ArrayLike, pin: Pin = CURRENT, *, training: bool = True
    ) -> Gradients:
        layer, batch = self._batch(name, x, pin)
        upstream = Batch(as_array(grad_output, "grad_output"), layer.config)
        return self.normalizer.backward(layer, batch, upstream, training=training)

    def _learn(self, layer: Layer, x: ArrayLike, output: Output, key: str | None) -> tuple[Array, int]:
        update = BatchUpdate(self, layer, Batch(as_array(x, "data"), layer.config), output, Conditions(key=key))
        outcome = self.commit(update.write)
        return update.finish(outcome), outcome.version

    def _on_current(self, name: str, write: Callable[[Layer], T]) -> T:
        """Run a write with the cached layer, and again if that was refused by a layer that another process replaced."""
        layer = self.layer(name)
        try:
            return write(layer)
        except (InvalidInput, Conflict):
            if not self.cache.were_replaced([layer]):
                raise
        return write(self.layer(name))

    def _batch(self, name: str, x: ArrayLike, pin: Pin = CURRENT) -> tuple[Layer, Batch]:
        layer = self.layer(name, pin)
        return layer, Batch(as_array(x, "data"), layer.config)
