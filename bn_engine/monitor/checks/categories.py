"""A category is empty or stuck, the share of one of its values has changed, or unknown values have come."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from bn_core.arrays import Flags
from bn_core.errors import excerpt, listed
from bn_core.profile.categories import MOST_CATEGORIES, MOST_VALUES, Categories, Counts
from bn_core.profile.profile import Profile
from bn_engine.monitor.judging.check import Fault, Topic, TroubleFlags
from bn_engine.monitor.judging.habits import Habit, HabitCheck, Practice
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.numbers import at_most, percent
from bn_engine.monitor.judging.subject import Subject

# The margins were set on the benchmark's tuning tables. Shares are held as angles, whose noise is the same for all.
_LEAST_ANGLE = 0.05  # the least change that counts
_RANGE_SHARE, _SHORT_HISTORY = 0.15, 3.0  # of the learnt range is in each margin, and more after few steps
_ERRORS = 2.0  # standard errors of the step's own noise
_SURE_ERRORS = 5.0  # from the middle of the range. Steps that were learnt from have shown only some of the noise
_STUCK, _NEVER_STUCK = 0.99, 0.9  # the share of one value that counts, if no earlier step had the second
_SHARE_UNIT = 0.01  # a fault grows by 1 in size for each such part of the rows
_MOST_NAMED = 3


class _CategoryTopic(Topic):
    def width(self, subject: Subject) -> int:
        return MOST_CATEGORIES

    def column_of(self, subject: Subject, fault: Fault, columns: Flags) -> int:
        return (fault.channel or 0) - len(subject.depths)


GAPS, MIX = _CategoryTopic("category gaps", "categories"), _CategoryTopic("category values", "categories")


@dataclass
class Span:
    """The least and the greatest that a share has been."""

    low: float = 1
    high: float = 0

    def take(self, share: float) -> None:
        self.low, self.high = min(self.low, share), max(self.high, share)

    def is_left_by(self, share: float, rows: int, steps: int) -> bool:
        if self.low > self.high or self.low <= share <= self.high:
            return False
        low, high, own = (math.asin(math.sqrt(x)) for x in (self.low, self.high, share))
        reach = (high - low) * (0.5 + _RANGE_SHARE * (1 + _SHORT_HISTORY / math.sqrt(steps)))
        noise = 0.5 / math.sqrt(rows)
        return abs(own - (low + high) / 2) > _LEAST_ANGLE + max(reach + _ERRORS * noise, _SURE_ERRORS * noise)


@dataclass
class Mix:
    """One category's values. A step's `others` are those that no step before it had named."""

    practice: Practice = field(default_factory=Practice)
    shares: dict[str, Span] = field(default_factory=dict)
    others: Span = field(default_factory=Span)

    def learn(self, counts: Counts) -> None:
        if self.practice.steps:
            self.others.take(self._of_others(counts))
        for value in counts.values.keys() - self.shares.keys():
            self.shares[value] = Span(0, 0) if self.practice.steps else Span()
        for value, span in self.shares.items():
            span.take(counts.values.get(value, 0) / counts.present)
        if len(self.shares) > MOST_VALUES:
            self.shares = dict(sorted(self.shares.items(), key=lambda item: (-item[1].high, item[0]))[:MOST_VALUES])

    def fault(self, channel: int, counts: Counts) -> Fault | None:
        """`about` has the value whose share has moved most, or else the new values."""
        rows, steps, others = counts.present, self.practice.steps, self._of_others(counts)
        seen = {value: counts.values.get(value, 0) / rows for value in self.shares}
        moved = [x for x, span in self.shares.items() if span.is_left_by(seen[x], rows, steps)]
        moved.sort(key=lambda x: (seen[x] > self.shares[x].high, -_beyond(seen[x], self.shares[x])))
        if others > self.others.high and self.others.is_left_by(others, rows, steps):
            new = sorted(counts.values.keys() - self.shares.keys(), key=lambda x: (-counts.values[x], x))
            gone = [x for x in moved if not seen[x]]
            reasons = ["new_values", *["mix"] * bool(gone)]
            return _fault(channel, reasons, "new_share", others, self.others, [new[:_MOST_NAMED], gone[:_MOST_NAMED]])
        if not moved:
            return None
        return _fault(channel, ["mix"], "value_share", seen[moved[0]], self.shares[moved[0]], [moved[:_MOST_NAMED]])

    def _of_others(self, counts: Counts) -> float:
        return 1 - sum(count for value, count in counts.values.items() if value in self.shares) / counts.present


@dataclass
class Category:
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
        if is_all_gone or (
            missing > self.missing.high and self.missing.is_left_by(missing, counts.rows, self.practice.steps)
        ):
            yield GAPS.name, _fault(channel, ["missing"], "missing_share", missing, self.missing)
        if _sameness(counts) >= _STUCK and self.sameness < _NEVER_STUCK:
            value = [max(counts.values, key=counts.values.__getitem__)] if counts.values else []
            yield MIX.name, _fault(channel, ["stuck"], "same_share", _sameness(counts), Span(0, self.sameness), [value])
        elif self.mix.practice.is_enough and _has_enough(counts) and (fault := self.mix.fault(channel, counts)):
            yield MIX.name, fault


@dataclass
class CategoryHabit(Habit):
    columns: dict[str, Category] = field(default_factory=dict)

    def faults(self, subject: Subject, profile: Profile) -> Iterator[tuple[str, Fault]]:
        for place, name, counts in _watched(subject, profile):
            if name in self.columns:
                yield from self.columns[name].faults(len(subject.depths) + place, counts)

    def learn(self, subject: Subject, profile: Profile, troubled: TroubleFlags, now: int | None) -> None:
        for place, name, counts in _watched(subject, profile):
            own = self.columns.setdefault(name, Category())
            own.latest = counts.missing / counts.rows, _sameness(counts)
            if not _has(troubled, GAPS, place):
                own.missing.take(own.latest[0])
                own.practice.count(subject, now)
            if not _has(troubled, MIX, place) and not _has(troubled, GAPS, place) and _has_enough(counts):
                own.sameness = max(own.sameness, own.latest[1])
                own.mix.learn(counts)
                own.mix.practice.count(subject, now)

    def accept(self, subject: Subject, troubles: TroubleFlags) -> None:
        """An accepted mix is learnt anew. Meanwhile the column is still watched for gaps and for a stuck value."""
        for place, category in enumerate(subject.settings.categories):
            if own := self.columns.get(category.name):
                if _has(troubles, GAPS, place):
                    own.missing.take(own.latest[0])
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
        known = (
            subject.settings.watchlist.get(subject.title(fault.channel or 0)) or counts.values.keys() - fault.about[0]
        )
        return 1 - sum(counts.values.get(value, 0) for value in known) / counts.present

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        column, share = subject.title(fault.channel or 0), percent(fault.seen)
        if fault.measure == "missing_share":
            return f"{column} is missing in {share} of the rows, up from {at_most(fault.high)}"
        values = fault.about[0]
        if fault.measure == "same_share":
            return f"{column} is stuck at {listed(values) or 'one value'} in {share} of the rows"
        if fault.measure == "new_share":
            such_as, gone = f", such as {listed(values)}," if values else "", fault.about[1]
            ending = f", and no longer has {listed(gone)}" if gone else ""
            return f"{column} has new values{such_as} in {share} of the rows, up from {at_most(fault.high)}{ending}"
        others = f", and the share of {listed(values[1:])} has changed too" if values[1:] else ""
        usual = f"where {percent(fault.low)} to {percent(fault.high)} is usual"
        return f"{column} is {excerpt(values[0])} in {share} of the rows, {usual}{others}"


def _watched(subject: Subject, profile: Profile) -> Iterator[tuple[int, str, Counts]]:
    """Yield each category that enough of the rows have carried, with its place among the settings'."""
    counts = part.counts() if (part := profile.get(Categories)) else {}
    for place, category in enumerate(subject.settings.categories if counts else ()):
        if category.is_watched and category.name in counts and counts[category.name].rows >= FEWEST_ROWS_A_STEP:
            yield place, category.name, counts[category.name]


def _has_enough(counts: Counts) -> bool:
    return 2 * counts.present >= FEWEST_ROWS_A_STEP


def _sameness(counts: Counts) -> float:
    """Return the share of the commonest value. Where none may be named, that of the values that repeat the last."""
    if counts.values:
        return max(counts.values.values()) / counts.present if _has_enough(counts) else 0
    return counts.repeats / counts.neighbours if 2 * counts.neighbours >= FEWEST_ROWS_A_STEP else 0


def _has(troubles: TroubleFlags, topic: Topic, place: int) -> bool:
    return topic.name in troubles and bool(troubles[topic.name][place])


def _beyond(share: float, span: Span) -> float:
    return float(np.maximum(share - span.high, span.low - share))


def _fault(
    channel: int, reasons: list[str], measure: str, seen: float, span: Span, about: list[list[str]] | None = None
) -> Fault:
    size, middle = 1 + _beyond(seen, span) / _SHARE_UNIT, (span.low + span.high) / 2
    return Fault("categories", channel, reasons, measure, seen, middle, size, span.low, span.high, about=about or [])
