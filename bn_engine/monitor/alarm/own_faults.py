"""Finding the faults in a history. Learnt as usual, they would never be caught again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bn_engine.alarm_settings import DAY, HOUR, WEEK
from bn_engine.arrays import Array, Flags, Floats
from bn_engine.monitor.alarm.blocks import Block
from bn_engine.monitor.alarm.measures import (
    HIGH_TAIL,
    LOW_TAIL,
    MEAN,
    MIDDLE,
    MISSING,
    REPEATS,
    SIGMA,
    SIGMAS_A_WIDTH,
    WIDTH,
    ZEROS,
)
from bn_engine.monitor.alarm.usual import quantile
from bn_engine.tuning import TUNING

_TUNED = TUNING.learning


class OwnFault(NamedTuple):
    """A step of a history that was set aside, in some channels."""

    start: int
    reasons: dict[int, list[str]]  # by channel


def set_aside(blocks: Sequence[Block]) -> tuple[list[Block], list[OwnFault]]:
    """Return the blocks without the channels in which they are faulty, and a list of those faults."""
    starts = np.array([block.start for block in blocks])
    found = {reason: flags & ~_recurring(flags, starts) for reason, flags in _oddities(blocks).items()}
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


@np.errstate(all="ignore")
def _oddities(blocks: Sequence[Block]) -> dict[str, Flags]:
    """Return, for each reason, where the blocks lie far from the bulk of them: [blocks, C]."""
    lows = np.array([block.low for block in blocks])
    highs = np.array([block.high for block in blocks])
    floor = quantile(lows, 1 - _TUNED.bulk_share)
    ceiling = quantile(highs, _TUNED.bulk_share)
    extent = ceiling - floor

    varies = np.where(np.isnan(floor[WIDTH]), floor[SIGMA], floor[WIDTH]) > 0  # or its rare values are all odd

    def odd_share(row: int) -> Flags:
        rows = np.array([[block.rows / block.steps] for block in blocks])
        least = _TUNED.fault_share_angle + _TUNED.fault_share_errors * 0.5 / np.sqrt(rows)
        return np.asarray(highs[:, row] > ceiling[row] + np.maximum(_TUNED.fault_share_ranges * extent[row], least))

    def odd_level(row: int, width: Floats) -> Flags:
        margin = _TUNED.fault_level_ranges * extent[row] + _TUNED.fault_level_widths * width
        return np.asarray(((lows[:, row] < floor[row] - margin) | (highs[:, row] > ceiling[row] + margin)) & varies)

    def odd_spread(row: int) -> Flags:
        factor = _TUNED.fault_spread_factor
        is_odd = (lows[:, row] < floor[row] / factor) | (highs[:, row] > ceiling[row] * factor)
        return np.asarray(is_odd & (floor[row] > 0))

    by_moments = np.isnan(ceiling[MIDDLE])
    stuck = odd_share(REPEATS) | odd_share(ZEROS)
    # A flag such as `holiday` is constant in every step, and now and then has its other value.
    spells = np.count_nonzero(stuck[1:] & ~stuck[:-1], axis=0)
    stuck &= ~((ceiling[SIGMA] == 0) & (spells >= _TUNED.fewest_recurrences))
    moved = np.where(by_moments, odd_level(MEAN, SIGMAS_A_WIDTH * ceiling[SIGMA]), odd_level(MIDDLE, ceiling[WIDTH]))
    return {
        "missing": odd_share(MISSING),
        "stuck": stuck,
        "outside": _detached_tails(lows[:, LOW_TAIL], highs[:, HIGH_TAIL], floor[LOW_TAIL], ceiling[HIGH_TAIL])
        & varies,
        "mean": moved,
        "spread": np.where(by_moments, odd_spread(SIGMA), odd_spread(WIDTH)) & ~stuck,
    }


def _detached_tails(lows: Floats, highs: Floats, floor: Floats, ceiling: Floats) -> Flags:
    """Return the tails that no chain of others leads out to. A heavy tail has such a chain, and a wrong value none."""
    odd = np.ones(lows.shape, bool)
    while True:
        margin = _TUNED.fault_tail_spans * (ceiling - floor)
        still_odd = odd & ((lows < floor - margin) | (highs > ceiling + margin))
        if np.array_equal(still_odd, odd):
            return odd
        odd = still_odd
        floor = np.fmin.reduce(np.where(odd, floor, lows))
        ceiling = np.fmax.reduce(np.where(odd, ceiling, highs))


def _recurring(flags: Flags, starts: Array) -> Flags:
    """Return the flags that come back at about the same hour of most days, or on the same day of most weeks."""
    recurring = np.zeros_like(flags)
    for period, width, slack in ((DAY, HOUR, 1), (WEEK, DAY, 0)):
        phases, cycles = starts % period // width, starts // period
        if len(np.unique(phases)) == 1:  # the steps are as long as the period
            continue
        enough = max(math.ceil(len(np.unique(cycles)) / 2), _TUNED.fewest_recurrences)
        for phase in np.unique(phases[flags.any(axis=1)]).tolist():
            near = (phases - phase + slack) % (period // width) <= 2 * slack
            seen = np.zeros((cycles[-1] - cycles[0] + 1, flags.shape[1]), bool)
            np.logical_or.at(seen, cycles[near] - cycles[0], flags[near])
            recurring[phases == phase] |= seen.sum(axis=0) >= enough
    return recurring
