"""What an incident keeps for its pictures: its worst channels and its rows, step by step, from before it began."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bn_core.arrays import Floats
from bn_core.profile.profile import Profile
from bn_engine.monitor.alarm.trail import Footprint, Trail, trail_length
from bn_engine.monitor.checks import CHECKS
from bn_engine.monitor.checks.statistics import SERVED_MEAN, SERVED_SIGMA, Misfit
from bn_engine.monitor.judging.check import Fault, Verdict
from bn_engine.monitor.judging.habits import Breaches, HabitCheck
from bn_engine.monitor.judging.measures import ROW, in_plain_units
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.judging.values import Values
from bn_engine.monitor.packing import Packed, PackedProfile
from bn_engine.monitor.parts import Served

FOLLOWED = 3  # the worst channels of each unusual step get a course

_MOST_COURSES = 6  # beyond these, a new one displaces the latest that is not among the worst
_FIRST_STEPS = 60  # a long incident keeps its beginning, with the steps before it,
_LAST_STEPS = 36  # and its latest steps
_HABITS = {check.name: check for check in CHECKS if issubclass(check, HabitCheck)}


@dataclass
class Course:
    """One channel of one feed over time. It has every measure, since the leading one can change."""

    feed: FeedId  # the incident's own, or the subfeed that is its witness
    channel: int
    names: list[str]  # of the measures
    usual: Packed  # the least and the greatest of each, [2, measures]
    steps: Packed  # each one's start, its end, whether it is unusual, and its measures
    before: PackedProfile | None  # the usual steps before the incident
    during: PackedProfile | None = None  # the steps in which the channel was unusual
    fault: Fault | None = None  # of a check with a habit, which reads that one measure from each step

    @classmethod
    def begun(cls, feed: FeedId, channel: int, values: Values, trail: Sequence[Footprint], start: int) -> "Course":
        """Return a course up to the present step, whose `values` these are. The incident began at `start`."""
        place, limits = values.subject.place_among_watched(channel), values.limits
        usual = [
            _readings(table, None, channel, place) for table in ((limits.low, limits.high) if limits else (None, None))
        ]
        trail = [x for x in trail if place is None or x.unusual is None or not x.unusual[place]]
        steps = [[x.start, x.end, False, *_readings(x.measures, x.served, channel, place).values()] for x in trail]
        earlier = [x.profile.of_channels(np.array([place])) for x in trail if x.start < start and place is not None]
        table, ranges = np.array(steps, float).reshape(-1, 3 + len(usual[0])), np.array([[*x.values()] for x in usual])
        return cls(feed, channel, list(usual[0]), ranges, table, Profile.merged(earlier) if earlier else None)

    @classmethod
    def of_habit(cls, feed: FeedId, fault: Fault, subject: Subject, trail: Sequence[Footprint]) -> "Course":
        steps = [[x.start, x.end, False, _HABITS[fault.check].reading(subject, fault, x.profile)] for x in trail]
        usual, table = np.array([[fault.low], [fault.high]]), np.array(steps, float).reshape(-1, 4)
        return cls(feed, fault.channel or 0, [fault.measure], usual, table, None, fault=fault)

    def extend(self, verdict: Verdict, end: int) -> None:
        """Add a step, unless it has too few rows to be measured yet."""
        values, misfit = verdict.get(Values), verdict.get(Misfit)
        if values is None:
            return
        if self.fault:
            found = (y for x in verdict.findings if isinstance(x, Breaches) for _, y in x.found)
            is_unusual = any((x.check, x.channel) == (self.fault.check, self.channel) for x in found)
            reading = _HABITS[self.fault.check].reading(values.subject, self.fault, values.profile)
            self.steps = _with_step(self.steps, [values.start, end, is_unusual, reading])
            return
        place, served = values.subject.place_among_watched(self.channel), values.profile.get(Served)
        is_unusual = bool((place is not None and values.unusual[place]) or (misfit and misfit.by[self.channel] > 0))
        readings = _readings(values.measures.value, served.statistics if served else None, self.channel, place)
        self.steps = _with_step(self.steps, [values.start, end, bool(is_unusual), *map(readings.get, self.names)])
        if is_unusual:
            own = values.profile.of_channels(np.array([self.channel]))
            self.during = Profile.merged([*filter(None, [self.during]), own])


@dataclass
class Evidence:
    counts: Packed  # [steps, 4]: each step's start, its rows, the rows that are usual or NaN, and whether it is short
    courses: list[Course] = field(default_factory=list)

    def follow(self, faults: Sequence[Fault], feed: FeedId, verdict: Verdict, trail: Trail, start: int) -> None:
        """Begin a course for each of the worst faults' channels that has none. The incident began at `start`."""
        values, followed = verdict.get(Values), {course.channel for course in self.courses}
        worst = {fault.channel or 0: fault for fault in reversed(faults)}
        if values is None or followed >= worst.keys():
            return
        earlier = trail.latest(trail_length(values.subject, feed), values.start)
        for channel, fault in (each for each in reversed(worst.items()) if each[0] not in followed):
            if len(self.courses) >= _MOST_COURSES:
                del self.courses[max(place for place, each in enumerate(self.courses) if each.channel not in worst)]
            if fault.check in _HABITS:
                self.courses.append(Course.of_habit(feed, fault, values.subject, earlier))
            else:
                self.courses.append(Course.begun(feed, channel, values, earlier, start))

    def extend(self, count: Floats, verdicts: Mapping[FeedId, Verdict], end: int) -> None:
        """Add a step."""
        self.counts = _with_step(self.counts, count)
        for course in self.courses:
            if course.feed in verdicts:
                course.extend(verdicts[course.feed], end)


def left_out_before(steps: Floats) -> int | None:
    """Return the step before which a full table may lack some."""
    return _FIRST_STEPS if len(steps) >= _FIRST_STEPS + _LAST_STEPS else None


def _with_step(steps: Floats, step: Any) -> Floats:
    """Return a table with one more step. If it is full, the oldest after its beginning makes room."""
    if len(steps) >= _FIRST_STEPS + _LAST_STEPS:
        steps = np.delete(steps, _FIRST_STEPS, axis=0)
    return np.vstack([steps, np.array(step, float)])


def _readings(measures: Floats | None, served: Floats | None, channel: int, place: int | None) -> dict[str, float]:
    """Return one channel's measures by name. A channel that is not watched has only its statistics."""
    own = [math.nan] * len(ROW) if measures is None or place is None else in_plain_units(measures[:, place]).tolist()
    mean, sigma = (math.nan, math.nan) if served is None else served[:, channel].tolist()
    return dict(zip(ROW, own, strict=True)) | {SERVED_MEAN: mean, SERVED_SIGMA: sigma}
