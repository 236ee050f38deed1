"""One step's measures against their limits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.profile.profile import Profile
from bn_engine.monitor.judging.check import MOST_FAULTS, SLIGHT_SIZE, Fault, Finding, Joined, TroubleFlags
from bn_engine.monitor.judging.limits import NEARLY_ALL, VALUES, Limits
from bn_engine.monitor.judging.measures import (
    MEASURES,
    ROW,
    SIGMAS_A_WIDTH,
    Measures,
    by_rank,
    in_plain_units,
    rows_where,
    typical_width,
)
from bn_engine.monitor.judging.subject import Subject

_LARGEST_SIZE = 1e9
_CERTAIN_EXCESS = 2.0  # three times as far from the typical value as the limit is. Chance does not reach that


def measured(subject: Subject, profile: Profile, previous_mean: Floats | None = None) -> Measures:
    """Return the measures of a profile's watched channels."""
    measures = Measures(subject.watched_part(profile), previous_mean)
    with np.errstate(all="ignore"):
        for check in sorted(subject.range_checks, key=lambda check: check.rows.start):
            check.measure(measures)
    measures.drop_what_is_too_thin()
    return measures


class Values(Finding):
    """The finding on the values of a step, or of several small steps that were joined."""

    check = "ranges"

    def __init__(
        self, subject: Subject, rows: Joined, measures: Measures, limits: Limits | None, unknown: Flags | None = None
    ) -> None:
        self.unknown = unknown
        self.subject, self.measures, self.limits, self.is_judged = subject, measures, limits, limits is not None
        self.start, self.profile, self.lineage = rows.start, rows.profile, rows.lineage
        self.excess = limits.excess(measures.value) if limits else np.zeros_like(measures.value)  # [measures, watched]
        self.excused = np.zeros(len(subject.watched), bool)
        if self.excess.any():
            for check in subject.range_checks:
                check.sift(self.excess, measures)
            of_values = self.excess * rows_of(subject, VALUES.name)[:, np.newaxis]
            unusual: Any = of_values.any(axis=0)
            stands_out = self._is_certain(of_values) & (self._sizes().max(axis=0) >= SLIGHT_SIZE)
            self.excess[rows_of(subject, VALUES.name)] *= subject.in_company(unusual, stands_out)

    @property
    def unusual(self) -> Flags:
        """For each watched channel, whether any of its measures is."""
        return np.asarray(self.excess.any(axis=0))

    def unusual_cells(self) -> Flags:
        """Return all the measures of each topic that a channel is unusual in, [measures, C]."""
        topics = {check.topics[0].name for check in self.subject.range_checks}
        by_topic = (rows_of(self.subject, topic) for topic in topics)
        return np.asarray(np.any([np.outer(rows, self.excess[rows].any(axis=0)) for rows in by_topic], axis=0))

    def troubles(self) -> TroubleFlags:
        if not self.excess.any():
            return TroubleFlags()
        subject, by_topic = self.subject, TroubleFlags()
        for check in subject.range_checks:
            by_topic += TroubleFlags(check.troubles(self._unmuted()))
        return TroubleFlags.where({topic: subject.columns_of(channels) for topic, channels in by_topic.items()})

    def excuse(self, channels: Flags | None = None) -> None:
        if channels is None:
            channels = self.unusual & (self._sizes().max(axis=0) < SLIGHT_SIZE)
        self.excused = self.excused | channels
        self.excess[~rows_of(self.subject, "gaps")] *= ~channels

    def excuse_beside(self, other: "Values") -> "Values":
        """Drop the unusual values that another finding does not have, or beside whose they are slight."""
        self.excess *= self.excess * other.excess > 0
        self.excuse(self._sizes().max(axis=0) * SLIGHT_SIZE < other._sizes().max(axis=0))
        return self

    def reasons(self, excess: Floats) -> dict[str, Flags]:
        """Return the channels that have each reason. A reason that another one implies is left out."""
        found, implied = TroubleFlags(), TroubleFlags()
        for check in self.subject.range_checks:
            for reason, flags in check.reasons(excess, self.measures):
                found[reason] = found[reason] | (flags & ~implied[reason])
            implied += TroubleFlags(check.implies(excess, self.measures))
        return {reason: found[reason] for reason in by_rank(found)}

    def faults(self, topic: str) -> Iterator[Fault]:
        subject, limits = self.subject, self.limits
        excess = self._unmuted() * rows_of(subject, topic)[:, np.newaxis]
        if limits is None or not excess.any():
            return
        reasons, sizes, is_certain = (
            self.reasons(excess),
            (self._sizes() * (excess != 0)).max(axis=0),
            self._is_certain(excess),
        )
        tables = [in_plain_units(table) for table in (self.measures.value, limits.typical, limits.low, limits.high)]
        sigmas = typical_width(limits.typical) / SIGMAS_A_WIDTH
        earliest_and_worst = np.lexsort([-np.abs(excess).max(axis=0), subject.depths[subject.watched], sizes == 0])
        for c in earliest_and_worst[: min(np.count_nonzero(sizes), MOST_FAULTS)].tolist():
            row = self._leading(excess[:, c], self.measures.value[:, c])
            name, (seen, typical, low, high) = MEASURES[row].name, (float(table[row, c]) for table in tables)
            own = [reason for reason, flags in reasons.items() if flags[c]]
            detail = float(self.measures.notes[name][c]) if name in self.measures.notes else math.nan
            numbers = seen, typical, float(sizes[c]), low, high, float(sigmas[c]), detail
            yield Fault(self.check, int(subject.watched[c]), own, name, *numbers, is_certain=bool(is_certain[c]))

    def hides(self, fault: Fault) -> bool:
        """A channel without values shows nothing. Without limits, a fault goes on while the measure is nearer to it."""
        place = None if fault.channel is None else self.subject.place_among_watched(fault.channel)
        if fault.measure not in ROW or place is None:
            return False
        is_of_values = not rows_of(self.subject, "gaps")[ROW[fault.measure]]
        if is_of_values and (self.excused[place] or math.isnan(self.measures.mean[place])):
            return True
        value = in_plain_units(self.measures.value[:, place])[ROW[fault.measure]]
        is_judged = self.limits is not None and not np.isnan(self.limits.ceiling[:, place]).all()
        return not is_judged and bool(abs(value - fault.seen) < abs(value - fault.typical))

    def rules_out(self, fault: Fault) -> bool:
        place = None if fault.channel is None else self.subject.place_among_watched(fault.channel)
        if self.limits is None or place is None or fault.measure not in ROW:
            return False
        return not (self.unusual[place] or np.isnan(self.limits.ceiling[ROW[fault.measure], place]))

    def _unmuted(self) -> Floats:
        return np.asarray(self.excess * ~self.subject.muted[self.subject.watched])

    @np.errstate(all="ignore")
    def _sizes(self) -> Floats:
        """Return the size of each measure that is unusual, and 0 for the others."""
        sizes = np.ones_like(self.excess)
        for check in self.subject.range_checks if self.limits else ():
            sizes[check.rows] = check.size(self.measures.value, self.limits)  # type: ignore[arg-type]
        return np.asarray(np.fmin(np.fmax(sizes, 1), _LARGEST_SIZE) * (self.excess != 0))

    def _is_certain(self, excess: Floats) -> Flags:
        is_all = rows_where("is_share")[:, np.newaxis] & (excess > 0) & (self.measures.value >= NEARLY_ALL)
        return np.asarray(((np.abs(excess) >= _CERTAIN_EXCESS) | is_all).any(axis=0))

    def _leading(self, excess: Floats, value: Floats) -> int:
        """Return the unusual measure that says most about what went wrong in one channel."""
        decisive = (check.decisive(excess, value) for check in self.subject.range_checks)
        first = min(np.flatnonzero(excess).tolist(), key=lambda row: MEASURES[row].rank)
        return next((row for row in decisive if row is not None), first)


def rows_of(subject: Subject, topic: str) -> Flags:
    """Return the measures that a topic is about."""
    flags = np.zeros(len(MEASURES), bool)
    for check in subject.range_checks:
        flags[check.rows] = check.topics[0].name == topic
    return flags


def cells_of(subject: Subject, troubles: TroubleFlags) -> Flags:
    """Return the measures that these troubles are about, [measures, watched channels]."""
    flags = np.zeros((len(MEASURES), len(subject.watched)), bool)
    for topic, columns in troubles.items():
        if (rows := rows_of(subject, topic)).any():
            flags[rows] |= subject.channels_of(columns)
    return flags
