"""A channel has values far beyond any that are usual, such as a leaked default."""

from collections.abc import Mapping

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.profile.profile import Profile
from bn_engine.jit import per_channel, per_value
from bn_engine.monitor.checks.level import HIGH, LOW, MIDDLE
from bn_engine.monitor.judging.check import Fault
from bn_engine.monitor.judging.limits import Limits, Margins, RangeCheck
from bn_engine.monitor.judging.measures import MEASURES, Measure, Measures, at_rank, define, typical_width
from bn_engine.monitor.judging.numbers import number
from bn_engine.monitor.judging.own_faults import Bulk
from bn_engine.monitor.judging.subject import Subject
from bn_engine.monitor.judging.usual import Usual

LOW_TAIL = define(Measure("low_tail", "outside", rank=30))  # the extremes, but for a stray value
HIGH_TAIL = define(Measure("high_tail", "outside", rank=31))

_TAIL_SHARE = 0.002  # of the values lie beyond a tail. It is well inside 1%, so that a default in 1% of the rows shows
_TAIL_VALUES = 1.5  # a tail also leaves out the most extreme value, because one stray value should wake nobody
_REACH = 1.5  # a value is outside if it is beyond the farthest tail by this many times that tail's length,
_SPANS = 0.25  # plus this share of the span between the tails, for a side that has no length
_MOST_HEAVINESS = 4.0  # a heavy tail gets at most so many times that margin: enough for a Pareto tail of index 1.5
_CONSTANT_SPAN = 10.0  # a constant has no span, and is given so many times its size, which is taken to be at least 1
_BASELINE_FACTOR = 2.0  # the margin against a baseline is so many times wider, since one hour can hold all of its tail
_ISLAND_SHARE = 0.05  # an extreme value is an island if it has this share of the step, and comes twice,
_ISLAND_GAP = 0.1  # and if this share of the step's range lies between it and the next value
_ISLAND_SPANS = 0.1  # an island is outside at this share of the span between the outer percentiles
_FAULT_SPANS = 3.0  # a history's tail is a fault this many times the other steps' whole span beyond them


class Outside(RangeCheck):
    name = "outside"
    rows = slice(LOW_TAIL, HIGH_TAIL + 1)
    has_units = True
    first_look = "Look for a default that leaks, a frozen source or a changed unit around {time}."

    def measure(self, measures: Measures) -> None:
        ranks = np.maximum(_TAIL_VALUES / measures.rows_behind_points, _TAIL_SHARE)
        _measure_tails(measures.points, ranks, measures.value[self.rows])
        islands = measures.notes[self.name] = np.zeros((2, len(ranks)), bool)
        _find_islands(measures.points, _ISLAND_SHARE, _ISLAND_GAP, islands)

    def set_limits(self, limits: Limits, margins: Margins) -> None:
        """An island is a leaked default as soon as it leaves the range."""
        _limit_tails(limits, margins.usual.typical, 1)
        span = limits.high[HIGH] - limits.low[LOW]
        margin = np.where(margins.measures.notes[self.name] & (span > 0), _ISLAND_SPANS * span, np.nan)
        limits.floor[LOW_TAIL] = np.fmax(limits.floor[LOW_TAIL], limits.low[LOW_TAIL] - margin[0])
        limits.ceiling[HIGH_TAIL] = np.fmin(limits.ceiling[HIGH_TAIL], limits.high[HIGH_TAIL] + margin[1])

    def set_limits_at_any_hour(self, limits: Limits, measures: Measures) -> None:
        _limit_tails(limits, limits.typical, _BASELINE_FACTOR)

    def own_faults(self, bulk: Bulk, found: Mapping[str, Flags]) -> dict[str, Flags]:
        """A heavy tail has a chain of others that leads out to it, and a wrong value has none."""
        lows, highs, floor, ceiling = (
            bulk.lows[:, LOW_TAIL],
            bulk.highs[:, HIGH_TAIL],
            bulk.floor[LOW_TAIL],
            bulk.ceiling[HIGH_TAIL],
        )
        odd = np.ones(lows.shape, bool)
        while True:
            margin = _FAULT_SPANS * (ceiling - floor)
            still_odd = odd & ((lows < floor - margin) | (highs > ceiling + margin))
            if np.array_equal(still_odd, odd):
                return {"outside": odd & (typical_width(bulk.floor) > 0)}  # or its rare values are all odd
            odd = still_odd
            floor, ceiling = np.fmin.reduce(np.where(odd, floor, lows)), np.fmax.reduce(np.where(odd, ceiling, highs))

    def gross_rows(self, profile: Profile, usual: Usual) -> Floats:
        if profile.quantiles is None:
            return np.zeros(1)
        limits, points = Limits.around(usual.low, usual.high, usual.typical), profile.quantiles.points.T
        with np.errstate(all="ignore"):
            _limit_tails(limits, usual.typical, _BASELINE_FACTOR)
        is_outside = (points < limits.floor[LOW_TAIL]) | (points > limits.ceiling[HIGH_TAIL])
        return np.asarray(is_outside.mean(axis=0) * profile.moments.count)

    def size(self, value: Floats, limits: Limits) -> Floats:
        lowest, highest = limits.low[LOW_TAIL], limits.high[HIGH_TAIL]
        span = np.where(highest > lowest, highest - lowest, np.fmax(np.abs(highest), 1))
        return np.asarray(1 + np.fmax(value[self.rows] - highest, lowest - value[self.rows]) / span)

    def sentence(self, subject: Subject, channel: str, fault: Fault) -> str:
        is_low = fault.measure == MEASURES[LOW_TAIL].name
        way, extreme, usual = ("down", "least", fault.low) if is_low else ("up", "most", fault.high)
        gap = abs(fault.seen - usual)
        seen, limit = number(fault.seen, gap), number(usual, gap)
        return f"{channel} has values {way} to {seen}, where its usual {extreme} is {limit}"


def _limit_tails(limits: Limits, typical: Floats, factor: float) -> None:
    """Each side's margin follows its own tail. In a heavy tail, the farthest step lies far beyond the typical."""
    lowest, highest, middle = limits.low[LOW_TAIL], limits.high[HIGH_TAIL], typical[MIDDLE]
    span = np.where(highest > lowest, highest - lowest, _CONSTANT_SPAN * np.maximum(np.abs(middle), 1))
    for table, row, farthest, side in ((limits.floor, LOW_TAIL, lowest, -1), (limits.ceiling, HIGH_TAIL, highest, 1)):
        length = farthest - middle
        heaviness = np.fmin(np.fmax(length / (typical[row] - middle), 1), _MOST_HEAVINESS)
        table[row] = farthest + factor * (_REACH * heaviness * length + _SPANS * side * span)


@per_channel
def _measure_tails(points: Floats, ranks: Floats, tails: Floats) -> None:
    for c in np.flatnonzero(np.isfinite(ranks)):
        tails[0, c], tails[1, c] = at_rank(points[c], ranks[c]), at_rank(points[c], 1 - ranks[c])


@per_value
def _find_islands(points: Floats, least_share: float, least_gap: float, islands: Flags) -> None:
    """Mark the extremes that hold this share of the points, and lie this share of the range from the next value.

    The gap must also be over four times the smallest one, or it is only a few whole numbers that did not come.
    """
    fewest = max(least_share * points.shape[1], 2)
    for c in range(len(points)):
        own = points[c]
        lowest, highest = np.searchsorted(own, own[0], "right"), len(own) - np.searchsorted(own, own[-1], "left")
        if max(lowest, highest) < fewest or lowest == len(own):
            continue
        gaps = np.diff(own)
        steps = gaps[gaps > 0]
        wide = max(least_gap * (own[-1] - own[0]), 4 * steps.min() if len(steps) > 1 else 0.0)
        islands[0, c] = lowest >= fewest and gaps[lowest - 1] > wide
        islands[1, c] = highest >= fewest and gaps[-highest] > wide
