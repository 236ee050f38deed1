"""The limits that a step's measures must keep within: from what is usual, or while that is unknown from a baseline."""

import math
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.monitor.alarm.blocks import Block
from bn_engine.monitor.alarm.measures import (
    DECIMALS,
    HIGH,
    HIGH_TAIL,
    LEVELS,
    LOW,
    LOW_TAIL,
    MEAN,
    MIDDLE,
    MISSING,
    REPEATS,
    SHARES,
    SIGMA,
    SIGMAS_A_WIDTH,
    SPREADS,
    WIDTH,
    ZEROS,
    Measures,
    angle,
    share_of,
)
from bn_engine.monitor.alarm.usual import Usual
from bn_engine.tuning import TUNING

_TUNED = TUNING.margins
_ROUNDING = 1e-6  # of a level's size: a constant that was fitted in float64 may arrive in float32
_ALL = math.pi / 2 - 1e-6  # the angle of a share of 1, less rounding


class Recent(NamedTuple):
    """Where each channel's levels last were while it was usual."""

    levels: Floats  # [levels, C]
    steps_ago: Floats  # [C]


class Limits(NamedTuple):
    """The least and the greatest value of each measure that is still usual for one step, given its noise."""

    floor: Floats  # [measures, C], NaN where a measure is not judged
    ceiling: Floats
    low: Floats  # the range that they were made from, which is what a person is told
    high: Floats
    typical: Floats

    @np.errstate(all="ignore")
    def excess(self, measures: Measures) -> Floats:
        """Return how far each measure lies beyond its limits, in units of their distance from the typical value.

        It is negative below the floor, and 0 within the limits.
        """
        value = measures.value
        above, below = value > self.ceiling, value < self.floor
        if not (above.any() or below.any()):
            return np.zeros_like(value)
        limit = np.where(above, self.ceiling, self.floor)
        size = np.fmin(np.abs((value - limit) / (limit - self.typical)), 1 / _ROUNDING)
        return np.asarray(np.fmax(size, _ROUNDING) * (1.0 * above - below))

    def including(self, accepted: Block) -> "Limits":
        """Return limits that also hold what was accepted, with the same margins around it."""
        floor = np.fmin(self.floor, accepted.low - np.abs(self.low - self.floor))
        ceiling = np.fmax(self.ceiling, accepted.high + np.abs(self.ceiling - self.high))
        return self._replace(floor=floor, ceiling=ceiling)


@np.errstate(all="ignore")
def from_usual(usual: Usual, measures: Measures, recent: Recent | None, in_a_network: bool = False) -> Limits:
    """Return the learnt ranges, widened by their margins and by the step's own noise.

    Without `recent`, the step may be from any time, and so from a season that is yet to be seen.
    """
    short_history = 1 + _TUNED.short_history / math.sqrt(usual.steps)
    range_share = _TUNED.range_share * short_history
    margin = range_share * (usual.high - usual.low)
    floor, ceiling = usual.low - margin, usual.high + margin

    floor[[MISSING, REPEATS]] = np.nan  # fewer gaps or ties are no fault
    floor[ZEROS] -= _TUNED.one_value_angle
    ceiling[SHARES] += [[_TUNED.missing_angle], [_TUNED.one_value_angle], [_TUNED.one_value_angle]]
    floor[LEVELS], ceiling[LEVELS] = _level_limits(usual, margin[LEVELS], recent, short_history, in_a_network)
    floor[SPREADS], ceiling[SPREADS] = _spread_limits(usual, range_share)
    floor[WIDTH, measures.value[WIDTH] == 0] = np.nan  # one value has most of the rows, which the shares judge
    _limit_tails(floor, ceiling, usual.low, usual.high, usual.typical, 1)
    _limit_islands(floor, ceiling, usual, measures)

    errors = np.full((len(floor), 1), _standard_errors(usual, measures, range_share))
    errors[SHARES] = np.maximum(errors[SHARES], _TUNED.fewest_share_errors)
    floor -= errors * measures.error_up
    ceiling += errors * measures.error_down
    never_whole = usual.high[SHARES] < angle(_TUNED.whole_share)
    ceiling[SHARES] = np.where(never_whole, np.minimum(ceiling[SHARES], _ALL), ceiling[SHARES])
    floor[DECIMALS] = np.nan
    ceiling[DECIMALS] = _most_decimals(usual, measures)

    by_points = measures.has_points & ~np.isnan(usual.low[MIDDLE])
    for limits in (floor, ceiling):
        limits[MEAN, by_points] = limits[SIGMA, by_points] = np.nan
    typical = usual.typical.copy()
    if recent is not None:  # a level has just come from where it last was, unless that is as good as its middle
        is_elsewhere = np.abs(recent.levels - typical[LEVELS]) > _TUNED.level_widths * typical_width(typical)
        typical[LEVELS] = np.where(is_elsewhere, recent.levels, typical[LEVELS])
    return Limits(floor, ceiling, usual.low, usual.high, typical)


@np.errstate(all="ignore")
def from_baseline(baseline: Measures, measures: Measures) -> Limits:
    """Return the limits for what is wrong at any hour: missing values, one value alone, and values far outside."""
    tuned, normal = TUNING.any_hour, baseline.value
    floor, ceiling = np.full((2, *normal.shape), np.nan)
    shares = share_of(normal[SHARES])
    most_missing = angle(tuned.missing_factor * shares[MISSING] + tuned.missing_share)
    most_missing += tuned.errors * measures.error_down[MISSING]
    ceiling[MISSING] = np.where(shares[MISSING] < tuned.rare_share, np.minimum(most_missing, _ALL), np.nan)
    for row in (REPEATS, ZEROS):
        ceiling[row] = np.where(shares[row] < tuned.rare_share, angle(tuned.stuck_share), np.nan)
    _limit_tails(floor, ceiling, normal, normal, normal, tuned.tail_factor)
    return Limits(floor, ceiling, normal, normal, normal)


def typical_width(typical: Floats) -> Floats:
    """Return each channel's usual width, which σ stands in for where there have been no points."""
    return np.asarray(np.where(np.isnan(typical[WIDTH]), SIGMAS_A_WIDTH * typical[SIGMA], typical[WIDTH]))


def _level_limits(
    usual: Usual, margin: Floats, recent: Recent | None, short_history: float, in_a_network: bool
) -> tuple[Floats, Floats]:
    """A level may creep out of its range, as a season does. It may not leap, even within that range."""
    widths = _TUNED.model_level_widths if in_a_network else _TUNED.level_widths
    least = widths * typical_width(usual.typical)
    least = least + np.where(least > 0, 0, _ROUNDING * np.abs(usual.typical[LEVELS]))
    floor = usual.low[LEVELS] - margin - least
    ceiling = usual.high[LEVELS] + margin + least
    season = _TUNED.season_drifts * usual.drift
    if recent is None:
        return floor - season, ceiling + season
    creep = _TUNED.season_jumps * usual.pace * np.sqrt(recent.steps_ago) + least
    floor = np.fmin(floor, np.fmax(recent.levels - creep, floor - season))
    ceiling = np.fmax(ceiling, np.fmin(recent.levels + creep, ceiling + season))
    leap = _TUNED.sudden_jumps * short_history * usual.jump * recent.steps_ago + least
    typical = usual.typical[LEVELS]  # coming back to it from a spike is no leap
    lowest = np.minimum(recent.levels, typical) - leap
    highest = np.maximum(recent.levels, typical) + leap
    return np.fmax(floor, lowest), np.fmin(ceiling, highest)


def _spread_limits(usual: Usual, range_share: float) -> tuple[Floats, Floats]:
    low, high = usual.low[SPREADS], usual.high[SPREADS]
    extent = np.fmin(np.log(high / low), _TUNED.most_spread_range)
    factor = np.exp(_TUNED.spread_log + range_share * extent)
    rounding = np.where(high > 0, 0, _ROUNDING * np.abs(usual.typical[MEAN]))
    return low / factor, high * factor + rounding


def _limit_tails(floor: Floats, ceiling: Floats, low: Floats, high: Floats, typical: Floats, factor: float) -> None:
    """Set the limits beyond which values are `outside`. Each side's margin follows its own tail.

    A heavy tail shows by its farthest step lying well beyond its typical one, and gets that much more room.
    """
    lowest, highest, middle = low[LOW_TAIL], high[HIGH_TAIL], typical[MIDDLE]
    span = np.where(highest > lowest, highest - lowest, _TUNED.constant_span * np.maximum(np.abs(middle), 1))
    for limits, row, farthest in ((floor, LOW_TAIL, lowest), (ceiling, HIGH_TAIL, highest)):
        length = farthest - middle
        heaviness = np.fmin(np.fmax(length / (typical[row] - middle), 1), _TUNED.most_heaviness)
        for_any_side = _TUNED.tail_spans * (span if row == HIGH_TAIL else -span)
        limits[row] = farthest + factor * (_TUNED.tail_reach * heaviness * length + for_any_side)
    ceiling[LOW_TAIL] = floor[HIGH_TAIL] = np.nan


def _limit_islands(floor: Floats, ceiling: Floats, usual: Usual, measures: Measures) -> None:
    """A tail that is one repeated value, apart from the rest, is a leaked default as soon as it leaves the range."""
    span = usual.high[HIGH] - usual.low[LOW]
    margin = np.where(measures.islands & (span > 0), _TUNED.island_spans * span, np.nan)
    floor[LOW_TAIL] = np.fmax(floor[LOW_TAIL], usual.low[LOW_TAIL] - margin[0])
    ceiling[HIGH_TAIL] = np.fmin(ceiling[HIGH_TAIL], usual.high[HIGH_TAIL] + margin[1])


def _most_decimals(usual: Usual, measures: Measures) -> Floats:
    """Values that leave a coarse grid have had their unit changed, or a mean filled in."""
    coarse_share = max(_TUNED.coarse_share, _TUNED.coarse_values / usual.rows)
    is_coarse = (usual.high[DECIMALS] == 0) | (usual.high[REPEATS] >= angle(coarse_share))
    noise = TUNING.measuring.error_reach * measures.error_down[DECIMALS]
    return np.where(is_coarse, usual.high[DECIMALS] + 0.5 + noise, np.nan)


def _standard_errors(usual: Usual, measures: Measures, range_share: float) -> float:
    """Return how many of its own standard errors a step is allowed, beyond what the learnt range already covers."""
    channels = usual.low.shape[1]
    wanted = _TUNED.errors + _TUNED.errors_for_width * math.sqrt(2 * math.log(channels))
    covered = _TUNED.range_errors * math.sqrt(2 * math.log(usual.steps)) * (1 + 2 * range_share)
    as_noisy = min(math.sqrt(measures.rows / usual.rows), 1)  # a range from larger steps covers less of a small one's
    return max(wanted - covered * as_noisy, _TUNED.fewest_errors)
