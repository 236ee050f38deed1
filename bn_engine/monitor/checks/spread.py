"""A channel's values lie wider apart, or closer together, than usual."""

import math
from collections.abc import Mapping

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_engine.monitor.checks.level import HIGH, LOW, MIDDLE, PLAIN_MEAN, by_points
from bn_engine.monitor.judging.check import Fault
from bn_engine.monitor.judging.limits import ACCEPTED_ERRORS, ROUNDING_OF_A_LEVEL, Limits, Margins, RangeCheck
from bn_engine.monitor.judging.measures import Measure, Measures, define
from bn_engine.monitor.judging.numbers import number
from bn_engine.monitor.judging.own_faults import Bulk
from bn_engine.monitor.judging.subject import Subject

WIDTH = define(Measure("width", "spread", rank=50, is_jumpy=True, needs_many_rows=True))  # from LOW to HIGH
SIGMA = define(Measure("sigma", "spread", rank=51, is_jumpy=True, needs_many_rows=True))  # judged only without points

_LEAST_LOG = 0.25  # the least change that counts, as a logarithm
_MANY_ROWS = 100  # the width of fewer is noisier than an accepted range allows for
_MOST_RANGE = 2.0  # the learnt range counts as at most this logarithm. It is infinite if a step was constant
_FAULT_FACTOR = 10.0  # a history's spread is a fault at this factor from the bulk's, as after a change of unit


class Spread(RangeCheck):
    name = "spread"
    rows = slice(WIDTH, SIGMA + 1)

    def measure(self, measures: Measures) -> None:
        measures.put(SIGMA, measures.sigma, measures.mean_error)  # which is σ's own error at a kurtosis of 5
        (low, low_down, low_up), (high, high_down, high_up) = measures.table[:, LOW], measures.table[:, HIGH]
        measures.table[:, WIDTH] = high - low, low_up + high_down, low_down + high_up

    def set_limits(self, limits: Limits, margins: Margins) -> None:
        low, high = limits.low[self.rows], limits.high[self.rows]
        factor = np.exp(_LEAST_LOG + margins.range_share * np.fmin(np.log(high / low), _MOST_RANGE))
        rounding = np.where(high > 0, 0, ROUNDING_OF_A_LEVEL * np.abs(margins.usual.typical[PLAIN_MEAN]))
        limits.floor[self.rows], limits.ceiling[self.rows] = margins.with_noise(
            self.rows, low / factor, high * factor + rounding
        )
        limits.floor[WIDTH, margins.measures.value[WIDTH] == 0] = (
            np.nan
        )  # one value has most rows, which `Stuck` judges
        limits.floor[SIGMA, by_points(margins)] = limits.ceiling[SIGMA, by_points(margins)] = np.nan

    def own_faults(self, bulk: Bulk, found: Mapping[str, Flags]) -> dict[str, Flags]:
        def is_odd(row: int) -> Flags:
            floor, ceiling = bulk.floor[row], bulk.ceiling[row]
            return bulk.beyond(row, floor / _FAULT_FACTOR, np.where(floor > 0, ceiling * _FAULT_FACTOR, np.inf))

        return {"spread": np.where(np.isnan(bulk.ceiling[MIDDLE]), is_odd(SIGMA), is_odd(WIDTH)) & ~found["stuck"]}

    def size(self, value: Floats, limits: Limits) -> Floats:
        high = limits.high[self.rows]
        return np.fmax(np.where(high > 0, value[self.rows] / high, 1), limits.low[self.rows] / value[self.rows])

    def if_accepted(self, measures: Measures, limits: Limits, scale: Floats) -> tuple[Floats, Floats]:
        ratio = np.fmax(np.fmin(limits.high[self.rows] / limits.low[self.rows], math.exp(_MOST_RANGE)), 1)
        low, high = measures.value[self.rows] / ratio, measures.value[self.rows] * ratio
        noise = math.exp(ACCEPTED_ERRORS * max(measures.rows**-0.5 - _MANY_ROWS**-0.5, 0))
        return low / noise, high * noise

    def implies(self, excess: Floats, measures: Measures) -> dict[str, Flags]:
        return {"shape": np.asarray(excess[self.rows].any(axis=0))}

    def sentence(self, subject: Subject, channel: str, fault: Fault) -> str:
        way = "widened" if fault.has_risen else "narrowed"
        return f"the spread of {channel} has {way} from about {number(fault.typical)} to {number(fault.seen)}"
