"""One layer's verdict on a stretch of traffic: for each pin, for each source, and as a whole."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bn_engine.baseline import Baseline
from bn_engine.catalog.cache import Cache
from bn_engine.errors import NotFound
from bn_engine.layer import CURRENT, Layer, Pin
from bn_engine.monitor.bucket_rows import Stretch
from bn_engine.monitor.buckets import by_slot
from bn_engine.monitor.drift import Comparison, compare, compare_all, onset
from bn_engine.monitor.evidence import Evidence, Reference
from bn_engine.monitor.model_verdict import Reading
from bn_engine.monitor.rules import misfit
from bn_engine.monitor.series import OTHER_PINS, within_limits
from bn_engine.monitor.traffic import Series, Traffic
from bn_engine.scaling import padding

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

    def reading(self, part: Verdict | None = None) -> Reading:
        """Of all the traffic, or of one source's."""
        samples, channels = (part.samples, part.channels) if part else (self.samples, self.channels)
        return Reading.of(samples, channels, self.layer.config.drift_threshold, self.baseline is not None)


class Assessment:
    def __init__(self, cache: Cache, layer: Layer, asked: Pin = CURRENT) -> None:
        """With an `asked` pin, all traffic is held against that version."""
        self._cache, self._layer, self._asked = cache, layer, asked
        self._versions: dict[Pin, tuple[Layer, Pin]] = {}
        self._references: dict[int, Reference] = {}
        self._served: list[Stretch] = []
        self._names: dict[Series, Series] = {}
        self._totals: dict[Pin, Evidence] = {}
        self._sources: dict[str, Verdict] = {}

    def of_window(self, stored: Sequence[Stretch]) -> Drift:
        return self.conclude(compare_all(self.gather(stored)))

    def gather(self, stored: Sequence[Stretch]) -> Iterable[Evidence]:
        """The evidence that `conclude` needs compared, which can be done together with that of other layers."""
        self._served = [stretch for stretch in stored if stretch.samples]
        self._names = within_limits(self._served)
        by_source: dict[str | None, dict[Pin, list[Stretch]]] = {}
        for stretch in self._served:
            pin, source = self._names[stretch.series]
            by_source.setdefault(source, {}).setdefault(pin, []).append(stretch)
        for source, by_pin in by_source.items():  # one at a time, since evidence is far larger than traffic
            own = {pin: self._evidence(pin, stretches) for pin, stretches in by_pin.items()}
            if source and len(by_source) > 1:
                self._sources[source] = _of_source(*self._verdicts(own, compare_all(own.values())))
            for pin, evidence in own.items():
                if self._totals.setdefault(pin, evidence) is not evidence:
                    self._totals[pin].absorb(evidence)
        self._totals = self._totals or {CURRENT: self._evidence(CURRENT)}
        return self._totals.values()

    def conclude(self, compared: Mapping[Evidence, Comparison]) -> Drift:
        main, pins = self._verdicts(self._totals, compared)
        sources = dict(sorted(self._sources.items()))
        if not sources and self._served and (only := self._names[self._served[0].series].source):
            sources = {only: _of_source(main, pins)}
        since, reference = None, self.reference(main.version)
        if main.drifted:
            numbers = {series: self._version(name.pin)[0].version for series, name in self._names.items()}
            since = _since([x for x in self._served if numbers[x.series] == main.version.version], main, reference)
        pin, pins = self._version(main.pin)[1], pins if self._served else []
        return Drift(
            self._layer, main.version, pin, main.samples, main.channels, since, reference.baseline, pins, sources
        )

    def of_batch(self, version: Layer, traffic: Traffic) -> Drift:
        reference = self.reference(version)
        evidence = Evidence(reference, [traffic])
        verdict = _verdict(self._asked, version, evidence, compare(evidence))
        samples, channels = verdict.samples, verdict.channels
        return Drift(self._layer, version, self._asked, samples, channels, None, reference.baseline, [verdict], {})

    def reference(self, version: Layer) -> Reference:
        if version.version not in self._references:
            threshold, baseline = self._layer.config.drift_threshold, self._cache.baseline_for(version)
            eps = padding(version.config, baseline.profile.moments if baseline else version.state)
            self._references[version.version] = Reference(version.yardstick, eps, threshold, baseline)
        return self._references[version.version]

    def _evidence(self, pin: Pin, stretches: Sequence[Stretch] = ()) -> Evidence:
        reference = self.reference(self._version(pin)[0])
        return Evidence(reference, (stretch.traffic(reference.baseline is not None) for stretch in stretches))

    def _verdicts(
        self, by_pin: Mapping[Pin, Evidence], compared: Mapping[Evidence, Comparison]
    ) -> tuple[Verdict, list[Verdict]]:
        """The one that decides, and that of each pin, busiest first."""
        each = [_verdict(pin, self._version(pin)[0], evidence, compared[evidence]) for pin, evidence in by_pin.items()]
        if len(each) == 1:
            return each[0], each
        each.sort(key=lambda verdict: (verdict.samples, verdict.served_at), reverse=True)
        # A canary's few rows must not flip the verdict, nor may pooled pins, which are held against the wrong version.
        enough = _LEAST_SHARE * sum(verdict.samples for verdict in each)
        named = [verdict for verdict in each if verdict.pin != OTHER_PINS] or each
        drifted = [verdict for verdict in named if verdict.drifted and verdict.samples >= enough]
        deciding = max(drifted, key=lambda verdict: verdict.channels.worst_score or 0, default=named[0])
        alike = [by_pin[verdict.pin] for verdict in each if verdict.version.version == deciding.version.version]
        if len(alike) == 1:
            return deciding, each
        # A tag and its version's number serve the same statistics, so they count together unless they disagree.
        total = self._evidence(deciding.pin)
        for evidence in alike:
            total.absorb(evidence)
        pooled = _verdict(deciding.pin, deciding.version, total, compare(total))
        return pooled if self._asked != CURRENT or pooled.drifted == deciding.drifted else deciding, each

    def _version(self, served: Pin) -> tuple[Layer, Pin]:
        """The version that a pin's traffic is held against, and the pin that leads to it."""
        pin, layer = served if self._asked == CURRENT else self._asked, self._layer
        if pin not in self._versions:
            self._versions[pin] = layer, CURRENT  # also for a pin that has since expired or been deleted
            if self._asked != CURRENT:
                self._versions[pin] = self._cache.get(layer.name, pin), pin
            elif pin not in (CURRENT, OTHER_PINS):
                with suppress(NotFound):
                    self._versions[pin] = self._cache.get(layer.name, self._cache.lasting(layer.name, pin)), pin
        return self._versions[pin] if self._versions[pin][0].first_version == layer.first_version else (layer, CURRENT)


def _verdict(pin: Pin, version: Layer, evidence: Evidence, channels: Comparison) -> Verdict:
    return Verdict(pin, version, evidence.traffic.rows, evidence.traffic.served_at, channels)


def _of_source(deciding: Verdict, each: Sequence[Verdict]) -> Verdict:
    return deciding._replace(samples=sum(verdict.samples for verdict in each))


def _since(served: Sequence[Stretch], verdict: Verdict, reference: Reference) -> int:
    channel = verdict.channels.culprit
    if verdict.channels.reasons_of(channel) == ["statistics"]:
        # The traffic never changed. The question is since when the statistics have been about as they are now.
        now = reference.statistics[:, channel]
        with np.errstate(all="ignore"):
            gaps = [misfit(now, reference.serving(each.statistics()).statistics[:, channel]) for each in served]
        earlier = [index for index, gap in enumerate(gaps) if gap > reference.threshold]
        later = served[earlier[-1] + 1 :] if earlier else served
        return later[0].starts_at if later else max(int(verdict.version.updated_at), served[0].starts_at)
    slots = [*by_slot(served, 1)]
    size = math.ceil(len(slots) / _ONSET_STEPS)
    groups = [slots[first : first + size] for first in range(0, len(slots), size)]
    summarized = reference.baseline is not None
    steps = [(each.traffic(summarized) for _, slot in group for each in slot) for group in groups]
    return groups[onset(steps, channel, reference)][0][0]
