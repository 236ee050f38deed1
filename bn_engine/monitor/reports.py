"""Drift and history, read from the buckets of all processes."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from bn_engine.baseline import Profile
from bn_engine.catalog.cache import Cache
from bn_engine.config import check_name
from bn_engine.errors import Unavailable
from bn_engine.layer import CURRENT, Layer, Pin
from bn_engine.monitor import bucket_rows
from bn_engine.monitor.assessment import Assessment, Drift
from bn_engine.monitor.buckets import TIERS, Bucket, by_slot
from bn_engine.monitor.drift import Comparison, compare
from bn_engine.monitor.evidence import Evidence
from bn_engine.monitor.recorder import Recorder
from bn_engine.monitor.series import OTHER_SOURCES, within_limits
from bn_engine.monitor.traffic import MISSING, Traffic
from bn_engine.store.database import Database
from bn_engine.summary import Summary

DEFAULT_WINDOW = 300
_MOST_POINTS = 120
_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 3600, 7200, 21_600, 43_200)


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

    def drift(self, name: str, window: float = DEFAULT_WINDOW, pin: Pin = CURRENT, source: str | None = None) -> Drift:
        layer = self._cache.get(name)
        return Assessment(self._cache, layer, pin).of_window(self._window(layer, window, source))

    def all_drift(self, window: float = DEFAULT_WINDOW) -> Iterator[Drift]:
        """The drift of every layer that had traffic in the window."""
        self._flush()
        with self._database.reading() as session:
            names = bucket_rows.names_with_traffic(session, time.time() - window, len(TIERS))
        for layer in filter(None, map(self._cache.peek, names)):
            if (drift := Assessment(self._cache, layer).of_window(self._read(layer, window))).samples:
                yield drift

    def history(
        self, name: str, window: float = DEFAULT_WINDOW, pin: Pin = CURRENT, source: str | None = None
    ) -> History:
        """Each point's traffic is held against the pinned version, or else against its own time's statistics."""
        layer = self._cache.get(name)
        stored = self._window(layer, window, source)
        assessment = Assessment(self._cache, layer, pin)
        drift = assessment.of_window(stored)
        finest = max((TIERS[bucket.tier].width for bucket in stored), default=1)
        least = math.ceil(window / _MOST_POINTS)
        step = next(step for step in _STEPS if step >= least and step % finest == 0)
        reference, points = assessment.reference(drift.reference), []
        served = [(bucket, bucket.traffic) for bucket in stored if bucket.traffic]
        # An older summary spans several steps, and each of them is judged by it.
        summaries: defaultdict[tuple[int, int], list[Summary]] = defaultdict(list)
        for bucket, traffic in served:
            summaries[_span(bucket)] += [traffic.summary] if traffic.summary else []
        for start, group in [*by_slot(stored, step)][-_MOST_POINTS:]:
            last = max(group, key=lambda bucket: bucket.version)
            stretches = [Traffic(each.traffic.table, each.traffic.samples) for each in group if each.traffic]
            evidence = Evidence(reference.serving(last.statistics) if drift.pin == CURRENT else reference, stretches)
            for span in {_span(each) for each in group if each.traffic}:
                for summary in summaries[span]:
                    evidence.add_summary(summary)
            points.append((replace(last, starts_at=start, traffic=evidence.traffic), compare(evidence)))
        return History(drift, step, points)

    def profile(self, layer: Layer, window: float) -> Profile:
        """The recorded traffic of all pins and sources."""
        traffic = [bucket.traffic for bucket in self._window(layer, window, None) if bucket.traffic]
        parts = [Profile(each.rows, each.moments, each.table[MISSING], each.summary) for each in traffic]
        return Profile.merged(parts, layer.config.num_features)

    def _window(self, layer: Layer, window: float, source: str | None) -> list[Bucket]:
        if source not in (None, OTHER_SOURCES):
            check_name(source, "source")
        self._flush(layer)
        stored = self._read(layer, window)
        if source is None:
            return stored
        names = within_limits(bucket.traffic for bucket in stored if bucket.traffic)
        own = {series for series, name in names.items() if source in (series.source, name.source)}
        return [each if each.traffic and each.traffic.series in own else replace(each, traffic=None) for each in stored]

    def _flush(self, only: Layer | None = None) -> None:
        with suppress(Unavailable):  # a full disk can still be read
            self._recorder.flush(only)

    def _read(self, layer: Layer, window: float) -> list[Bucket]:
        with self._database.reading() as session:
            return bucket_rows.read(session, layer, time.time() - window)


def _span(bucket: Bucket) -> tuple[int, int]:
    return bucket.tier, bucket.starts_at // TIERS[bucket.tier].span
