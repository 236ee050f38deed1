"""What happened to one channel most recently: what changed, when it began and ended, and by how much."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from bn_core.arrays import Floats
from bn_core.profile.quantiles import Quantiles
from bn_engine.layers.layer import Layer
from bn_engine.monitor.drift import blame, dating
from bn_engine.monitor.drift.comparison import Comparison, compare
from bn_engine.monitor.drift.dating import Episode, Since
from bn_engine.monitor.drift.deviations import Deviations, Reference
from bn_engine.monitor.drift.verdicts import Drift
from bn_engine.monitor.drift.window import Window
from bn_engine.monitor.record.bucket_rows import Stretch
from bn_engine.monitor.record.buckets import by_slot


class Explanation(NamedTuple):
    """One channel's traffic during its latest change, or else over the whole window."""

    reasons: list[str]
    samples: int
    live: Comparison
    quantiles: Floats | None
    since: Since | None = None
    until: int | None = None  # if the traffic has been normal again from then on
    at_latest: int | None = None  # the change began between `since` and this
    last_good: Layer | None = None  # if the statistics are to blame


class _Slot(NamedTuple):
    """One channel's traffic in the buckets that start at one time."""

    starts_at: int
    ends_at: int
    deviations: Deviations
    quantiles: Quantiles | None


def explain(window: Window, drift: Drift, channel: int) -> Explanation:
    reference = window.versions.reference(drift.reference)
    narrow = reference.channel(channel)
    steps = [_step(slot, narrow, channel) for _, slot in by_slot(window.held_against(drift.reference), 1)]
    if not steps:
        return Explanation([], 0, drift.channels.part([channel]), None)
    whole = _measured(steps, reference, channel)
    if drift.channels.drifted[channel] and not drift.channels.spoilt[channel]:
        drift = replace(drift, channels=blame.apportioned(window, drift, channel))
    reasons = drift.channels.reasons_of(channel)
    if reasons == ["statistics"]:
        since, good = blame.spoilt_since(window, drift, channel)
        return whole._replace(reasons=reasons, since=since, last_good=good)
    deviations = [step.deviations for step in steps]
    episode = dating.latest_episode(deviations)
    unmixed = dating.unmixed(deviations, episode)
    found = _measured(steps[unmixed.first : unmixed.end], reference, channel)
    if found.reasons:
        return _dated(found, steps, episode)
    if reasons:
        return _dated(whole._replace(reasons=reasons), steps, Episode(0, len(steps)))
    return whole._replace(reasons=[])


def _step(slot: Sequence[Stretch], narrow: Reference, channel: int) -> _Slot:
    traffic = [stretch.traffic().of_channels(slice(channel, channel + 1)) for stretch in slot]
    ends_at = max(stretch.ends_at for stretch in slot)
    return _Slot(slot[0].starts_at, ends_at, Deviations(narrow, traffic), Quantiles.merged(traffic))


def _measured(steps: Sequence[_Slot], reference: Reference, channel: int) -> Explanation:
    """Return the numbers and reasons of these steps together, with the margins that the whole layer has."""
    deviations = dating.total([step.deviations for step in steps])
    deviations.reference = reference.channel(channel)
    deviations.reference.channels = reference.channels
    live = compare(deviations)
    merged = Quantiles.joined([step.quantiles for step in steps if step.quantiles])
    quantiles = merged.points[0] if merged and 2 * merged.weight[0] > deviations.moments.count[0] else None
    return Explanation(live.reasons_of(0), deviations.rows, live, quantiles)


def _dated(found: Explanation, steps: Sequence[_Slot], episode: Episode) -> Explanation:
    first = episode.first
    follows_at_once = first > 0 and steps[first - 1].ends_at >= steps[first].starts_at
    if follows_at_once and dating.may_hold_the_start([step.deviations for step in steps], first - 1):
        first -= 1
    return found._replace(
        since=Since(steps[first].starts_at, maybe_earlier=first == 0),
        at_latest=steps[episode.first].ends_at,
        until=steps[episode.end].starts_at if episode.end < len(steps) else None,
    )
