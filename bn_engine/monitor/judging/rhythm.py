"""How many rows a feed has in a step, by the hour of the week."""

import math
import statistics
from dataclasses import dataclass, field

import numpy as np

from bn_core.arrays import Floats
from bn_core.steps import HOUR, WEEK
from bn_engine.monitor.judging.usual import quantile
from bn_engine.monitor.packing import Packed

SHIFTS = (-1, 0, 1)  # the clocks may have changed by an hour, either way
BUSIEST_HOUR = 2.0  # one hour of a long step can have so many times its average

_WEEKS = 4  # that each hour of the week remembers, which outvote one holiday
_HOURS = WEEK // HOUR
_STEADY_DISPERSION = 1.5  # an hour that varies more than so many times as Poisson counts do is held to its least
_FEWEST_PAIRS = 6  # of hours, to tell how much a feed's volume varies
_MEDIAN_OF_CHI_SQUARE = 0.455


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
class Rhythm:
    floors: Packed = field(default_factory=lambda: np.full((_WEEKS, _HOURS), -1.0))  # newest first; -1: unseen
    dispersion: float = 0  # how many times as much as a Poisson count the floors vary; 0 if that is not known
    hour: _Hour | None = None

    @property
    def empty_share(self) -> float:
        """How often the hours that mostly have rows have had none. It is 1 until a second week has begun."""
        seen, busy = (self.floors >= 0).sum(axis=0), (self.floors > 0).sum(axis=0)
        is_busy = 2 * busy > seen
        return float(((seen - busy)[is_busy].sum() + 1) / (seen[is_busy].sum() + 2)) if seen.max() > 1 else 1

    def floors_around(self, start: int, step: int) -> list[float]:
        """Return the rows that this step should have, for each shift of the clocks."""
        own = self.floor_at(start)
        if math.isnan(own):  # a time of the week that it has not seen is held to all its steps
            seen = self.floors[self.floors >= 0].tolist() + ([self.hour.floor] if self.hour else [])
            return [min(seen, default=0.0)] * len(SHIFTS)
        moved = min(BUSIEST_HOUR * HOUR / step, 1)  # a long step loses only one hour to its neighbour
        neighbours = [self.floor_at(start + shift * max(step, HOUR)) for shift in SHIFTS]
        return [own if math.isnan(other) else own + moved * (other - own) for other in neighbours]

    def floor_at(self, moment: int) -> float:
        """Return the lower median of the weeks that have seen this hour, or NaN.

        One week alone may have had a backfill, so it counts for no more than that hour does on the other days.
        """
        slot = moment // HOUR % _HOURS
        weeks: list[float] = sorted(floor for floor in self.floors[:, slot].tolist() if floor >= 0)
        if len(weeks) == 1:
            days = [x for day, x in enumerate(self.floors[0, slot % 24 :: 24].tolist()) if x > 0 and day != slot // 24]
            return min(weeks[0], statistics.median_high(days)) if days else weeks[0]
        return weeks[(len(weeks) - 1) // 2] if weeks else math.nan

    def scale(self, share: float) -> None:
        self._close_hour()
        self.floors = np.where(self.floors < 0, -1, self.floors * share).astype(np.float32).astype(np.float64)

    def add(self, start: int, rows: int) -> None:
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
    """Return how much the floors differ from week to week.

    In the first weeks, neighbouring hours and days stand in. Both also differ by the rhythm, so the closer ones count.
    """
    latest, seen = floors[0], floors[0, floors[0] >= 0]
    of_neighbours = filter(None, [_difference(seen[:-1], seen[1:]), _difference(latest[:-24], latest[24:])])
    return _difference(floors[:-1], floors[1:]) or min(of_neighbours, default=0.0)


def _difference(first: Floats, second: Floats) -> float:
    """Return how many times as much as Poisson counts these pairs differ, or 0 if they are too few."""
    busy = (first > 0) & (second > 0)
    if np.count_nonzero(busy) < _FEWEST_PAIRS:
        return 0.0
    ratios = (first[busy] - second[busy]) ** 2 / (first[busy] + second[busy])
    return max(float(quantile(ratios, 0.5)) / _MEDIAN_OF_CHI_SQUARE, math.ulp(1))
