"""A block: the extremes of the measures over a run of steps. A feed's whole memory is a few of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_engine.monitor.judging.measures import LEVELS, ROW, ByLevel, ByMeasure, Measures
from bn_engine.monitor.packing import Packed
from bn_engine.tuning import TUNING


@dataclass(frozen=True)
class Block:
    start: int
    end: int
    seconds: int  # that its steps cover
    steps: int
    rows: float  # the independent rows of all its steps
    low: ByMeasure
    high: ByMeasure
    mean: ByMeasure
    jump: ByLevel  # the farthest that each level moved from one step to the next
    accepted: bool = False  # format 3 kept an accepted incident as a block of its own
    seen: Packed | None = None  # [C], the steps in which each channel had values, unless that is all of them

    @classmethod
    def of(cls, start: int, end: int, measures: Measures, jump: Floats) -> "Block":
        has_values = ~np.isnan(measures.mean)
        seen, value = None if has_values.all() else has_values * 1.0, measures.value
        return cls(start, end, end - start, 1, measures.rows, value, value, value, jump, seen=seen)

    @property
    def steps_by_channel(self) -> Floats | int:
        return self.steps if self.seen is None else self.seen

    def joined(self, later: "Block") -> "Block":
        seen = self.steps_by_channel + later.steps_by_channel
        together = self.mean + (later.mean - self.mean) * (later.steps_by_channel / np.maximum(seen, 1))
        return Block(
            start=min(self.start, later.start),
            end=max(self.end, later.end),
            seconds=self.seconds + later.seconds,
            steps=self.steps + later.steps,
            rows=self.rows + later.rows,
            low=np.fmin(self.low, later.low),
            high=np.fmax(self.high, later.high),
            mean=np.where(np.isnan(together), np.fmax(self.mean, later.mean), together),
            jump=np.fmax(self.jump, later.jump),
            accepted=self.accepted or later.accepted,
            seen=seen if isinstance(seen, np.ndarray) else None,
        )

    def without(self, flags: Flags) -> "Block":
        """Return the block as if it had never seen these channels [C], or these of their measures [measures, C]."""
        blank = np.broadcast_to(np.where(flags, np.nan, 0), self.low.shape)
        tables = {name: getattr(self, name) + blank for name in ("low", "high", "mean")}
        seen = np.where(np.isnan(blank[ROW["mean"]]), 0.0, self.steps_by_channel)
        return replace(self, jump=self.jump + blank[LEVELS], seen=seen, **tables)

    def overlaid(self, later: "Block", flags: Flags) -> "Block":
        """Return the later block in these measures [measures, C], and this one in the others."""
        return replace(self.without(flags).joined(later.without(~flags)), steps=1, seen=None)

    def without_jumps(self, channels: Flags) -> "Block":
        return replace(self, jump=np.where(channels, np.nan, self.jump))


def extended(block: Block | None, later: Block) -> Block:
    return later if block is None else block.joined(later)


class Memory:
    """A feed's blocks, oldest first. Most steps do not need them, so they are read only when one does."""

    def __init__(self, read: Callable[[], list[Block]] = list) -> None:
        self._read = read

    @cached_property
    def blocks(self) -> list[Block]:
        return self._read()

    @property
    def is_read(self) -> bool:
        return "blocks" in vars(self)

    def add_lesson(self, block: Block, most: int) -> None:
        """Keep a block of a feed that is still learning. They stay many, so that its faulty steps can be told apart."""
        self.blocks = _at_most([*self.blocks, block], most)

    def add(self, blocks: Sequence[Block]) -> None:
        """Remember these blocks too. The oldest are forgotten, and the smallest neighbours are joined."""
        kept = [*self.blocks, *blocks]
        longest = TUNING.learning.memory_seconds
        learnt = [block for block in kept if not block.accepted]
        accepted = [block for block in kept if block.accepted and block.end > kept[-1].end - longest]
        # By the time that they cover, not by age: a file from long ago gives way only as live steps replace it.
        while sum(block.seconds for block in learnt[1:]) >= longest:
            del learnt[0]
        self.blocks = _at_most(accepted, 1) + _at_most(learnt, TUNING.learning.blocks)


def in_equal_runs(blocks: Sequence[Block], most: int) -> list[Block]:
    """Join neighbouring blocks into this many."""
    count = min(most, len(blocks))
    ends = [len(blocks) * run // count for run in range(count + 1)]
    return [reduce(Block.joined, blocks[first:end]) for first, end in pairwise(ends)]


def _at_most(blocks: list[Block], most: int) -> list[Block]:
    while len(blocks) > most:
        place = min(range(len(blocks) - 1), key=lambda i: blocks[i].steps + blocks[i + 1].steps)
        blocks[place : place + 2] = [blocks[place].joined(blocks[place + 1])]
    return blocks
