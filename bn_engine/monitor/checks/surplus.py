"""A delivery has far more rows than any before it. In live traffic, a burst is no fault."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from bn_engine.monitor.judging.check import Fault, Joined, Observation, Topic, TroubleFlags
from bn_engine.monitor.judging.habits import Habit, HabitCheck, Practice, far_above_the_rest
from bn_engine.monitor.judging.subject import WHOLE, Subject

_TOO_MANY = 1.35  # times the most rows so far. Twice a quiet Saturday's flights are 1.4 times the busiest day's


class _SurplusTopic(Topic):
    has_columns: ClassVar = False
    is_in_rows: ClassVar = False


SURPLUS = _SurplusTopic("surplus", "surplus")


@dataclass
class Size(Habit):
    practice: Practice = field(default_factory=Practice)
    most: int = 0
    latest: int = 0  # in case it is accepted

    def faults(self, subject: Subject, step: Joined) -> Iterator[tuple[str, Fault]]:
        rows = step.profile.rows
        if self.practice.is_enough and rows > _TOO_MANY * self.most + 6 * self.most**0.5:
            yield SURPLUS.name, Fault("surplus", None, ["volume"], "surplus", rows, self.most, rows / self.most)

    def expect(self, subject: Subject, history: Sequence[Joined]) -> set[int]:
        return far_above_the_rest([math.log(step.profile.rows) for step in history], math.log(_TOO_MANY))

    def learn(self, subject: Subject, step: Joined, troubled: TroubleFlags, is_live: bool) -> None:
        self.latest = step.profile.rows
        if SURPLUS.name not in troubled and "repeated" not in troubled:
            self.most = max(self.most, step.profile.rows)
            self.practice.count(subject, step.start, is_live)

    def accept(self, subject: Subject, troubles: TroubleFlags) -> None:
        if SURPLUS.name in troubles:
            self.most = max(self.most, self.latest)


@dataclass
class Surplus(HabitCheck):
    name: ClassVar = "surplus"
    reasons: ClassVar = ["volume"]
    topics: ClassVar = [SURPLUS]
    habit: ClassVar = Size
    first_look: ClassVar = (
        "Look for rows that were delivered twice, or for a file that covers several steps, around {time}."
    )

    by_lineage: dict[int, Size] = field(default_factory=dict)

    def applies_to(self, step: Observation) -> bool:
        return step.subject.is_delivered and step.feed == WHOLE

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        return f"there are {fault.seen:,.0f} rows, and the largest usual step had {fault.typical:,.0f}"
