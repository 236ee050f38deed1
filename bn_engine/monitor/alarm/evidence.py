"""What an incident keeps for its pictures: its worst channels and its rows, step by step, from before it began."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.monitor.alarm.measures import NAMES, SERVED_MEAN, SERVED_SIGMA, in_plain_units
from bn_engine.monitor.alarm.subject import FeedId, Subject
from bn_engine.monitor.alarm.trail import Footprint
from bn_engine.monitor.alarm.verdict import Values, Verdict
from bn_engine.monitor.packing import Packed
from bn_engine.monitor.sketch import Sketch

COLUMNS = ("start", "end", "unusual", *NAMES, SERVED_MEAN, SERVED_SIGMA)  # of a course's steps

FOLLOWED = 3  # the worst channels of each unusual step get a course
_MOST_COURSES = 6  # beyond these, a new one displaces the latest that is not among the worst
_FIRST_STEPS = 60  # a long incident keeps its beginning, with the steps before it,
_LAST_STEPS = 36  # and its latest steps


@dataclass
class Course:
    """One channel of one feed over time. It has every measure, since the leading one can change."""

    feed: FeedId  # the incident's own, or the part that is its witness
    channel: int
    usual: Packed  # the least and the greatest of each measure, [2, measures]
    steps: Packed  # [steps, COLUMNS]
    before: Sketch | None  # the usual steps before the incident
    during: Sketch | None = None  # the steps in which the channel was unusual

    @classmethod
    def begun(
        cls, subject: Subject, feed: FeedId, channel: int, values: Values, trail: Sequence[Footprint], start: int
    ) -> "Course":
        """Return a course up to the present step, whose `values` these are. The incident began at `start`."""
        place = subject.place_among_watched(channel)
        limits = (values.limits.low, values.limits.high) if values.limits else (None, None)
        usual = np.array([_measures_at(table, place) for table in limits])
        steps = [
            [each.start, each.end, False, *_measures_at(each.measures, place), *_served_at(each.served, channel)]
            for each in trail
        ]
        before = None
        earlier = [each.sketch for each in trail if each.start < start]
        if earlier and place is not None:
            before = Sketch.merged([sketch.channels(np.array([place])) for sketch in earlier])
        return cls(feed, channel, usual, np.array(steps, float).reshape(-1, len(COLUMNS)), before)

    def extend(self, subject: Subject, verdict: Verdict, end: int) -> None:
        """Add a step, unless it has too few rows to be measured yet."""
        values = verdict.values
        if values is None:
            return
        place = subject.place_among_watched(self.channel)
        is_unusual = place is not None and bool(values.unusual[place])
        is_spoilt = verdict.spoilt is not None and bool(verdict.spoilt.by[self.channel])
        measures = _measures_at(values.measures.value, place)
        served = _served_at(values.sketch.served.statistics if values.sketch.served else None, self.channel)
        self.steps = with_step(self.steps, [values.start, end, is_unusual or is_spoilt, *measures, *served])
        if is_unusual or is_spoilt:
            own = values.sketch.channels(np.array([self.channel]))
            self.during = own if self.during is None else Sketch.merged([self.during, own])


@dataclass
class Evidence:
    counts: Packed  # [steps, 4]: each step's start, its rows, the rows that are usual or NaN, and whether it is short
    courses: list[Course] = field(default_factory=list)

    def follows(self, channel: int) -> bool:
        return any(course.channel == channel for course in self.courses)

    def add(self, course: Course, worst: Sequence[int]) -> None:
        """Follow one more channel. `worst` are those that must stay."""
        if len(self.courses) >= _MOST_COURSES:
            del self.courses[max(place for place, each in enumerate(self.courses) if each.channel not in worst)]
        self.courses.append(course)


def with_step(steps: Floats, step: Sequence[float] | Floats) -> Floats:
    """Return a table with one more step. If it is full, the oldest after its beginning makes room."""
    if len(steps) >= _FIRST_STEPS + _LAST_STEPS:
        steps = np.delete(steps, _FIRST_STEPS, axis=0)
    return np.vstack([steps, step])


def _measures_at(table: Floats | None, place: int | None) -> Floats:
    """A model's channel that is not watched has no measures, though its statistics can be spoilt."""
    if table is None or place is None:
        return np.full(len(NAMES), np.nan)
    return in_plain_units(table[:, place])


def _served_at(statistics: Floats | None, channel: int) -> Floats:
    return np.full(2, np.nan) if statistics is None else statistics[:, channel]
