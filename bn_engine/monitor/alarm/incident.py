"""A trouble, which is one thing that is wrong in one feed, and an incident, which is troubles that began together."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import xxhash

from bn_engine.monitor.alarm.evidence import Evidence
from bn_engine.monitor.checks import CHECKS
from bn_engine.monitor.judging.check import GROSS_SIZE, MOST_FAULTS, WORSENING, Fault, Finding, TroubleFlags, Verdict
from bn_engine.monitor.judging.measures import MEASURES, ROW
from bn_engine.monitor.judging.subject import WHOLE, FeedId, Subject

EndedBy = Literal["mended", "accepted", "lasting", "worsened", "muted", "relearnt", "deleted"]

_FIRST_STEPS = 2  # give a trouble its first size, since a fault begins within a step
_LIKENESS = 0.6  # of a change must remain. If half of the subfeeds are mended, the rest is no longer like it
_MOST_PAST = 100  # troubles that an incident still lists after they have left it
_LONGEST_WHAT = 120
_WORDS = {"mean": "moved", "shape": "changed", "spread": "spread changed", "statistics": "wrong statistics"}
_WORDS |= {"outside": "out of range", "volume": "too few rows", "new_values": "new values", "mix": "mix changed"}
_WORDS |= {"relation": "came loose", "repeated": "repeated rows"}
_WORDS_BY_MEASURE = {"keys": "new keys", "surplus": "too many rows", "gap": "swapped"}


@dataclass
class Trouble:
    topic: str
    column: int
    since: int
    until: int  # the end of its latest unusual step
    faults: list[Fault]  # of its worst step, with the reasons of all
    size: float  # of its worst step
    first_size: float
    shows: list[str]  # its topic, and the forms of it that its latest step had
    lineages: list[int] = field(default_factory=lambda: [0])  # of the rows that have shown it, the latest last
    members: list[str] | None = None  # of a trouble of many channels or keys, those so far, unless they are too many
    latest_reasons: list[str] = field(default_factory=list)
    steps: int = 1  # that were unusual
    calm_steps: int = 0
    calm_since: int | None = None
    is_own: bool = True  # False while another feed answers for it
    witness: FeedId | None = None  # whose numbers the faults are, if the trouble shows only in the subfeeds

    @classmethod
    def all_in(cls, subject: Subject, verdict: Verdict, end: int) -> list["Trouble"]:
        """Return what is unusual in one step, as troubles of that step alone."""
        found: dict[tuple[str, int], Trouble] = {}
        for finding in verdict.findings:
            for trouble in cls._all_of(subject, finding, end):
                if other := found.get(trouble.key):  # under another lineage
                    trouble, other = sorted([trouble, other], key=lambda each: -each.size)
                    trouble.lineages = [*other.lineages, *trouble.lineages]
                found[trouble.key] = trouble
        return list(found.values())

    @classmethod
    def _all_of(cls, subject: Subject, finding: Finding, end: int) -> Iterator["Trouble"]:
        flags = finding.troubles()
        for topic in (name for name in flags if not subject.topics[name].within):
            by_column = defaultdict[int, list[Fault]](list)
            for fault in finding.faults(topic):
                by_column[subject.topics[topic].column_of(subject, fault, flags[topic])].append(fault)
            for column, faults in by_column.items():
                size = statistics.median(fault.size for fault in faults)
                forms = [name for name, own in flags.items() if subject.topics[name].within == topic and own[column]]
                trouble = cls(topic, column, finding.start, end, faults, size, size, [topic, *forms], [finding.lineage])
                trouble.latest_reasons = sorted({reason for fault in faults for reason in fault.reasons})
                is_of_many = column == subject.common_column and subject.topics[topic].width(subject) == subject.columns
                if (is_of_many or faults[0].names) and len(faults) < MOST_FAULTS:
                    trouble.members = [member for fault in faults for member in fault.members]
                yield trouble

    @property
    def key(self) -> tuple[str, int]:
        return self.topic, self.column

    @property
    def is_certain(self) -> bool:
        return any(fault.is_certain for fault in self.faults)

    def worsens_to(self, later: "Trouble") -> bool:
        """Say whether a later step shows a new fault: a far larger one, or a gross one in other members."""
        return self.steps >= _FIRST_STEPS and (later.size >= WORSENING * self.first_size or any(later._newcomers(self)))

    def is_like(self, later: "Trouble") -> bool:
        """Say whether a later step shows about as much. Then it stays here, even if a subfeed has learnt to see it."""
        worst, now = self.faults[0], later.faults[0]
        change = worst.seen - worst.typical
        return worst.measure == now.measure and (now.seen - worst.typical) * change >= _LIKENESS * change**2

    def led_by_newcomers(self, earlier: "Trouble") -> "Trouble":
        return replace(self, faults=sorted(self.faults, key=lambda fault: fault not in self._newcomers(earlier)))

    def _newcomers(self, earlier: "Trouble") -> list[Fault]:
        if earlier.members is None or self.members is None:
            return []
        return [x for x in self.faults if x.size >= GROSS_SIZE and not {*x.members} <= {*earlier.members}]

    def extend(self, later: "Trouble") -> None:
        """Add one more unusual step. The worst step tells the story, against what was usual before the first."""
        worst, other = (later, self) if later.size > self.size else (self, later)
        earlier, reasons = {x.channel: x for x in self.faults}, {x.channel: x.reasons for x in other.faults}
        self.faults = [
            replace(x, reasons=[*dict.fromkeys([*x.reasons, *reasons.get(x.channel, ())])]) for x in worst.faults
        ]
        for fault in self.faults if worst.witness == self.witness else ():
            if fault.channel is not None and (first := earlier.get(fault.channel)) and first.measure == fault.measure:
                fault.typical, fault.sigma = first.typical, first.sigma
        self.size, self.witness, self.steps = worst.size, worst.witness, self.steps + 1
        self.first_size = max(self.first_size, later.size) if self.steps <= _FIRST_STEPS else self.first_size
        self.until, self.shows, self.latest_reasons = later.until, later.shows, later.latest_reasons
        self.lineages = [*(each for each in self.lineages if each not in later.lineages), *later.lineages]
        if self.members is not None:
            members = sorted({*self.members, *(later.members or ())})
            self.members = members if len(members) < MOST_FAULTS and len(later.faults) < MOST_FAULTS else None
        self.calm_steps, self.calm_since = 0, None


def as_flags(subject: Subject, troubles: Iterable[Trouble]) -> TroubleFlags:
    flags = TroubleFlags()
    for trouble in troubles:
        for topic in trouble.shows:
            flags.setdefault(topic, np.zeros(subject.topics[topic].width(subject), bool))[trouble.column] = True
    return flags


@dataclass
class Incident:
    feed: FeedId
    number: int  # tells it from the feed's other incidents
    start: int
    opened_at: int
    what: str
    troubles: list[Trouble]  # that are still going on
    past: list[Trouble] = field(default_factory=list)
    end: int | None = None
    ended_by: EndedBy | None = None
    evidence: Evidence | None = None

    def id(self, subject: Subject) -> str:
        """The same incident has the same id on every replica, so it cannot be stored twice."""
        text = f"{subject.name} {subject.identity} {self.feed.kind} {self.feed.label} {self.number}"
        return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))

    @property
    def worst_first(self) -> list[Trouble]:
        """All its troubles. Those that go on come first, and among them an earlier check's and then a larger one."""
        order = {check.name: place for place, check in enumerate(CHECKS)}
        return [
            trouble
            for troubles in (self.troubles, self.past)
            for trouble in sorted(
                troubles, key=lambda x: (min((order[y.check] for y in x.faults), default=len(order)), -x.size)
            )
        ]

    def release(self, trouble: Trouble, why: EndedBy, at: int) -> None:
        """Let a trouble leave. The incident ends with its last."""
        self.troubles = [each for each in self.troubles if each is not trouble]
        self.past = [*self.past, trouble][-_MOST_PAST:]
        if not self.troubles:
            self.end, self.ended_by = max(at, self.start), why

    def describe(self, subject: Subject) -> None:
        """Fix its few words, as in `oslo: price missing`."""
        first, *others = self.worst_first
        fault = first.faults[0]
        reason = MEASURES[ROW[fault.measure]].reason if fault.measure in ROW else fault.reasons[0]
        place = (
            ""
            if fault.channel is None
            else f"{subject.title(fault.channel)} "
            if len(first.faults) == 1
            else "many channels "
        )
        feed = "" if self.feed == WHOLE else f"{self.feed.title.partition(' ')[2]}: "
        word = _WORDS_BY_MEASURE.get(fault.measure) or _WORDS.get(reason, reason)
        words = f"{feed[: _LONGEST_WHAT // 2]}{place[: _LONGEST_WHAT // 2]}{word}"
        self.what = "".join(x if x.isprintable() else " " for x in words) + (
            f", and {len(others)} more" if others else ""
        )
