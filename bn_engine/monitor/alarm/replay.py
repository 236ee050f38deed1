"""A table's rows in their own time, as steps: to learn from, and to judge as live traffic is judged."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Array
from bn_engine.errors import InvalidInput
from bn_engine.monitor.alarm.knowledge import Knowledge, Lesson
from bn_engine.monitor.alarm.measures import Measures, measure
from bn_engine.monitor.alarm.subject import WHOLE, FeedId, Subject
from bn_engine.monitor.alarm.timeline import MOST_FEEDS, Step, Timeline
from bn_engine.monitor.record.grouped_rows import Groups
from bn_engine.monitor.sketch import Part, Sketch
from bn_engine.tuning import TUNING

NO_KEY = -1
MOST_STEPS = 1_000_000  # from a history's first row to its last
_MOST_CELLS = 1 << 22  # steps × keys × channels


class History(NamedTuple):
    """The rows of a table, grouped by step, and again by step and key."""

    starts: Array  # [G], of each group's step
    keys: Array  # [G], each group's place in `labels`, or NO_KEY for all the rows of its step
    labels: Sequence[str]
    groups: Groups

    @property
    def first(self) -> int:
        return int(self.starts.min())

    @property
    def last(self) -> int:
        return int(self.starts.max())

    def groups_by_key(self, until: float) -> dict[int, list[int]]:
        """Return each key's groups that start before `until`, the oldest first."""
        by_key: dict[int, list[int]] = {}
        for group in np.argsort(self.starts, kind="stable").tolist():
            if self.starts[group] < until:
                by_key.setdefault(int(self.keys[group]), []).append(group)
        return by_key

    def sketch(self, group: int) -> Sketch:
        return Sketch.of(self.groups.profile(group))

    def feed_of(self, key: int) -> FeedId:
        return WHOLE if key == NO_KEY else FeedId("key", self.labels[key])


class Lessons(NamedTuple):
    """What came of learning from a history."""

    steps: int  # of the whole feed that had rows
    by_feed: dict[FeedId, Lesson]
    too_short: list[FeedId]  # the keys that are left to learn from live traffic


def check_size(groups: int, keys: int, channels: int) -> None:
    if keys > MOST_FEEDS["key"]:
        raise InvalidInput("invalid_value", f"there are over {MOST_FEEDS['key']:,} keys, which is the limit of feeds")
    if groups * channels > _MOST_CELLS:
        raise InvalidInput(
            "invalid_value",
            f"steps × keys × columns is over {_MOST_CELLS:,}, which is the limit of a history; "
            "take a longer step, fewer columns or a shorter time",
        )


def check_span(history: History, step: int) -> None:
    if (history.last - history.first) // step >= MOST_STEPS:
        raise InvalidInput(
            "invalid_value",
            f"{_extent(history)}, which is over {MOST_STEPS:,} steps; "
            "take a longer step, or remove the rows whose time is wrong",
        )


def lessons_of(subject: Subject, history: History, until: float = np.inf) -> Lessons:
    """Return what each feed can learn from the steps that start before `until`."""
    by_key = history.groups_by_key(until)
    by_feed, too_short = {}, []
    by_key.setdefault(NO_KEY, [])
    for key, groups in sorted(by_key.items()):
        lesson = _lesson(subject, history, groups)
        if lesson:
            by_feed[history.feed_of(key)] = lesson
        elif key == NO_KEY:
            raise _too_short(history, groups)
        else:
            too_short.append(history.feed_of(key))
    return Lessons(len(by_key[NO_KEY]), by_feed, too_short)


def taught(subject: Subject, history: History, until: int, cut_short: Container[int] = ()) -> tuple[Timeline, Lessons]:
    """Return a timeline that has learnt from the steps before `until` as from live traffic, volume included."""
    timeline, lessons = Timeline(subject), lessons_of(subject, history, until)
    for key, groups in history.groups_by_key(until).items():
        feed = history.feed_of(key)
        if feed in lessons.by_feed:
            timeline.teach(feed, lessons.by_feed[feed], follows_on=True)
            rows = zip(history.starts[groups].tolist(), history.groups.rows[groups].tolist(), strict=True)
            timeline.teach_volume(feed, dict(rows), until, cut_short)
    return timeline, lessons


def steps_of(history: History, step: int, since: int, cut_short: Container[int] = ()) -> Iterator[Step]:
    """Yield every step from `since` on, also the empty ones. The last and those `cut_short` count as incomplete."""
    by_start: defaultdict[int, list[int]] = defaultdict(list)
    for group, start in enumerate(history.starts.tolist()):
        by_start[start].append(group)
    last = history.last
    for start in range(since, last + step, step):
        keys = ((group, int(history.keys[group])) for group in by_start.get(start, ()))
        parts = [Part(history.sketch(group), key=None if key == NO_KEY else history.labels[key]) for group, key in keys]
        yield Step(start, parts, complete=start < last and start not in cut_short)


def measured_steps(history: History, groups: Sequence[int]) -> Iterator[tuple[int, int, Measures]]:
    """Yield the measures of one feed's steps, each after the starts of the first and the last that were joined."""
    for joined in _joined(history, groups):
        measures = measure(Sketch.merged([history.sketch(group) for group in joined]))
        yield int(history.starts[joined[0]]), int(history.starts[joined[-1]]), measures


def _joined(history: History, groups: Sequence[int]) -> Iterator[list[int]]:
    """Join small steps until they have enough rows, as live ones are."""
    waiting, rows = [], 0
    for group in groups:
        waiting.append(group)
        rows += history.groups.rows[group]
        if rows >= TUNING.measuring.fewest_rows:
            yield waiting
            waiting, rows = [], 0


def _lesson(subject: Subject, history: History, groups: Sequence[int]) -> Lesson | None:
    """Return what one feed's steps teach, or None if they are too few."""
    knowledge, blocks = Knowledge(), []
    nothing_unusual = np.zeros(len(subject.watched), bool)
    for first, last, measures in measured_steps(history, groups):
        blocks.append(knowledge.block_of(measures, first, last, subject.settings.step))
        knowledge.follow(measures, last, nothing_unusual)
    return knowledge.lesson(blocks) if len(blocks) >= TUNING.learning.fewest_file_steps else None


def _extent(history: History) -> str:
    first, last = (f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d}" for time in (history.first, history.last))
    return f"the rows run from {first} to {last}"


def _too_short(history: History, groups: Sequence[int]) -> InvalidInput:
    rows = int(history.groups.rows[list(groups)].sum())
    return InvalidInput(
        "history_too_short",
        f"learning what is usual takes {TUNING.learning.fewest_file_steps} steps of "
        f"{TUNING.measuring.fewest_rows} rows or more, and the history has {rows:,} rows in {len(groups):,} steps; "
        f"take a longer history, or a shorter step if its rows allow that. In all, {_extent(history)}",
    )
