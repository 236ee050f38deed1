"""Drift and history, read from the buckets of all processes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from bn_core.errors import Unavailable
from bn_core.names import check_name
from bn_core.profile.profile import Merger, Profile
from bn_engine.catalog.cache import Cache
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.monitor.blindness import Blindness
from bn_engine.monitor.drift.assessment import assess
from bn_engine.monitor.drift.history import DriftHistory, history
from bn_engine.monitor.drift.verdicts import Drift
from bn_engine.monitor.drift.versions import Versions
from bn_engine.monitor.drift.window import Window
from bn_engine.monitor.record import bucket_rows
from bn_engine.monitor.record.bucket_rows import Stretch
from bn_engine.monitor.record.recorder import Recorder
from bn_engine.monitor.record.series import OTHER_SOURCES, within_limits
from bn_engine.monitor.record.tails import Tails
from bn_engine.store.database import Database, Row, Session

DEFAULT_WINDOW = 300
BUCKET_OVERHEAD = 200  # reading any bucket costs as much as so many of its channels

_MOST_LAYERS_SIZED = 1000  # for more, the estimate would not be a short read
_CHANNELS_TOGETHER = 4096
_FLUSH_PATIENCE_SECONDS = 0.5


class Reports:
    def __init__(self, database: Database, cache: Cache, recorder: Recorder, blindness: Blindness) -> None:
        self._blindness = blindness
        self._database = database
        self._cache = cache
        self._recorder = recorder

    def drift(
        self,
        name: str,
        window: float = DEFAULT_WINDOW,
        pin: Pin = CURRENT,
        source: str | None = None,
        until: float | None = None,
    ) -> Drift:
        """Report on the traffic of `window` seconds, up to `until` or else up to now."""
        layer = self._cache.get(name)
        with self._window(layer, window, source, until) as stored:
            [report] = assess([Window.of(Versions(self._cache, layer, pin), stored, until is not None)])
        self._blindness.require_sight(report.drifted)
        return report

    def drifts(
        self,
        layers: Iterable[Layer],
        window: float,
        pin: Pin = CURRENT,
        source: str | None = None,
        until: float | None = None,
    ) -> Iterator[Drift]:
        """Yield each layer's report on the traffic that has been flushed. The layers are taken a few at a time."""
        remaining = iter(layers)
        while some := self._next_drifts(remaining, window, pin, source, until):
            yield from some

    def history(
        self,
        name: str,
        window: float = DEFAULT_WINDOW,
        pin: Pin = CURRENT,
        source: str | None = None,
        channels: list[int] | None = None,
        until: float | None = None,
    ) -> DriftHistory:
        layer = self._cache.get(name)
        with self._window(layer, window, source, until) as stored:
            report = history(Window.of(Versions(self._cache, layer, pin), stored, until is not None), window, channels)
        self._blindness.require_sight(report.drift.drifted)
        return report

    def profile(self, layer: Layer, window: float) -> Profile:
        """Return the recorded traffic of all pins and sources, as a baseline takes it."""
        merger = Merger()
        merger.add(Profile.empty(layer.config.num_features))
        with self._window(layer, window, None) as stored:
            for stretch in stored:
                if stretch.samples:
                    merger.add(stretch.traffic().without(Tails))
        self._blindness.require_sight()
        return merger.profile()

    def widened(self, window: float) -> float:
        """Return a window that is long enough to hold a bucket of each busy layer, however seldom they are stored."""
        return max(window, 2 * self._recorder.interval)

    def marks(self, layers: Sequence[Layer], window: float) -> dict[str, Row]:
        """Return a mark for each layer with any history in the window. The mark changes when that history does."""
        with suppress(Unavailable):
            self._recorder.flush_if_affordable(layers, _FLUSH_PATIENCE_SECONDS)
        return self._stored_marks(layers, window)

    def size(self, layers: Sequence[Layer], window: float) -> float:
        """Estimate how many stored values a report on these layers reads."""
        if len(layers) > _MOST_LAYERS_SIZED:
            return math.inf
        marks = self._stored_marks(layers, window)
        buckets = [1 + marks.get(layer.name, (0,))[0] for layer in layers]  # one may yet be flushed
        widths = [layer.config.num_features + BUCKET_OVERHEAD for layer in layers]
        return float(np.dot(buckets, widths))

    def flush(self, layers: Sequence[Layer], open_steps: bool = False) -> None:
        with suppress(Unavailable):  # a store that is full or locked can still be read
            self._recorder.flush(layers, _FLUSH_PATIENCE_SECONDS, open_steps=open_steps)

    def _stored_marks(self, layers: Sequence[Layer], window: float) -> dict[str, Row]:
        with self._database.reading() as session:
            return bucket_rows.marks(session, [layer.name for layer in layers], self._recorder.clock.now() - window)

    def _next_drifts(
        self, layers: Iterator[Layer], window: float, pin: Pin, source: str | None, until: float | None
    ) -> list[Drift]:
        """Assess as many of the layers as fit in memory together."""
        windows, load = [], 0.0
        with self._database.reading() as session:
            for layer in layers:
                stored, channels = self._read(session, layer, window, source, until), layer.config.num_features
                windows.append(Window.of(Versions(self._cache, layer, pin), stored, until is not None))
                width = len(windows[-1].by_pin) * channels + len(stored)  # dating takes a channel for each bucket
                load += width / _CHANNELS_TOGETHER + len(stored) / bucket_rows.rows_at_once(channels)
                if load >= 1:
                    break
            return assess(windows)

    @contextmanager
    def _window(
        self, layer: Layer, window: float, source: str | None, until: float | None = None
    ) -> Iterator[list[Stretch]]:
        self.flush([layer])
        with self._database.reading() as session:
            yield self._read(session, layer, window, source, until)

    def _read(
        self, session: Session, layer: Layer, window: float, source: str | None, until: float | None
    ) -> list[Stretch]:
        if source not in (None, OTHER_SOURCES):
            check_name(source, "source")
        end = self._recorder.clock.now() if until is None else until
        stored = bucket_rows.read(session, layer, end - window, until)
        if source is not None:
            names = within_limits(stretch for stretch in stored if stretch.samples)
            own = {series for series, name in names.items() if source in (series.source, name.source)}
            for stretch in stored:
                stretch.samples *= stretch.series in own  # the others still tell the statistics of their time
        return stored
