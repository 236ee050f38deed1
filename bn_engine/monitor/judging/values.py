"""One step's measures against their limits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.profile.profile import Profile
from bn_engine.monitor.judging.check import Fault, Finding, Troubles
from bn_engine.monitor.judging.limits import Limits
from bn_engine.monitor.judging.measures import (
    MEASURES,
    ROW,
    SIGMAS_A_WIDTH,
    Measures,
    by_rank,
    in_plain_units,
    typical_width,
)
from bn_engine.monitor.judging.subject import Subject

_MOST_FAULTS = 100


def measured(subject: Subject, profile: Profile, previous_mean: Floats | None = None) -> Measures:
    """Return the measures of a profile's watched channels."""
    measures = Measures(subject.watched_part(profile), previous_mean)
    with np.errstate(all="ignore"):
        for check in sorted(subject.range_checks, key=lambda check: check.rows.start):
            check.measure(measures)
    return measures


class Values(Finding):
    """The finding on the values of a step, or of several small steps that were joined."""

    def __init__(
        self, subject: Subject, start: int, profile: Profile, measures: Measures, limits: Limits | None
    ) -> None:
        self.subject, self.start, self.profile, self.measures, self.limits = subject, start, profile, measures, limits
        self.is_judged = limits is not None
        self.excess = limits.excess(measures.value) if limits else np.zeros_like(measures.value)  # [measures, watched]
        if self.excess.any():
            for check in subject.range_checks:
                check.sift(self.excess, measures)
            unusual: Any = self.excess[rows_of(subject, Troubles(values=np.ones(1, bool)))[:, 0]].any(axis=0)
            self.excuse(unusual & ~subject.in_company(unusual))

    @property
    def unusual(self) -> Flags:
        """For each watched channel, whether any of its measures is."""
        return np.asarray(self.excess.any(axis=0))

    def troubles(self) -> Troubles:
        found, subject = Troubles(), self.subject
        for check in subject.range_checks if self.excess.any() else ():
            own = check.troubles(self.excess).items()
            found += Troubles.where({topic: subject.columns_of(flags) & ~subject.muted for topic, flags in own})
        return found

    def excuse(self, channels: Flags) -> None:
        self.excess[rows_of(self.subject, Troubles(values=channels))] = 0

    def reasons(self, excess: Floats) -> dict[str, Flags]:
        """Return the channels that have each reason. A reason that another one implies is left out."""
        found, implied = Troubles(), Troubles()
        for check in self.subject.range_checks:
            for reason, flags in check.reasons(excess, self.measures):
                found[reason] = found[reason] | (flags & ~implied[reason])
            implied += Troubles(check.explains(excess, self.measures))
        return {reason: found[reason] for reason in by_rank(found)}

    def faults(self, troubles: Troubles) -> Iterator[Fault]:
        subject, limits = self.subject, self.limits
        excess = self.excess * rows_of(subject, troubles)
        if limits is None or not excess.any():
            return
        reasons, strength = self.reasons(excess), np.abs(excess).max(axis=0)
        tables = [in_plain_units(table) for table in (self.measures.value, limits.low, limits.high, limits.typical)]
        sigmas = typical_width(limits.typical) / SIGMAS_A_WIDTH
        earliest_and_worst = np.lexsort([-strength, subject.depths[subject.watched], strength == 0])
        for c in earliest_and_worst[: min(np.count_nonzero(strength), _MOST_FAULTS)].tolist():
            row = self._leading(excess[:, c], self.measures.value[:, c])
            name, (seen, low, high, typical) = MEASURES[row].name, (float(table[row, c]) for table in tables)
            own = [reason for reason, flags in reasons.items() if flags[c]]
            detail = float(self.measures.notes[name][c]) if name in self.measures.notes else math.nan
            channel, sigma = int(subject.watched[c]), float(sigmas[c])
            yield Fault("ranges", channel, own, name, [seen], typical, low, high, sigma, detail, float(strength[c]))

    def lingers(self, fault: Fault) -> bool:
        """The measure is still nearer to the fault than to its usual value."""
        if self.is_judged or fault.measure not in ROW or fault.channel is None:
            return False
        value = in_plain_units(self.measures.value)[ROW[fault.measure], self.subject.place_among_watched(fault.channel)]
        return bool(abs(value - fault.seen) < abs(value - fault.typical))

    def _leading(self, excess: Floats, value: Floats) -> int:
        """Return the unusual measure that says most about what went wrong in one channel."""
        decisive = (check.decisive(excess, value) for check in self.subject.range_checks)
        first = min(np.flatnonzero(excess).tolist(), key=lambda row: MEASURES[row].rank)
        return next((row for row in decisive if row is not None), first)


def rows_of(subject: Subject, troubles: Troubles) -> Flags:
    """Return the measures that these troubles are about, [measures, watched channels]."""
    flags = np.zeros((len(MEASURES), len(subject.watched)), bool)
    for check in subject.range_checks:
        for name, columns in troubles.items():
            if check.topics[0].name in (name, subject.topics[name].within):
                flags[check.rows] |= columns
    return flags
