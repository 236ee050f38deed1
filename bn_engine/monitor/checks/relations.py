"""Columns that have always moved together no longer do, as after a bad join."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from bn_core.arrays import Array, Flags
from bn_core.profile.profile import Profile
from bn_core.profile.relations import Relations, pairs_of
from bn_engine.monitor.judging.check import Fault, Joined, Observation, Topic, TroubleFlags, Verdict
from bn_engine.monitor.judging.habits import Breaches, Habit, HabitCheck, Practice
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.numbers import number
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.judging.values import Values
from bn_engine.monitor.packing import Packed

TIES = Topic("ties", "relations")

# They were set on the benchmark's tuning tables.
_TIED = 0.3  # a pair is tied if nearly all the steps had at least this rank correlation
_ODD_STEPS, _STEPS_FOR_AN_ODD_ONE = 2, 50  # so many may have had less
_BROKEN = 0.5  # it is broken once it has lost this share of its weakest,
_ERRORS, _SHORT_HISTORY = 0.5, 8.0  # and so many standard errors, more after few steps.
_SMALL_STEP_ERRORS = 3.0  # The weakest already shows the noise of the usual steps, but not that of a smaller one
_SIGMAS = 3.0  # of its own steps, too. Two sensors' daily curves agree well on most days, and not at all on some
_FEWEST_STEPS = 12  # in which both columns varied. A pair can follow one trend through a few by chance
_SIZE = 10.0  # of a lost correlation of 1


def _none() -> Array:
    return np.empty((3, 0), np.int8)


@dataclass
class Ties(Habit):
    """The pairs of columns that have moved together in nearly every step so far."""

    practice: Practice = field(default_factory=Practice)
    pairs: Packed = field(default_factory=_none)  # [3, P]: the two channels and the sign of each pair that may be tied
    weakest: Packed = field(default_factory=_none)  # [3, P], its lowest correlations times its sign, in ascending order
    sums: Packed = field(default_factory=_none)  # [3, P]: the steps in which both varied, their z, and its square
    noise: float = 0  # the mean standard error of those steps

    def faults(self, subject: Subject, step: Joined) -> Iterator[tuple[str, Fault]]:
        """A column has come loose if half of its ties are broken. A partner that has only that to show is left out."""
        if not self.pairs.size or not self.practice.is_enough or (part := _measured(step.profile)) is None:
            return
        (one, other, sign), usual, seen = self.pairs, self._usual(), self.sums[0]
        mean, squares = self.sums[1:] / np.maximum(seen, 1)
        now = part.correlations()[one, other] * sign
        is_tied = (usual >= _TIED) & (seen >= max(_FEWEST_STEPS, self.practice.steps / 2)) & ~np.isnan(now)
        noise, errors = _noise(part), _ERRORS + _SHORT_HISTORY / math.sqrt(self.practice.steps)
        is_sure = _evened(usual) - _evened(now) > errors * noise + _SMALL_STEP_ERRORS * max(noise - self.noise, 0)
        is_sure &= _evened(now) < mean - _SIGMAS * np.sqrt(np.maximum(squares - mean**2, 0))
        is_broken = is_tied & is_sure & (now < _BROKEN * usual) & ~self._involve(subject.muted)
        if not is_broken.any():
            return
        width = len(part.points)
        ties, broken = (np.bincount(self.pairs[:2, x].ravel(), minlength=width) for x in (is_tied, is_broken))
        is_loose = (broken > 0) & (2 * broken >= ties)
        for channel in np.argsort(-broken, kind="stable")[: np.count_nonzero(broken)].tolist():
            own = np.flatnonzero(is_broken & ((one == channel) | (other == channel)))
            partners = one[own] + other[own] - channel
            if is_loose[channel] and not (is_loose[partners] & (broken[partners] > broken[channel])).all():
                pair, partner = own[usual[own].argmax()], partners[usual[own].argmax()]
                yield TIES.name, _fault(channel, int(partner), int(sign[pair]), float(now[pair]), float(usual[pair]))

    def learn(self, subject: Subject, step: Joined, troubled: TroubleFlags, is_live: bool) -> None:
        if (self.practice.steps and not self.pairs.size) or (part := _measured(step.profile)) is None:
            return
        if not self.practice.steps:
            one, other = pairs_of(len(part.points))
            self.pairs = np.array([np.tile(one, 2), np.tile(other, 2), np.repeat([1, -1], len(one))], np.int8)
            self.weakest, self.sums = np.ones((1 + _ODD_STEPS, 2 * len(one))), np.zeros((3, 2 * len(one)))
        correlations = part.correlations()[self.pairs[0], self.pairs[1]] * self.pairs[2]
        is_troubled = self._involve(troubled[TIES.name] | troubled["values"] | troubled["gaps"])
        is_learnt = ~np.isnan(correlations) & ~is_troubled
        self.weakest = np.sort([*self.weakest, np.where(is_learnt, correlations, 1)], axis=0)[:-1]
        z = np.where(is_learnt, _evened(correlations), 0)
        self.sums = self.sums + np.array([is_learnt, z, z * z])
        self.practice.count(subject, step.start, is_live)
        self.noise += (_noise(part) - self.noise) / self.practice.steps
        self._keep(self.weakest[-1] >= _TIED)

    def accept(self, subject: Subject, troubles: TroubleFlags) -> None:
        """An accepted column is tied to nothing, until the next fit that replaces what is usual."""
        if self.pairs.size:
            self._keep(~self._involve(troubles[TIES.name]))

    def _usual(self) -> Array:
        return np.asarray(self.weakest[min(self.practice.steps // _STEPS_FOR_AN_ODD_ONE, _ODD_STEPS)])

    def _involve(self, channels: Flags) -> Flags:
        return np.asarray(np.isin(self.pairs[:2], np.flatnonzero(channels)).any(axis=0))

    def _keep(self, kept: Flags) -> None:
        self.pairs, self.weakest, self.sums = (table[:, kept] for table in (self.pairs, self.weakest, self.sums))


class PairCheck(HabitCheck):
    """Its faults have a partner's channel as their `detail`."""

    reasons: ClassVar = ["relation"]

    def review(self, steps: Mapping[FeedId, Observation], verdicts: Mapping[FeedId, Verdict]) -> None:
        """A column whose own values are unusual, in any feed, explains what it no longer shares with others."""
        findings = [finding for verdict in verdicts.values() for finding in verdict.findings]
        own = [x for x in findings if isinstance(x, Breaches) and x.check == self.name and x.found]
        if own:
            unusual = np.any([x.unusual for x in findings if isinstance(x, Values)], axis=0)
            for finding in own:
                finding.found = [(t, x) for t, x in finding.found if not unusual[[x.channel, int(x.detail)]].any()]


@dataclass
class RelationCheck(PairCheck):
    name: ClassVar = "relations"
    topics: ClassVar = [TIES]
    habit: ClassVar = Ties
    first_look: ClassVar = "Look for a join, a sort or a swap that has mixed up the rows around {time}."

    by_lineage: dict[int, Ties] = field(default_factory=dict)

    @classmethod
    def reading(cls, subject: Subject, fault: Fault, profile: Profile) -> float:
        part = profile.get(Relations)
        return float(part.correlations()[fault.channel, int(fault.detail)]) if part else math.nan

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        column, partner = subject.title(fault.channel or 0), subject.title(int(fault.detail))
        usual = f"{number(fault.typical, digits=2)} or {'more' if fault.typical > 0 else 'less'}"
        seen = f"their rank correlation is {fault.seen:.2f}"
        return f"{column} no longer moves with {partner}: {seen}, where {usual} is usual"


def _measured(profile: Profile) -> Relations | None:
    part = profile.get(Relations)
    return part if part and part.sampled >= FEWEST_ROWS_A_STEP and part.has_a_pair else None


def _noise(part: Relations) -> float:
    return 1 / math.sqrt(part.sampled - 3)


def _evened(correlations: Array) -> Array:
    """Return Fisher's z, whose noise is the same at every correlation."""
    return np.asarray(np.arctanh(correlations.clip(-0.999, 0.999)))


def _fault(channel: int, partner: int, sign: int, strength: float, usual: float) -> Fault:
    size, (low, high) = 1 + _SIZE * (usual - strength), sorted([sign * usual, float(sign)])
    seen, typical = sign * strength, sign * usual
    return Fault("relations", channel, ["relation"], "correlation", seen, typical, size, low, high, detail=partner)
