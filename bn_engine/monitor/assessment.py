"""One layer's verdict on a stretch of traffic: for each pin, for each source, and as a whole."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.baseline import Baseline
from bn_engine.catalog.cache import Cache
from bn_engine.errors import NotFound
from bn_engine.layer import CURRENT, Layer, Pin
from bn_engine.monitor.bucket_rows import Stretch
from bn_engine.monitor.buckets import by_slot
from bn_engine.monitor.drift import REASONS, Comparison, Flags, compare, compare_all, onsets
from bn_engine.monitor.evidence import Evidence, Reference
from bn_engine.monitor.model_verdict import Reading
from bn_engine.monitor.rules import misfit
from bn_engine.monitor.series import OTHER_PINS, within_limits
from bn_engine.monitor.traffic import Series, Traffic
from bn_engine.scaling import padding

_LEAST_SHARE = 0.1  # of the rows, for a pin to decide the verdict
_MOMENTS, _STATISTICS = [REASONS.index("mean"), REASONS.index("spread")], REASONS.index("statistics")


class Only(Pin):
    """Asks for the traffic that was served under this pin, where a plain pin asks for all against its version."""


class Since(NamedTuple):
    time: int
    maybe_earlier: bool  # nothing in the window came before it


class Verdict(NamedTuple):
    """On the traffic of one pin."""

    pin: Pin
    version: Layer  # that it is compared with
    samples: int
    served_at: float
    channels: Comparison

    @property
    def drifted(self) -> bool:
        return self.channels.any_drifted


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
    maybe_earlier: bool = False

    @property
    def drifted(self) -> bool:
        return self.channels.any_drifted

    def reading(self, part: Verdict | None = None) -> Reading:
        """Of all the traffic, or of one source's."""
        samples, channels = (part.samples, part.channels) if part else (self.samples, self.channels)
        return Reading.of(samples, channels, self.layer.config.drift_threshold, self.baseline is not None)


class Assessment:
    def __init__(self, cache: Cache, layer: Layer, asked: Pin = CURRENT) -> None:
        """With an `asked` pin, all traffic is held against that version."""
        self._cache, self._layer = cache, layer
        self._only: Pin | None = asked if isinstance(asked, Only) else None
        self._asked = asked if self._only is None else CURRENT
        self._versions: dict[Pin, tuple[Layer, Pin]] = {}
        self._references: dict[int, Reference] = {}
        self._stored: Sequence[Stretch] = ()
        self._served: list[Stretch] = []
        self._names: dict[Series, Series] = {}
        self._totals: dict[Pin, Evidence] = {}
        self._sources: dict[str, Verdict] = {}

    def of_window(self, stored: Sequence[Stretch]) -> Drift:
        return conclude([self], compare_all(self.gather(stored)))[0]

    def gather(self, stored: Sequence[Stretch]) -> Iterable[Evidence]:
        """The evidence that `conclude` needs compared, which can be done together with that of other layers."""
        self._stored, self._served = stored, [stretch for stretch in stored if stretch.samples]
        self._names = within_limits(self._served)
        if self._only is not None:
            self._served = [x for x in self._served if self._only in (x.series.pin, self._names[x.series].pin)]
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
        self._totals = self._totals or {(idle := self._only or CURRENT): self._evidence(idle)}
        return self._totals.values()

    def undated(self, compared: Mapping[Evidence, Comparison]) -> Drift:
        main, pins = self._verdicts(self._totals, compared)
        sources = dict(sorted(self._sources.items()))
        if not sources and self._served and (only := self._names[self._served[0].series].source):
            sources = {only: _of_source(main, pins)}
        reference, pin, pins = self.reference(main.version), self._version(main.pin)[1], pins if self._served else []
        drift = Drift(
            self._layer, main.version, pin, main.samples, main.channels, None, reference.baseline, pins, sources
        )
        if not main.drifted:
            return drift
        drift = replace(drift, channels=self.blame(drift, main.channels.culprit))
        if (spoilt := drift.channels.reasons[_STATISTICS]).any():
            drift = replace(drift, sources={name: _excused(verdict, spoilt) for name, verdict in sources.items()})
        return drift

    def judged(self, drift: Drift) -> list[Stretch]:
        """The traffic that the verdict is on: that of the pins which lead to its version."""
        numbers = {
            series: self._version(self._names[series].pin)[0].version for series in {x.series for x in self._served}
        }
        return [stretch for stretch in self._served if numbers[stretch.series] == drift.reference.version]

    @np.errstate(all="ignore")
    def blame(self, drift: Drift, channel: int) -> Comparison:
        """Without a baseline, a gap between traffic and statistics does not say which of them moved. The window may.

        The statistics did, if those that last fitted `channel` fit the traffic that has come since, too.
        """
        channels, reference = drift.channels, self.reference(drift.reference)
        if drift.baseline or drift.pin != CURRENT or self._served[0].version == drift.reference.version:
            return channels
        served = self.judged(drift)
        if (good := last_fitting(served, channel, channels, reference)) is None:
            return channels
        then = reference.serving(served[good].statistics())
        later = compare(Evidence(then, (stretch.traffic(False) for stretch in served[good + 1 :] or served)))
        closer = later.score < misfit(mean_and_sigma(later, reference), reference.statistics)
        blamed, reasons = channels.reasons[_MOMENTS].any(axis=0) & closer & ~later.drifted, channels.reasons.copy()
        reasons[_MOMENTS] &= ~blamed
        reasons[_STATISTICS] |= blamed
        return replace(channels, reasons=reasons)

    def steps(self, drift: Drift, channel: int) -> dict[int, Evidence]:
        """One channel's traffic, by the start of each bucket."""
        narrow = self.reference(drift.reference).channel(channel)
        return {
            start: Evidence(narrow, (x.traffic(drift.baseline is not None).channel(channel) for x in slot))
            for start, slot in by_slot(self.judged(drift), 1)
        }

    def misfit_since(self, drift: Drift, channel: int) -> Since:
        """Since when a channel's traffic, which never changed, has met these statistics."""
        served, reference = self.judged(drift), self.reference(drift.reference)
        if drift.pin != CURRENT:
            moved_at = int(self.tagged_at(drift.pin))
            return Since(max(moved_at, served[0].starts_at), moved_at < served[0].starts_at)
        if (good := last_fitting(self._stored, channel, drift.channels, reference)) is None:
            return Since(self._stored[0].starts_at, True)
        later = self._stored[good + 1 :]
        return Since(later[0].starts_at if later else int(drift.reference.updated_at), False)

    def tagged_at(self, pin: Pin) -> float:
        held = self._cache.heads[self._layer.name].tags.get(pin.snapshot or "")
        return held.tagged_at if held else 0

    def tagged_versions(self) -> list[int]:
        return sorted({held.version for held in self._cache.heads[self._layer.name].tags.values()})

    def kept(self, version: int) -> Layer | None:
        """A version, if it is still retained or a snapshot holds it."""
        name = self._layer.name
        with suppress(NotFound):
            return self._cache.get(name, self._cache.lasting(name, Pin(version=version)))
        return None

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


def conclude(assessments: Sequence[Assessment], compared: Mapping[Evidence, Comparison]) -> list[Drift]:
    """The verdicts, each with the time at which its worst drifted channel most likely changed."""
    drifts = [assessment.undated(compared) for assessment in assessments]
    dates: dict[int, Since] = {}
    steps: dict[int, dict[int, Evidence]] = {}
    for i, (assessment, drift) in enumerate(zip(assessments, drifts, strict=True)):
        if drift.drifted and drift.channels.reasons_of(channel := drift.channels.culprit) == ["statistics"]:
            dates[i] = assessment.misfit_since(drift, channel)
        elif drift.drifted:
            steps[i] = assessment.steps(drift, channel)
    for i, first in zip(steps, onsets([*own.values()] for own in steps.values()), strict=True):
        dates[i] = Since([*steps[i]][first], first == 0)
    for i, since in dates.items():
        drifts[i] = replace(drifts[i], since=since.time, maybe_earlier=since.maybe_earlier)
    return drifts


def _verdict(pin: Pin, version: Layer, evidence: Evidence, channels: Comparison) -> Verdict:
    return Verdict(pin, version, evidence.traffic.rows, evidence.traffic.served_at, channels)


def _of_source(deciding: Verdict, each: Sequence[Verdict]) -> Verdict:
    return deciding._replace(samples=sum(verdict.samples for verdict in each))


def _excused(source: Verdict, spoilt: Flags) -> Verdict:
    """Statistics that misfit all the traffic are no source's fault."""
    reasons = source.channels.reasons.copy()
    reasons[_STATISTICS] &= ~spoilt
    return source._replace(channels=replace(source.channels, reasons=reasons))


def mean_and_sigma(channels: Comparison, reference: Reference) -> Floats:
    return np.array([channels.mean, np.sqrt(channels.var + reference.eps)])


@np.errstate(all="ignore")
def last_fitting(stretches: Sequence[Stretch], channel: int, traffic: Comparison, reference: Reference) -> int | None:
    """The last of the stretches whose statistics fit the channel's traffic clearly better than the present ones do."""
    live = mean_and_sigma(traffic, reference)[:, channel]
    running = np.array([stretch.statistics()[:, channel].tolist() for stretch in stretches]).T
    misfits = misfit(live, reference.channel(channel).serving(running).statistics)
    best, now, close = misfits.min(), misfit(live, reference.statistics[:, channel]), reference.threshold / 2
    return int(np.flatnonzero(misfits <= best + close)[-1]) if now - best > close else None
