"""How many rows a feed usually has at each hour of the week, and whether a step falls short of that."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bn_engine.alarm_settings import HOUR, WEEK, AlarmSettings
from bn_engine.arrays import Floats
from bn_engine.monitor.alarm.usual import quantile
from bn_engine.monitor.packing import Packed
from bn_engine.tuning import TUNING

_TUNED = TUNING.volume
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

    @property
    def reason(self) -> str:
        return "silent" if self.silent else "volume"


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
        return mean if variance <= _TUNED.steady_dispersion * mean else self.least


@dataclass
class _Run:
    """Steps in a row that, together, have too few rows."""

    since: int
    steps: int = 0
    seen: float = 0
    usual: float = 0


@dataclass
class Rhythm:
    floors: Packed = field(default_factory=lambda: np.full((_TUNED.weeks, _HOURS), -1.0))  # newest first; -1: unseen
    dispersion: float = 0  # how many times as much as a Poisson count the floors vary; 0 if that is not known
    observed: int = 0  # seconds
    hour: _Hour | None = None
    runs: list[_Run | None] = field(default_factory=lambda: [None] * len(_SHIFTS))
    doubtful: list[tuple[int, int]] = field(default_factory=list)  # the start and rows of steps within a run
    silence: int = 0  # seconds since the last row
    longest_silence: int = 0
    silences: int = 0

    def judge(self, start: int, settings: AlarmSettings, rows: int) -> Shortfall | None:
        """Follow the feed's count for one more step, and return its shortfall if it has one beyond chance.

        A run must fall short of what is usual at this time, and of that an hour earlier and later.
        """
        step = settings.step
        floors = self._floors_around(start, step)
        recovered = rows >= _TUNED.recovered_share * floors[_SHIFTS.index(0)]
        if rows and self._was_silent(step):  # the rows are back, and are judged afresh
            self.runs = [None] * len(_SHIFTS)
        for place, usual in enumerate(floors):
            run = self.runs[place] or _Run(start)
            run = _Run(run.since, run.steps + 1, run.seen + rows, run.usual + usual)
            self.runs[place] = None if recovered or run.seen >= _TUNED.low_share * run.usual else run
        runs = [run for run in self.runs if run and self._is_beyond_chance(run, step)]
        if len(runs) == len(_SHIFTS):
            run = runs[_SHIFTS.index(0)]
            return Shortfall(run.since, run.seen / run.steps, run.usual / run.steps, silent=not rows)
        if not rows and self._has_paused_too_long(settings):
            return Shortfall(start - self.silence, 0, 0, silent=True)
        return None

    def usual_rows(self, start: int, step: int) -> float:
        """Return the rows that the step at this time should have."""
        return self._floors_around(start, step)[_SHIFTS.index(0)]

    def count_silence(self, step: int, rows: int, learn: bool) -> None:
        """Note whether a step was empty. With `learn`, a pause that it ends was a usual one."""
        if rows and self.silence and learn:
            self.longest_silence = max(self.longest_silence, self.silence)
            self.silences += 1
        self.silence = 0 if rows else self.silence + step

    def learn(self, start: int, step: int, rows: int) -> None:
        """Take a step for usual. One within a run waits until that ends, or it would lower its own floor."""
        if self.silence <= _TUNED.longest_observed_silence:
            self.observed += step
        self.doubtful.append((start, rows))
        waiting = _MOST_DOUBTFUL if self.runs[_SHIFTS.index(0)] else 0
        while len(self.doubtful) > waiting:
            self._count(*self.doubtful.pop(0))

    def break_off(self) -> None:
        """Forget the present run and pause, because the steps that follow are not known to continue them."""
        self.runs = [None] * len(_SHIFTS)
        self.doubtful.clear()
        self.silence = 0

    def scale(self, share: float) -> None:
        """From now on, expect only this share of the rows."""
        self._close_hour()
        self.floors = np.where(self.floors < 0, -1, self.floors * share).astype(np.float32).astype(np.float64)
        self.break_off()

    def _floors_around(self, start: int, step: int) -> list[float]:
        """Return the rows that this step should have, for each shift of the clocks."""
        own = self._floor_at(start)
        if math.isnan(own):  # a time of the week that it has not seen is held to all its steps
            seen = self.floors[self.floors >= 0].tolist() + ([self.hour.floor] if self.hour else [])
            return [min(seen, default=0.0)] * len(_SHIFTS)
        moved = min(_TUNED.busiest_hour * HOUR / step, 1)  # a long step loses only one hour to its neighbour
        neighbours = [self._floor_at(start + shift * max(step, HOUR)) for shift in _SHIFTS]
        return [own if math.isnan(other) else own + moved * (other - own) for other in neighbours]

    def _floor_at(self, moment: int) -> float:
        """Return the lower median of the weeks that have seen this hour, or NaN."""
        weeks = sorted(floor for floor in self.floors[:, moment // HOUR % _HOURS].tolist() if floor >= 0)
        return weeks[(len(weeks) - 1) // 2] if weeks else math.nan

    def _is_beyond_chance(self, run: _Run, step: int) -> bool:
        """The root of a count has the same noise at every size. The steps of one hour share their floor's error."""
        dispersion = max(self.dispersion * min(run.steps, max(HOUR // step, 1)), 1)
        return 2 * (math.sqrt(run.usual) - math.sqrt(run.seen)) > _TUNED.errors * math.sqrt(dispersion)

    def _was_silent(self, step: int) -> bool:
        """Say whether the present run is beyond chance, and is mostly the silence that it ends in."""
        run = self.runs[_SHIFTS.index(0)]
        return run is not None and 2 * self.silence >= run.steps * step and self._is_beyond_chance(run, step)

    def _has_paused_too_long(self, settings: AlarmSettings) -> bool:
        """A feed that comes in bursts, such as a nightly job, has no floor at any hour."""
        if not self.silences:  # it may have stopped while it was learning, and have learnt the silence
            return self.silence > max(settings.learning, self.observed / 2)
        factor = _TUNED.silence_factor + _TUNED.silence_doubt / self.silences
        return self.silence > factor * (self.longest_silence + settings.step)

    def _count(self, start: int, rows: int) -> None:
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
        if np.count_nonzero(busy) >= _TUNED.fewest_pairs:
            ratios = (first[busy] - second[busy]) ** 2 / (first[busy] + second[busy])
            return float(quantile(ratios, 0.5)) / _MEDIAN_OF_CHI_SQUARE
    return 0.0
