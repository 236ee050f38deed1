"""A check that learns for itself what a feed's steps are like, because that does not fit a table of channels.

It keeps one `Habit` for each lineage. A fit teaches the whole feed's. Keys have none, since a table can have thousands.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bn_core.arrays import Flags
from bn_core.profile.profile import Profile
from bn_engine.monitor.judging.check import (
    SLIGHT_SIZE,
    Acceptance,
    Check,
    Fault,
    Finding,
    Observation,
    TroubleFlags,
    Verdict,
)
from bn_engine.monitor.judging.subject import Subject
from bn_engine.tuning import TUNING

_MOST_LINEAGES = 4  # those that have served last


@dataclass
class Practice:
    """How much has been learnt of something."""

    steps: int = 0
    since: int | None = None  # None once it is enough

    def count(self, subject: Subject, now: int | None) -> None:
        """Count a step. A history's steps have no `now`, and are enough."""
        self.since = now if not self.steps or now is None else self.since
        self.steps += 1
        is_long = self.since is not None and now is not None and now - self.since >= subject.settings.learning
        if is_long and self.steps >= TUNING.learning.fewest_live_steps:
            self.since = None

    @property
    def is_enough(self) -> bool:
        return self.since is None and self.steps >= TUNING.learning.fewest_live_steps


class Habit(ABC):
    """What is usual for one check. It is a dataclass."""

    @abstractmethod
    def faults(self, subject: Subject, profile: Profile) -> Iterator[tuple[str, Fault]]:
        """Yield what is unusual in a step, each with its topic, the worst first."""

    def expect(self, subject: Subject, history: Sequence[Profile]) -> None:  # noqa: B027
        """Look over a whole history, before its steps are learnt one by one."""

    @abstractmethod
    def learn(self, subject: Subject, profile: Profile, troubled: TroubleFlags, now: int | None) -> None:
        """Take a step for usual, except where it is troubled."""

    @abstractmethod
    def accept(self, subject: Subject, troubles: TroubleFlags) -> None:
        """Take these troubles for usual from now on."""


@dataclass
class Breaches(Finding):
    """What a habit has found in one step."""

    check: str  # type: ignore[misc]
    subject: Subject
    start: int
    found: list[tuple[str, Fault]]
    lineage: int = 0

    def troubles(self) -> TroubleFlags:
        flags = TroubleFlags()
        for name, fault in self.found:
            topic = self.subject.topics[name]
            own = flags.setdefault(name, np.zeros(topic.width(self.subject), bool))
            own[topic.column_of(self.subject, fault, own)] = True
        return flags

    def faults(self, topic: str) -> Iterator[Fault]:
        return (fault for name, fault in self.found if name == topic)

    def excuse(self, channels: Flags | None = None) -> None:
        if channels is None:
            self.found = [(name, fault) for name, fault in self.found if fault.size >= SLIGHT_SIZE]


class HabitCheck(Check):
    """A subclass is a dataclass with the field `by_lineage`."""

    habit: ClassVar[type[Habit]]
    by_lineage: dict[int, Any]

    @classmethod
    def reading(cls, subject: Subject, fault: Fault, profile: Profile) -> float:
        """Return a fault's measure in any step, for its picture."""
        return np.nan

    def applies_to(self, step: Observation) -> bool:
        return step.feed.kind != "key" and not step.subject.has_sound_inputs

    def judge(self, step: Observation) -> Iterator[Breaches]:
        for rows in step.due if self.applies_to(step) else ():
            yield self.breaches(step.subject, rows.start, rows.profile, rows.lineage)

    def breaches(self, subject: Subject, start: int, profile: Profile, lineage: int) -> Breaches:
        """Judge some rows, and change nothing."""
        faults = self.by_lineage[lineage].faults(subject, profile) if lineage in self.by_lineage else ()
        found = [(topic, x) for topic, x in faults if x.channel is None or not subject.is_muted(x.channel)]
        return Breaches(self.name, subject, start, found, lineage)

    def learn(self, step: Observation, verdict: Verdict, troubled: TroubleFlags) -> None:
        for rows in step.due if self.applies_to(step) else ():
            habit = self.by_lineage.pop(rows.lineage, None) or self.habit()
            habit.learn(step.subject, rows.profile, troubled, step.start)
            self._keep(rows.lineage, habit)

    def accept(self, subject: Subject, acceptance: Acceptance) -> None:
        for lineage in self.by_lineage.keys() & acceptance.lineages:
            self.by_lineage[lineage].accept(subject, acceptance.troubles)

    def teach(self, subject: Subject, steps: Sequence[Profile], lineage: int, adds_to: int | None) -> None:
        """Learn a history's steps under a lineage, perhaps on top of what is usual under another."""
        habit = deepcopy(self.by_lineage[adds_to]) if adds_to in self.by_lineage else self.habit()
        habit.expect(subject, steps)
        for profile in steps:
            habit.learn(subject, profile, TroubleFlags(), None)
        self._keep(lineage, habit)

    def _keep(self, lineage: int, habit: Habit) -> None:
        self.by_lineage = dict([*self.by_lineage.items(), (lineage, habit)][-_MOST_LINEAGES:])
