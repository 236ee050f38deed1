"""Where each channel's levels last were while it was usual, so that a jump shows."""

from dataclasses import dataclass

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_engine.monitor.judging.blocks import Block
from bn_engine.monitor.judging.limits import Recent
from bn_engine.monitor.judging.measures import LEVELS, ByLevel, Measures
from bn_engine.monitor.packing import Packed


@dataclass
class Track:
    levels: ByLevel | None = None
    at: Packed | None = None  # [C], when; 0 if that is not known
    earlier: ByLevel | None = None  # the levels of the step before, since a fault begins within a step

    def recent(self, now: int, step: int) -> Recent | None:
        if self.levels is None or self.at is None:
            return None
        earlier = self.levels if self.earlier is None else self.earlier
        return Recent(self.levels, np.maximum((now - self.at) / step, 1), earlier)

    def block_of(self, measures: Measures, start: int, now: int, step: int) -> Block:
        """Return the block of a step that began at `start`, and had its last rows in the step at `now`."""
        levels, recent = measures.value[LEVELS], self.recent(now, step)
        jump = np.abs(levels - recent.levels) / np.sqrt(recent.steps_ago) if recent else levels * np.nan
        return Block.of(start, now + step, measures, jump)

    def follow(self, measures: Measures, now: int, unusual: Flags) -> None:
        """Note where the levels of the usual channels are."""
        levels: Floats = measures.value[LEVELS]
        known = ~unusual & ~np.isnan(levels).all(axis=0)
        before = levels * np.nan if self.levels is None else self.levels
        self.earlier = np.where(known, before, before if self.earlier is None else self.earlier)
        self.levels = np.where(known, levels, before)
        self.at = np.where(known, now, 0 if self.at is None else self.at)

    def lose(self, channels: Flags) -> None:
        """Forget where these channels were, so that their next step is no jump."""
        if self.levels is not None and self.at is not None:
            self.levels, self.earlier = np.where(channels, np.nan, self.levels), None
            self.at = np.where(channels, 0, self.at)
