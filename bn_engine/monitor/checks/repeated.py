"""Far more rows than usual are copies of each other, or a step has the very rows of an earlier one."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import xxhash

from bn_core.profile.categories import Categories
from bn_core.profile.profile import Profile
from bn_core.profile.relations import Copies
from bn_engine.monitor.judging.check import Fault, Observation, Topic, TroubleFlags, Verdict
from bn_engine.monitor.judging.habits import Breaches, Habit, HabitCheck, Practice
from bn_engine.monitor.judging.numbers import at_most, percent
from bn_engine.monitor.judging.spans import Span
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.judging.values import Values

_REMEMBERED = 16  # steps
_DIGITS = 1e6  # of a mean, in σ. The order of the rows changes only the last bits
_FEWEST_COPIES = 8  # within the sample
_LEAST_SHARE = 0.15  # of the rows must be copies, beyond the greatest earlier share
_SIZE = 100.0  # of a step that is all copies


class _RepeatedTopic(Topic):
    has_columns: ClassVar = False


REPEATED = _RepeatedTopic("repeated", "repeated")


@np.errstate(all="ignore")
def digest_of(profile: Profile, with_categories: bool = False) -> int:
    """Return a hash of a step's moments, whatever the order of its rows."""
    moments = profile.moments
    sigma = np.sqrt(moments.var)
    varies = sigma > np.abs(moments.mean) / _DIGITS**2
    levels = np.where(varies, np.rint(moments.mean / sigma * _DIGITS) + 0.0, moments.mean.astype(np.float32))
    table = np.array([moments.count, levels, np.where(varies, sigma, 0)], np.float32)
    counts = part.counts() if with_categories and (part := profile.get(Categories)) else {}
    words = sorted((name, own.missing, sorted(own.values.items())) for name, own in counts.items())
    return xxhash.xxh3_64_intdigest(table.tobytes() + ascii(words).encode(), profile.rows)


@dataclass
class Originality(Habit):
    practice: Practice = field(default_factory=Practice)
    digests: list[int] = field(default_factory=list)
    steps_repeat: bool = False  # as those of a fixed list of things do
    copies: Span = field(default_factory=Span)
    rows: int = 0  # the most so far. In a larger step, more rows meet their like by chance
    latest: tuple[bool, float] = (False, 0)  # whether the last step repeated, and its copies, in case they are accepted

    def faults(self, subject: Subject, profile: Profile) -> Iterator[tuple[str, Fault]]:
        if not self.practice.is_enough:
            return
        part = profile.get(Copies)
        if not self.steps_repeat and (digest := digest_of(profile)) in self.digests:
            steps_ago = self.digests[::-1].index(digest) + 1
            yield REPEATED.name, Fault("repeated", None, ["repeated"], "steps", 1, 0, _SIZE, detail=steps_ago)
        elif part and self._are_too_many(part):
            share, most = part.share, self.copies.high
            yield REPEATED.name, Fault("repeated", None, ["repeated"], "copies", share, 0, _SIZE * share, 0, most)

    def learn(self, subject: Subject, profile: Profile, troubled: TroubleFlags, now: int | None) -> None:
        part, digest = profile.get(Copies), digest_of(profile)
        self.latest = digest in self.digests, part.share if part else 0
        self.digests = [*self.digests, digest][-_REMEMBERED:]
        if not troubled:
            self.rows = max(self.rows, profile.rows)
            self.practice.count(subject, now)
            self._take_latest(part.weight if part else profile.rows)

    def accept(self, subject: Subject, troubles: TroubleFlags) -> None:
        if REPEATED.name in troubles:
            self._take_latest(math.inf)

    def _are_too_many(self, part: Copies) -> bool:
        are_many = part.seen >= _FEWEST_COPIES and part.share > self.copies.high + _LEAST_SHARE
        return are_many and self.copies.is_exceeded_by(part.share / max(part.rows / self.rows, 1), part.weight)

    def _take_latest(self, rows: float) -> None:
        self.steps_repeat |= self.latest[0]
        self.copies.take(self.latest[1], rows)


@dataclass
class RepeatedCheck(HabitCheck):
    name: ClassVar = "repeated"
    reasons: ClassVar = ["repeated"]
    topics: ClassVar = [REPEATED]
    habit: ClassVar = Originality
    first_look: ClassVar = "Look for a file that was sent twice, or a join that multiplies rows, around {time}."

    by_lineage: dict[int, Originality] = field(default_factory=dict)

    def review(self, steps: Mapping[FeedId, Observation], verdicts: Mapping[FeedId, Verdict]) -> None:
        """Columns that are stuck or empty make rows alike."""
        findings = [finding for verdict in verdicts.values() for finding in verdict.findings]
        own = [x for x in findings if isinstance(x, Breaches) and x.check == self.name and x.found]
        if own and any(x.unusual.any() for x in findings if isinstance(x, Values)):
            for finding in own:
                finding.found = []

    def forget_steps(self) -> None:
        for habit in self.by_lineage.values():
            habit.digests = []

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        if fault.measure == "steps":
            earlier = "the step" if fault.detail == 1 else f"{fault.detail:.0f} steps"
            return f"the rows are those of {earlier} before"
        return f"{percent(fault.seen)} of the rows are copies of others, up from {at_most(fault.high)}"
