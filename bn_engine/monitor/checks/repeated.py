"""Far more rows than usual are copies of each other, or a step has the very rows of an earlier one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import xxhash

from bn_core.profile.profile import Profile
from bn_core.profile.relations import Copies
from bn_engine.monitor.judging.check import Fault, Joined, Observation, Topic, TroubleFlags, Verdict
from bn_engine.monitor.judging.habits import Breaches, Habit, HabitCheck, Practice, far_above_the_rest
from bn_engine.monitor.judging.numbers import at_most, percent
from bn_engine.monitor.judging.spans import Span
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.judging.values import Values

_REMEMBERED = 16  # steps
_SPARED = 8  # steps, so that a daily file may repeat on every weekend
_FEW_KINDS_OF_ROW = 0.5  # with this share of copies, steps are alike by chance, and so stay spared
_DIGITS = 1e6  # of a mean, in σ. The order of the rows changes only the last bits
_FEWEST_COPIES = 8  # within the sample
_LEAST_SHARE = 0.15  # of the rows must be copies, beyond the greatest earlier share
_SIZE = 100.0  # of a step that is all copies


class _RepeatedTopic(Topic):
    has_columns: ClassVar = False


REPEATED = _RepeatedTopic("repeated", "repeated")


@np.errstate(all="ignore")
def digest_of(profile: Profile) -> int:
    """Return a hash of a step's moments, whatever the order of its rows."""
    moments = profile.moments
    sigma = np.sqrt(moments.var)
    varies = sigma > np.abs(moments.mean) / _DIGITS**2
    levels = np.where(varies, np.rint(moments.mean / sigma * _DIGITS) + 0.0, moments.mean.astype(np.float32))
    table = np.array([moments.count, levels, np.where(varies, sigma, 0)], np.float32)
    return xxhash.xxh3_64_intdigest(table.tobytes(), profile.rows)


@dataclass
class Originality(Habit):
    practice: Practice = field(default_factory=Practice)
    digests: dict[int, int] = field(default_factory=dict)  # of the latest steps, by their starts
    spared: int = 0  # the steps that may still repeat, since a usual one has. Those of a fixed list of things do
    copies: Span = field(default_factory=Span)
    rows: int = 0  # the most so far. In a larger step, more rows meet their like by chance
    latest: tuple[bool, float] = (False, 0)  # whether the last step repeated, and its copies, in case they are accepted

    def faults(self, subject: Subject, step: Joined) -> Iterator[tuple[str, Fault]]:
        if not self.practice.is_enough:
            return
        part = step.profile.get(Copies)
        if not self.spared and (earlier := self._original_of(step, digest_of(step.profile))) is not None:
            steps_ago = (step.start - earlier) // subject.settings.step
            yield REPEATED.name, Fault("repeated", None, ["repeated"], "steps", 1, 0, _SIZE, detail=steps_ago)
        elif part and self._are_too_many(part):
            share, most = part.share, self.copies.high
            yield REPEATED.name, Fault("repeated", None, ["repeated"], "copies", share, 0, _SIZE * share, 0, most)

    def expect(self, subject: Subject, history: Sequence[Joined]) -> set[int]:
        digests, parts = [digest_of(step.profile) for step in history], (step.profile.get(Copies) for step in history)
        repeats = [float(digest in digests[:place][-_REMEMBERED:]) for place, digest in enumerate(digests)]
        return far_above_the_rest(repeats, 0) | far_above_the_rest([x.share if x else 0 for x in parts], _LEAST_SHARE)

    def learn(self, subject: Subject, step: Joined, troubled: TroubleFlags, is_live: bool) -> None:
        part, digest = step.profile.get(Copies), digest_of(step.profile)
        self.latest = self._original_of(step, digest) is not None, part.share if part else 0
        self.digests = dict([*self.digests.items(), (step.start, digest)][-_REMEMBERED:])
        if not troubled:
            self.rows = max(self.rows, step.profile.rows)
            self.practice.count(subject, step.start, is_live)
            self._take_latest(part.weight if part else step.profile.rows)

    def accept(self, subject: Subject, troubles: TroubleFlags) -> None:
        if REPEATED.name in troubles:
            self._take_latest(math.inf)

    def _original_of(self, step: Joined, digest: int) -> int | None:
        """Return the start of the latest earlier step that has the same rows."""
        return max((start for start, own in self.digests.items() if own == digest and start < step.start), default=None)

    def _are_too_many(self, part: Copies) -> bool:
        are_many = part.seen >= _FEWEST_COPIES and part.share > self.copies.high + _LEAST_SHARE
        return are_many and self.copies.is_exceeded_by(part.share / max(part.rows / self.rows, 1), part.weight)

    def _take_latest(self, rows: float) -> None:
        self.spared = _SPARED if self.latest[0] else max(self.spared - (self.copies.high < _FEW_KINDS_OF_ROW), 0)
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

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        if fault.measure == "steps":
            earlier = "in the step before" if fault.detail == 1 else f"{fault.detail:,.0f} steps ago"
            return f"the rows are the same as {earlier}"
        return f"{percent(fault.seen)} of the rows are copies of others, up from {at_most(fault.high)}"
