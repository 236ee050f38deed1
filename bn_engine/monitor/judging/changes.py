"""Changes that are taken for usual: one that someone has accepted, and one that a fit has announced.

A channel that has changed is learnt anew. Meanwhile a *stand-in* watches it: its old ranges, moved and scaled to the
new level. A *cell* is one measure of one channel.
"""

from dataclasses import dataclass

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.steps import DAY
from bn_engine.monitor.judging.blocks import Block
from bn_engine.monitor.judging.limits import Limits
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP, LEVELS, ROW, ByMeasure, rows_where, typical_width
from bn_engine.monitor.judging.usual import Usual
from bn_engine.monitor.judging.values import Values
from bn_engine.monitor.packing import Packed
from bn_engine.tuning import TUNING

_LONGEST_GAP = 3 * DAY  # of a pause counts towards learning anew: a weekend does


def span_of(ranges: Usual | Block | Limits) -> Floats:
    """Return each channel's least and greatest value, [2, C]."""
    return np.array([ranges.low[ROW["low_tail"]], ranges.high[ROW["high_tail"]]])


@dataclass
class Expectation:
    """Some cells will be accepted as a later step shows them, if that step's middle lies within a span."""

    cells: ByMeasure
    span: Packed  # [2, C], NaN where any level will do

    @classmethod
    def of_levels(cls, channels: Flags, span: Floats) -> "Expectation":
        """Shares are never expected, so gaps and a stuck value still show."""
        return cls(np.outer(~rows_where("is_share"), channels), span)

    def updated(self, later: "Expectation") -> "Expectation":
        return Expectation(self.cells | later.cells, np.where(later.cells.any(axis=0), later.span, self.span))

    def misses(self, table: Floats) -> Flags:
        middle = table[ROW["middle"]]
        return np.asarray(self.cells.any(axis=0) & ((middle < self.span[0]) | (middle > self.span[1])))

    def met_by(self, values: Values) -> Flags:
        """Return the cells that this step shows as expected."""
        is_broken = ((values.excess > 0) & ~self.cells)[rows_where("is_share")].any(axis=0)
        return np.asarray(self.cells & ~is_broken & ~self.misses(values.measures.value))

    def without(self, cells: Flags) -> "Expectation | None":
        left = self.cells & ~cells
        return Expectation(left, self.span) if left.any() else None

    def enforce(self, limits: Limits, table: Floats) -> Limits:
        """Return limits by which a middle outside its span is unusual, even if it is where it used to be."""
        missed, (low, high) = self.misses(table), self.span
        if not missed.any():
            return limits
        limits = Limits(*map(np.copy, limits))
        for own, value in zip(limits, (low, high, low, high, (low + high) / 2), strict=True):
            own[ROW["middle"], missed] = value[missed]
        return limits


@dataclass
class Changes:
    candidate: Block | None = None  # the stand-in that accepting each present trouble would give
    is_half_seen: ByMeasure | None = None  # where that is from a few rows, or a first step with healthy rows too
    expected: Expectation | None = None
    former: Expectation | None = None  # the levels from before an accept,
    may_return: bool = False  # which a rollback may bring back once there is a later fit
    stand_in: Block | None = None
    seconds_left: Packed | None = None  # [C], of learning anew. Without a stand-in, a channel is not judged meanwhile

    @property
    def unwatched(self) -> Flags | None:
        if self.seconds_left is None:
            return None
        return np.asarray(
            (self.seconds_left > 0) & (np.isnan(self.stand_in.low).all(axis=0) if self.stand_in else True)
        )

    def expect(self, expectation: Expectation) -> None:
        if expectation.cells.any():
            self.expected = self.expected.updated(expectation) if self.expected else expectation
            self.former = self.former and self.former.without(expectation.cells)

    def arrived(self, values: Values) -> Flags | None:
        """Return the cells whose expected change this step shows, and expect them no longer."""
        cells = np.zeros(values.excess.shape, bool)
        if self.expected:
            cells |= self.expected.met_by(values)
            self.expected = self.expected.without(cells)
        if self.former and self.may_return:
            cells |= (back := self.former.met_by(values) & values.unusual)
            self.former = self.former.without(back)
        return cells if cells.any() else None

    def keep_candidate(self, cells: Flags) -> None:
        if self.candidate:
            self.candidate = self.candidate.without(~cells) if cells.any() else None

    @np.errstate(all="ignore")
    def propose(self, values: Values, cells: Flags, usual: Usual | None, end: int) -> None:
        """Make this step the candidate in these cells."""
        limits, measures, earlier = values.limits, values.measures, self.candidate
        if limits is None or not cells.any():
            return
        scale = typical_width(measures.value) / typical_width(limits.low)
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, 1)
        low, high = np.full((2, *cells.shape), np.nan)
        for check in values.subject.range_checks:
            own_scale = scale if check.has_units else np.ones(1)
            low[check.rows], high[check.rows] = check.if_accepted(measures, limits, own_scale)
        is_kept = rows_where("is_share")[:, np.newaxis] & (values.excess == 0)  # so a stuck value still shows
        low, high = np.where(is_kept, limits.low, low), np.where(is_kept, limits.high, high)
        jump = (usual.jump if usual else np.nan) * scale + 0 * low[LEVELS]
        block = Block(values.start, end, 0, 1, measures.rows, low, high, measures.value, jump)
        is_first = cells & np.isnan(earlier.mean if earlier else np.nan)
        is_few = measures.profile.rows < FEWEST_ROWS_A_STEP
        self.is_half_seen = ~is_kept & ((is_first & _has_healthy_rows(values, limits)) | (cells & is_few))
        self.candidate = earlier.overlaid(block, cells) if earlier else block.without(~cells)

    def adopt(self, cells: Flags, replaced: Flags) -> Flags:
        """Let the candidate stand in for these cells, and return those that it has. Earlier ones may be `replaced`."""
        cells = cells & ~np.isnan(self.candidate.low if self.candidate else np.nan)
        if self.candidate and cells.any():
            new = self.candidate.without(~cells)
            self.stand_in = self.stand_in.without(cells & replaced).joined(new) if self.stand_in else new
            self.candidate = self.candidate.without(cells)
        return cells

    def learn_anew(self, channels: Flags, seconds: int) -> None:
        if channels.any():
            before = 0.0 if self.seconds_left is None else self.seconds_left
            self.seconds_left = np.where(channels, seconds + TUNING.learning.settling_seconds, before)

    def count_down(self, now: int, learnt: Flags, last_learnt_at: Floats | None) -> None:
        """Drop the stand-ins of the channels that have been learnt anew."""
        if self.seconds_left is not None and last_learnt_at is not None:
            passed = np.clip(now - last_learnt_at, 0, _LONGEST_GAP) * (learnt & (last_learnt_at > 0))
            left = np.maximum(self.seconds_left - passed, 0)
            self.seconds_left = left if left.any() else None
            self.stand_in = self.stand_in.without(left == 0) if self.stand_in and left.any() else None


def _has_healthy_rows(values: Values, limits: Limits) -> Flags:
    """Return the channels that have values within their usual ones, as when a fault begins within the step."""
    least, most = span_of(limits)
    table = values.measures.value
    is_apart = (table[ROW["low_tail"]] > most) | (table[ROW["high_tail"]] < least)
    return np.asarray(~is_apart & ~np.isnan(values.measures.mean))
