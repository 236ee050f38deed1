"""Drift and history, read from the buckets of all processes."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bn_engine.baseline import Baseline, Profile
from bn_engine.catalog.cache import Cache
from bn_engine.config import check_name
from bn_engine.errors import NotFound, Unavailable
from bn_engine.layer import CURRENT, Layer, Pin
from bn_engine.monitor import bucket_rows
from bn_engine.monitor.buckets import TIERS, Bucket, by_slot
from bn_engine.monitor.drift import Comparison, compare, misfit, onset
from bn_engine.monitor.evidence import Evidence, Reference
from bn_engine.monitor.recorder import Recorder
from bn_engine.monitor.series import OTHER_PINS, OTHER_SOURCES, within_limits
from bn_engine.monitor.traffic import MISSING, Series, Traffic
from bn_engine.store.database import Database

DEFAULT_WINDOW = 300
_MOST_POINTS = 120
_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 3600, 7200, 21_600, 43_200)
_LEAST_SHARE = 0.1  # of the rows, for a pin to decide the verdict
_ONSET_STEPS = 60


class Verdict(NamedTuple):
    """On the traffic of one pin."""

    pin: Pin
    version: Layer  # that it is compared with
    samples: int
    served_at: float
    channels: Comparison

    @property
    def drifted(self) -> bool:
        return bool(self.channels.reasons.any())


@dataclass(frozen=True)
class Drift:
    layer: Layer  # as it is now
    reference: Layer  # the version that the traffic is compared with
    pin: Pin
    samples: int
    channels: Comparison
    since: int | None  # when the worst drifted channel most likely began to shift
    baseline: Baseline | None
    pins: list[Verdict]
    sources: dict[str, Verdict]

    @property
    def drifted(self) -> bool:
        return bool(self.channels.reasons.any())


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
        return self._assess(layer, self._window(layer, window, source), pin)

    def all_drift(self, window: float = DEFAULT_WINDOW) -> Iterator[Drift]:
        """The drift of every layer that had traffic in the window."""
        self._flush()
        with self._database.reading() as session:
            names = bucket_rows.names_with_traffic(session, time.time() - window, len(TIERS))
        for layer in filter(None, map(self._cache.peek, names)):
            if (drift := self._assess(layer, self._read(layer, window), CURRENT)).samples:
                yield drift

    def judge(self, version: Layer, pin: Pin, traffic: Traffic) -> Drift:
        """Traffic that was never recorded, against one version."""
        layer = self._cache.get(version.name)
        verdict = _verdict(pin, version, [Evidence(self._reference(layer, version), [traffic])])
        baseline = self._cache.baseline_for(version)
        return Drift(layer, version, pin, verdict.samples, verdict.channels, None, baseline, [verdict], {})

    def history(
        self, name: str, window: float = DEFAULT_WINDOW, pin: Pin = CURRENT, source: str | None = None
    ) -> History:
        """Each point's traffic is held against the pinned version, or else against its own time's statistics."""
        layer = self._cache.get(name)
        stored = self._window(layer, window, source)
        drift = self._assess(layer, stored, pin)
        finest = max((TIERS[bucket.tier].width for bucket in stored), default=1)
        least = math.ceil(window / _MOST_POINTS)
        step = next(step for step in _STEPS if step >= least and step % finest == 0)
        reference, points = self._reference(layer, drift.reference), []
        for start, group in [*by_slot(stored, step)][-_MOST_POINTS:]:
            last = max(group, key=lambda bucket: bucket.version)
            evidence = Evidence(reference.serving(last.statistics) if drift.pin == CURRENT else reference)
            for bucket in group:
                if bucket.traffic:
                    evidence.add(bucket.traffic, with_summary=TIERS[bucket.tier].span <= step)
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

    def _assess(self, layer: Layer, stored: list[Bucket], asked: Pin) -> Drift:
        served = [(bucket, bucket.traffic) for bucket in stored if bucket.traffic]
        names = within_limits(traffic for _, traffic in served)
        pins = {series.pin for series in names.values()} or {CURRENT}
        versions = {pin: self._version(layer, asked, pin) for pin in pins}
        references = {version.version: self._reference(layer, version) for version, _ in versions.values()}
        evidence = {
            series: Evidence(references[versions[series.pin][0].version]) for series in {*names.values()} or {Series()}
        }
        for _, traffic in served:
            evidence[names[traffic.series]].add(traffic)

        def verdicts(chosen: Iterable[Series]) -> tuple[Verdict, list[Verdict]]:
            """The one that decides, and that of each pin."""
            parts: defaultdict[Pin, list[Evidence]] = defaultdict(list)
            for series in chosen:
                parts[series.pin].append(evidence[series])
            each = [_verdict(pin, versions[pin][0], group) for pin, group in parts.items()]
            each.sort(key=lambda verdict: (verdict.samples, verdict.served_at), reverse=True)
            deciding = _deciding(each)
            alike = [
                part
                for pin, group in parts.items()
                if versions[pin][0].version == deciding.version.version
                for part in group
            ]
            if len(alike) == len(parts[deciding.pin]):
                return deciding, each
            # A tag and its version's number serve the same statistics, so they count together unless they disagree.
            pooled = _verdict(deciding.pin, deciding.version, alike)
            return pooled if asked != CURRENT or pooled.drifted == deciding.drifted else deciding, each

        main, each_pin = verdicts(evidence)
        sources = {}
        for source in sorted({series.source for series in evidence if series.source}):
            deciding, its_pins = verdicts(series for series in evidence if series.source == source)
            sources[source] = deciding._replace(samples=sum(verdict.samples for verdict in its_pins))
        since, reference = None, references[main.version.version]
        if main.drifted:
            own = [bucket for bucket, traffic in served if asked != CURRENT or names[traffic.series].pin == main.pin]
            since = _since(own, main.channels, reference)
        pin = asked if asked != CURRENT else versions[main.pin][1]
        pins_served = each_pin if served else []
        return Drift(
            layer, main.version, pin, main.samples, main.channels, since, reference.baseline, pins_served, sources
        )

    def _reference(self, layer: Layer, version: Layer) -> Reference:
        baseline = self._cache.baseline_for(version)
        return Reference(version.yardstick, version.config.eps, layer.config.drift_threshold, baseline)

    def _version(self, layer: Layer, asked: Pin, served: Pin) -> tuple[Layer, Pin]:
        pin = served if asked == CURRENT else asked
        try:
            version = layer if pin in (CURRENT, OTHER_PINS) and asked == CURRENT else self._cache.get(layer.name, pin)
        except NotFound:
            if asked != CURRENT:
                raise
            return layer, CURRENT  # the traffic's pin has since expired or been deleted
        return (
            (version, pin) if version.first_version == layer.first_version and pin != OTHER_PINS else (layer, CURRENT)
        )


def _verdict(pin: Pin, version: Layer, parts: Sequence[Evidence]) -> Verdict:
    total = parts[0]
    if len(parts) > 1:
        total = Evidence(total.reference)
        for part in parts:
            total.absorb(part)
    return Verdict(pin, version, total.traffic.rows, total.traffic.served_at, compare(total))


def _deciding(busiest_first: Sequence[Verdict]) -> Verdict:
    """A canary's few rows must not flip the verdict."""
    enough = _LEAST_SHARE * sum(verdict.samples for verdict in busiest_first)
    drifted = [verdict for verdict in busiest_first if verdict.drifted and verdict.samples >= enough]
    return max(drifted, key=lambda verdict: verdict.channels.worst_score or 0, default=busiest_first[0])


def _since(served: Sequence[Bucket], channels: Comparison, reference: Reference) -> int:
    channel = channels.culprit
    if reference.baseline and channels.reasons_of(channel) == ["statistics"]:
        # The traffic never changed. The question is since when the statistics have been about as they are now.
        now = reference.statistics[:, channel]
        with np.errstate(all="ignore"):
            gaps = [misfit(now, reference.serving(each.statistics).statistics[:, channel]) for each in served]
        earlier = [index for index, gap in enumerate(gaps) if gap > reference.threshold]
        return served[(earlier[-1] + 1) % len(served) if earlier else 0].starts_at
    slots = [*by_slot(served, 1)]
    size = math.ceil(len(slots) / _ONSET_STEPS)
    groups = [slots[first : first + size] for first in range(0, len(slots), size)]
    stretches = [[each.traffic for _, slot in group for each in slot if each.traffic] for group in groups]
    return groups[onset(stretches, channel, reference)][0][0]
