"""A check that holds measures to the ranges that a feed has learnt, and the margins that all such checks share.

The margins were set on the benchmark's tuning tables.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.profile.profile import Profile
from bn_engine.monitor.judging.check import Fault, Topic
from bn_engine.monitor.judging.measures import MEASURES, Measures, angle, share_of
from bn_engine.monitor.judging.subject import Subject
from bn_engine.monitor.judging.usual import Usual

if TYPE_CHECKING:
    from bn_engine.monitor.judging.own_faults import Bulk

VALUES = Topic("values", "ranges")

ROUNDING_OF_A_LEVEL = 1e-6  # a constant that was fitted in float64 may arrive in float32
NEARLY_ALL = math.pi / 2 - 1e-6  # the angle of a share of 1, less rounding
TAKEN_OVER = 0.9  # one value, or none, has taken a channel over when it has this share of a step
RARE_SHARE = 0.2  # a baseline's larger share may simply be the night's, so no hour is held to it

_RANGE_SHARE = 0.1  # of the learnt range is in each margin
_SHORT_HISTORY = 3.0  # that share grows by this over the root of the steps learnt, since few steps understate the range
_ERRORS = 4.7  # standard errors from the middle of the range. The range covers some; the step's noise adds the rest
_ERRORS_FOR_WIDTH = 0.3  # more of them for a wide layer, times √(2 ln channels), to keep false alarms level
_RANGE_ERRORS = 0.85  # a range of n steps reaches about this times √(2 ln n) standard errors from its middle
_FEWEST_ERRORS = 1.0  # however long the history, the step's own noise counts this much
_FEWEST_SHARE_ERRORS = 1.5  # it counts more for a share, since one that has always been 0 shows no noise in its range
_SHARE_UNIT = 0.01  # a share's fault grows by 1 in size for each such part of the way to all rows, or to none
ACCEPTED_ERRORS = 2.0  # an accepted step is only a sample, so its measures get so many standard errors on each side
_WHOLE_SHARE = 0.85  # a share of 1 is unusual unless earlier steps reached this


class Recent(NamedTuple):
    """Where each channel's levels last were while it was usual."""

    levels: Floats  # [levels, C]
    steps_ago: Floats  # [C]
    earlier: Floats  # the levels of the usual step before that


class Limits(NamedTuple):
    """The least and the greatest value of each measure that is still usual for one step, given its noise."""

    floor: Floats  # [measures, C], NaN where a measure is not judged
    ceiling: Floats
    low: Floats  # the range that they were made from, which is what a person is told
    high: Floats
    typical: Floats

    @classmethod
    def around(cls, low: Floats, high: Floats, typical: Floats) -> "Limits":
        """Return limits that judge nothing yet."""
        return cls(np.full_like(low, np.nan), np.full_like(low, np.nan), low, high, typical.copy())

    @np.errstate(all="ignore")
    def excess(self, value: Floats) -> Floats:
        """Return how far each measure lies beyond its limits, in units of their distance from the typical value.

        It is negative below the floor, and 0 within the limits.
        """
        above, below = value > self.ceiling, value < self.floor
        if not (above.any() or below.any()):
            return np.zeros_like(value)
        limit = np.where(above, self.ceiling, self.floor)
        size = np.fmin(np.abs((value - limit) / (limit - self.typical)), 1 / ROUNDING_OF_A_LEVEL)
        return np.asarray(np.fmax(size, ROUNDING_OF_A_LEVEL) * (1.0 * above - below))


class Margins:
    """How far beyond its learnt ranges one step may lie. Without `recent`, the step may be from any time."""

    def __init__(self, usual: Usual, measures: Measures, recent: Recent | None) -> None:
        self.usual, self.measures, self.recent = usual, measures, recent
        steps = usual.steps if usual.seen is None else np.maximum(usual.seen, 1)
        self.short_history = 1 + _SHORT_HISTORY / np.sqrt(steps)
        self.range_share = _RANGE_SHARE * self.short_history
        margin = self.range_share * (usual.high - usual.low)
        self.low, self.high = usual.low - margin, usual.high + margin  # the ranges, with that share on each side

        wanted = _ERRORS + _ERRORS_FOR_WIDTH * math.sqrt(2 * math.log(usual.low.shape[1]))
        covered = _RANGE_ERRORS * np.sqrt(2 * np.log(steps)) * (1 + 2 * self.range_share)
        as_noisy = min(
            math.sqrt(measures.rows / usual.rows), 1
        )  # a range from larger steps covers less of a small one's
        self.errors = np.maximum(wanted - covered * as_noisy, _FEWEST_ERRORS)  # of its own, that the step is allowed

    def with_noise(self, rows: slice, floor: Floats, ceiling: Floats) -> tuple[Floats, Floats]:
        """Return limits that also allow for the step's own noise."""
        measures = self.measures
        return floor - self.errors * measures.error_up[rows], ceiling + self.errors * measures.error_down[rows]

    def of_share(self, row: int, least: float) -> tuple[Floats, Floats]:
        """Return the limits of a share that has to change by at least this angle."""
        noise = np.maximum(self.errors, _FEWEST_SHARE_ERRORS) * self.measures.error_up[row]
        ceiling, is_never_whole = self.high[row] + least + noise, self.usual.high[row] < angle(_WHOLE_SHARE)
        return self.low[row] - least - noise, np.where(is_never_whole, np.minimum(ceiling, NEARLY_ALL), ceiling)


class RangeCheck(ABC):
    """One way in which a channel's values can leave what is usual. `Ranges` learns its measures' ranges."""

    name: ClassVar[str]
    rows: ClassVar[slice]  # of its measures
    has_units: ClassVar[bool] = False  # whether those grow with the values
    topics: ClassVar[Sequence[Topic]] = (VALUES,)  # accepting the first accepts its measures
    first_look: ClassVar[str] = "Look for a changed unit, swapped columns or another population around {time}."

    @abstractmethod
    def measure(self, measures: Measures) -> None:
        """Fill in its rows of a step's measures. Those of the checks that it imports are there already."""

    @abstractmethod
    def set_limits(self, limits: Limits, margins: Margins) -> None:
        """Fill in its rows of the limits."""

    @abstractmethod
    def sentence(self, subject: Subject, channel: str, fault: Fault) -> str:
        """Return the clause that tells of a fault in one of its measures."""

    def set_limits_at_any_hour(self, limits: Limits, measures: Measures) -> None:  # noqa: B027
        """Fill in the limits for a feed that is still learning. `limits.typical` has the baseline's measures."""

    def own_faults(self, bulk: "Bulk", found: Mapping[str, Flags]) -> dict[str, Flags]:
        """Return, by reason, where a history is faulty, [blocks, C]. Earlier checks have `found` theirs."""
        return {}

    def sift(self, excess: Floats, measures: Measures) -> None:  # noqa: B027
        """Zero its rows of the excess where the other channels show that it means nothing."""

    def gross_rows(self, profile: Profile, usual: Usual) -> Floats:
        """Count, in each channel, those of a few rows that are grossly wrong each by itself."""
        return np.zeros(1)

    def size(self, value: Floats, limits: Limits) -> Floats:
        """Return how far beyond the usual its measures lie, from 1 on. The default is for shares."""
        low, high, share = (share_of(table[self.rows]) for table in (limits.low, limits.high, value))
        return 1 + np.fmax((share - high) / (1 - high), (low - share) / low) / _SHARE_UNIT

    def if_accepted(self, measures: Measures, limits: Limits, scale: Floats) -> tuple[Floats, Floats]:
        """Return the ranges that its measures keep to if this step is accepted, and their values have grown by `scale`.

        Nobody knows where in its cycle the step lies, so they reach a whole former range to each side.
        """
        reach = np.nan_to_num((limits.high[self.rows] - limits.low[self.rows]) * scale)
        down, up = np.nan_to_num(ACCEPTED_ERRORS * measures.table[1:, self.rows])
        return measures.value[self.rows] - reach - down, measures.value[self.rows] + reach + up

    def troubles(self, excess: Floats) -> dict[str, Flags]:
        """Return the channels that are in trouble, by topic."""
        return {self.topics[0].name: np.asarray(excess[self.rows].any(axis=0))}

    def reasons(self, excess: Floats, measures: Measures) -> Iterator[tuple[str, Flags]]:
        """Yield each reason with the channels that have it."""
        for measure, own in zip(MEASURES[self.rows], excess[self.rows], strict=True):
            yield measure.reason, own != 0

    def implies(self, excess: Floats, measures: Measures) -> dict[str, Flags]:
        """Return the reasons that later checks need not give, each with the channels in which this check implies it."""
        return {}

    def decisive(self, excess: Floats, value: Floats) -> int | None:
        """Return a measure that tells a channel's story whatever its rank, given that channel's numbers."""
        return None
