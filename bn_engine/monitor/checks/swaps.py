"""A column that has always been above another is now as far below it, as when the two are swapped.

Columns of unlike levels show a swap in their own values. So only those of neighbouring levels are paired.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from bn_core.arrays import Array, Floats
from bn_core.profile.profile import Profile
from bn_core.profile.relations import Relations
from bn_engine.monitor.checks.relations import PairCheck
from bn_engine.monitor.judging.check import Fault, Joined, Topic, TroubleFlags
from bn_engine.monitor.judging.habits import Habit, Practice
from bn_engine.monitor.judging.numbers import number
from bn_engine.monitor.judging.subject import Subject
from bn_engine.monitor.packing import Packed

ORDER = Topic("order", "swaps")

# They were set on the benchmark's tuning tables.
_NEIGHBOURS = 3  # each column is paired with so many of the next higher ones
_FEWEST_STEPS = 30
_SIGMAS = 3.0  # of its usual steps, by which a gap must have fallen. Two seasons' curves cross more slowly
_NARROWEST, _WIDEST = 0.4, 1.5  # that a reversed gap can be, in times the mean gap and in times the widest
_SIZE = 10.0

_LEAST, _MOST, _SUM, _SQUARES = range(4)


@dataclass
class Order(Habit):
    practice: Practice = field(default_factory=Practice)
    pairs: Packed = field(default_factory=lambda: np.empty((2, 0), np.int8))  # the higher and the lower channel
    gaps: Packed = field(default_factory=lambda: np.empty((4, 0)))  # between their medians, over the steps so far

    def faults(self, subject: Subject, step: Joined) -> Iterator[tuple[str, Fault]]:
        steps, medians = self.practice.steps, _medians(step.profile)
        if not self.pairs.size or not self.practice.is_enough or steps < _FEWEST_STEPS or medians is None:
            return
        now, mean = medians[self.pairs[0]] - medians[self.pairs[1]], self.gaps[_SUM] / steps
        sigma = np.sqrt(np.maximum(self.gaps[_SQUARES] / steps - mean**2, 0))
        is_reversed = (-now > np.maximum(self.gaps[_LEAST], _NARROWEST * mean)) & (-now < _WIDEST * self.gaps[_MOST])
        is_sure = (now < mean - _SIGMAS * sigma) & (mean > sigma)
        for pair in np.flatnonzero(is_reversed & is_sure & ~subject.muted[self.pairs].any(axis=0)).tolist():
            (higher, lower), (low, high) = self.pairs[:, pair].tolist(), self.gaps[[_LEAST, _MOST], pair].tolist()
            numbers = float(now[pair]), float(mean[pair]), _SIZE, low, high
            yield ORDER.name, Fault("swaps", higher, ["relation"], "gap", *numbers, detail=lower)

    @np.errstate(all="ignore")
    def learn(self, subject: Subject, step: Joined, troubled: TroubleFlags, is_live: bool) -> None:
        if troubled or (self.practice.steps and not self.pairs.size) or (medians := _medians(step.profile)) is None:
            return
        if not self.practice.steps:
            rising = np.argsort(medians).astype(np.int8)
            self.pairs = np.hstack([[rising[apart:], rising[:-apart]] for apart in range(1, 1 + _NEIGHBOURS)])
            self.gaps = np.outer([np.inf, 0, 0, 0], np.ones(self.pairs.shape[1]))
        gap = medians[self.pairs[0]] - medians[self.pairs[1]]
        gap = np.where(np.isnan(gap), self.gaps[_SUM] / self.practice.steps, gap)
        least, most, total, squares = self.gaps
        self.gaps = np.array([np.minimum(least, gap), np.maximum(most, gap), total + gap, squares + gap**2])
        self.practice.count(subject, step.start, is_live)
        self._keep(self.gaps[_LEAST] >= 0)

    def accept(self, subject: Subject, troubles: TroubleFlags) -> None:
        """Any column that is accepted may have another level now."""
        accepted = np.flatnonzero(troubles[ORDER.name] | troubles["values"])
        self._keep(np.asarray(~np.isin(self.pairs, accepted).any(axis=0)))

    def _keep(self, kept: Array) -> None:
        self.pairs, self.gaps = self.pairs[:, kept], self.gaps[:, kept]


@dataclass
class SwapCheck(PairCheck):
    name: ClassVar = "swaps"
    topics: ClassVar = [ORDER]
    habit: ClassVar = Order
    first_look: ClassVar = "Look for two columns that were swapped around {time}."

    by_lineage: dict[int, Order] = field(default_factory=dict)

    @classmethod
    def reading(cls, subject: Subject, fault: Fault, profile: Profile) -> float:
        medians = _medians(profile)
        return math.nan if medians is None else float(medians[fault.channel] - medians[int(fault.detail)])

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        column, partner = subject.title(fault.channel or 0), subject.title(int(fault.detail))
        return f"the median of {column} is {number(-fault.seen)} below that of {partner}, and has never been below it"


def _medians(profile: Profile) -> Floats | None:
    part = profile.get(Relations)
    return part.medians if part else None
