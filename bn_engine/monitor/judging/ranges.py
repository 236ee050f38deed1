"""What a feed has learnt of its values under one lineage, and how it goes on learning."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bn_core.arrays import Flags
from bn_engine.monitor.judging.blocks import Block, Memory, extended, in_equal_runs
from bn_engine.monitor.judging.changes import Changes, Expectation, span_of
from bn_engine.monitor.judging.check import Fault, Joined, Observation
from bn_engine.monitor.judging.limits import Limits, Margins
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP, ROW, in_plain_units, rows_where
from bn_engine.monitor.judging.own_faults import OwnFault, set_aside
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.judging.track import Track
from bn_engine.monitor.judging.usual import Usual
from bn_engine.monitor.judging.values import Values, measured
from bn_engine.monitor.judging.waiting import Waiting
from bn_engine.monitor.packing import Packed
from bn_engine.tuning import TUNING

_MOST_LESSONS = 64  # blocks while learning
_CHANNELS_IN_ALL_LESSONS = 1 << 16  # a wide layer has fewer lessons, down to the blocks that any feed keeps
_RESEMBLANCE = 0.5  # a step resembles an accepted one if it misses that by less than this share of the change
_TAUGHT_WITHIN = 0.25  # likewise for a history and a fault. In doubt, the next steps decide
_MOST_LEFT_OUT = 0.25  # a channel that missed more of the first learning has not seen its cycle, and goes on learning


class Lesson(NamedTuple):
    """What a history teaches."""

    blocks: list[Block]
    faults: list[OwnFault]  # that were set aside
    track: Track  # where it left off
    steps: Sequence[Joined] = ()  # for the checks that have habits, which only a whole feed is taught

    @classmethod
    def of(cls, subject: Subject, blocks: Sequence[Block], track: Track) -> "Lesson":
        """Return what these blocks teach, which are those of the steps that the track has followed."""
        kept, faults = set_aside(blocks, subject.range_checks)
        track = Track(track.levels, track.at)
        if faults and faults[-1].start == blocks[-1].start:
            track.lose(np.isin(np.arange(kept[-1].low.shape[1]), list(faults[-1].reasons)))
        return cls(in_equal_runs(kept, TUNING.learning.blocks), faults, track)

    def shows(self, subject: Subject, fault: Fault) -> bool:
        """Say whether the history's typical step resembles a fault."""
        place = None if fault.channel is None else subject.place_among_watched(fault.channel)
        if place is None or fault.measure not in ROW:
            return False
        typical = in_plain_units(Usual.of(self.blocks).typical)[ROW[fault.measure], place]
        return bool(abs(fault.seen - typical) < _TAUGHT_WITHIN * abs(fault.seen - fault.typical))


@dataclass
class Ranges:
    """What every step needs. The blocks behind it are in its `memory`."""

    usual: Usual | None = None  # None while the feed is learning
    steps: int = 0  # that it has learnt from
    observed_before: int = 0  # the seconds for which the feed had been observed when this began to learn
    left_out: Packed | None = None  # the steps that each channel could not learn from meanwhile
    used_at: int = 0  # the last step in which the lineage served
    taught_at: int = 0  # the feed's last step before its fit
    ready: list[str] = field(default_factory=list)  # the checks that have learnt for long enough,
    learning_since: dict[str, int] = field(default_factory=dict)  # and when each of the others joined a learnt feed
    fresh: Block | None = None  # the latest steps, which do not count yet
    last_mean: Packed | None = None  # of a step without points
    track: Track = field(default_factory=Track)
    waiting: Waiting = field(default_factory=Waiting)
    changes: Changes = field(default_factory=Changes)

    def __post_init__(self) -> None:
        self.memory = Memory()

    @property
    def unknown(self) -> Flags:
        """The channels that it has no ranges to judge by, or one flag for all."""
        unwatched = self.changes.unwatched
        return np.array([self.usual is None]) if self.usual is None or unwatched is None else unwatched

    def take(self, subject: Subject, feed: FeedId, rows: Joined, whole: "Ranges | None") -> Joined | None:
        """Take in a step's rows, and return those that are to be judged now, if any."""
        self.used_at = rows.start
        usual = self._usual(subject, feed, whole)[0] if rows.profile.rows < FEWEST_ROWS_A_STEP else None
        expected = self.changes.expected
        return self.waiting.take(subject, rows, usual, expected.cells[ROW["mean"]] if expected else False)

    def judge(self, step: Observation, rows: Joined, whole: "Ranges | None") -> Values:
        values = self.values(step.subject, step.feed, rows, step.start, whole)
        if (cells := self.changes.arrived(values)) is not None:
            self.changes.propose(values, cells, self.usual, step.end)
            self._relearn(step.subject, cells, cells & values.unusual)
            values.excess[cells] = 0
        return values

    @np.errstate(all="ignore")
    def values(self, subject: Subject, feed: FeedId, rows: Joined, now: int | None, whole: "Ranges | None") -> Values:
        """Hold some rows against this feed's limits, and change nothing. With no `now`, they may be from any time."""
        measures = measured(subject, rows.profile, None if now is None else self.last_mean)
        usual, owner = self._usual(subject, feed, whole)
        if usual is None:
            return Values(subject, rows, measures, None)
        limits = Limits.around(usual.low, usual.high, usual.typical)
        if owner is None:
            for check in subject.range_checks:
                check.set_limits_at_any_hour(limits, measures)
            return Values(subject, rows, measures, limits, np.ones(1, bool) if feed.kind == "source" else None)
        margins = Margins(usual, measures, None if now is None else owner.track.recent(now, subject.settings.step))
        for check in (check for check in subject.range_checks if check.name in owner.ready):
            check.set_limits(limits, margins)
        if self.changes.expected:
            limits = self.changes.expected.enforce(limits, measures.value)
        if (unwatched := owner.changes.unwatched) is None:
            return Values(subject, rows, measures, limits)
        limits.floor[:, unwatched] = limits.ceiling[:, unwatched] = np.nan
        return Values(subject, rows, measures, limits, subject.columns_of(unwatched))

    def learn(self, step: Observation, values: Values, troubled: Flags) -> None:
        """Learn from a step, but not from its channels with any `troubled` measure [measures, C]."""
        settings, left_out = step.subject.settings, troubled.any(axis=0) | values.unusual | values.excused
        self.changes.keep_candidate(troubled)
        if values.unusual.any():
            self.changes.propose(values, values.unusual_cells(), self.usual, step.end)
            if self.fresh and self.usual:  # those steps may hold the fault's start
                self.fresh = self.fresh.without(values.unusual)
        if self.usual is None and left_out.any():
            self.left_out = left_out + (0.0 if self.left_out is None else self.left_out)
        if not left_out.all():
            block = self.track.block_of(values.measures, values.start, step.start, settings.step)
            self._add(block.without(left_out) if left_out.any() else block, settings.learning)
            self._train_new_checks(step.subject, step.start)
            self.changes.count_down(step.start, ~left_out, self.track.at)
        self.track.follow(values.measures, step.start, values.unusual | values.excused)
        self.last_mean = None if values.profile.quantiles else values.measures.profile.moments.mean

    def accept(self, subject: Subject, cells: Flags, since: int | None) -> None:
        """Learn these measures anew. With `since`, also in the channels that have not been judged since then."""
        changes, candidate = self.changes, self.changes.candidate
        last_usual = np.zeros(1) if self.track.at is None else self.track.at
        is_seen = cells & ~np.isnan(candidate.mean if candidate else np.nan)
        is_unseen = cells & ~is_seen.any(axis=0)
        if (is_unseen & self.unknown).any():
            self._start_over(subject, is_unseen & self.unknown)
        if since is not None:
            unjudged = is_unseen & ~self.unknown & (last_usual < since)
            unjudged[ROW["commonest_share"]] = False  # or it would accept a value that gets stuck meanwhile
            changes.expect(Expectation(unjudged, np.full((2, cells.shape[1]), np.nan)))
        if candidate is None:
            return
        is_half = cells & (False if changes.is_half_seen is None else changes.is_half_seen)
        change = np.abs(candidate.mean - (self.usual.typical if self.usual else 0))[ROW["middle"]]
        changes.expect(Expectation(is_half, span_of(candidate) + np.outer([-1, 1], _RESEMBLANCE * change)))
        if self.usual:
            former = Expectation.of_levels(
                is_seen[ROW["mean"]] & ~np.isnan(self.usual.low[ROW["middle"]]), span_of(self.usual)
            )
            changes.former, changes.may_return = former.updated(changes.former) if changes.former else former, False
        # A channel that has been usual again keeps its old ranges too, since its fault may have been mended.
        self._relearn(subject, is_seen & ~is_half, cells & (last_usual < candidate.end - subject.settings.step))

    def finish_learning(self, subject: Subject, observed: int) -> None:
        """Work out what is usual, once the feed has been observed for long enough under this lineage."""
        is_long = observed - self.observed_before + subject.settings.step >= subject.settings.learning
        if self.usual is None and is_long and self.steps >= TUNING.learning.fewest_live_steps:
            blocks = [*self.memory.blocks, *filter(None, [self.fresh])]
            self.adopt(subject, Lesson.of(subject, blocks, self.track), follows_on=True)
            if self.left_out is not None:
                self.changes.learn_anew(self.left_out > _MOST_LEFT_OUT * self.steps, subject.settings.learning)
            self.left_out = None

    def adopt(self, subject: Subject, lesson: Lesson, follows_on: bool) -> None:
        """Add a lesson to what is usual. It ends any learning, and stands in for the steps seen during that."""
        if self.usual is None:
            self.memory.blocks, self.fresh = [], None
            self.track = copy(lesson.track) if follows_on else Track()
        self._remember(lesson.blocks)
        self.ready = [check.name for check in subject.range_checks]

    def inherited(self) -> "Ranges":
        """Return what a later lineage starts with."""
        parts = {name: copy(getattr(self, name)) for name in ("ready", "learning_since", "track", "changes")}
        heir = replace(self, waiting=Waiting(), **parts)
        heir.memory.blocks = [*self.memory.blocks]
        return heir

    def _usual(self, subject: Subject, feed: FeedId, whole: "Ranges | None") -> tuple[Usual | None, "Ranges | None"]:
        """Return the ranges to judge by, and whose they are. Without an owner they are a baseline's."""
        owner = whole if self.usual is None and feed.kind == "tag" else self
        usual = owner.usual if owner else None
        if usual and owner and owner.changes.stand_in and owner is not self:
            usual = usual.with_stand_in(owner.changes.stand_in, is_own=True)
        if usual is None:
            usual, owner = _before_learning(subject, feed), None
        if usual and self.changes.stand_in:
            usual = usual.with_stand_in(self.changes.stand_in, owner is self)
        return usual, owner

    def _relearn(self, subject: Subject, cells: Flags, replaced: Flags) -> None:
        """Let the candidate stand in for these cells. Those that are `replaced` forget what they had learnt."""
        cells = self.changes.adopt(cells, replaced)
        if cells.any():
            seconds = max(subject.settings.learning, TUNING.learning.moving_seconds)
            self.changes.learn_anew(np.asarray(cells.any(axis=0)), seconds)
            self.track.lose(cells[ROW["mean"]])
            self._forget(cells & replaced)

    def _start_over(self, subject: Subject, cells: Flags) -> None:
        """Begin to learn these cells again, which are not judged yet and may have changed unseen."""
        self._forget(cells)
        if self.usual:
            self.changes.learn_anew(np.asarray(cells.any(axis=0)), subject.settings.learning)
        else:
            self.left_out = np.where(cells.any(axis=0), self.steps, 0.0 if self.left_out is None else self.left_out)

    def _forget(self, cells: Flags) -> None:
        self.fresh = self.fresh and self.fresh.without(cells)
        self.memory.blocks = [block.without(cells) for block in self.memory.blocks]
        self.usual = self.usual and Usual.of(self.memory.blocks)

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

    def _remember(self, blocks: Sequence[Block]) -> None:
        self.memory.add(blocks)
        self.usual = Usual.of(self.memory.blocks)


def _before_learning(subject: Subject, feed: FeedId) -> Usual | None:
    """A table's source may differ from the baseline in any way. A model's inputs are never frozen, blank or NaN."""
    baseline = subject.baseline(feed) if feed.kind != "source" or subject.has_sound_inputs else None
    if baseline:
        return Usual.at_any_hour(measured(subject, baseline).value)
    if not subject.has_sound_inputs:
        return None
    return Usual.at_any_hour(np.where(rows_where("is_share"), 0, np.nan)[:, np.newaxis] + 0 * subject.watched)
