"""What happened to one channel: what changed, when it began and ended, and by how much."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.baseline import FEWEST_ROWS
from bn_engine.layer import Layer
from bn_engine.monitor.assessment import Assessment, Drift, Since, last_fitting, mean_and_sigma
from bn_engine.monitor.bucket_rows import Stretch
from bn_engine.monitor.buckets import by_slot
from bn_engine.monitor.drift import Comparison, compare, onset, total
from bn_engine.monitor.evidence import Evidence, Reference
from bn_engine.monitor.rules import misfit
from bn_engine.summary import Summary

_SNAPSHOTS_TRIED = 8
_UNMIXED = 0.95  # of the change's strength, in a bucket that holds no normal rows


class Explanation(NamedTuple):
    """One channel's traffic for as long as it has been changed, or else over the whole window."""

    reasons: list[str]
    since: Since | None
    until: int | None  # if the traffic has been normal again from then on
    samples: int
    live: Comparison
    quantiles: Floats | None
    at_latest: int | None = None  # the end of the bucket in which it began
    last_good: Layer | None = None  # if the statistics are to blame


def explain(assessment: Assessment, drift: Drift, stored: Sequence[Stretch], channel: int) -> Explanation:
    narrow, slots = assessment.reference(drift.reference).channel(channel), [*by_slot(assessment.judged(drift), 1)]
    if not slots:
        return Explanation([], None, None, 0, drift.channels.part([channel]), None)
    steps, summaries = zip(*(_one_channel(slot, narrow, channel) for _, slot in slots), strict=True)

    def over(first: int, end: int) -> Explanation:
        evidence = total(steps[first:end])
        evidence.reference = assessment.reference(drift.reference).channel(channel)
        evidence.reference.channels = drift.layer.config.num_features  # for the whole layer's margins
        live, parts = compare(evidence), [summary for summary in summaries[first:end] if summary]
        summary = Summary.merged(parts) if parts else None
        known = summary and 2 * summary.weight[0] > evidence.traffic.moments.count[0]
        quantiles = summary.points[0] if summary and known else None
        return Explanation(live.reasons_of(0), None, None, evidence.traffic.rows, live, quantiles)

    whole = over(0, len(steps))
    if drift.channels.drifted[channel] and "statistics" not in drift.channels.reasons_of(channel):
        drift = replace(drift, channels=assessment.blame(drift, channel))
    if (reasons := drift.channels.reasons_of(channel)) == ["statistics"]:
        since, good = _spoilt(assessment, drift, stored, channel)
        return whole._replace(reasons=reasons, since=since, last_good=good)
    first, end = _episode(steps)
    if (found := over(*_unmixed(steps, first, end))).reasons:
        found = found._replace(until=slots[end][0] if end < len(slots) else None)
    elif reasons:
        found, first = whole._replace(reasons=reasons), 0
    else:
        return whole._replace(reasons=[])
    start, slot = slots[first]
    return found._replace(since=Since(start, first == 0), at_latest=max(stretch.ends_at for stretch in slot))


def _one_channel(slot: Sequence[Stretch], narrow: Reference, channel: int) -> tuple[Evidence, Summary | None]:
    evidence, parts = Evidence(narrow), []
    for traffic in (stretch.traffic().channel(channel) for stretch in slot):
        evidence.add(traffic)
        if traffic.summary:  # a view would keep every channel's points alive
            parts.append(Summary(*(field.copy() for field in traffic.summary)))
    return evidence, Summary.merged(parts) if parts else None


def _episode(steps: Sequence[Evidence]) -> tuple[int, int]:
    """The first step of the change, and the first after it. It has ended only if enough normal rows came since."""
    first = onset(steps)
    end = len(steps) - onset(steps[first:][::-1])
    if end < len(steps):
        during, after = compare(total(steps[first:end])), compare(rest := total(steps[end:]))
        if rest.traffic.rows >= FEWEST_ROWS and not after.drifted[0] and 2 * after.strength[0] < during.strength[0]:
            return onset(steps[:end]), end
    return first, len(steps)


def _unmixed(steps: Sequence[Evidence], first: int, end: int) -> tuple[int, int]:
    """Without the buckets in which the change began and ended, if their normal rows would dilute its size."""

    def dilutes(edge: Evidence, others: Sequence[Evidence]) -> bool:
        if sum(step.traffic.rows for step in others) < FEWEST_ROWS:
            return False
        rest = compare(total(others))
        return bool(rest.drifted[0] and compare(edge).strength[0] < _UNMIXED * rest.strength[0])

    first += dilutes(steps[first], steps[first + 1 : end])
    return first, end - (end < len(steps) and dilutes(steps[end - 1], steps[first : end - 1]))


@np.errstate(all="ignore")
def _spoilt(
    assessment: Assessment, drift: Drift, stored: Sequence[Stretch], channel: int
) -> tuple[Since, Layer | None]:
    """Since when the statistics have been wrong, and the last version in which they were not."""
    reference, version = assessment.reference(drift.reference), drift.reference
    live = mean_and_sigma(drift.channels, reference)[:, channel]
    hints, best = assessment.tagged_versions()[-_SNAPSHOTS_TRIED:], 0.0
    if (seen := last_fitting(stored, channel, drift.channels, reference)) is not None:
        hints.append(stored[seen].version)
        best = float(misfit(live, reference.serving(stored[seen].statistics()).statistics[:, channel]))
    if drift.baseline:
        hints.append(drift.baseline.taken_at)
        best = float(misfit(live, drift.baseline.statistics[:, channel]))
    bound = best + reference.threshold / 2

    def fits(number: int) -> bool:
        layer = assessment.kept(number)
        return layer is not None and bool(misfit(live, layer.yardstick[:, channel]) <= bound)

    good = _last_that(fits, range(version.first_version, version.version), hints)
    if good is None:
        return assessment.misfit_since(drift, channel), None
    bad = assessment.kept(good + 1)
    since = bad and Since(int(max(bad.updated_at, assessment.tagged_at(drift.pin))), False)
    return since or assessment.misfit_since(drift, channel), assessment.kept(good)


def _last_that(holds: Callable[[int], bool], numbers: range, hints: Sequence[int]) -> int | None:
    """Each try reads a version, so it leaps back ever farther, and then bisects the last leap."""
    leaps = (numbers.stop - 2**power for power in range(len(numbers).bit_length()))
    high = numbers.stop
    for low in sorted({*leaps, *(hint for hint in hints if hint in numbers)}, reverse=True):
        if holds(low):
            while high - low > 1:
                low, high = (middle, high) if holds(middle := (low + high) // 2) else (low, middle)
            return low
        high = low
    return None
