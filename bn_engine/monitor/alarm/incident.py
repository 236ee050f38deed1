"""An incident while it lasts: what its steps have shown, and how many usual ones have come since."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import xxhash

from bn_engine.arrays import Flags
from bn_engine.monitor.alarm import measures as rows
from bn_engine.monitor.alarm.evidence import Evidence
from bn_engine.monitor.alarm.limits import Limits, typical_width
from bn_engine.monitor.alarm.measures import NAMES, SERVED_MEAN, SERVED_SIGMA, SIGMAS_A_WIDTH, share_of
from bn_engine.monitor.alarm.subject import FeedId, Subject
from bn_engine.monitor.alarm.verdict import (
    GAPS,
    REASONS,
    STATISTICS,
    VOLUME,
    Spoilt,
    Values,
    Verdict,
    leading_measure,
    measures_in,
    reasons_of,
)
from bn_engine.monitor.alarm.volume import Shortfall
from bn_engine.monitor.packing import Packed
from bn_engine.monitor.sketch import Served
from bn_engine.tuning import TUNING

ModelKind = Literal["input", "content", "statistics"]

_MOST_CHANNELS = 100  # that an incident lists
_STEPS_SEEN = 15  # whose median is a fault's size, so that a step that is partly healthy does not dilute it


@dataclass
class Fault:
    """What one channel shows, by its leading measure. Shares are from 0 to 1, and the rest in the data's units."""

    channel: int
    reasons: list[str]
    measure: str
    steps: list[float]  # the measure in the latest unusual steps
    low: float  # its usual range
    high: float
    typical: float
    sigma: float  # of the channel's values, usually
    commonest: float  # the value that has taken over, or NaN
    strength: float = 0.0  # how far beyond its limit the channel was, in the step that first showed this measure
    odd_steps: int = 0  # in a row, that another measure led

    @property
    def seen(self) -> float:
        return statistics.median_high(self.steps) if self.has_risen else statistics.median_low(self.steps)

    @property
    def has_risen(self) -> bool:
        return self.steps[-1] > self.typical

    def add_reasons(self, reasons: list[str]) -> None:
        self.reasons = [reason for reason in REASONS if reason in self.reasons or reason in reasons]

    def continued(self, later: "Fault") -> "Fault":
        """Return the channel's fault after one more step.

        A fault keeps its description through one odd step, since its last step is often half mended.
        Its first step is often half broken, so a description of one step yields to a stronger one.
        """
        self.add_reasons(later.reasons)
        if (self.measure, self.has_risen) == (later.measure, later.has_risen):
            return replace(self, steps=[*self.steps, *later.steps][-_STEPS_SEEN:], odd_steps=0)
        is_established = len(self.steps) > 1 or self.strength > later.strength
        if is_established and not self.odd_steps:
            return replace(self, odd_steps=1)
        return replace(later, reasons=self.reasons)


@dataclass
class Incident:
    feed: FeedId
    start: int
    topics: Packed  # those that its steps have shown, and that are not mended
    end: int | None = None
    faults: list[Fault] = field(default_factory=list)  # those of the latest unusual step first, and the worst first
    shortfall: Shortfall | None = None
    volume_reasons: list[str] = field(default_factory=list)
    kind: ModelKind | None = None
    witness: FeedId | None = None  # whose numbers the faults are, if the fault shows only in the feed's parts
    served: Served | None = None  # the spoilt statistics, for as long as they serve
    unusual_until: int = 0  # the end of its latest unusual step
    unseen_for: Packed | None = None  # the judged steps since each topic last showed
    calm_steps: int = 0
    calm_since: int | None = None
    evidence: Evidence | None = None

    def id(self, subject: Subject) -> str:
        """The same incident has the same id on every replica, so it cannot be stored twice."""
        text = f"{subject.name} {subject.identity} {self.feed.kind} {self.feed.label} {self.start}"
        return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))

    @property
    def reasons(self) -> list[str]:
        found = {*self.volume_reasons, *(reason for fault in self.faults for reason in fault.reasons)}
        return [reason for reason in REASONS if reason in found]

    @property
    def present_reasons(self) -> list[str]:
        """The reasons, less a shortfall, missing values or spoilt statistics that another fault has outlasted."""
        over = {*(() if self.shortfall else self.volume_reasons), *(() if self.served else ["statistics"])}
        over |= set() if self.topics[GAPS].any() else {"missing"}
        return [reason for reason in self.reasons if reason not in over]

    def note(self, subject: Subject, verdict: Verdict, topics: Flags, step_end: int) -> None:
        """Add what an unusual step shows in these topics."""
        self.unusual_until = step_end
        self.topics = self.topics | topics
        self.calm_steps, self.calm_since = 0, None
        if verdict.shortfall and topics[VOLUME].any():
            self.shortfall = verdict.shortfall
            self.volume_reasons = sorted({*self.volume_reasons, verdict.shortfall.reason})
        shown: list[Fault] = []
        if verdict.spoilt and topics[STATISTICS].any():
            self.served = verdict.spoilt.served
            shown += _faults_of_statistics(verdict.spoilt, topics[STATISTICS])
        if verdict.values and verdict.values.limits and topics[:STATISTICS].any():
            shown += _faults_of_values(subject, verdict.values, verdict.values.limits, topics)
        if shown:
            self._list(shown)
            self._drop_what_is_over(verdict, verdict.topics(subject))
        if shown and subject.is_model:
            self.kind = _model_kind(subject, shown)

    def note_calm(self, start: int) -> None:
        """Count a usual step. Enough of them in a row end the incident, as of the first."""
        self.calm_steps += 1
        self.calm_since = start if self.calm_since is None else self.calm_since
        if self.calm_steps >= TUNING.incidents.calm_steps:
            self.end = max(self.calm_since, self.unusual_until)  # joined steps can begin before a silence

    def lingers_in(self, subject: Subject, values: Values) -> bool:
        """Say whether some measure is still nearer to the fault than to its usual value. It needs no limits."""
        for fault in (fault for fault in self.faults if fault.measure in NAMES):
            row = NAMES.index(fault.measure)
            value = values.measures.value[row, np.searchsorted(subject.watched, fault.channel)]
            value = share_of(value) if row <= rows.ZEROS else value
            if abs(value - fault.seen) < abs(value - fault.typical):
                return True
        return False

    def mute(self, subject: Subject, now: int) -> None:
        """End the incident if only muted channels have shown it, and else drop those from it."""
        if subject.is_model:
            return
        topics = self.topics.copy()
        topics[:VOLUME] &= ~subject.muted
        if topics.any():
            self.topics = topics
            self.faults = [fault for fault in self.faults if not subject.muted[fault.channel]]
        else:
            self.end = max(now, self.start)

    def _drop_what_is_over(self, verdict: Verdict, shown: Flags) -> None:
        """What has been mended meanwhile must not become usual when the rest is accepted."""
        self.unseen_for = np.where(shown, 0, 1 + (0 if self.unseen_for is None else self.unseen_for))
        self.topics = self.topics & (self.unseen_for < TUNING.incidents.calm_steps)
        if not verdict.shortfall:
            self.shortfall, self.topics[VOLUME] = None, False
        if not verdict.spoilt:
            self.served, self.topics[STATISTICS] = None, False

    def _list(self, shown: list[Fault]) -> None:
        earlier = {fault.channel: fault for fault in self.faults}
        listed: dict[int, Fault] = {}
        for fault in shown:
            if fault.channel in listed:  # its statistics are spoilt too, which leads
                listed[fault.channel].add_reasons(fault.reasons)
            else:
                listed[fault.channel] = (
                    earlier.pop(fault.channel).continued(fault) if fault.channel in earlier else fault
                )
        self.faults = [*listed.values(), *earlier.values()][:_MOST_CHANNELS]


def _faults_of_values(subject: Subject, values: Values, limits: Limits, topics: Flags) -> Iterator[Fault]:
    """Yield the unusual channels within these topics, the worst first."""
    values = values._replace(excess=values.excess * measures_in(topics, len(subject.watched)))
    reasons = reasons_of(values)
    strength = np.abs(values.excess).max(axis=0)
    depths = subject.depths[subject.watched]
    sigmas = typical_width(limits.typical) / SIGMAS_A_WIDTH
    earliest_and_worst = np.lexsort([-strength, depths, strength == 0])
    for c in earliest_and_worst[: min(np.count_nonzero(strength), _MOST_CHANNELS)].tolist():
        row = leading_measure(values, c)
        numbers = np.array(
            [table[row, c] for table in (values.measures.value, limits.low, limits.high, limits.typical)]
        )
        seen, low, high, typical = (share_of(numbers) if row <= rows.ZEROS else numbers).tolist()
        yield Fault(
            channel=int(subject.watched[c]),
            reasons=[reason for reason, flags in reasons.items() if flags[c]],
            measure=NAMES[row],
            steps=[seen],
            low=low,
            high=high,
            typical=typical,
            sigma=float(sigmas[c]),
            commonest=float(values.measures.commonest[c]),
            strength=float(strength[c]),
        )


def _faults_of_statistics(spoilt: Spoilt, wanted: Flags) -> Iterator[Fault]:
    """Yield the spoilt channels, the worst first. Each is described by its mean or its σ, whichever is farther off."""
    by = spoilt.by * wanted
    for c in np.argsort(-by, kind="stable")[: min(np.count_nonzero(by), _MOST_CHANNELS)].tolist():
        live_mean, live_sigma = spoilt.live[:, c].tolist()
        mean, sigma = spoilt.served.statistics[:, c].tolist()
        if abs(mean - live_mean) >= abs(sigma - live_sigma):
            measure, seen, live = SERVED_MEAN, mean, live_mean
        else:
            measure, seen, live = SERVED_SIGMA, sigma, live_sigma
        yield Fault(c, ["statistics"], measure, [seen], live, live, live, live_sigma, np.nan)


def _model_kind(subject: Subject, shown: list[Fault]) -> ModelKind:
    """The earliest layer that shows a fault decides, since each layer passes its trouble on."""
    first = min(shown, key=lambda fault: subject.depths[fault.channel])
    if "statistics" in first.reasons:
        return "statistics"
    is_early = subject.depths[first.channel] < TUNING.margins.early_layers * len(subject.layers)
    return "input" if is_early or {"missing", "stuck"} & {*first.reasons} else "content"
