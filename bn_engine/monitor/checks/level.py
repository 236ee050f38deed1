"""A channel's values have risen or fallen. A level may creep out of its range with the seasons, but not leap."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_engine.jit import per_channel, per_value
from bn_engine.monitor.judging.check import Fault
from bn_engine.monitor.judging.limits import ROUNDING_OF_A_LEVEL, Limits, Margins, RangeCheck
from bn_engine.monitor.judging.measures import (
    ERROR_REACH,
    LEVELS,
    ROW,
    SIGMAS_A_WIDTH,
    Measure,
    Measures,
    at_rank,
    define,
    rank_moved,
    typical_width,
)
from bn_engine.monitor.judging.numbers import number
from bn_engine.monitor.judging.own_faults import Bulk
from bn_engine.monitor.judging.subject import Subject

LOW = define(Measure("percentile_10", "shape", rank=61, is_level=True, needs_many_rows=True))
MIDDLE = define(Measure("middle", "mean", rank=40, is_level=True))  # the mean, with the outer tenths moved in
HIGH = define(Measure("percentile_90", "shape", rank=62, is_level=True, needs_many_rows=True))
PLAIN_MEAN = define(
    Measure("mean", "mean", rank=41, is_level=True)
)  # judged only without points: heavy tails make it jumpy

OUTER_SHARE = 0.1  # of the values lie below LOW, and above HIGH. Farther out, heavy tails are jumpy

_SEASON_JUMPS = 1.3  # a level may leave its range at this many times its fastest pace so far,
_SEASON_DRIFTS = 2.0  # and by this many times as much as the range has moved before
_SUDDEN_JUMPS = 1.5  # even within its range, it is unusual if it jumps this many times as far as it ever has
_FAULT_RANGES = 6.0  # a history's level is a fault this many times the bulk's range of levels beyond it,
_FAULT_WIDTHS = 0.5  # plus this share of the usual width
_BEYOND_ANY_SCENE = 10.0  # in a model's baseline's σ. Pixels from 0 to 255 lie over 100 σ out
_WORDS = {"percentile_10": "the lowest tenth of {}", "percentile_90": "the highest tenth of {}"}


class Level(RangeCheck):
    name = "level"
    rows = slice(LOW, PLAIN_MEAN + 1)
    has_units = True
    least_widths = 0.1  # the least change that counts, as a share of the usual width. For a Gaussian, a quarter of σ

    def measure(self, measures: Measures) -> None:
        measures.put(PLAIN_MEAN, measures.mean, measures.mean_error)
        table = measures.table[:, self.rows]
        _measure_levels(measures.points, measures.rows_behind_points, OUTER_SHARE, ERROR_REACH, table)

    def set_limits(self, limits: Limits, margins: Margins) -> None:
        usual, recent, own = margins.usual, margins.recent, slice(LEVELS.index(LOW), LEVELS.index(PLAIN_MEAN) + 1)
        typical, width = usual.typical[self.rows], typical_width(usual.typical)
        least = self.least_widths * width
        least = least + np.where(least > 0, 0, ROUNDING_OF_A_LEVEL * np.abs(typical))
        floor, ceiling = margins.low[self.rows] - least, margins.high[self.rows] + least
        season = _SEASON_DRIFTS * usual.drift[own]
        if recent is None:  # the step may be from a season that is yet to be seen
            floor, ceiling = floor - season, ceiling + season
        else:
            levels, creep = recent.levels[own], _SEASON_JUMPS * usual.pace[own] * np.sqrt(recent.steps_ago) + least
            floor = np.fmin(floor, np.fmax(levels - creep, floor - season))
            ceiling = np.fmax(ceiling, np.fmin(levels + creep, ceiling + season))
            leap = _SUDDEN_JUMPS * margins.short_history * usual.jump[own] * recent.steps_ago + least
            floor = np.fmax(floor, np.minimum(levels, typical) - leap)  # coming back from a spike is no leap
            ceiling = np.fmin(ceiling, np.maximum(levels, typical) + leap)
            # A level has just come from where it last was, unless that is as good as its middle.
            before = np.where(np.isnan(recent.earlier[own]), levels, recent.earlier[own])
            limits.typical[self.rows] = np.where(np.abs(before - typical) > Level.least_widths * width, before, typical)
        limits.floor[self.rows], limits.ceiling[self.rows] = margins.with_noise(self.rows, floor, ceiling)
        limits.floor[PLAIN_MEAN, by_points(margins)] = limits.ceiling[PLAIN_MEAN, by_points(margins)] = np.nan

    def own_faults(self, bulk: Bulk, found: Mapping[str, Flags]) -> dict[str, Flags]:
        def is_odd(row: int) -> Flags:
            floor, ceiling = bulk.floor[row], bulk.ceiling[row]
            margin = _FAULT_RANGES * (ceiling - floor) + _FAULT_WIDTHS * typical_width(bulk.ceiling)
            return bulk.beyond(row, floor - margin, ceiling + margin)

        varies = typical_width(bulk.floor) > 0  # or its rare values are all odd
        return {"mean": np.where(np.isnan(bulk.ceiling[MIDDLE]), is_odd(PLAIN_MEAN), is_odd(MIDDLE)) & varies}

    def size(self, value: Floats, limits: Limits) -> Floats:
        """The unit is σ, and half of the range, so that a daily rhythm does not make a steady fault grow."""
        low, high, level = limits.low[self.rows], limits.high[self.rows], value[self.rows]
        unit = typical_width(limits.typical) / SIGMAS_A_WIDTH + (high - low) / 2
        return 1 + np.fmax(level - high, low - level) / np.where(unit > 0, unit, np.fmax(np.abs(high), 1))

    def reasons(self, excess: Floats, measures: Measures) -> Iterator[tuple[str, Flags]]:
        yield "mean", (moved := self.implies(excess, measures)["shape"])
        yield "shape", excess[[LOW, HIGH]].any(axis=0) & ~moved

    def implies(self, excess: Floats, measures: Measures) -> dict[str, Flags]:
        return {"shape": np.asarray(excess[[MIDDLE, PLAIN_MEAN]].any(axis=0))}

    def decisive(self, excess: Floats, value: Floats) -> int | None:
        return MIDDLE if excess[MIDDLE] and excess[LOW] * excess[HIGH] > 0 else None  # all the values have moved

    def sentence(self, subject: Subject, channel: str, fault: Fault) -> str:
        change = abs(fault.seen - fault.typical)
        in_sigmas = f" ({number(change / fault.sigma, digits=2)} σ)" if fault.sigma > 0 else ""
        what, way = _WORDS.get(fault.measure, "{}").format(channel), "risen" if fault.has_risen else "fallen"
        before, after = number(fault.typical, change), number(fault.seen, change)
        return f"{what} has {way} by {number(change)}{in_sigmas}, from about {before} to {after}"


class ModelLevel(Level):
    least_widths = 0.02  # most of a network's σ lies within each input, and a fault moves the means far less

    def set_limits_at_any_hour(self, limits: Limits, measures: Measures) -> None:
        mean, sigma = limits.typical[PLAIN_MEAN], limits.typical[ROW["sigma"]]
        reach = _BEYOND_ANY_SCENE * sigma + ROUNDING_OF_A_LEVEL * (1 + np.abs(mean))
        limits.floor[PLAIN_MEAN], limits.ceiling[PLAIN_MEAN] = mean - reach, mean + reach


def by_points(margins: Margins) -> Flags:
    """Return the channels that are judged by their points, and not by their moments."""
    return np.asarray(~np.isnan(margins.measures.value[MIDDLE] + margins.usual.low[MIDDLE]))


@per_value
def _measure_levels(points: Floats, rows: Floats, outer: float, reach: float, table: Floats) -> None:
    """A percentile's error is the distance to the values at the ranks that it could as well have had."""
    for c in np.flatnonzero(rows):
        own, farther, nearer = points[c], rank_moved(outer, -reach, rows[c]), rank_moved(outer, reach, rows[c])
        low, high = at_rank(own, outer), at_rank(own, 1 - outer)
        table[:, 0, c] = low, (low - at_rank(own, farther)) / reach, (at_rank(own, nearer) - low) / reach
        table[:, 2, c] = high, (high - at_rank(own, 1 - nearer)) / reach, (at_rank(own, 1 - farther) - high) / reach
        table[0, 1, c], sigma = _winsorized(own, low, high)
        table[1:, 1, c] = sigma / (1 - 2 * outer) / math.sqrt(rows[c])


@per_channel
def _winsorized(values: Floats, low: float, high: float) -> tuple[float, float]:
    """Return the mean and σ of the values, with those beyond `low` and `high` moved in to them."""
    first, second = 0.0, 0.0
    for value in values:
        offset = min(max(value, low), high) - low
        first += offset / len(values)
        second += offset * offset / len(values)
    return low + first, math.sqrt(max(second - first * first, 0.0))
