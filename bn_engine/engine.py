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
    """Durable, named BatchNorm layers in this process. The methods that take a name never alter the caller's array.

    Threads may share an engine, and engines and servers may share a store. End it with `close` or a `with` block.
    Args:
        store: The path of an SQLite file, or a PostgreSQL URL.
        device: "cpu", "cuda" or "cuda:N". "auto" uses a GPU for the work at which it is faster.
        fused_kernels: False makes the CPU run the torch code that a GPU runs.
        policy: How much the store keeps.
    >>> with Engine("layers.db", device="cpu") as engine:
    ...     engine.create("features", num_features=3).version
    0
    """

    watch = inference.watch
    versions = listing.versions

    def commit(self, write: Write[T]) -> T:
        """Run a write, and return its result once it is on disk.

        Args:
            write: What a function of `bn_engine.writes` returned.
        >>> engine.commit(writes.snapshot("sensors", "previous")).created
        True
        """
        return self.writer.submit(write).result()

    def create(self, name: str, **config: Any) -> Layer:
        """Create a layer. If it exists with this config, nothing changes. Another config raises `Conflict`.

        Args:
            name: The layer's name.
            **config: The fields of a `LayerConfig`.
        >>> engine.create("features", feature_names=["age", "income"]).config.num_features
        2
        """
        return self.commit(writes.create(name, LayerConfig.of(**config)))[0]

    def layer(self, name: str, pin: Pin = CURRENT) -> Layer:
        """Return one version of a layer.

        Args:
            name: The layer's name.
            pin: The version to use. The default is the current version.
        >>> engine.layer("sensors", Pin(snapshot="prod")).state.running_mean
        array([ 2., 20.])
        """
        return self.cache.get(name, pin)

    def train(self, name: str, x: ArrayLike, *, key: str | None = None) -> Array:
        """Normalize a batch with its own statistics, and update the running statistics.

        Args:
            name: The layer's name.
            x: The batch, as an array or nested lists.
            key: An idempotency key. A repeat with this key is not applied again.
        >>> engine.train("sensors", [[0.0, 5.0], [8.0, 7.0]])
        array([[-1., -1.], [ 1., 1.]])
        """
        return self._on_current(name, lambda layer: self._learn(layer, x, Output.BATCH, key))[0]

    def observe(self, name: str, x: ArrayLike, *, key: str | None = None) -> int:
        """Update the running statistics from a batch, and return the new version's number.

        Args:
            name: The layer's name.
            x: The batch, as an array or nested lists.
            key: An idempotency key. A repeat with this key is not applied again.
        >>> [engine.observe("sensors", rows, key="batch-7") for attempt in range(2)]
        [2, 2]
        """
        return self._on_current(name, lambda layer: self._learn(layer, x, Output.NONE, key))[1]

    def merge(self, name: str, shards: Sequence[Shard], *, key: str | None = None) -> int:
        """Observe a batch that was measured elsewhere, and return the new version's number.

        Args:
            name: The layer's name.
            shards: The moments of the batch's parts.
            key: An idempotency key. A repeat with this key is not applied again.
        >>> engine.merge("sensors", [Shard(count=50, mean=[2.0, 20.0], var=[1.0, 100.0])])
        2
        """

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
        """Normalize a batch with the stored statistics, and count it as traffic.

        Args:
            name: The layer's name.
            x: The batch, as an array or nested lists.
            pin: The version to use. The default is the current version.
            clip: Limit the output to ± this value.
            source, record: The sender that this traffic counts under. With `record=False` it does not count.
        >>> engine.infer("sensors", [[9.0, 10.0]], Pin(snapshot="prod"), clip=3)
        array([[ 3., -1.]])
        """
        layer, batch = self._batch(name, x, pin)
        return inference.infer(self, layer, pin, batch, clip, source, record)

    def put_baseline(self, name: str, x: ArrayLike, *, key: str | None = None) -> int:
        """Replace the baseline, which describes a layer's normal traffic, and return the new version's number.

        Args:
            name: The layer's name.
            x: At least 30 normal rows.
            key: An idempotency key. A repeat with this key is not applied again.
        >>> engine.put_baseline("sensors", rows)
        2
        """

        def take(layer: Layer) -> int:
            change = baselines.taking(self, layer, Batch(as_array(x, "data"), layer.config))
            return self.commit(writes.update(name, change, Conditions(key=key))).version

        return self._on_current(name, take)

    def compare(self, name: str, x: ArrayLike, pin: Pin = CURRENT) -> Drift:
        """Report the drift of one batch alone. Nothing is recorded.

        Args:
            name: The layer's name.
            x: The batch, as an array or nested lists.
            pin: The version to use. The default is the current version.
        >>> engine.compare("sensors", rows + 5).drifted
        True
        """
        layer, batch = self._batch(name, x, pin)
        return inference.compare(self, layer, pin, batch)[0]

    def inverse(self, name: str, y: ArrayLike, pin: Pin = CURRENT) -> Array:
        """Undo `infer`: turn normalized values back into the data's own units.

        Args:
            name: The layer's name.
            y: The normalized batch.
            pin: The version to use. The default is the current version.
        >>> engine.inverse("sensors", [[2.0, -1.0]])
        array([[ 4., 10.]])
        """
        return self.normalizer.inverse(*self._batch(name, y, pin))

    def backward(
        self, name: str, x: ArrayLike, grad_output: ArrayLike, pin: Pin = CURRENT, *, training: bool = True
    ) -> Gradients:
        """Return the gradients of the input, γ and β for one forward pass. The layer does not change.

        Args:
            name: The layer's name.
            x, grad_output: The pass's input, and the gradient of its output.
            pin: The version to use. The default is the current version.
            training: Whether the pass was `train`, and not `infer`.
        >>> engine.backward("sensors", rows, np.ones_like(rows)).grad_bias
        array([100., 100.])
        """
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
