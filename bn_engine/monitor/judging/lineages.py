"""The check of a feed's values. Rows are held to what is usual under the lineage of the version that serves them.

A *lineage* begins with each fit that teaches the alarm. Later versions inherit it, and a rollback restores it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import permutations
from typing import ClassVar, NamedTuple

import numpy as np

from bn_core.arrays import Floats
from bn_core.steps import HOUR
from bn_engine.monitor.judging.blocks import Block, Memory, in_equal_runs
from bn_engine.monitor.judging.changes import Expectation, span_of
from bn_engine.monitor.judging.check import Acceptance, Check, Fault, Joined, Observation, TroubleFlags, Verdict
from bn_engine.monitor.judging.measures import ROW
from bn_engine.monitor.judging.ranges import Lesson, Ranges
from bn_engine.monitor.judging.subject import WHOLE, FeedId, Subject
from bn_engine.monitor.judging.usual import Usual
from bn_engine.monitor.judging.values import Values, cells_of
from bn_engine.monitor.packing import Packed
from bn_engine.tuning import TUNING

_MOST_SHELVED = 8  # lineages. Those that have neither served nor been taught for longest are forgotten
_MOST_SHELVED_OF_A_KEY = 3  # a table can have ten thousand keys
_MOST_ORIGINS = 16  # a subfeed that has sent nothing under any of so many fits learns anew


@dataclass
class Recollection:
    """The part of a lineage's learning that is stored apart, because most steps do not need it."""

    lineage: int
    blocks: list[Block]
    ranges: Ranges | None = None  # while the lineage does not serve


class Fit(NamedTuple):
    """Where a lesson belongs."""

    lineage: int = 0
    parent: int = 0
    adds: bool = False  # to what was usual under the parent
    follows_on: bool = False  # the next step follows the lesson's last


@dataclass
class Origin:
    """How a fit began a lineage."""

    parent: int
    span: Packed  # [2, C], the least and greatest that it taught of each channel that it changed, and else NaN


@dataclass
class Lineages(Check):
    name: ClassVar = "ranges"

    by_lineage: dict[int, Ranges] = field(default_factory=dict)  # those that have served lately
    origins: dict[int, Origin] = field(default_factory=dict)  # by lineage. Only the whole feed has them

    def __post_init__(self) -> None:
        self._read: Callable[[], list[Recollection]] = list

    def read_memory_from(self, read: Callable[[], list[Recollection]]) -> None:
        self._read = read
        for lineage, ranges in self.by_lineage.items():
            ranges.memory = Memory(partial(self._blocks, lineage))

    def changed_memory(self) -> list[Recollection]:
        """Return all the recollections, if any may have changed."""
        if "_shelf" not in vars(self) and not any(ranges.memory.is_read for ranges in self.by_lineage.values()):
            return []
        serving = [Recollection(lineage, ranges.memory.blocks) for lineage, ranges in self.by_lineage.items()]
        return serving + [each for each in self._shelf if each.ranges]

    @property
    def latest(self) -> Ranges:
        """The ranges of the lineage that has served last."""
        return max(self.by_lineage.values(), key=lambda ranges: ranges.used_at, default=None) or Ranges()

    def of(self, lineage: int, origins: Mapping[int, Origin] | None = None, observed: int = 0) -> Ranges:
        """Return a lineage's ranges. If no fit has taught them to this feed, they come from the nearest ancestor's.

        Each channel that the fits since then have changed is expected within the span that they taught.
        """
        origins, ancestor, spans = self.origins if origins is None else origins, lineage, []
        while (found := self._known(ancestor)) is None and ancestor in origins:
            spans.append(origins[ancestor].span)
            ancestor = origins[ancestor].parent
        if found and ancestor != lineage and (found.usual or np.isnan(spans).all()):
            found.changes.may_return = True
            found = found.inherited()
            for span in reversed(spans):
                found.changes.expect(Expectation.of_levels(~np.isnan(span[0]), span))
        elif found is None or ancestor != lineage:
            found = Ranges(observed_before=observed)
            found.memory.blocks = []
        return self.by_lineage.setdefault(lineage, found)

    def teach(self, subject: Subject, lesson: Lesson, fit: Fit, feed: FeedId) -> None:
        now, before = self.latest.used_at, self._known(fit.parent)
        ranges = before.inherited() if before and before.usual and fit.adds else Ranges()
        ranges.adopt(subject, lesson, fit.follows_on)
        ranges.changes.former, ranges.changes.may_return = None, False
        self.by_lineage[fit.lineage], ranges.taught_at, ranges.used_at = ranges, now, 0
        if before:
            before.changes.may_return = True
        if feed == WHOLE and fit.lineage != fit.parent:
            origin = Origin(fit.parent, _changed_span(Usual.of(lesson.blocks), before.usual if before else None))
            self.origins = dict([*self.origins.items(), (fit.lineage, origin)][-_MOST_ORIGINS:])
        for lineage in [x for x, other in self.by_lineage.items() if other is not ranges and not other.used_at]:
            self._shelve(lineage, feed)

    def take(self, step: Observation) -> None:
        for lineage, profile in step.arrived.items():
            own = self.of(lineage, step.whole[self.name].origins, step.checks["volume"].observed)
            if profile.rows:  # a sender's sample may have left all its rows out
                due = own.take(step.subject, step.feed, Joined(step.start, profile, lineage), _of_whole(step, lineage))
                step.due += filter(None, [due])

    def judge(self, step: Observation) -> Iterator[Values]:
        for rows in step.due:
            yield self.by_lineage[rows.lineage].judge(step, rows, _of_whole(step, rows.lineage))

    def probe(self, step: Observation, rows: Joined) -> Values:
        """Return the finding on these rows alone, however few, and change nothing."""
        return self.by_lineage[rows.lineage].values(
            step.subject, step.feed, rows, step.start, _of_whole(step, rows.lineage)
        )

    def learn(self, step: Observation, verdict: Verdict, troubled: TroubleFlags) -> None:
        for values in verdict.findings:
            if isinstance(values, Values):
                ranges = self.by_lineage[values.lineage]
                suspect = cells_of(step.subject, step.around) & ranges.unknown  # it cannot tell whether it shares those
                ranges.learn(step, values, cells_of(step.subject, troubled) | suspect)
        for lineage, ranges in list(self.by_lineage.items()):
            ranges.finish_learning(step.subject, step.checks["volume"].observed)
            if step.arrived and step.start - ranges.used_at > max(HOUR, step.subject.settings.step):
                self._shelve(lineage, step.feed)

    def accept(self, subject: Subject, acceptance: Acceptance) -> None:
        cells = cells_of(subject, acceptance.troubles)
        for lineage, ranges in self.by_lineage.items():
            if cells.any() and lineage in acceptance.lineages:
                ranges.accept(subject, cells, acceptance.since if acceptance.is_of_whole else None)

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        row = ROW[fault.measure]
        check = next(check for check in subject.range_checks if check.rows.start <= row < check.rows.stop)
        return check.sentence(subject, subject.title(fault.channel or 0), fault)

    @cached_property
    def _shelf(self) -> list[Recollection]:
        return self._read()

    def _blocks(self, lineage: int) -> list[Block]:
        return [block for each in self._shelf if each.lineage == lineage for block in each.blocks]

    def _shelve(self, lineage: int, feed: FeedId) -> None:
        """Keep a lineage that does not serve out of the record that each step writes, and in fewer blocks."""
        ranges = self.by_lineage.pop(lineage)
        ranges.waiting.release()  # or they would be judged with the rows of a much later time
        if ranges.usual and not any(block.accepted for block in ranges.memory.blocks):
            ranges.memory.blocks = in_equal_runs(ranges.memory.blocks, TUNING.learning.eras)
        others = [each for each in self._shelf if each.lineage != lineage]
        idle = sorted((each for each in others if each.ranges), key=_last_wanted)
        most = _MOST_SHELVED_OF_A_KEY if feed.kind == "key" else _MOST_SHELVED
        kept = [each for each in others if each.lineage in self.by_lineage] + idle[1 - most :]
        self._shelf[:] = [*kept, Recollection(lineage, ranges.memory.blocks, ranges)]

    def _known(self, lineage: int) -> Ranges | None:
        """Return a lineage's ranges if the feed has any, and take them from the shelf if they are there."""
        for each in () if lineage in self.by_lineage else self._shelf:
            if each.lineage == lineage and each.ranges:
                self.by_lineage[lineage], each.ranges = each.ranges, None
                self.by_lineage[lineage].memory.blocks = each.blocks
        return self.by_lineage.get(lineage)


def _of_whole(step: Observation, lineage: int) -> Ranges | None:
    return step.whole[Lineages.name].by_lineage.get(lineage)  # type: ignore[no-any-return]


def _last_wanted(shelved: Recollection) -> tuple[int, int]:
    return max(shelved.ranges.used_at, shelved.ranges.taught_at) if shelved.ranges else 0, shelved.lineage


def _changed_span(taught: Usual, before: Usual | None) -> Floats:
    """A channel has changed if one's typical step lies outside the other's ranges."""
    span = np.where(np.isnan(span_of(taught)), [[-np.inf], [np.inf]], span_of(taught))
    if before is None:
        return span
    apart = [(one.typical < other.low) | (one.typical > other.high) for one, other in permutations([taught, before])]
    return np.where(np.any(apart, axis=(0, 1)), span, np.nan)
