"""The check of a feed's values. It learns the range of every measure, and each `RangeCheck` sets limits from those."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.profile.profile import Profile
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.monitor.judging.blocks import Block, Memory, extended, in_equal_runs
from bn_engine.monitor.judging.check import Check, Fault, Observation, Troubles
from bn_engine.monitor.judging.limits import Limits, Margins, Recent
from bn_engine.monitor.judging.measures import LEVELS, ROW, ByLevel, ByMeasure, Measures
from bn_engine.monitor.judging.own_faults import OwnFault, set_aside
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.judging.usual import Usual
from bn_engine.monitor.judging.values import Values, measured, rows_of
from bn_engine.monitor.packing import Packed
from bn_engine.tuning import TUNING

_MOST_LESSONS = 64  # blocks while learning
_CHANNELS_IN_ALL_LESSONS = 1 << 16  # a wide layer has fewer lessons, down to the blocks that any feed keeps


class Lesson(NamedTuple):
    """What a history teaches."""

    blocks: list[Block]
    faults: list[OwnFault]  # that were set aside
    levels: Floats | None  # where it left off, as `Ranges` has them
    levels_at: Floats | None


@dataclass
class Move:
    """Channels whose change was accepted. If they do not come back, their old level is forgotten."""

    former: Packed  # the range that each one's mean had, [2, C]; NaN for the other channels
    since: Block | None = None  # the steps that have been learnt since


@dataclass
class Ranges(Check):
    """What every step needs of what the feed has learnt. The blocks behind that are in its `memory`."""

    name: ClassVar = "ranges"

    usual: Usual | None = None  # None while the feed is learning
    steps: int = 0  # that it has learnt from
    ready: list[str] = field(default_factory=list)  # the checks that have learnt for long enough,
    learning_since: dict[str, int] = field(default_factory=dict)  # and when each of the others joined a learnt feed
    fresh: Block | None = None  # the latest steps, which do not count yet
    accepted: Block | None = None  # while it is learning
    move: Move | None = None
    levels: ByLevel | None = None  # where each channel last was while it was usual,
    levels_at: Packed | None = None  # and when
    last_mean: Packed | None = None  # of a step without points
    shown: Block | None = None  # the unusual steps since the last one that was learnt
    half_accepted: ByMeasure | None = None  # the measures that were accepted after one step, which may be half broken

    def __post_init__(self) -> None:
        self.memory = Memory()

    def judge(self, step: Observation) -> Values | None:
        if step.due is None:
            return None
        values = self.values(
            step.subject, step.feed, step.due.start, step.start, step.due.profile, step.kin[0][self.name]
        )
        if self.half_accepted is not None:  # the step after a fault's first is the one that shows its whole size
            shown, self.half_accepted = self.half_accepted & values.unusual, None
            if shown.any():
                self._accept(
                    self.block_of(values.measures, values.start, step.start, step.subject.settings.step), shown
                )
                values.excess[shown] = 0
        return values

    @np.errstate(all="ignore")
    def values(
        self, subject: Subject, feed: FeedId, start: int, now: int | None, profile: Profile, whole: "Ranges"
    ) -> Values:
        """Hold some rows against this feed's limits, and change nothing. With no `now`, they may be from any time."""
        measures, limits = measured(subject, profile, None if now is None else self.last_mean), None
        known = whole if self.usual is None and feed.kind == "tag" else self
        if known.usual:
            limits = Limits.around(known.usual.low, known.usual.high, known.usual.typical)
            margins = Margins(known.usual, measures, None if now is None else known.recent(now, subject.settings.step))
            for check in subject.range_checks:
                if check.name in known.ready:
                    check.set_limits(limits, margins)
        elif feed.kind != "source" and (baseline := subject.baseline(feed)):
            normal = measured(subject, baseline).value
            limits = Limits.around(normal, normal, normal)
            for check in subject.range_checks:
                check.set_limits_at_any_hour(limits, measures)
        return Values(
            subject, start, profile, measures, limits.including(self.accepted) if limits and self.accepted else limits
        )

    def learn(self, step: Observation, finding: Values | None, is_usual: bool) -> None:
        if finding is None or step.due is None:
            return
        settings, unusual = step.subject.settings, finding.unusual
        block = self.block_of(finding.measures, finding.start, step.start, settings.step)
        if is_usual:
            self.shown = None
            if step.due.complete:
                self._take(block.without(unusual) if unusual.any() else block, settings.learning)  # those are muted
                self._train_new_checks(step.subject, step.start)
        elif unusual.any():
            self.shown = extended(self.shown, block)
            if self.fresh and self.usual:  # those steps may hold the fault's start
                self.fresh = self.fresh.without(unusual)
        self.follow(finding.measures, step.start, unusual)
        self.last_mean = None if finding.profile.quantiles else finding.measures.profile.moments.mean

    def accept(self, subject: Subject, troubles: Troubles) -> None:
        accepted = rows_of(subject, troubles)
        if self.shown and accepted.any():
            self._accept(self.shown, accepted)
            self.half_accepted = accepted if self.shown.steps == 1 else None
            self.shown = None

    def has_seen_enough(self, settings: AlarmSettings) -> bool:
        return self.steps >= TUNING.learning.fewest_live_steps

    def finish_learning(self, subject: Subject) -> None:
        if self.usual is None:
            self.adopt(
                subject, self.lesson(subject, [*self.memory.blocks, *filter(None, [self.fresh])]), follows_on=True
            )

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        row = ROW[fault.measure]
        check = next(check for check in subject.range_checks if check.rows.start <= row < check.rows.stop)
        return check.sentence(subject, subject.title(fault.channel or 0), fault)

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
        self._remember([*lesson.blocks, *filter(None, [self.accepted])])
        self.accepted, self.ready = None, [check.name for check in subject.range_checks]

    def _take(self, block: Block, learning_seconds: int) -> None:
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
        if self.move:
            self.move.since = extended(self.move.since, block)
            if self.move.since.seconds >= max(learning_seconds, TUNING.learning.moving_seconds):
                self._settle(self.move.former, self.move.since)

    def _train_new_checks(self, subject: Subject, now: int) -> None:
        """A check that is newer than the feed judges once the steps that count span a whole time of learning."""
        for name in (check.name for check in subject.range_checks if self.usual and check.name not in self.ready):
            since = self.learning_since.setdefault(name, now)
            if self.fresh and self.fresh.start - since >= subject.settings.learning:
                self.ready.append(name)
                del self.learning_since[name]

    def _accept(self, shown: Block, measures: Flags) -> None:
        """Make what these measures [measures, C] showed usual, at once."""
        block, channels = replace(shown.without(~measures), accepted=True), measures[ROW["mean"]]
        self._lose_track(channels)
        if self.usual is None:
            self.accepted = extended(self.accepted, block)
        else:
            former = np.where(channels, [self.usual.low[ROW["mean"]], self.usual.high[ROW["mean"]]], np.nan)
            earlier = self.move.former if self.move else former
            self.move = Move(np.where(np.isnan(earlier), former, earlier))
            self._remember([block])

    def _lose_track(self, channels: Flags) -> None:
        """Forget where these channels were, so that their next step is no jump."""
        if self.levels is not None:
            self.levels = np.where(channels, np.nan, self.levels)

    def _settle(self, former: Floats, since: Block) -> None:
        """A range that spanned the old level and the new would hide every fault between the two."""
        has_moved = (since.low[ROW["mean"]] > former[1]) | (since.high[ROW["mean"]] < former[0])
        self.move = None
        if has_moved.any():
            self.memory.blocks = [block.without(has_moved) for block in self.memory.blocks]
            self._remember([since.without(~has_moved)])

    def _remember(self, blocks: Sequence[Block]) -> None:
        self.memory.add(blocks)
        self.usual = Usual.of(self.memory.blocks)
