"""A channel's values have left a coarse grid, as after a change of unit or a filled-in mean."""

import numpy as np

from bn_core.arrays import Floats
from bn_engine.jit import per_channel, per_value
from bn_engine.monitor.checks.level import OUTER_SHARE
from bn_engine.monitor.checks.stuck import REPEATS
from bn_engine.monitor.judging.check import Fault
from bn_engine.monitor.judging.limits import Limits, Margins, RangeCheck
from bn_engine.monitor.judging.measures import ERROR_REACH, Measure, Measures, angle, at_rank, define, rank_moved
from bn_engine.monitor.judging.subject import Subject

DECIMALS = define(Measure("decimals", "shape", rank=63, needs_many_rows=True))  # that nine values in ten stay within

_MOST_DECIMALS = 6  # values with more count as unrounded. float32 cannot hold more
_COARSE_SHARE = 0.1  # new decimals count in whole numbers, or where one value has had this share. Elsewhere they round
_COARSE_VALUES = 3.5  # that share must also be so many values, which a small step does not reach by chance
_FLOAT32_ROUNDING = 1.2e-7
_FLOAT32_DIGITS = 1e6  # below this, a whole number shows through that rounding


class Decimals(RangeCheck):
    name = "decimals"
    rows = slice(DECIMALS, DECIMALS + 1)

    def measure(self, measures: Measures) -> None:
        table = measures.table[:, DECIMALS]
        _measure_decimals(measures.points, measures.rows_behind_points, OUTER_SHARE, ERROR_REACH, table)

    def set_limits(self, limits: Limits, margins: Margins) -> None:
        coarse_share = max(_COARSE_SHARE, _COARSE_VALUES / margins.usual.rows)
        is_coarse = (limits.high[DECIMALS] == 0) | (limits.high[REPEATS] >= angle(coarse_share))
        noise = ERROR_REACH * margins.measures.error_down[DECIMALS]
        limits.ceiling[DECIMALS] = np.where(is_coarse, limits.high[DECIMALS] + 0.5 + noise, np.nan)

    def size(self, value: Floats, limits: Limits) -> Floats:
        return 1 + (value[self.rows] - limits.high[self.rows]) / _MOST_DECIMALS

    def sentence(self, subject: Subject, channel: str, fault: Fault) -> str:
        now = "unrounded values" if fault.seen > _MOST_DECIMALS else f"values with {_places(fault.seen)}"
        return f"{channel} has {now}, up from {_places(fault.high)}, as after a change of unit or a filled-in mean"


def _places(decimals: float) -> str:
    return {0: "no decimals", 1: "1 decimal"}.get(int(decimals), f"{decimals:.0f} decimals")


@per_value
def _measure_decimals(points: Floats, rows: Floats, outer: float, reach: float, table: Floats) -> None:
    decimals = np.empty(points.shape[1])
    for c in np.flatnonzero(rows):
        _sorted_decimals(points[c], _MOST_DECIMALS, decimals)
        most = at_rank(decimals, 1 - outer)
        table[:, c] = most, (most - at_rank(decimals, 1 - rank_moved(outer, reach, rows[c]))) / reach, 0.0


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
