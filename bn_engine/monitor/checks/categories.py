"""A category is empty or stuck, the share of one of its values has changed, or unknown values have come."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.errors import excerpt, listed
from bn_core.profile.categories import MOST_CATEGORIES, MOST_VALUES, Categories, Counts
from bn_core.profile.profile import Profile
from bn_engine.monitor.judging.check import Fault, Joined, Topic, TroubleFlags
from bn_engine.monitor.judging.habits import Habit, HabitCheck, Practice, far_above_the_rest
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.numbers import at_most, percent
from bn_engine.monitor.judging.spans import Span
from bn_engine.monitor.judging.subject import Subject

_STUCK, _NEVER_STUCK = 0.99, 0.9  # the share of one value that counts, if no earlier step had the second
_COMMON = 0.01  # of all the rows so far. Rarer values come in bursts, and are judged together
_NEW = 0.05  # of a step. A smaller value may have been there before, with too few rows to be named
_GROSS_GAP = 0.25  # a step of a history with so many more empty cells than the others is set aside
_FIRST_STEPS = 3  # of live learning still meet common values for the first time
_SHARE_UNIT = 0.01  # a fault grows by 1 in size for each such part of the rows
_MOST_NAMED, _MOST_PICTURED = 3, 12  # values: of one category, and of all


class _CategoryTopic(Topic):
    def width(self, subject: Subject) -> int:
        return MOST_CATEGORIES

    def column_of(self, subject: Subject, fault: Fault, columns: Flags) -> int:
        return (fault.channel or 0) - len(subject.depths)


GAPS, MIX = _CategoryTopic("category gaps", "categories"), _CategoryTopic("category values", "categories")


@dataclass
class Mix:
    """One category's values. The common ones are judged each by itself, and the `others` together."""

    practice: Practice = field(default_factory=Practice)
    rows: int = 0
    totals: dict[str, int] = field(default_factory=dict)  # of the commonest values that some step has named
    shares: dict[str, Span] = field(default_factory=dict)  # of the same, once they have come
    others: Span = field(default_factory=Span)
    newest: Span = field(default_factory=Span)  # the share of the values that no step before had named

    @property
    def common(self) -> list[str]:
        return [value for value, total in self.totals.items() if total >= _COMMON * self.rows]

    def count(self, counts: Counts) -> None:
        self.rows += counts.rows
        self.totals = dict((Counter(self.totals) + Counter(counts.values)).most_common(MOST_VALUES))

    def learn(self, counts: Counts, is_live: bool) -> None:
        """A history has been counted beforehand."""
        rows = counts.present
        if not is_live or self.practice.steps >= _FIRST_STEPS:
            self.others.take(_share_beside(counts, self.common), rows)
            self.newest.take(1 - _share_beside(counts, self._new(counts)), rows)
        if is_live:
            self.count(counts)
        for value in {*self.common, *counts.values} & self.totals.keys() - self.shares.keys():
            self.shares[value] = Span()
            if self.practice.steps:
                self.shares[value].take(0, self.rows / self.practice.steps)
        self.shares = {value: self.shares[value] for value in self.totals if value in self.shares}
        for value, span in self.shares.items():
            span.take(counts.values.get(value, 0) / rows, rows)

    def fault(self, channel: int, counts: Counts) -> Fault | None:
        """`about` has the values whose share has moved, the fallen first. Or the new, the gone and a measure's own."""
        rows, common = counts.present, self.common
        seen, others = {value: counts.values.get(value, 0) / rows for value in common}, _share_beside(counts, common)
        moved = [x for x in common if x in self.shares and self.shares[x].is_left_by(seen[x], rows)]
        moved.sort(key=lambda x: (seen[x] > self.shares[x].high, -self.shares[x].distance(seen[x]), x))
        new, gone = self._new(counts), [x for x in moved if not seen[x]][:_MOST_NAMED]
        reasons, of_new = ["new_values", *["mix"] * bool(gone)], 1 - _share_beside(counts, new)
        if self.others.is_exceeded_by(others, rows):
            rare = new or sorted(counts.values.keys() - common, key=lambda x: (-counts.values[x], x))
            return _fault(channel, reasons, "rare_share", others, self.others, [rare[:_MOST_NAMED], gone, common])
        if self.newest.is_exceeded_by(of_new, rows):
            return _fault(channel, reasons, "new_share", of_new, self.newest, [new[:_MOST_NAMED], gone, new])
        if not moved:
            return None
        return _fault(channel, ["mix"], "value_share", seen[moved[0]], self.shares[moved[0]], [moved[:_MOST_NAMED]])

    def _new(self, counts: Counts) -> list[str]:
        """Return the values that no step has named before, the commonest first."""
        unknown = counts.values.keys() - self.shares.keys() - {*self.common}
        return sorted(
            (x for x in unknown if counts.values[x] >= _NEW * counts.rows), key=lambda x: (-counts.values[x], x)
        )


@dataclass
class CategoryState:
    practice: Practice = field(default_factory=Practice)
    missing: Span = field(default_factory=Span)
    sameness: float = 0  # the greatest so far
    mix: Mix = field(default_factory=Mix)
    latest: tuple[float, float] = (0, 0)  # the last step's missing share and sameness, in case they are accepted

    def faults(self, channel: int, counts: Counts) -> Iterator[tuple[str, Fault]]:
        if not self.practice.is_enough:
            return
        missing = counts.missing / counts.rows
        is_all_gone = missing == 1 and self.missing.high < _NEVER_STUCK
        if is_all_gone or self.missing.is_exceeded_by(missing, counts.rows):
            yield GAPS.name, _fault(channel, ["missing"], "missing_share", missing, self.missing)
        if _sameness(counts) >= _STUCK and self.sameness < _NEVER_STUCK:
            value = [max(counts.values, key=counts.values.__getitem__)] if counts.values else []
            yield (
                MIX.name,
                _fault(channel, ["stuck"], "same_share", _sameness(counts), Span(low=0, high=self.sameness), [value]),
            )
        elif self.mix.practice.is_enough and _has_enough(counts) and (fault := self.mix.fault(channel, counts)):
            yield MIX.name, fault


@dataclass
class CategoryHabit(Habit):
    columns: dict[str, CategoryState] = field(default_factory=dict)

    def faults(self, subject: Subject, step: Joined) -> Iterator[tuple[str, Fault]]:
        for place, name, counts in _watched(subject, step.profile):
            if name in self.columns:
                yield from self.columns[name].faults(len(subject.depths) + place, counts)

    def commonest(self) -> list[tuple[str, str]]:
        """Return the categories and values that are worth a picture. Each category's commonest value comes first."""
        ranked = [(rank, name, x) for name, own in self.columns.items() for rank, x in enumerate(own.mix.common)]
        chosen = sorted(each for each in ranked if each[0] < _MOST_NAMED)[:_MOST_PICTURED]
        return [(name, value) for rank, name, value in ranked if (rank, name, value) in chosen]

    def shares(self, values: Sequence[tuple[str, str]], part: Categories | None) -> Floats:
        """Return each value's share in a step, and its usual least and greatest, [3, values]."""
        counts, table = part.counts() if part else {}, np.full((3, len(values)), np.nan)
        for place, (name, value) in enumerate(values):
            if name in counts and counts[name].present:
                table[0, place] = counts[name].values.get(value, 0) / counts[name].present
            if span := self.columns[name].mix.shares.get(value):
                table[1:, place] = span.low, span.high
        return table

    def expect(self, subject: Subject, history: Sequence[Joined]) -> set[int]:
        steps = [(step.profile.get(Categories) or Categories([])).counts() for step in history]
        faulty = set[int]()
        for name in {name for step in steps for name in step}:
            own = [step.get(name) or Counts() for step in steps]
            faulty |= far_above_the_rest([x.missing / max(x.rows, 1) for x in own], _GROSS_GAP)
            faulty |= far_above_the_rest([float(_sameness(x) >= _STUCK) for x in own], 0)
        for name, counts in (each for place, step in enumerate(steps) if place not in faulty for each in step.items()):
            self.columns.setdefault(name, CategoryState()).mix.count(counts)
        return faulty

    def learn(self, subject: Subject, step: Joined, troubled: TroubleFlags, is_live: bool) -> None:
        for place, name, counts in _watched(subject, step.profile):
            own = self.columns.setdefault(name, CategoryState())
            own.latest = counts.missing / counts.rows, _sameness(counts)
            if not _has(troubled, GAPS, place):
                own.missing.take(own.latest[0], counts.rows)
                own.practice.count(subject, step.start, is_live)
            if not _has(troubled, MIX, place) and not _has(troubled, GAPS, place) and _has_enough(counts):
                own.sameness = max(own.sameness, own.latest[1])
                own.mix.learn(counts, is_live)
                own.mix.practice.count(subject, step.start, is_live)

    def accept(self, subject: Subject, troubles: TroubleFlags) -> None:
        """An accepted mix is learnt anew. Meanwhile the column is still watched for gaps and for a stuck value."""
        for place, category in enumerate(subject.settings.categories):
            if own := self.columns.get(category.name):
                if _has(troubles, GAPS, place):
                    own.missing.take(own.latest[0], math.inf)
                if _has(troubles, MIX, place):
                    own.mix, own.sameness = Mix(), max(own.sameness, own.latest[1])


@dataclass
class CategoryCheck(HabitCheck):
    name: ClassVar = "categories"
    reasons: ClassVar = ["missing", "stuck", "mix", "new_values"]
    topics: ClassVar = [GAPS, MIX]
    habit: ClassVar = CategoryHabit
    first_look: ClassVar = "Look for a value that was renamed, a filter, or a join that failed around {time}."

    by_lineage: dict[int, CategoryHabit] = field(default_factory=dict)

    @classmethod
    def reading(cls, subject: Subject, fault: Fault, profile: Profile) -> float:
        own = (x for place, _, x in _watched(subject, profile) if len(subject.depths) + place == fault.channel)
        counts = next(own, None)
        if counts is None or fault.measure == "missing_share":
            return math.nan if counts is None else counts.missing / counts.rows
        if fault.measure == "same_share" or not counts.present:
            return _sameness(counts) if counts.present else math.nan
        if fault.measure == "value_share":
            return counts.values.get(fault.about[0][0], 0) / counts.present
        beside = _share_beside(counts, fault.about[2])
        return beside if fault.measure == "rare_share" else 1 - beside

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        column, share = subject.title(fault.channel or 0), percent(fault.seen)
        if fault.measure == "missing_share":
            return f"{column} is missing in {share} of the rows, up from {at_most(fault.high)}"
        values = fault.about[0]
        if fault.measure == "same_share":
            return f"{column} is stuck at {listed(values) or 'one value'} in {share} of the rows"
        if fault.measure in ("rare_share", "new_share"):
            such_as, gone = f", such as {listed(values)}," if values else "", fault.about[1]
            kind = "new" if fault.measure == "new_share" or not fault.high else "new or rare"
            ending = f", and no longer has {listed(gone)}" if gone else ""
            return f"{column} has {kind} values{such_as} in {share} of the rows, up from {at_most(fault.high)}{ending}"
        others = f", and the share of {listed(values[1:])} has changed too" if values[1:] else ""
        usual = f"where {percent(fault.low)} to {percent(fault.high)} is usual"
        return f"{column} is {excerpt(values[0])} in {share} of the rows, {usual}{others}"


def _watched(subject: Subject, profile: Profile) -> Iterator[tuple[int, str, Counts]]:
    """Yield each category that enough of the rows have carried, with its place among the settings'."""
    counts = part.counts() if (part := profile.get(Categories)) else {}
    for place, category in enumerate(subject.settings.categories if counts else ()):
        if category.is_watched and category.name in counts and counts[category.name].rows >= FEWEST_ROWS_A_STEP:
            yield place, category.name, counts[category.name]


def _share_beside(counts: Counts, values: list[str]) -> float:
    return 1 - sum(counts.values.get(value, 0) for value in values) / counts.present


def _has_enough(counts: Counts) -> bool:
    return 2 * counts.present >= FEWEST_ROWS_A_STEP


def _sameness(counts: Counts) -> float:
    """Return the share of the commonest value. Where none may be named, that of the values that repeat the last."""
    if counts.values:
        return max(counts.values.values()) / counts.present if _has_enough(counts) else 0
    return counts.repeats / counts.neighbours if 2 * counts.neighbours >= FEWEST_ROWS_A_STEP else 0


def _has(troubles: TroubleFlags, topic: Topic, place: int) -> bool:
    return topic.name in troubles and bool(troubles[topic.name][place])


def _fault(
    channel: int, reasons: list[str], measure: str, seen: float, span: Span, about: list[list[str]] | None = None
) -> Fault:
    size, middle = 1 + max(span.distance(seen), 0) / _SHARE_UNIT, (span.low + span.high) / 2
    return Fault("categories", channel, reasons, measure, seen, middle, size, span.low, span.high, about=about or [])
