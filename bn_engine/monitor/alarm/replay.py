"""A table's rows in their own time, as steps: to learn from, and to judge as live traffic is judged.

A *history* is the table's groups by step, and again by step and key. Its labels are the names of the keys' layers.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bn_core.errors import InvalidInput
from bn_core.names import label_of
from bn_core.profile.groups import ANY, Groups
from bn_core.profile.profile import Profile
from bn_core.profile.quantiles import Quantiles
from bn_engine.monitor.alarm.admission import MOST_FEEDS
from bn_engine.monitor.alarm.timeline import Step, Timeline
from bn_engine.monitor.judging.check import Joined, Verdict
from bn_engine.monitor.judging.lineages import Fit
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP, Measures
from bn_engine.monitor.judging.numbers import utc
from bn_engine.monitor.judging.ranges import Lesson
from bn_engine.monitor.judging.subject import WHOLE, FeedId, Subject
from bn_engine.monitor.judging.track import Track
from bn_engine.monitor.judging.values import measured
from bn_engine.monitor.parts import Arrival
from bn_engine.tuning import TUNING

_FEWEST_BASELINE_ROWS = 7  # a week of a key that has one row a day
_LASTING_STEPS = 50  # a backtest accepts a change that lasts so long, or for the time of learning if that is shorter
_MOST_FOR_HABITS, _LATEST_FOR_HABITS = 400, 16  # steps. They are learnt within the fit's transaction
MOST_STEPS = 1_000_000  # from a history's first row to its last


class Lessons(NamedTuple):
    """What came of learning from a history."""

    steps: int  # of the whole feed that had rows
    by_feed: dict[FeedId, Lesson]
    too_short: list[FeedId]  # the keys that are left to learn from live traffic
    rows: dict[int, int]  # of the whole feed's latest steps, by their starts


def check_span(history: Groups, step: int) -> None:
    if len(history.labels) > MOST_FEEDS["key"]:
        raise InvalidInput("invalid_value", f"there are over {MOST_FEEDS['key']:,} keys, which is the limit of feeds")
    if (history.last - history.first) // step >= MOST_STEPS:
        raise InvalidInput(
            "invalid_value",
            f"{_extent(history)}, which is over {MOST_STEPS:,} steps; "
            "take a longer step, or remove the rows whose time is wrong",
        )


def groups_by_feed(history: Groups, until: float) -> dict[FeedId, list[int]]:
    """Return each feed's groups that start before `until`, the oldest first. The whole feed comes first."""
    by_key: dict[int, list[int]] = {ANY: []}
    for group in np.argsort(history.starts, kind="stable").tolist():
        if history.starts[group] < until:
            by_key.setdefault(int(history.keys[group]), []).append(group)
    return {
        WHOLE if key == ANY else FeedId("key", label_of(history.labels[key])): by_key[key] for key in sorted(by_key)
    }


def lessons_of(subject: Subject, history: Groups, until: float = np.inf) -> Lessons:
    """Return what each feed can learn from the steps that start before `until`."""
    groups, by_feed, too_short = groups_by_feed(history, until), {}, []
    for feed, own in groups.items():
        if lesson := _lesson(subject, history, own):
            by_feed[feed] = lesson
        elif feed == WHOLE:
            raise _too_short(history, own)
        else:
            too_short.append(feed)
    since = history.starts[groups[WHOLE][-1]] - _MOST_FOR_HABITS * subject.settings.step
    latest = [group for group in groups[WHOLE] if history.starts[group] > since]
    rows = dict(zip(history.starts[latest].tolist(), history.rows[latest].tolist(), strict=True))
    return Lessons(len(groups[WHOLE]), by_feed, too_short, rows)


def taught(subject: Subject, history: Groups, until: int, cut_short: Container[int] = ()) -> tuple[Timeline, Lessons]:
    """Return a timeline that has learnt from the steps before `until` as from live traffic, volume included.

    A key with too few steps to learn from gets its rows as a baseline, as a fit would give it.
    """
    lessons, by_feed = lessons_of(subject, history, until), groups_by_feed(history, until)
    short = (feed for feed in lessons.too_short if history.rows[by_feed[feed]].sum() >= _FEWEST_BASELINE_ROWS)
    baselines = {feed: Profile.merged([*map(history.profile, by_feed[feed])]) for feed in short}
    timeline = Timeline(replace(subject, baseline=baselines.get))
    for feed, groups in by_feed.items():
        if feed in lessons.by_feed:
            timeline.feed(feed).teach(lessons.by_feed[feed], Fit(follows_on=True))
            rows = zip(history.starts[groups].tolist(), history.rows[groups].tolist(), strict=True)
            timeline.feed(feed).teach_volume(dict(rows), until, cut_short)
    return timeline, lessons


def steps_of(history: Groups, step: int, since: int, cut_short: Container[int] = ()) -> Iterator[Step]:
    """Yield every step from `since` on, also the empty ones. The last and those `cut_short` count as incomplete."""
    by_start: defaultdict[int, list[int]] = defaultdict(list)
    for group, start in enumerate(history.starts.tolist()):
        by_start[start].append(group)
    last, labels = history.last, [*map(label_of, history.labels), None]
    for start in range(since, last + step, step):
        arrivals = [Arrival(history.profile(x), key=labels[history.keys[x]]) for x in by_start.get(start, ())]
        yield Step(start, arrivals, uptime=float(start < last and start not in cut_short))


def judge(timeline: Timeline, step: Step) -> dict[FeedId, Verdict]:
    """Judge a backtest's next step, and accept what someone would have accepted live by then."""
    settings, verdicts = timeline.subject.settings, timeline.advance(step)
    timeline.accept_lasting(min(settings.learning, _LASTING_STEPS * settings.step))
    return verdicts


def unjudged(timeline: Timeline) -> tuple[int, int]:
    """Count the rows that still wait for a step to fill, and the keys that have not learnt what is usual."""
    feeds = timeline.feeds.values()
    waiting = Counter[str]()
    for feed in feeds:
        for rows in filter(None, (ranges.waiting.rows for ranges in feed.lineages.by_lineage.values())):
            waiting[feed.id.kind] += rows.profile.rows
    return max(waiting.values(), default=0), sum(feed.id.kind == "key" and feed.status == "learning" for feed in feeds)


class MeasuredStep(NamedTuple):
    """One or several small steps of a feed, joined."""

    first: int
    last: int
    groups: list[int]
    measures: Measures


def measured_steps(subject: Subject, history: Groups, groups: Sequence[int]) -> Iterator[MeasuredStep]:
    """Yield the measures of one feed's steps."""
    waiting, rows = [], 0
    for group in groups:
        waiting.append(group)
        rows += history.rows[group]
        if rows >= FEWEST_ROWS_A_STEP:
            measures = measured(subject, Profile.merged([history.profile(x, of_columns=True) for x in waiting]))
            yield MeasuredStep(int(history.starts[waiting[0]]), int(history.starts[group]), waiting, measures)
            waiting, rows = [], 0


def _lesson(subject: Subject, history: Groups, groups: Sequence[int]) -> Lesson | None:
    """Return what one feed's steps teach, or None if they are too few."""
    track, blocks, steps, nothing_unusual = Track(), [], {}, np.zeros(len(subject.watched), bool)
    for first, last, joined, measures in measured_steps(subject, history, groups):
        steps[first] = joined
        blocks.append(track.block_of(measures, first, last, subject.settings.step))
        track.follow(measures, last, nothing_unusual)
    if len(blocks) < TUNING.learning.fewest_file_steps:
        return None
    lesson = Lesson.of(subject, blocks, track)
    if history.keys[groups[0]] != ANY:
        return lesson
    faulty = {fault.start for fault in lesson.faults}
    return lesson._replace(steps=_for_habits(history, [own for start, own in steps.items() if start not in faulty]))


def _for_habits(history: Groups, steps: Sequence[list[int]]) -> list[Joined]:
    """Return the latest steps, the largest ones, and a sample of the others."""
    lots = np.random.default_rng(0).random(len(steps))
    lots[-_LATEST_FOR_HABITS:] = 0
    lots[np.argsort([history.rows[own].sum() for own in steps])[-_LATEST_FOR_HABITS:]] = 0
    chosen = np.sort(np.argsort(lots, kind="stable")[:_MOST_FOR_HABITS]).tolist()
    profiles = {int(history.starts[steps[x][0]]): Profile.merged([*map(history.profile, steps[x])]) for x in chosen}
    return [Joined(start, profile.without(Quantiles)) for start, profile in profiles.items()]


def _extent(history: Groups) -> str:
    first, last = (utc(time)[:10] for time in (history.first, history.last))
    return f"the rows run from {first} to {last}"


def _too_short(history: Groups, groups: Sequence[int]) -> InvalidInput:
    return InvalidInput(
        "history_too_short",
        f"learning what is usual takes {TUNING.learning.fewest_file_steps} steps of {FEWEST_ROWS_A_STEP} rows or more, "
        f"and the history has {history.rows[list(groups)].sum():,} rows in {len(groups):,} steps; "
        f"take a longer history, or a shorter step if its rows allow that. In all, {_extent(history)}",
    )
