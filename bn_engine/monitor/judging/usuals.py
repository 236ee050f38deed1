"""The check of a feed's values. Rows are held to what is usual under the lineage of the version that serves them.

A *lineage* begins with each fit that teaches the alarm. Later versions inherit it, and a rollback restores it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import ClassVar

from bn_core.steps import HOUR
from bn_engine.monitor.judging.blocks import Block, Memory
from bn_engine.monitor.judging.check import Acceptance, Check, Fault, Joined, Observation, Troubles, Verdict
from bn_engine.monitor.judging.measures import ROW
from bn_engine.monitor.judging.ranges import Lesson, Ranges
from bn_engine.monitor.judging.subject import Subject
from bn_engine.monitor.judging.values import Values, cells_of

_MOST_LINEAGES = 8  # that a feed remembers. Those that never served go first, and then those that served longest ago
_MOST_PARENTS = 1000


@dataclass
class Recollection:
    """The part of a lineage's learning that is stored apart, because most steps do not need it."""

    lineage: int
    blocks: list[Block]
    ranges: Ranges | None = None  # while the lineage does not serve


@dataclass
class Usuals(Check):
    name: ClassVar = "ranges"

    by_lineage: dict[int, Ranges] = field(default_factory=dict)  # those that have served lately
    parents: dict[int, int] = field(default_factory=dict)  # in the whole feed: the lineage that each fit added to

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

    def of(self, lineage: int, parents: Mapping[int, int] | None = None, observed: int = 0) -> Ranges:
        """Return a lineage's ranges. New ones start from those of its nearest ancestor, or else begin to learn."""
        parents, ancestor = self.parents if parents is None else parents, lineage
        while lineage not in self.by_lineage:
            found = self.by_lineage.get(ancestor) or self._unshelved(ancestor)
            if found is None and ancestor in parents:
                ancestor = parents[ancestor]
            elif ancestor != lineage or found is None:
                self.by_lineage[lineage] = found.inherited() if found else Ranges(observed_before=observed)
                self.by_lineage[lineage].memory.blocks = self.by_lineage[lineage].memory.blocks if found else []
        return self.by_lineage[lineage]

    def teach(self, subject: Subject, lesson: Lesson, lineage: int, parent: int | None, follows_on: bool) -> None:
        if parent is not None and parent != lineage:
            self.parents = dict([*self.parents.items(), (lineage, parent)][-_MOST_PARENTS:])
        ranges = self.of(lineage)
        ranges.adopt(subject, lesson, follows_on)
        if len(self.by_lineage) > _MOST_LINEAGES // 2:
            self._shelve(min(self.by_lineage.keys() - {lineage}, key=lambda each: self.by_lineage[each].used_at))

    def take(self, step: Observation) -> None:
        for lineage, profile in step.arrived.items():
            own = self.of(lineage, step.kin[0][self.name].parents, step.checks["volume"].observed)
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

    def learn(self, step: Observation, verdict: Verdict, troubled: Troubles) -> None:
        for values in verdict.findings:
            if isinstance(values, Values):
                self.by_lineage[values.lineage].learn(step, values, cells_of(step.subject, troubled))
        for lineage, ranges in list(self.by_lineage.items()):
            ranges.finish_learning(step.subject, step.checks["volume"].observed)
            if step.arrived and step.start - ranges.used_at > max(HOUR, step.subject.settings.step):
                self._shelve(lineage)

    def accept(self, subject: Subject, acceptance: Acceptance) -> None:
        cells = cells_of(subject, acceptance.troubles)
        for ranges in self.by_lineage.values() if cells.any() else ():
            is_for_all = acceptance.rows_left is not None and ranges is self.latest
            ranges.accept(subject, cells, acceptance.since if is_for_all else None)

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

    def _shelve(self, lineage: int) -> None:
        """Keep a lineage that does not serve out of the record that each step writes."""
        ranges = self.by_lineage.pop(lineage)
        blocks, others = ranges.memory.blocks, [x for x in self._shelf if x.lineage != lineage]
        idle = sorted((x for x in others if x.ranges), key=lambda x: (x.ranges.used_at if x.ranges else 0, x.lineage))
        kept = [x for x in others if not x.ranges] + idle[1 - _MOST_LINEAGES :]
        self._shelf[:] = [*kept, Recollection(lineage, blocks, ranges)]

    def _unshelved(self, lineage: int) -> Ranges | None:
        for each in self._shelf:
            if each.lineage == lineage and each.ranges:
                self.by_lineage[lineage], each.ranges = each.ranges, None
                self.by_lineage[lineage].memory.blocks = each.blocks
        return self.by_lineage.get(lineage)


def _of_whole(step: Observation, lineage: int) -> Ranges | None:
    return step.kin[0][Usuals.name].by_lineage.get(lineage)  # type: ignore[no-any-return]
