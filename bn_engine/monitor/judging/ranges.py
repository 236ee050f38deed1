"""What a feed has learnt of its values under one lineage, and how it goes on learning."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.profile.profile import Profile
from bn_core.steps import DAY
from bn_engine.monitor.judging.blocks import Block, Memory, extended, in_equal_runs
from bn_engine.monitor.judging.check import Joined, Observation
from bn_engine.monitor.judging.limits import Limits, Margins, Recent
from bn_engine.monitor.judging.measures import (
    FEWEST_GROSS_ROWS,
    FEWEST_ROWS_A_STEP,
    LEVELS,
    ROW,
    ByLevel,
    ByMeasure,
    Measures,
    rows_where,
    typical_width,
)
from bn_engine.monitor.judging.own_faults import OwnFault, set_aside
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.judging.usual import Usual
from bn_engine.monitor.judging.values import Values, measured, rows_of
from bn_engine.monitor.packing import Packed
from bn_engine.tuning import TUNING

_MOST_LESSONS = 64  # blocks while learning
_CHANNELS_IN_ALL_LESSONS = 1 << 16  # a wide layer has fewer lessons, down to the blocks that any feed keeps
_MOST_LEFT_OUT = 0.25  # a channel that missed more of the first learning has not seen its cycle, and goes on learning
_LONGEST_GAP = 3 * DAY  # of a pause counts towards learning anew: a weekend does


class Lesson(NamedTuple):
    """What a history teaches."""

    blocks: list[Block]
    faults: list[OwnFault]  # that were set aside
    levels: Floats | None  # where it left off, as `Ranges` has them
    levels_at: Floats | None


@dataclass
class Ranges:
    """What every step needs. The blocks behind it are in its `memory`."""

    usual: Usual | None = None  # None while the feed is learning
    steps: int = 0  # that it has learnt from
    observed_before: int = 0  # the seconds for which the feed had been observed when this began to learn
    left_out: Packed | None = None  # the steps that each channel could not learn from meanwhile
    used_at: int = 0  # the last step in which the lineage served
    ready: list[str] = field(default_factory=list)  # the checks that have learnt for long enough,
    learning_since: dict[str, int] = field(default_factory=dict)  # and when each of the others joined a learnt feed
    fresh: Block | None = None  # the latest steps, which do not count yet

    levels: ByLevel | None = None  # where each channel last was while it was usual,
    levels_at: Packed | None = None  # and when,
    earlier_levels: ByLevel | None = None  # and where it was the step before, since a fault begins within a step
    last_mean: Packed | None = None  # of a step without points

    waiting: Joined | None = None  # rows that are too few to be judged,
    odd: Joined | None = None  # and the latest of them, if each is grossly wrong in some channel

    shown: Block | None = None  # the ranges that accepting each present trouble would give
    half_shown: ByMeasure | None = None  # where those are from a first step that had healthy rows too
    accepting: ByMeasure | None = None  # the measures that are accepted as the next step shows them
    moved: Block | None = None  # accepted ranges, which stand in while their channels are learnt anew,
    moved_for: Packed | None = None  # and for how many more seconds, [C]. Without such ranges, a channel is not judged

    def __post_init__(self) -> None:
        self.memory = Memory()

    @property
    def unknown(self) -> Flags:
        """The channels that it has no ranges to judge by, or one flag for all."""
        if self.usual is None or self.moved_for is None:
            return np.array([self.usual is None])
        return np.asarray((self.moved_for > 0) & (np.isnan(self.moved.low).all(axis=0) if self.moved else True))

    def take(self, subject: Subject, feed: FeedId, rows: Joined, whole: "Ranges | None") -> Joined | None:
        """Take in a step's rows, and return those that are to be judged now, if any."""
        self.used_at, self.waiting = rows.start, _together(self.waiting, rows)
        if rows.profile.rows < FEWEST_ROWS_A_STEP and (usual := self._usual(subject, feed, whole)[0]):
            watched = subject.watched_part(rows.profile)
            gross = max(float(check.gross_rows(watched, usual).max()) for check in subject.range_checks)
            self.odd = _together(self.odd, rows) if gross >= min(rows.profile.rows, FEWEST_GROSS_ROWS) else None
        due = self.odd if self.odd and self.odd.profile.rows >= FEWEST_GROSS_ROWS else None
        if due is None and self.odd is None and self.waiting.profile.rows >= FEWEST_ROWS_A_STEP:
            due = self.waiting
        if due or rows.profile.rows >= FEWEST_ROWS_A_STEP:
            due, self.waiting, self.odd = due or self.waiting, None, None
        return due

    def judge(self, step: Observation, rows: Joined, whole: "Ranges | None") -> Values:
        values = self.values(step.subject, step.feed, rows, step.start, whole)
        if self.accepting is not None:
            cells, self.accepting = self.accepting, None
            self._show(values, cells)
            self._move(step.subject, cells, cells & values.unusual)
            values.excess[cells] = 0
        return values

    @np.errstate(all="ignore")
    def values(self, subject: Subject, feed: FeedId, rows: Joined, now: int | None, whole: "Ranges | None") -> Values:
        """Hold some rows against this feed's limits, and change nothing. With no `now`, they may be from any time."""
        measures = measured(subject, rows.profile, None if now is None else self.last_mean)
        usual, known = self._usual(subject, feed, whole)
        limits = Limits.around(usual.low, usual.high, usual.typical) if usual else None
        if usual and limits and known:
            margins = Margins(usual, measures, None if now is None else known.recent(now, subject.settings.step))
            for check in subject.range_checks:
                if check.name in known.ready:
                    check.set_limits(limits, margins)
            if known.moved_for is not None:
                limits.floor[:, known.unknown] = limits.ceiling[:, known.unknown] = np.nan
                return Values(subject, rows, measures, limits, subject.columns_of(known.unknown))
        elif limits:
            for check in subject.range_checks:
                check.set_limits_at_any_hour(limits, measures)
        return Values(subject, rows, measures, limits)

    def learn(self, step: Observation, values: Values, troubled: Flags) -> None:
        """Learn from a step, but not from its channels with any `troubled` measure [measures, C]."""
        settings, subject = step.subject.settings, step.subject
        left_out, block = (
            troubled.any(axis=0) | values.unusual | values.excused,
            self.block_of(values.measures, values.start, step.start, settings.step),
        )
        if left_out.any() or self.shown:
            topics = {check.topics[0].name for check in subject.range_checks}
            cells = sum(
                np.outer(rows, values.excess[rows].any(axis=0)) for rows in (rows_of(subject, x) for x in topics)
            )
            self._show(values, np.asarray(cells) > 0, troubled)
        if self.usual is None and left_out.any():
            self.left_out = left_out + (0.0 if self.left_out is None else self.left_out)
        if self.fresh and self.usual and values.unusual.any():  # those steps may hold the fault's start
            self.fresh = self.fresh.without(values.unusual)
        if not left_out.all():
            self._add(block.without(left_out) if left_out.any() else block, settings.learning)
            self._train_new_checks(subject, step.start)
            self._count_down(step.start, ~left_out)
        self.follow(values.measures, step.start, values.unusual | values.excused)
        self.last_mean = None if values.profile.quantiles else values.measures.profile.moments.mean

    def accept(self, subject: Subject, cells: Flags, since: int | None) -> None:
        """Learn these measures anew. With `since`, also in the channels that have not been judged since then."""
        last_usual = self.levels_at if self.levels_at is not None else np.zeros(1)
        is_shown = cells & ~np.isnan(self.shown.mean if self.shown else np.nan)
        is_half = is_shown & (self.half_shown if self.half_shown is not None else False)
        waits = is_half | (cells & ~is_shown.any(axis=0) & (since is not None and last_usual < since))
        if waits.any():
            self.accepting = waits if self.accepting is None else self.accepting | waits
        # A channel that has been usual again keeps its old ranges too, since its fault may have been mended.
        self._move(
            subject,
            is_shown & ~is_half,
            cells & (last_usual < (self.shown.end if self.shown else 0) - subject.settings.step),
        )

    def finish_learning(self, subject: Subject, observed: int) -> None:
        """Work out what is usual, once the feed has been observed for long enough under this lineage."""
        is_long = observed - self.observed_before + subject.settings.step >= subject.settings.learning
        if self.usual is None and is_long and self.steps >= TUNING.learning.fewest_live_steps:
            lesson = self.lesson(subject, [*self.memory.blocks, *filter(None, [self.fresh])])
            self.adopt(subject, lesson, follows_on=True)
            if self.left_out is not None:
                self._learn_anew(subject, self.left_out > _MOST_LEFT_OUT * self.steps)
            self.left_out = None

    def recent(self, now: int, step: int) -> Recent | None:
        if self.levels is None or self.levels_at is None:
            return None
        earlier = self.levels if self.earlier_levels is None else self.earlier_levels
        return Recent(self.levels, np.maximum((now - self.levels_at) / step, 1), earlier)

    def block_of(self, measures: Measures, start: int, now: int, step: int) -> Block:
        """Return the block of a step that began at `start`, and had its last rows in the step at `now`."""
        levels, recent = measures.value[LEVELS], self.recent(now, step)
        jump = np.abs(levels - recent.levels) / np.sqrt(recent.steps_ago) if recent else levels * np.nan
        return Block.of(start, now + step, measures, jump)

    def follow(self, measures: Measures, now: int, unusual: Flags) -> None:
        """Note where the levels of the usual channels are."""
        levels: Floats = measures.value[LEVELS]
        known, before = (
            ~unusual & ~np.isnan(levels).all(axis=0),
            levels * np.nan if self.levels is None else self.levels,
        )
        self.earlier_levels = np.where(known, before, before if self.earlier_levels is None else self.earlier_levels)
        self.levels = np.where(known, levels, before)
        self.levels_at = np.where(known, now, 0 if self.levels_at is None else self.levels_at)

    def lesson(self, subject: Subject, blocks: Sequence[Block]) -> Lesson:
        """Return what these blocks teach, which are those of the steps that this feed has followed."""
        kept, faults = set_aside(blocks, subject.range_checks)
        if faults and faults[-1].start == blocks[-1].start:
            self._lose_track(np.isin(np.arange(kept[-1].low.shape[1]), list(faults[-1].reasons)))
        return Lesson(in_equal_runs(kept, TUNING.learning.blocks), faults, self.levels, self.levels_at)

    def adopt(self, subject: Subject, lesson: Lesson, follows_on: bool) -> None:
        """Add a lesson to what is usual. It ends any learning, and stands in for the steps seen during that."""
        if self.usual is None:
            self.memory.blocks, self.fresh = [], None
            self.levels, self.levels_at = (lesson.levels, lesson.levels_at) if follows_on else (None, None)
        self._remember(lesson.blocks)
        self.ready = [check.name for check in subject.range_checks]

    def inherited(self, renewed: Sequence[int]) -> "Ranges":
        """Return what a new lineage starts with. The `renewed` channels are accepted as its first step shows them."""
        heir = replace(self, waiting=None, odd=None, ready=[*self.ready], learning_since=dict(self.learning_since))
        heir.memory.blocks = [*self.memory.blocks]
        if renewed and self.usual:
            heir.accepting = np.zeros(self.usual.low.shape, bool) if self.accepting is None else self.accepting.copy()
            heir.accepting[:, renewed] |= ~rows_where("is_share")[:, np.newaxis]
        return heir

    def _usual(self, subject: Subject, feed: FeedId, whole: "Ranges | None") -> tuple[Usual | None, "Ranges | None"]:
        """Return the ranges to judge by, and whose they are. Without an owner they are a baseline's."""
        known = whole if self.usual is None and feed.kind == "tag" else self
        usual = known.usual if known else None
        if usual and known and known.moved and known is not self:
            usual = usual.with_moved(known.moved, is_own=True)
        if usual is None:
            baseline, known = None if feed.kind == "source" else subject.baseline(feed), None
            usual = Usual.at_any_hour(measured(subject, baseline).value) if baseline else None
        return usual.with_moved(self.moved, known is self) if usual and self.moved else usual, known

    @np.errstate(all="ignore")
    def _show(self, values: Values, cells: Flags, kept: Flags | None = None) -> None:
        """Note the ranges that accepting would give to these measures. Of the others, forget all but the `kept`."""
        limits, measures, earlier = values.limits, values.measures, self.shown
        if earlier and kept is not None:
            earlier = earlier.without(~kept) if kept.any() else None
        self.shown = earlier
        if limits is None or not cells.any():
            return
        scale = typical_width(measures.value) / typical_width(limits.low)
        scale, (low, high) = np.where(np.isfinite(scale) & (scale > 0), scale, 1), np.full((2, *cells.shape), np.nan)
        for check in values.subject.range_checks:
            low[check.rows], high[check.rows] = check.moved(measures, limits, scale if check.has_units else np.ones(1))
        is_kept = rows_where("is_share")[:, np.newaxis] & (values.excess == 0)  # so a stuck value still shows
        low, high = np.where(is_kept, limits.low, low), np.where(is_kept, limits.high, high)
        jump = (self.usual.jump if self.usual else np.nan) * scale + 0 * low[LEVELS]
        block = Block(
            values.start,
            self.used_at + values.subject.settings.step,
            0,
            1,
            measures.rows,
            low,
            high,
            measures.value,
            jump,
        )
        is_first = cells & np.isnan(earlier.mean if earlier else np.nan)
        self.half_shown = is_first & _has_healthy_rows(values, limits)
        self.shown = earlier.overlaid(block, cells) if earlier else block.without(~cells)

    def _move(self, subject: Subject, cells: Flags, replaced: Flags) -> None:
        """Let what these measures have shown stand in for their ranges. The `replaced` forget what they had learnt."""
        if self.shown is None:
            return
        cells = cells & ~np.isnan(self.shown.low)
        replaced, shown = cells & replaced, self.shown.without(~cells)
        if not cells.any():
            return
        self.moved = self.moved.without(replaced).joined(shown) if self.moved else shown
        self._learn_anew(subject, np.asarray(cells.any(axis=0)), TUNING.learning.moving_seconds)
        self.shown, self.fresh = self.shown.without(cells), self.fresh and self.fresh.without(replaced)
        self._lose_track(cells[ROW["mean"]])
        self.memory.blocks = [block.without(replaced) for block in self.memory.blocks]
        if self.usual:
            self.usual = Usual.of(self.memory.blocks)

    def _learn_anew(self, subject: Subject, channels: Flags, least_seconds: int = 0) -> None:
        if channels.any():
            span = max(subject.settings.learning, least_seconds) + TUNING.learning.settling_seconds
            self.moved_for = np.where(channels, span, 0.0 if self.moved_for is None else self.moved_for)

    def _count_down(self, now: int, learnt: Flags) -> None:
        """Drop the accepted ranges of the channels that have been learnt anew."""
        if self.moved_for is not None and self.levels_at is not None:
            passed = np.clip(now - self.levels_at, 0, _LONGEST_GAP) * (learnt & (self.levels_at > 0))
            left = np.maximum(self.moved_for - passed, 0)
            self.moved_for = left if left.any() else None
            self.moved = self.moved.without(left == 0) if self.moved and left.any() else None

    def _add(self, block: Block, learning_seconds: int) -> None:
        """Take a step for usual. It counts only from a later step on, in case it holds the start of a fault."""
        if self.fresh and self.usual is None:
            most = max(min(_CHANNELS_IN_ALL_LESSONS // block.low.shape[1], _MOST_LESSONS), TUNING.learning.blocks)
            if self.fresh.seconds * most >= learning_seconds:
                self.memory.add_lesson(self.fresh, most)
                self.fresh = None
        elif self.fresh and self.usual:
            is_large = self.fresh.steps >= self.usual.steps // TUNING.learning.blocks
            if is_large or self.fresh.seconds >= TUNING.learning.settling_seconds:
                self._remember([self.fresh])
                self.fresh = None
        self.fresh = extended(self.fresh, block)
        self.steps += 1

    def _train_new_checks(self, subject: Subject, now: int) -> None:
        """A check that is newer than the feed judges once the steps that count span a whole time of learning."""
        for name in (check.name for check in subject.range_checks if self.usual and check.name not in self.ready):
            since = self.learning_since.setdefault(name, now)
            if self.fresh and self.fresh.start - since >= subject.settings.learning:
                self.ready.append(name)
                del self.learning_since[name]

    def _lose_track(self, channels: Flags) -> None:
        """Forget where these channels were, so that their next step is no jump."""
        if self.levels is not None and self.levels_at is not None:
            self.levels, self.earlier_levels = np.where(channels, np.nan, self.levels), None
            self.levels_at = np.where(channels, 0, self.levels_at)

    def _remember(self, blocks: Sequence[Block]) -> None:
        self.memory.add(blocks)
        self.usual = Usual.of(self.memory.blocks)


def _together(earlier: Joined | None, later: Joined) -> Joined:
    return replace(earlier, profile=Profile.merged([earlier.profile, later.profile])) if earlier else later


def _has_healthy_rows(values: Values, limits: Limits) -> Flags:
    """Return the channels that have values within their usual ones, as when a fault begins within the step."""
    low, high = ROW["low_tail"], ROW["high_tail"]
    is_apart = (values.measures.value[low] > limits.high[high]) | (values.measures.value[high] < limits.low[low])
    return np.asarray(~is_apart & ~np.isnan(values.measures.mean))
