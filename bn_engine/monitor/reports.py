"""Drift and history, read from the buckets of all processes."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from bn_engine.catalog.cache import Cache
from bn_engine.errors import NotFound, Unavailable
from bn_engine.layer import CURRENT, Layer, Pin
from bn_engine.monitor import bucket_rows
from bn_engine.monitor.buckets import TIERS, Bucket, coarsened, total_traffic
from bn_engine.monitor.drift import Comparison, compare, onset
from bn_engine.monitor.recorder import Recorder
from bn_engine.monitor.traffic import Traffic
from bn_engine.store.database import Database

DEFAULT_WINDOW = 300
_MOST_POINTS = 120
_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200)


@dataclass(frozen=True)
class Drift:
    layer: Layer  # as it is now
    reference: Layer  # the version that the traffic is compared with
    pin: Pin
    samples: int
    channels: Comparison
    since: int | None  # when the worst drifted channel most likely began to shift

    @property
    def drifted(self) -> bool:
        return bool(self.channels.drifted.any())


@dataclass(frozen=True)
class History:
    drift: Drift
    step: int
    points: list[tuple[Bucket, Comparison]]


class Reports:
    def __init__(self, database: Database, cache: Cache, recorder: Recorder) -> None:
        self._database = database
        self._cache = cache
        self._recorder = recorder

    def drift(self, name: str, window: float = DEFAULT_WINDOW, pin: Pin = CURRENT) -> Drift:
        layer = self._cache.get(name)
        self._flush(layer)
        return self._assess(layer, self._read(layer, window), pin)

    def all_drift(self, window: float = DEFAULT_WINDOW) -> Iterator[Drift]:
        """The drift of every layer that had traffic in the window."""
        self._flush()
        with self._database.reading() as session:
            names = bucket_rows.names_with_traffic(session, time.time() - window, len(TIERS))
        for layer in filter(None, map(self._cache.peek, names)):
            drift = self._assess(layer, self._read(layer, window), CURRENT)
            if drift.channels.worst_score is not None:
                yield drift

    def history(self, name: str, window: float = DEFAULT_WINDOW, pin: Pin = CURRENT) -> History:
        """Each point's traffic is held against the pinned version, or else against its own time's statistics."""
        layer = self._cache.get(name)
        self._flush(layer)
        stored = self._read(layer, window)
        drift = self._assess(layer, stored, pin)
        finest = max((TIERS[bucket.tier].width for bucket in stored), default=1)
        least = math.ceil(window / _MOST_POINTS)
        step = next(step for step in _STEPS if step >= least and step % finest == 0)
        idle, points = Traffic.empty(layer.config.num_features), []
        for bucket in coarsened(stored, 0, step)[-_MOST_POINTS:]:
            statistics = bucket.statistics if drift.pin == CURRENT else drift.reference.state.table
            eps, threshold = drift.reference.config.eps, layer.config.drift_threshold
            points.append((bucket, compare(bucket.traffic or idle, statistics, eps, threshold)))
        return History(drift, step, points)

    def _flush(self, only: Layer | None = None) -> None:
        with suppress(Unavailable):  # a full disk can still be read
            self._recorder.flush(only)

    def _read(self, layer: Layer, window: float) -> list[Bucket]:
        with self._database.reading() as session:
            return bucket_rows.read(session, layer, time.time() - window)

    def _assess(self, layer: Layer, stored: list[Bucket], pin: Pin) -> Drift:
        traffic = total_traffic(stored, layer.config.num_features)
        reference, pin = self._reference(layer, pin, traffic.pin)
        channels = compare(traffic, reference.state.table, reference.config.eps, layer.config.drift_threshold)
        since = None
        if channels.drifted.any():
            served = [(bucket.starts_at, bucket.traffic) for bucket in stored if bucket.traffic]
            since = served[onset([stretch for _, stretch in served], channels.culprit, reference)][0]
        return Drift(layer, reference, pin, traffic.rows, channels, since)

    def _reference(self, layer: Layer, asked: Pin, served: Pin) -> tuple[Layer, Pin]:
        pin = served if asked == CURRENT else asked
        try:
            reference = layer if pin == CURRENT else self._cache.get(layer.name, pin)
        except NotFound:
            if asked != CURRENT:
                raise
            return layer, CURRENT  # the traffic's pin has since expired or been deleted
        return (reference, pin) if reference.first_version == layer.first_version else (layer, CURRENT)
