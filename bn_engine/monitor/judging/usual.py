"""What is usual for a feed: the range that each measure has kept to, and how its levels have moved."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bn_core.arrays import Array, Floats
from bn_engine.monitor.judging.blocks import Block, in_equal_runs
from bn_engine.monitor.judging.measures import LEVELS, ByLevel, ByMeasure, rows_where
from bn_engine.monitor.packing import Packed
from bn_engine.tuning import TUNING

_STAND_IN_STEPS = 30.0  # accepted ranges are wide already, so they get the margins of a history of so many steps


@dataclass(frozen=True)
class Usual:
    steps: int
    rows: float  # of a typical step
    low: ByMeasure
    high: ByMeasure
    typical: ByMeasure
    pace: ByLevel  # the largest jump that was learnt
    jump: ByLevel  # the same, or a larger one that was accepted
    drift: ByLevel  # how far the range itself has moved
    seen: Packed | None = None  # [C], the steps behind each channel's ranges, unless that is all of them

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, blocks: Sequence[Block]) -> "Usual":
        accepted = [block for block in blocks if block.accepted]
        learnt = [block for block in blocks if not block.accepted] or accepted
        lows = np.array([block.low for block in learnt])
        highs = np.array([block.high for block in learnt])
        steps = sum(block.steps for block in learnt)
        is_long = steps >= TUNING.learning.steps_before_discount
        discount: Array = rows_where("is_jumpy")[:, np.newaxis] * (TUNING.learning.oddity_discount * is_long)
        eras = in_equal_runs(learnt, TUNING.learning.eras)
        pace = np.fmax.reduce([block.jump for block in learnt])
        return cls(
            steps=steps,
            rows=sum(block.rows for block in learnt) / steps,
            low=np.fmin.reduce([_least(lows, discount), *(block.low for block in accepted)]),
            high=np.fmax.reduce([-_least(-highs, discount), *(block.high for block in accepted)]),
            typical=quantile(np.array([era.mean for era in eras]), 0.5),
            pace=pace,
            jump=np.fmax.reduce([pace, *(block.jump for block in accepted)]),
            drift=np.fmax(_extent([era.low for era in eras]), _extent([era.high for era in eras]))[LEVELS],
            seen=np.asarray(seen) if isinstance(seen := sum(x.steps_by_channel for x in learnt), np.ndarray) else None,
        )

    @classmethod
    def at_any_hour(cls, baseline: Floats) -> "Usual":
        """Return a baseline's measures as ranges without any extent."""
        return cls(1, math.inf, baseline, baseline, baseline, *np.full((3, len(LEVELS), baseline.shape[1]), np.nan))

    def with_stand_in(self, stand_in: Block, is_own: bool) -> "Usual":
        """Return these ranges with those that were accepted. They add to a feed's own, and replace any other's."""
        is_accepted = ~np.isnan(stand_in.low)
        low, high, typical = (
            x if is_own else np.where(is_accepted, np.nan, x) for x in (self.low, self.high, self.typical)
        )
        seen, levels = self.steps if self.seen is None else self.seen, is_accepted[LEVELS]
        return replace(
            self,
            low=np.fmin(low, stand_in.low),
            high=np.fmax(high, stand_in.high),
            typical=np.where(np.isnan(typical), stand_in.mean, typical),
            pace=np.fmax(self.pace, stand_in.jump),
            jump=np.where(levels & np.isnan(stand_in.jump), np.nan, np.fmax(self.jump, stand_in.jump)),
            drift=np.where(levels, np.nan_to_num(self.drift), self.drift),
            seen=np.where(levels.any(axis=0), np.maximum(seen, _STAND_IN_STEPS), seen),
        )


def quantile(values: Floats, rank: float) -> Floats:
    """Return the value at this rank along the first axis, leaving out NaN. It is NaN where all are."""
    ordered = np.sort(values, axis=0)
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=0) - 1, 0)
    return np.take_along_axis(ordered, np.rint(rank * last).astype(np.intp)[np.newaxis], axis=0)[0]  # type: ignore[no-any-return]


def _least(lows: Floats, discount: Floats) -> Floats:
    """Return the lowest of the blocks' lows, moved towards the next lowest by the discount."""
    ordered = np.sort(lows, axis=0)
    gap = np.nan_to_num(ordered[min(1, len(lows) - 1)] - ordered[0])
    return np.asarray(ordered[0] + discount * gap)


def _extent(tables: list[Floats]) -> Floats:
    return np.asarray(np.fmax.reduce(tables) - np.fmin.reduce(tables))
