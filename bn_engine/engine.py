"""Durable, named BatchNorm layers: the maths, the catalog and the monitor, put together."""

import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from bn_engine.batch import Batch
from bn_engine.catalog import writes
from bn_engine.catalog.cache import Cache
from bn_engine.catalog.policy import Policy
from bn_engine.catalog.writer import Write, Writer
from bn_engine.catalog.writes import Conditions
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput, SetupError, Unavailable
from bn_engine.housekeeping import Housekeeper
from bn_engine.jit import Array
from bn_engine.layer import CURRENT, Layer, Pin
from bn_engine.learning import Lesson, Output
from bn_engine.monitor.drift import assumed_tails
from bn_engine.monitor.recorder import Recorder
from bn_engine.monitor.reports import Reports
from bn_engine.normalizer import Gradients, Normalizer
from bn_engine.shards import Shard, merge_shards, require_enough
from bn_engine.store import open_store
from bn_engine.store.layers import VersionSummary, list_versions

T = TypeVar("T")


class Engine:
    """Thread-safe, and any number of engines may share a store.

    The methods that take a name block until they are done, and never alter the caller's array. A server
    uses the parts instead (`cache`, `writer`, `Lesson`), so that it can wait without holding a thread.
    """

    def __init__(
        self,
        store: str | os.PathLike[str],
        *,
        device: str = "auto",
        fused_kernels: bool = True,
        policy: Policy | None = None,
    ) -> None:
        policy = policy or Policy()
        self.normalizer = Normalizer(device, fused_kernels=fused_kernels)
        self.database = open_store(store)
        try:
            self.cache = Cache(self.database)
        except Unavailable as error:
            self.database.close()
            raise SetupError(error.code, f"cannot open the store {self.database.label}: {error}") from None
        self.writer = Writer(self.database, self.cache, policy)
        self.recorder = Recorder(self.database, self.cache)
        self.reports = Reports(self.database, self.cache, self.recorder)
        self.writer.on_commit.append(self.recorder.note_commit)
        self.housekeeper = Housekeeper(self.database, self.cache, self.writer, self.recorder, policy)
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=job, args=[self._stop], name=f"bn-{job.__name__}", daemon=True)
            for job in (self.cache.follow, self.housekeeper.keep_flushing, self.housekeeper.keep_tidying)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        if not self._stop.is_set():
            self._stop.set()
            for thread in self._threads:
                thread.join()
            self.writer.close()
            self.housekeeper.flush()
            self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def commit(self, write: Write[T]) -> T:
        """Run any of `bn_engine.writes`, and return once it is on disk."""
        return self.writer.submit(write).result()

    def create(self, name: str, **config: Any) -> Layer:
        return self.commit(writes.create(name, LayerConfig.of(**config)))[0]

    def layer(self, name: str, pin: Pin = CURRENT) -> Layer:
        return self.cache.get(name, pin)

    def versions(self, name: str, limit: int = 100) -> list[VersionSummary]:
        """The retained versions, newest first."""
        with self.database.reading() as session:
            return list_versions(session, name, limit)

    def train(self, name: str, x: ArrayLike, *, key: str | None = None) -> Array:
        """Normalize `x` with its own statistics, and update the running ones, once for each `key`."""
        lesson, write = self._lesson(name, x, Output.BATCH, key)
        return lesson.output(self.commit(write).layer)

    def observe(self, name: str, x: ArrayLike, *, key: str | None = None) -> int:
        """Update the running statistics, and return the version made."""
        return self.commit(self._lesson(name, x, Output.NONE, key)[1]).version

    def merge(self, name: str, shards: Sequence[Shard]) -> int:
        """`observe` for a batch that is known by its shards' moments."""
        return self.commit(writes.update(name, self.shards_change(self.layer(name), shards)[0])).version

    def infer(self, name: str, x: ArrayLike, pin: Pin = CURRENT, *, clip: float = math.inf) -> Array:
        if not clip > 0:
            raise InvalidInput("invalid_value", f"clip must be above 0, got {clip}")
        layer = self.layer(name, pin)
        return self.serve(layer, pin, Batch(np.asarray(x), layer.config), float(clip))

    def inverse(self, name: str, y: ArrayLike, pin: Pin = CURRENT) -> Array:
        layer = self.layer(name, pin)
        return self.normalizer.inverse(layer, Batch(np.asarray(y), layer.config))

    def backward(
        self, name: str, x: ArrayLike, grad_output: ArrayLike, pin: Pin = CURRENT, *, training: bool = True
    ) -> Gradients:
        layer = self.layer(name, pin)
        batch, upstream = (Batch(np.asarray(array), layer.config) for array in (x, grad_output))
        return self.normalizer.backward(layer, batch, upstream, training=training)

    def serve(self, layer: Layer, pin: Pin, batch: Batch, clip: float = math.inf) -> Array:
        """Inference, written over the batch and counted towards the layer's drift."""
        if batch.grid.size:
            measured = self.normalizer.measure(batch)
            tails = measured.apply(layer.transform, clip)
            self.recorder.record(layer, pin, measured.moments, tails, batch.samples)
        return batch.values

    def watch(self, traffic: Mapping[Layer, Sequence[Shard]], pin: Pin = CURRENT) -> dict[Layer, int]:
        """Count inference that ran elsewhere towards drift: all of it, or none. Returns each layer's rows."""
        merged = {}
        for layer, shards in traffic.items():
            with writes.naming(layer.name):
                merged[layer] = merge_shards(layer.config, shards)
        for layer, (moments, samples) in merged.items():
            self.recorder.record(layer, pin, moments, assumed_tails(moments, layer.state.running_mean), samples)
        return {layer: samples for layer, (_, samples) in merged.items()}

    @staticmethod
    def shards_change(layer: Layer, shards: Sequence[Shard]) -> tuple[writes.Change, int]:
        """The change that learns from shards as from one batch, and the rows behind them."""
        with writes.naming(layer.name):
            moments, samples = merge_shards(layer.config, shards)
            require_enough(layer.config, moments)
        return writes.folding(layer.config, moments), samples

    def _lesson(self, name: str, x: ArrayLike, output: Output, key: str | None) -> tuple[Lesson, Write[writes.Outcome]]:
        batch = Batch(np.asarray(x), self.layer(name).config)
        conditions = writes.UNCONDITIONAL
        if key is not None:
            digest = xxhash.xxh3_128(f"{output} {batch.values.dtype} {batch.values.shape}".encode())
            digest.update(batch.values.reshape(-1).view(np.uint8).data)
            conditions = Conditions(None, key, digest.digest())
        lesson = Lesson(self.normalizer, batch, output)
        return lesson, writes.update(name, lesson.change, conditions)
