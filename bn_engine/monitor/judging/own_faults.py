"""Finding the faults in a history. Learnt as usual, they would never be caught again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bn_core.arrays import Array, Flags, Floats
from bn_core.steps import DAY, HOUR, WEEK
from bn_engine.monitor.judging.blocks import Block
from bn_engine.monitor.judging.limits import RangeCheck
from bn_engine.monitor.judging.measures import by_rank
from bn_engine.monitor.judging.usual import quantile

FEWEST_RECURRENCES = 3  # what comes at the same hour or weekday this often, and on half of the days or weeks, is usual

_BULK_SHARE = 0.8  # of a history's steps, which leaves room for a fifth of faulty ones
_SHARE_RANGES = 1.5  # a step's share is a fault beyond the bulk by this many times the bulk's own range,
_SHARE_ANGLE = 0.3  # and by this much after the arcsine, which from nothing is 9 points,
_SHARE_ERRORS = 2.0  # plus this many standard errors


class OwnFault(NamedTuple):
    """A step of a history that was set aside, in some channels."""

    start: int
    reasons: dict[int, list[str]]  # by channel


class Bulk:
    """A history's blocks, and the range that most of them keep to."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.lows, self.highs = np.array([x.low for x in blocks]), np.array([x.high for x in blocks])  # [blocks, M, C]
        self.floor, self.ceiling = quantile(self.lows, 1 - _BULK_SHARE), quantile(self.highs, _BULK_SHARE)
        self._rows = np.array([[block.rows / block.steps] for block in blocks])

    def beyond(self, row: int, floor: Floats, ceiling: Floats) -> Flags:
        """Return where a measure leaves these bounds, [blocks, C]."""
        return np.asarray((self.lows[:, row] < floor) | (self.highs[:, row] > ceiling))

    def odd_share(self, row: int) -> Flags:
        """Return where a share lies far above the bulk's."""
        least = _SHARE_ANGLE + _SHARE_ERRORS * 0.5 / np.sqrt(self._rows)
        margin = np.maximum(_SHARE_RANGES * (self.ceiling[row] - self.floor[row]), least)
        return np.asarray(self.highs[:, row] > self.ceiling[row] + margin)


@np.errstate(all="ignore")
def set_aside(blocks: Sequence[Block], checks: Sequence[RangeCheck]) -> tuple[list[Block], list[OwnFault]]:
    """Return the blocks without the channels in which they are faulty, and a list of those faults."""
    starts = np.array([block.start for block in blocks])
    bulk, odd = Bulk(blocks), dict[str, Flags]()
    for check in checks:
        odd |= check.own_faults(bulk, odd)
    found = {reason: odd[reason] & ~_recurring(odd[reason], starts) for reason in by_rank(odd)}
    faulty = np.logical_or.reduce(list(found.values()))
    kept, faults = list(blocks), []
    for place in np.flatnonzero(faulty.any(axis=1)).tolist():
        kept[place] = kept[place].without(faulty[place])
        if place + 1 < len(kept):  # its jump is the fault's end
            kept[place + 1] = kept[place + 1].without_jumps(faulty[place])
        channels = np.flatnonzero(faulty[place]).tolist()
        reasons = {c: [reason for reason, flags in found.items() if flags[place, c]] for c in channels}
        faults.append(OwnFault(blocks[place].start, reasons))
    return kept, faults


def _recurring(flags: Flags, starts: Array) -> Flags:
    """Return the flags that come back at about the same hour of most days, or on the same day of most weeks."""
    recurring = np.zeros_like(flags)
    for period, width, slack in ((DAY, HOUR, 1), (WEEK, DAY, 0)):
        phases, cycles = starts % period // width, starts // period
        if len(np.unique(phases)) == 1:  # the steps are as long as the period
            continue
        enough = max(math.ceil(len(np.unique(cycles)) / 2), FEWEST_RECURRENCES)
        for phase in np.unique(phases[flags.any(axis=1)]).tolist():
            near = (phases - phase + slack) % (period // width) <= 2 * slack
            seen = np.zeros((cycles[-1] - cycles[0] + 1, flags.shape[1]), bool)
            np.logical_or.at(seen, cycles[near] - cycles[0], flags[near])
            recurring[phases == phase] |= seen.sum(axis=0) >= enough
    return recurring
