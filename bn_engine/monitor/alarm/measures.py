"""The few numbers that describe each channel of a step, each with its noise."""

import math
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Flags, Floats
from bn_engine.jit import per_channel, per_value
from bn_engine.moments import COUNT
from bn_engine.monitor import sketch as sketches
from bn_engine.monitor.sketch import Sketch
from bn_engine.tuning import TUNING

# The measures, as the rows of a table. Their order is part of the store's format.
# Shares are kept as angles (see `angle`). A broken pipeline shows mostly in them, and they hardly move otherwise.
MISSING = 0
REPEATS = 1  # the share of the commonest value but 0, or without points whether the inputs are all the same
ZEROS = 2
# Levels, in the data's own units. The world shows in these.
LOW = 3  # the 10th percentile
MIDDLE = 4  # the mean, with the outer tenths moved in to the percentiles
HIGH = 5  # the 90th percentile
MEAN = 6  # judged only where there are no points, because heavy tails make it jumpy
# Spreads.
WIDTH = 7  # from LOW to HIGH
SIGMA = 8  # like MEAN
# The extremes but for a stray value, and the decimals that nine values in ten stay within.
LOW_TAIL = 9
HIGH_TAIL = 10
DECIMALS = 11

NAMES = (
    "missing_share",
    "commonest_share",
    "zero_share",
    "percentile_10",
    "middle",
    "percentile_90",
    "mean",
    "width",
    "sigma",
    "low_tail",
    "high_tail",
    "decimals",
)
SERVED_MEAN, SERVED_SIGMA = "served_mean", "served_sigma"  # the measures of the reason `statistics`
SHARES = slice(MISSING, ZEROS + 1)
LEVELS = slice(LOW, MEAN + 1)
SPREADS = slice(WIDTH, SIGMA + 1)
OF_MANY_ROWS = (REPEATS, ZEROS, LOW, HIGH, WIDTH, SIGMA, DECIMALS)  # a few rows say nothing about these

SIGMAS_A_WIDTH = 2.563  # for a Gaussian

_TUNED = TUNING.measuring
_FLOAT32_ROUNDING = 1.2e-7
_FLOAT64_ROUNDING = 1e-14
_FLOAT32_DIGITS = 1e6  # below this, a whole number shows through that rounding
_LARGEST = 1e150  # values are kept within this, so that their squares stay finite


class Measures(NamedTuple):
    """Each is [measures, C], with NaN for what cannot be measured."""

    value: Floats
    error_down: Floats  # the standard error. A percentile's differs by direction
    error_up: Floats
    commonest: Floats  # [C], the value whose share REPEATS is
    islands: Flags  # [2, C], whether the lowest and the highest value is repeated and stands apart from the rest
    rows: float  # the independent rows behind the points, or without points all the rows

    @property
    def has_points(self) -> Flags:
        return np.asarray(~np.isnan(self.value[MIDDLE]))


def angle(share: float | Floats) -> Floats:
    """Return the arcsine of a share's root. Its noise is the same for every share: 1 ÷ (2 √rows)."""
    return np.asarray(np.arcsin(np.sqrt(np.clip(share, 0, 1))))


def share_of(angles: float | Floats) -> Floats:
    """Undo `angle`."""
    return np.asarray(np.sin(np.clip(angles, 0, math.pi / 2)) ** 2)


def in_plain_units(table: Floats) -> Floats:
    """Return a table of measures with its shares from 0 to 1, in place of their angles."""
    plain = table.copy()
    plain[SHARES] = share_of(table[SHARES])
    return plain


@np.errstate(all="ignore")
def measure(sketch: Sketch, previous_mean: Floats | None = None) -> Measures:
    """Measure a step. `previous_mean` is that of the step before, which shows whether a lone batch repeats it."""
    table = np.full((3, len(NAMES), sketch.table.shape[1]), np.nan)
    commonest = np.full(sketch.table.shape[1], np.nan)
    islands = np.zeros((2, sketch.table.shape[1]), bool)
    _measure_moments(sketch, previous_mean, table)
    rows = float(sketch.rows)
    if sketch.points is not None:
        summarized = sketch.profile.summarized & (sketch.table[COUNT] >= _TUNED.fewest_values)
        independent = np.where(summarized, 1 / sketch.table[sketches.NOISE], 0)
        shares = _TUNED.outer_share, _TUNED.tail_share
        tuned = np.array([*shares, _TUNED.tail_values, _TUNED.error_reach, _TUNED.most_decimals])
        points = np.ascontiguousarray(np.clip(sketch.points, -_LARGEST, _LARGEST))
        _measure_points(points, independent, tuned, table, commonest)
        _find_islands(points, _TUNED.island_share, _TUNED.island_gap, islands)
        rows = float(independent.max()) or rows
    return Measures(table[0], table[1], table[2], commonest, islands, rows)


def _measure_moments(sketch: Sketch, previous_mean: Floats | None, table: Floats) -> None:
    value, errors = table[0], table[1:]
    moments, missing = sketch.moments, sketch.table[sketches.MISSING]
    count = np.where(moments.count >= _TUNED.fewest_values, moments.count, np.nan)
    mean = np.clip(moments.mean, -_LARGEST, _LARGEST) + 0 * count
    sigma = np.fmin(np.sqrt(moments.var), _LARGEST) + 0 * count
    values_a_row = np.clip(np.sqrt(count / sketch.rows), 1, _TUNED.most_values_a_row)
    independent = np.minimum(count, sketch.rows * values_a_row)
    value[MISSING] = angle(missing / (missing + moments.count))
    errors[:, SHARES] = 0.5 / math.sqrt(max(sketch.rows, 1))
    value[MEAN] = mean
    errors[:, MEAN] = sigma / np.sqrt(independent)
    value[SIGMA] = sigma
    errors[:, SIGMA] = _TUNED.sigma_error * sigma / np.sqrt(independent)
    is_constant = sigma <= _FLOAT64_ROUNDING * np.abs(mean)
    value[REPEATS] = angle((is_constant | _batches_repeat(sketch, previous_mean, sigma)) + 0 * count)


def _batches_repeat(sketch: Sketch, previous_mean: Floats | None, sigma: Floats) -> bool:
    """Say whether the step's batches all have the same means, in most channels. In one, they can by chance."""
    if sketch.batches > 1:
        variety = np.sqrt(sketch.table[sketches.BETWEEN] / sketch.table[COUNT])
    elif previous_mean is not None:
        variety = np.abs(sketch.moments.mean - previous_mean)
    else:
        return False
    return bool(2 * np.count_nonzero(variety < _TUNED.identical_sigmas * sigma) > np.count_nonzero(sigma > 0))


@per_value
def _measure_points(points: Floats, independent: Floats, tuned: Floats, table: Floats, commonest: Floats) -> None:
    """Fill in the measures that need a channel's sorted points. The tuned numbers are not compiled in."""
    outer, tail_share, tail_values, reach, most_decimals = tuned
    decimals = np.empty(points.shape[1])
    for c in range(len(points)):
        rows = independent[c]
        if not rows > 0:
            continue
        own = points[c]
        share_error = 0.5 / math.sqrt(rows)
        commonest[c], repeats, zeros = _commonest(own)
        _put(table, REPEATS, c, math.asin(math.sqrt(repeats / len(own))), share_error, share_error)
        _put(table, ZEROS, c, math.asin(math.sqrt(zeros / len(own))), share_error, share_error)

        # A percentile's error is the distance to the values at the ranks that it could as well have had.
        farther = math.sin(max(math.asin(math.sqrt(outer)) - reach * share_error, 0.0)) ** 2
        nearer = math.sin(min(math.asin(math.sqrt(outer)) + reach * share_error, math.pi / 2)) ** 2
        low, high = _at(own, outer), _at(own, 1 - outer)
        _put(table, LOW, c, low, (low - _at(own, farther)) / reach, (_at(own, nearer) - low) / reach)
        _put(table, HIGH, c, high, (high - _at(own, 1 - nearer)) / reach, (_at(own, 1 - farther) - high) / reach)
        narrower = table[2, LOW, c] + table[1, HIGH, c]
        wider = table[1, LOW, c] + table[2, HIGH, c]
        _put(table, WIDTH, c, high - low, narrower, wider)

        middle, sigma = _winsorized(own, low, high)
        error = sigma / (1 - 2 * outer) / math.sqrt(rows)
        _put(table, MIDDLE, c, middle, error, error)

        tail = max(tail_values / rows, tail_share)
        _put(table, LOW_TAIL, c, _at(own, tail), 0.0, 0.0)
        _put(table, HIGH_TAIL, c, _at(own, 1 - tail), 0.0, 0.0)

        _sorted_decimals(own, int(most_decimals), decimals)
        most = _at(decimals, 1 - outer)
        _put(table, DECIMALS, c, most, (most - _at(decimals, 1 - nearer)) / reach, 0.0)


@per_value
def _find_islands(points: Floats, least_share: float, least_gap: float, islands: Flags) -> None:
    """Mark the extremes that hold this share of the points, and lie this share of the range from the next value.

    The gap must also be over twice the smallest one, or it is only the step between two whole numbers.
    """
    fewest = max(least_share * points.shape[1], 2)
    for c in range(len(points)):
        own = points[c]
        lowest, highest = np.searchsorted(own, own[0], "right"), len(own) - np.searchsorted(own, own[-1], "left")
        if max(lowest, highest) < fewest or lowest == len(own):
            continue
        gaps = np.diff(own)
        steps = gaps[gaps > 0]
        wide = max(least_gap * (own[-1] - own[0]), 2 * steps.min() if len(steps) > 1 else 0.0)
        islands[0, c] = lowest >= fewest and gaps[lowest - 1] > wide
        islands[1, c] = highest >= fewest and gaps[-highest] > wide


@per_channel
def _put(table: Floats, row: int, c: int, value: float, error_down: float, error_up: float) -> None:
    table[0, row, c] = value
    table[1, row, c] = error_down
    table[2, row, c] = error_up


@per_channel
def _at(ordered: Floats, rank: float) -> float:
    return ordered[min(max(int(rank * len(ordered)), 0), len(ordered) - 1)]  # type: ignore[no-any-return]


@per_channel
def _commonest(ordered: Floats) -> tuple[float, int, int]:
    """Return the commonest value but 0, how often it comes (0 if no value repeats), and how often 0 comes."""
    commonest, most, zeros, run = np.nan, 0, 0, 0
    for i in range(len(ordered)):
        run = run + 1 if i and ordered[i] == ordered[i - 1] else 1
        if ordered[i] == 0:
            zeros += 1
        elif run > max(most, 1):
            commonest, most = ordered[i], run
    return commonest, most, zeros


@per_channel
def _winsorized(values: Floats, low: float, high: float) -> tuple[float, float]:
    """Return the mean and σ of the values, with those beyond `low` and `high` moved in to them."""
    first, second = 0.0, 0.0
    for value in values:
        offset = min(max(value, low), high) - low
        first += offset / len(values)
        second += offset * offset / len(values)
    return low + first, math.sqrt(max(second - first * first, 0.0))


@per_channel
def _sorted_decimals(values: Floats, most: int, decimals: Floats) -> None:
    """Write how many decimals each value has, the fewest first. One that is not rounded counts as `most` + 1."""
    tally = np.zeros(most + 2, np.int64)
    for value in values:
        places, scaled = 0, abs(value)
        while places <= most and not _is_whole(scaled, places):
            places += 1
            scaled *= 10
        tally[places] += 1
    start = 0
    for places in range(most + 2):
        decimals[start : start + tally[places]] = places
        start += tally[places]


@per_channel
def _is_whole(scaled: float, places: int) -> bool:
    """Say whether a value that was multiplied by 10 so many times is whole, but for float32's rounding."""
    off = abs(scaled - np.rint(scaled))
    if scaled < _FLOAT32_DIGITS:
        return bool(off <= _FLOAT32_ROUNDING * scaled)
    return bool(off == 0 and places == 0)
