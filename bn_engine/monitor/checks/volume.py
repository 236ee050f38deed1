"""A feed has fewer rows than it usually has at this hour of the week, or none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.steps import DAY, HOUR, WEEK
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.monitor.judging.check import Check, Fault, Finding, Observation, Suspects, Topic, Troubles, Verdict
from bn_engine.monitor.judging.numbers import number, utc
from bn_engine.monitor.judging.subject import Subject
from bn_engine.monitor.judging.usual import quantile
from bn_engine.monitor.packing import Packed

_WEEKS = 4  # that each hour of the week remembers, which outvote one holiday
_LOW_SHARE = 0.65  # fewer than this share of the usual rows is a shortfall. A day at half its volume must count
_RECOVERED_SHARE = 0.8  # one step with this share of the usual rows ends a shortfall
_ERRORS = 6.0  # standard errors of the count. An empty stretch of a steady feed reaches this when 9 rows were due
_BUSIEST_HOUR = 2.0  # the hour that a change of the clocks moves out of a long step can be so many times its average
_STEADY_DISPERSION = (
    1.5  # an hour that varies up to so many times as Poisson counts do is held to its mean, else its least
)
_FEWEST_PAIRS = 6  # of hours, to tell how much a feed's volume varies
_LONGEST_OBSERVED_SILENCE = (
    3 * DAY
)  # of a pause counts towards `learning`: a weekend does, the weeks before a launch not
_SILENCE_FACTOR = 1.5  # a feed that comes in bursts is silent after so many times its longest pause,
_SILENCE_DOUBT = 10.0  # plus this over the number of pauses seen, since a few of them understate the longest
_EXPLAINED_SHARE = 0.5  # subfeeds answer for the whole feed's shortfall if they lack this share of what it lacks
_HOURS = WEEK // HOUR
_SHIFTS = (-1, 0, 1)  # the clocks may have changed by an hour, either way
_MOST_DOUBTFUL = 64  # steps that wait to be learnt
_MEDIAN_OF_CHI_SQUARE = 0.455


class Shortfall(NamedTuple):
    """Too few rows. Both counts are for an average step since it began."""

    since: int
    seen: float
    usual: float
    silent: bool


@dataclass
class RowCount(Finding):
    start: int
    rows: int
    usual: float
    shortfall: Shortfall | None

    @property
    def lacking(self) -> float:
        return max(self.shortfall.usual - self.rows, 0) if self.shortfall else 0

    def troubles(self) -> Troubles:
        return Troubles(volume=np.ones(1, bool)) if self.shortfall else Troubles()

    def faults(self, troubles: Troubles) -> Iterator[Fault]:
        if self.shortfall and "volume" in troubles:
            since, seen, usual, silent = self.shortfall
            yield Fault(
                "volume",
                None,
                ["silent" if silent else "volume"],
                "silence" if silent else "rows",
                [seen],
                usual,
                detail=since,
            )


class _VolumeTopic(Topic):
    has_columns: ClassVar = False
    is_in_rows: ClassVar = False

    def may_hide(self, verdict: Verdict) -> bool:
        return not verdict.rows

    def is_confined_to(self, suspects: Suspects) -> Flags:
        return suspects.columns

    def is_all_of_it(self, suspects: Suspects) -> bool:
        def lacking(verdict: Verdict) -> float:
            return float(verdict.findings["volume"].lacking) if "volume" in verdict.findings else 0

        return sum(map(lacking, suspects.verdicts)) >= _EXPLAINED_SHARE * lacking(suspects.whole)


@dataclass
class _Hour:
    """The steps that have begun within the present hour."""

    index: int  # hours since 1970
    steps: int = 0
    rows: float = 0
    squares: float = 0
    least: float = math.inf

    @property
    def floor(self) -> float:
        """The rows that a step of this hour can be expected to have."""
        mean = self.rows / self.steps
        variance = (self.squares - self.rows * mean) / max(self.steps - 1, 1)
        return mean if variance <= _STEADY_DISPERSION * mean else self.least


@dataclass
class _Run:
    """Steps in a row that, together, have too few rows."""

    since: int
    steps: int = 0
    seen: float = 0
    usual: float = 0


@dataclass
class Volume(Check):
    name: ClassVar = "volume"
    reasons: ClassVar = ["volume", "silent"]
    topics: ClassVar = [_VolumeTopic("volume", "volume", reasons, explains=["gaps", "values"])]
    first_look: ClassVar = "Check the sender around {time}, and whether its requests are being refused."

    is_ready: bool = False  # it has learnt
    is_retired: bool = False  # its silence was accepted
    lacking: Shortfall | None = None  # in the unusual steps since the last one that was learnt
    floors: Packed = field(default_factory=lambda: np.full((_WEEKS, _HOURS), -1.0))  # newest first; -1: unseen
    dispersion: float = 0  # how many times as much as a Poisson count the floors vary; 0 if that is not known
    observed: int = 0  # seconds
    hour: _Hour | None = None
    runs: list[_Run | None] = field(default_factory=lambda: [None] * len(_SHIFTS))
    doubtful: list[tuple[int, int]] = field(default_factory=list)  # the start and rows of steps within a run
    silence: int = 0  # seconds since the last row
    longest_silence: int = 0
    silences: int = 0

    def judge(self, step: Observation) -> RowCount | None:
        if not (self.is_ready and step.is_counted):
            return None
        settings = step.subject.settings
        floors = self._floors_around(step.start, settings.step)
        shortfall = self._shortfall(step.start, settings, step.rows, floors)
        return RowCount(shortfall.since if shortfall else step.start, step.rows, floors[_SHIFTS.index(0)], shortfall)

    def learn(self, step: Observation, finding: RowCount | None, is_usual: bool) -> None:
        if finding and finding.shortfall:
            self.lacking = finding.shortfall
        elif is_usual or (step.rows and step.complete):
            self.lacking = None
        if step.is_counted:
            self.count(step.start, step.subject.settings.step, step.rows, is_usual)
        else:
            self.break_off()

    def accept(self, subject: Subject, troubles: Troubles) -> None:
        """Silence retires the feed. After a shortfall, only that share of the rows is expected."""
        if self.lacking and "volume" in troubles:
            if self.lacking.silent:
                self.is_retired = True
            else:
                self._close_hour()
                scaled = self.floors * (self.lacking.seen / self.lacking.usual)
                self.floors = np.where(self.floors < 0, -1, scaled).astype(np.float32).astype(np.float64)
            self.lacking = None
            self.break_off()

    def has_seen_enough(self, settings: AlarmSettings) -> bool:
        return self.observed + settings.step >= settings.learning

    def finish_learning(self, subject: Subject) -> None:
        self.is_ready = True

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        if not fault.typical:
            return f"no rows have come since {utc(fault.detail)}, which is far longer than any pause before"
        usual = number(fault.typical, digits=2)
        if fault.measure == "silence":
            return f"the rows have stopped, where about {usual} a step are usual at this time"
        return (
            f"the rows have fallen to {number(fault.seen, digits=2)} a step, where about {usual} are usual at this time"
        )

    def count(self, start: int, step: int, rows: int, is_usual: bool = True) -> None:
        """Follow one step's rows. A step within a run is learnt later, or it would lower its own floor."""
        if rows and self.silence and is_usual:
            self.longest_silence = max(self.longest_silence, self.silence)
            self.silences += 1
        self.silence = 0 if rows else self.silence + step
        if not is_usual:
            self.doubtful.clear()
            return
        if self.silence <= _LONGEST_OBSERVED_SILENCE:
            self.observed += step
        self.doubtful.append((start, rows))
        waiting = _MOST_DOUBTFUL if self.runs[_SHIFTS.index(0)] else 0
        while len(self.doubtful) > waiting:
            self._add_to_hour(*self.doubtful.pop(0))

    def break_off(self) -> None:
        """Forget the present run and pause, because the steps that follow are not known to continue them."""
        self.runs = [None] * len(_SHIFTS)
        self.doubtful.clear()
        self.silence = 0

    def _shortfall(self, start: int, settings: AlarmSettings, rows: int, floors: list[float]) -> Shortfall | None:
        """Follow the feed's count for one more step, and return its shortfall if it has one beyond chance.

        A run must fall short of what is usual at this time, and of that an hour earlier and later.
        """
        step = settings.step
        recovered = rows >= _RECOVERED_SHARE * floors[_SHIFTS.index(0)]
        if rows and self._was_silent(step):  # the rows are back, and are judged afresh
            self.runs = [None] * len(_SHIFTS)
        for place, usual in enumerate(floors):
            run = self.runs[place] or _Run(start)
            run = _Run(run.since, run.steps + 1, run.seen + rows, run.usual + usual)
            self.runs[place] = None if recovered or run.seen >= _LOW_SHARE * run.usual else run
        runs = [run for run in self.runs if run and self._is_beyond_chance(run, step)]
        if len(runs) == len(_SHIFTS):
            run = runs[_SHIFTS.index(0)]
            return Shortfall(run.since, run.seen / run.steps, run.usual / run.steps, silent=not rows)
        if not rows and self._has_paused_too_long(settings):
            return Shortfall(start - self.silence, 0, 0, silent=True)
        return None

    def _floors_around(self, start: int, step: int) -> list[float]:
        """Return the rows that this step should have, for each shift of the clocks."""
        own = self._floor_at(start)
        if math.isnan(own):  # a time of the week that it has not seen is held to all its steps
            seen = self.floors[self.floors >= 0].tolist() + ([self.hour.floor] if self.hour else [])
            return [min(seen, default=0.0)] * len(_SHIFTS)
        moved = min(_BUSIEST_HOUR * HOUR / step, 1)  # a long step loses only one hour to its neighbour
        neighbours = [self._floor_at(start + shift * max(step, HOUR)) for shift in _SHIFTS]
        return [own if math.isnan(other) else own + moved * (other - own) for other in neighbours]

    def _floor_at(self, moment: int) -> float:
        """Return the lower median of the weeks that have seen this hour, or NaN."""
        weeks = sorted(floor for floor in self.floors[:, moment // HOUR % _HOURS].tolist() if floor >= 0)
        return weeks[(len(weeks) - 1) // 2] if weeks else math.nan

    def _is_beyond_chance(self, run: _Run, step: int) -> bool:
        """The root of a count has the same noise at every size. The steps of one hour share their floor's error."""
        dispersion = max(self.dispersion * min(run.steps, max(HOUR // step, 1)), 1)
        return 2 * (math.sqrt(run.usual) - math.sqrt(run.seen)) > _ERRORS * math.sqrt(dispersion)

    def _was_silent(self, step: int) -> bool:
        """Say whether the present run is beyond chance, and is mostly the silence that it ends in."""
        run = self.runs[_SHIFTS.index(0)]
        return run is not None and 2 * self.silence >= run.steps * step and self._is_beyond_chance(run, step)

    def _has_paused_too_long(self, settings: AlarmSettings) -> bool:
        """A feed that comes in bursts, such as a nightly job, has no floor at any hour."""
        if not self.silences:  # it may have stopped while it was learning, and have learnt the silence
            return self.silence > max(settings.learning, self.observed / 2)
        factor = _SILENCE_FACTOR + _SILENCE_DOUBT / self.silences
        return self.silence > factor * (self.longest_silence + settings.step)

    def _add_to_hour(self, start: int, rows: int) -> None:
        if self.hour is None or self.hour.index != start // HOUR:
            self._close_hour()
            self.hour = _Hour(start // HOUR)
        self.hour.steps += 1
        self.hour.rows += rows
        self.hour.squares += float(rows) ** 2
        self.hour.least = min(self.hour.least, rows)

    def _close_hour(self) -> None:
        if self.hour:
            slot = self.hour.index % _HOURS
            self.floors = self.floors.copy()
            self.floors[:, slot] = [np.float32(self.hour.floor), *self.floors[:-1, slot]]
            self.dispersion = _dispersion(self.floors)
            self.hour = None


def _dispersion(floors: Floats) -> float:
    """Return how much the floors differ from week to week or, in the first weeks, from one hour to the next."""
    seen = floors[0, floors[0] >= 0]
    for first, second in ((floors[:-1], floors[1:]), (seen[:-1], seen[1:])):
        busy = (first > 0) & (second > 0)
        if np.count_nonzero(busy) >= _FEWEST_PAIRS:
            ratios = (first[busy] - second[busy]) ** 2 / (first[busy] + second[busy])
            return float(quantile(ratios, 0.5)) / _MEDIAN_OF_CHI_SQUARE
    return 0.0
