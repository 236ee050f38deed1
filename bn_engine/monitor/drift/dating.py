"""When one channel's traffic changed, and when it was normal again. Its steps are its deviations, bucket by bucket."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from bn_core.arrays import Floats
from bn_engine.monitor.drift.comparison import alike_groups, compare, compare_all
from bn_engine.monitor.drift.deviations import Deviations
from bn_engine.tuning import TUNING

_TUNED = TUNING.dating


class Since(NamedTuple):
    time: int
    maybe_earlier: bool  # nothing in the window came before it


class Episode(NamedTuple):
    """One change, as places among the steps."""

    first: int
    end: int  # the first step after it, which is their number while it lasts


def total(steps: Sequence[Deviations]) -> Deviations:
    together = Deviations(steps[0].reference)
    for step in steps:
        together.absorb(step)
    return together


def onset(steps: Sequence[Deviations]) -> int:
    """Return the step from which the traffic is least likely under the reference."""
    return onsets([steps])[0]


def onsets(channels: Iterable[Sequence[Deviations]]) -> list[int]:
    """Return `onset` of each channel's steps, from one pass of the rules."""
    suffixes = [_suffixes(steps) for steps in channels]
    surprise: dict[Deviations, float] = {}
    for parts, joined in alike_groups(suffix for own in suffixes if len(own) > 1 for suffix in own):
        surprise.update(zip(parts, _surprise(joined).tolist(), strict=True))
    return [max(range(len(own)), key=lambda step: surprise.get(own[step], 0)) for own in suffixes]


def latest_episode(steps: Sequence[Deviations]) -> Episode:
    """Return the last change. Normal traffic between two changes makes them two episodes."""
    first = onset(steps)
    while (later := _after_a_calm(steps[first:])) is not None:
        first += later
    end = len(steps) - onset(steps[first:][::-1])
    if end < len(steps) and _is_calm(total(steps[end:]), total(steps[first:end])):
        return Episode(first + onset(steps[first:end]), end)
    return Episode(first, len(steps))


def unmixed(steps: Sequence[Deviations], episode: Episode) -> Episode:
    """Return the episode without its first and last step, if their normal rows would dilute its size."""

    def dilutes(edge: Deviations, others: Sequence[Deviations]) -> bool:
        if sum(step.rows for step in others) < TUNING.drift.fewest_rows:
            return False
        rest = compare(total(others))
        return bool(rest.drifted[0] and compare(edge).strength[0] < _TUNED.unmixed_share * rest.strength[0])

    first, end = episode
    if dilutes(steps[first], steps[first + 1 : end]):
        first += 1
    if end < len(steps) and dilutes(steps[end - 1], steps[first : end - 1]):
        end -= 1
    return Episode(first, end)


def may_hold_the_start(steps: Sequence[Deviations], place: int) -> bool:
    """Say whether the step at `place`, just before a change, shows more of it than the steps before that one do.

    The likelihood leaves out a bucket that is only partly stuck, because its normal rows restore the variance.
    """
    strengths = [compared.strength[0] for compared in compare_all(steps[: place + 1]).values()]
    by_chance = max(strengths[:-1], default=0) / _TUNED.unmixed_share
    return bool(strengths[-1] > max(_TUNED.trace_strength, by_chance))


def _suffixes(steps: Sequence[Deviations]) -> list[Deviations]:
    """Return, for each step, the total from that step on."""
    from_the_end = accumulate(reversed(steps), lambda later, step: total([step, later]))
    return list(from_the_end)[::-1]


def _after_a_calm(steps: Sequence[Deviations]) -> int | None:
    """Return where a second change begins, if steps that begin with a change turn normal and then change again."""
    each = list(compare_all(steps).values())
    threshold = steps[0].reference.threshold
    runs = [list(run) for calm, run in groupby(range(len(steps)), lambda i: each[i].strength[0] < 1) if calm]
    for run in reversed(runs):
        if run[0] == 0 or run[-1] == len(steps) - 1:
            continue
        calm = total(steps[run[0] : run[-1] + 1])
        later = run[-1] + 1 + onset(steps[run[-1] + 1 :])
        change = steps[later:]
        changed = total(change[: len(change) - onset(change[::-1])])
        compared = compare(changed)
        shortfall = (compared.strength[0] - compare(calm).strength[0]) * threshold
        rows = min(calm.rows, changed.rows)
        if compared.drifted[0] and _is_calm(calm, changed) and shortfall * math.sqrt(rows) > _TUNED.calm_errors:
            return later
    return None


def _is_calm(stretch: Deviations, change: Deviations) -> bool:
    """Say whether a stretch has enough rows to tell, and shows much less than the change does."""
    compared = compare(stretch)
    is_weak = compared.strength[0] < _TUNED.calm_share * compare(change).strength[0]
    return bool(stretch.rows >= TUNING.drift.fewest_rows and not compared.drifted[0] and is_weak)


@np.errstate(all="ignore")
def _surprise(deviations: Deviations) -> Floats:
    """Return the largest log-likelihood ratio among the reasons that hold. Unlike a score, clean rows lower it."""
    compared, tamed, baseline = compare(deviations), deviations.tamed(), deviations.reference.baseline
    missing, shape, mean, spread, _ = compared.reasons
    samples, rate = deviations.samples, compared.missing_rate
    rows = np.minimum(tamed.count, samples)
    var = (rows * tamed.var + _TUNED.prior_rows) / (rows + _TUNED.prior_rows)
    least = _TUNED.least_missing_rate
    usual = np.clip(baseline.profile.missing_rate if baseline else 0, least, 1 - least)
    gaps = np.nansum([rate * np.log(rate / usual), (1 - rate) * np.log((1 - rate) / (1 - usual))], axis=0)
    ratios = [
        missing * samples * gaps,
        shape * rows * compared.distance**2,
        mean * rows * tamed.shift**2 / 2,
        spread * rows * (tamed.shift**2 + tamed.var - 1 - np.log(var)) / 2,
    ]
    return np.asarray(np.fmax.reduce(ratios, axis=0, initial=0))
