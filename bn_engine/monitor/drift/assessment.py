"""From windows of traffic to reports: compare, ask who is to blame, and date the change."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bn_core.profile.profile import Profile
from bn_engine.layers.layer import Layer
from bn_engine.monitor.drift import blame
from bn_engine.monitor.drift.comparison import Comparison, compare, compare_all
from bn_engine.monitor.drift.dating import Since, onsets
from bn_engine.monitor.drift.deviations import Deviations
from bn_engine.monitor.drift.verdicts import Drift, PinComparison, judge_pins
from bn_engine.monitor.drift.versions import Versions
from bn_engine.monitor.drift.window import Window
from bn_engine.monitor.record.buckets import by_slot


def assess(windows: Sequence[Window]) -> list[Drift]:
    """Return each window's report. Many layers cost little more than one, because they share the rules' passes."""
    compared = compare_all(deviations for window in windows for deviations in window.by_pin.values())
    drifts = [_undated(window, compared) for window in windows]
    for place, since in _dates(windows, drifts).items():
        drifts[place] = replace(drifts[place], since=since.time, maybe_earlier=since.maybe_earlier)
    return drifts


def assess_batch(versions: Versions, version: Layer, traffic: Profile) -> Drift:
    """Return the report on one batch alone, against this version."""
    reference = versions.reference(version)
    deviations = Deviations(reference, [traffic])
    verdict = PinComparison.of(versions.asked, version, deviations, compare(deviations))
    return Drift(
        versions.layer, version, versions.asked, verdict.samples, verdict.channels, reference.baseline, [verdict], {}
    )


def _undated(window: Window, compared: Mapping[Deviations, Comparison]) -> Drift:
    versions = window.versions
    verdicts = judge_pins(versions, window.by_pin, compared)
    deciding = verdicts.deciding
    drift = Drift(
        layer=versions.layer,
        reference=deciding.version,
        pin=versions.resolve(deciding.pin)[1],
        samples=deciding.samples,
        channels=deciding.channels,
        baseline=versions.reference(deciding.version).baseline,
        pins=verdicts.each if window.served else [],
        sources={window.sole_source: verdicts.as_one()} if window.sole_source else window.sources,
    )
    if not drift.drifted:
        return drift
    channels = blame.apportioned(window, drift, drift.channels.culprit)
    if not channels.spoilt.any():
        return replace(drift, channels=channels)
    excused = {  # statistics that misfit all the traffic are no source's fault
        name: source._replace(channels=source.channels.excusing_statistics(channels.spoilt))
        for name, source in drift.sources.items()
    }
    return replace(drift, channels=channels, sources=excused)


def _dates(windows: Sequence[Window], drifts: Sequence[Drift]) -> dict[int, Since]:
    """Return, by its place, when each drifted report's worst channel most likely changed."""
    dates: dict[int, Since] = {}
    steps: dict[int, dict[int, Deviations]] = {}
    for place, (window, drift) in enumerate(zip(windows, drifts, strict=True)):
        if not drift.drifted:
            continue
        channel = drift.channels.culprit
        if drift.channels.reasons_of(channel) == ["statistics"]:
            dates[place] = blame.misfit_since(window, drift, channel)
        else:
            steps[place] = _steps(window, drift, channel)
    firsts = onsets(list(own.values()) for own in steps.values())
    for (place, own), first in zip(steps.items(), firsts, strict=True):
        dates[place] = Since(list(own)[first], maybe_earlier=first == 0)
    return dates


def _steps(window: Window, drift: Drift, channel: int) -> dict[int, Deviations]:
    """Return one channel's deviations, by the start of each bucket."""
    narrow = window.versions.reference(drift.reference).channel(channel)
    needs_quantiles = drift.baseline is not None
    return {
        start: Deviations(
            narrow, (stretch.traffic(needs_quantiles).of_channels(slice(channel, channel + 1)) for stretch in slot)
        )
        for start, slot in by_slot(window.held_against(drift.reference), 1)
    }
