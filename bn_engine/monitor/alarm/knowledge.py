"""What a feed has learnt of its values, and how it goes on learning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Flags, Floats
from bn_engine.monitor.alarm.blocks import Block, Memory, extended, in_equal_runs
from bn_engine.monitor.alarm.limits import Recent
from bn_engine.monitor.alarm.measures import LEVELS, MEAN, Measures
from bn_engine.monitor.alarm.own_faults import OwnFault, set_aside
from bn_engine.monitor.alarm.usual import Usual
from bn_engine.monitor.packing import Packed
from bn_engine.tuning import TUNING

_MOST_LESSONS = 64  # blocks while learning
_CHANNELS_IN_ALL_LESSONS = 1 << 16  # a wide layer has fewer lessons, down to the blocks that any feed keeps


class Lesson(NamedTuple):
    """What a history teaches."""

    blocks: list[Block]
    faults: list[OwnFault]  # that were set aside
    levels: Floats | None  # where it left off, as `Knowledge` has them
    levels_at: Floats | None


@dataclass
class Move:
    """Channels whose change was accepted. If they do not come back, their old level is forgotten."""

    former: Packed  # the range that each one's mean had, [2, C]; NaN for the other channels
    since: Block | None = None  # the steps that have been learnt since


@dataclass
class Knowledge:
    """The part of it that every step needs. The blocks behind it are in the feed's `Memory`."""

    usual: Usual | None = None  # None while the feed is learning
    steps: int = 0  # that it has learnt from
    fresh: Block | None = None  # the latest of them, which do not count yet
    accepted: Block | None = None  # while it is learning
    move: Move | None = None
    levels: Packed | None = None  # where each channel last was while it was usual,
    levels_at: Packed | None = None  # and when

    def recent(self, now: int, step: int) -> Recent | None:
        if self.levels is None or self.levels_at is None:
            return None
        return Recent(self.levels, np.maximum((now - self.levels_at) / step, 1))

    def block_of(self, measures: Measures, start: int, now: int, step: int) -> Block:
        """Return the block of a step that began at `start`, and had its last rows in the step at `now`."""
        levels, recent = measures.value[LEVELS], self.recent(now, step)
        jump = np.abs(levels - recent.levels) / np.sqrt(recent.steps_ago) if recent else levels * np.nan
        return Block.of(start, now + step, measures, jump)

    def follow(self, measures: Measures, now: int, unusual: Flags) -> None:
        """Note where the levels of the usual channels are."""
        levels: Floats = measures.value[LEVELS]
        known = ~unusual & ~np.isnan(levels).all(axis=0)
        self.levels = np.where(known, levels, np.nan if self.levels is None else self.levels)
        self.levels_at = np.where(known, now, 0 if self.levels_at is None else self.levels_at)

    def lose_track(self, channels: Flags) -> None:
        """Forget where these channels were, so that their next step is no jump."""
        if self.levels is not None:
            self.levels = np.where(channels, np.nan, self.levels)

    def learn(self, memory: Memory, block: Block, learning_seconds: int) -> None:
        """Take a step for usual. It counts only from a later step on, in case it holds the start of a fault."""
        if self.fresh and self.usual is None:
            most = max(min(_CHANNELS_IN_ALL_LESSONS // block.low.shape[1], _MOST_LESSONS), TUNING.learning.blocks)
            if self.fresh.seconds * most >= learning_seconds:
                memory.add_lesson(self.fresh, most)
                self.fresh = None
        elif self.fresh and self.usual:
            is_large = self.fresh.steps >= self.usual.steps // TUNING.learning.blocks
            if is_large or self.fresh.seconds >= TUNING.learning.settling_seconds:
                self._remember(memory, [self.fresh])
                self.fresh = None
        self.fresh = extended(self.fresh, block)
        self.steps += 1
        if self.move:
            self.move.since = extended(self.move.since, block)
            if self.move.since.seconds >= max(learning_seconds, TUNING.learning.moving_seconds):
                self._settle(memory, self.move.former, self.move.since)

    def distrust(self, channels: Flags) -> None:
        """Drop these channels from the steps that do not count yet."""
        if self.fresh and self.usual:
            self.fresh = self.fresh.without(channels)

    def finish_learning(self, memory: Memory) -> None:
        """Work out what is usual from the steps seen so far."""
        lesson = self.lesson([*memory.blocks, *filter(None, [self.fresh])])
        self.adopt(memory, lesson, follows_on=True)

    def lesson(self, blocks: Sequence[Block]) -> Lesson:
        """Return what these blocks teach, which are those of the steps that this knowledge has followed."""
        kept, faults = set_aside(blocks)
        if faults and faults[-1].start == blocks[-1].start:
            self.lose_track(np.isin(np.arange(kept[-1].low.shape[1]), list(faults[-1].reasons)))
        return Lesson(in_equal_runs(kept, TUNING.learning.blocks), faults, self.levels, self.levels_at)

    def adopt(self, memory: Memory, lesson: Lesson, follows_on: bool) -> None:
        """Add a lesson to what is usual. It ends any learning, and stands in for the steps seen during that."""
        if self.usual is None:
            memory.blocks, self.fresh = [], None
            self.levels, self.levels_at = (lesson.levels, lesson.levels_at) if follows_on else (None, None)
        self._remember(memory, [*lesson.blocks, *filter(None, [self.accepted])])
        self.accepted = None

    def accept(self, memory: Memory, shown: Block, measures: Flags) -> None:
        """Make what these measures [measures, C] showed usual, at once."""
        block, channels = replace(shown.without(~measures), accepted=True), measures[MEAN]
        self.lose_track(channels)
        if self.usual is None:
            self.accepted = extended(self.accepted, block)
        else:
            former = np.where(channels, [self.usual.low[MEAN], self.usual.high[MEAN]], np.nan)
            earlier = self.move.former if self.move else former
            self.move = Move(np.where(np.isnan(earlier), former, earlier))
            self._remember(memory, [block])

    def _settle(self, memory: Memory, former: Floats, since: Block) -> None:
        """A range that spanned the old level and the new would hide every fault between the two."""
        has_moved = (since.low[MEAN] > former[1]) | (since.high[MEAN] < former[0])
        self.move = None
        if has_moved.any():
            memory.blocks = [block.without(has_moved) for block in memory.blocks]
            self._remember(memory, [since.without(~has_moved)])

    def _remember(self, memory: Memory, blocks: Sequence[Block]) -> None:
        memory.add(blocks)
        self.usual = Usual.of(memory.blocks)
