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
    Joined,
    Observation,
    TroubleFlags,
    Verdict,
)
from bn_engine.monitor.judging.subject import Subject
from bn_engine.tuning import TUNING

_STEPS_FOR_A_FAULT = 25  # a history may have one fault, and one more for so many steps
_MOST_LINEAGES = 4  # those that have served last


@dataclass
class Practice:
    """How much has been learnt of something."""

    steps: int = 0
    since: int | None = None  # None once it is enough

    def count(self, subject: Subject, start: int, is_live: bool) -> None:
        """Count a step. A history's steps are enough, however short their time."""
        self.since = None if not is_live else self.since if self.steps else start
        self.steps += 1
        is_long = self.since is not None and start - self.since >= subject.settings.learning
        if is_long and self.steps >= TUNING.learning.fewest_live_steps:
            self.since = None

    @property
    def is_enough(self) -> bool:
        return self.since is None and self.steps >= TUNING.learning.fewest_live_steps


def far_above_the_rest(values: Sequence[float], margin: float) -> set[int]:
    """Return the places of a history's few greatest values, where they lie by a margin beyond all the others."""
    few, in_order = 1 + len(values) // _STEPS_FOR_A_FAULT, np.argsort(values)[::-1].tolist()
    return {place for place in in_order[:few] if few < len(values) and values[place] > values[in_order[few]] + margin}


class Habit(ABC):
    """What is usual for one check. It is a dataclass."""

    @abstractmethod
    def faults(self, subject: Subject, step: Joined) -> Iterator[tuple[str, Fault]]:
        """Yield what is unusual in a step, each with its topic, the worst first."""

    def expect(self, subject: Subject, history: Sequence[Joined]) -> set[int]:
        """Look over a whole history before it is learnt, and return the places of the steps that are its own faults."""
        return set()

    @abstractmethod
    def learn(self, subject: Subject, step: Joined, troubled: TroubleFlags, is_live: bool) -> None:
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
            faults = self.by_lineage[rows.lineage].faults(step.subject, rows) if rows.lineage in self.by_lineage else ()
            found = [(topic, x) for topic, x in faults if x.channel is None or not step.subject.is_muted(x.channel)]
            yield Breaches(self.name, step.subject, rows.start, found, rows.lineage)

    def learn(self, step: Observation, verdict: Verdict, troubled: TroubleFlags) -> None:
        for rows in step.due if self.applies_to(step) else ():
            habit = self.by_lineage.pop(rows.lineage, None) or self.habit()
            habit.learn(step.subject, rows, troubled, is_live=True)
            self._keep(rows.lineage, habit)

    def accept(self, subject: Subject, acceptance: Acceptance) -> None:
        for lineage in self.by_lineage.keys() & acceptance.lineages:
            self.by_lineage[lineage].accept(subject, acceptance.troubles)

    def teach(self, subject: Subject, steps: Sequence[Joined], lineage: int, adds_to: int | None) -> None:
        """Learn a history's steps under a lineage, perhaps on top of what is usual under another."""
        habit = deepcopy(self.by_lineage[adds_to]) if adds_to in self.by_lineage else self.habit()
        faulty = habit.expect(subject, steps)
        for step in (step for place, step in enumerate(steps) if place not in faulty):
            habit.learn(subject, step, TroubleFlags(), is_live=False)
        self._keep(lineage, habit)

    def _keep(self, lineage: int, habit: Habit) -> None:
        self.by_lineage = dict([*self.by_lineage.items(), (lineage, habit)][-_MOST_LINEAGES:])
