"""Traffic that has moved between feeds. A rollout or a rename is no fault, but keys that come under new names are."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from bn_core.errors import listed
from bn_core.names import key_of
from bn_engine.monitor.checks.volume import RowCount, Volume
from bn_engine.monitor.judging.check import Acceptance, Check, Fault, Finding, Observation, Topic, TroubleFlags, Verdict
from bn_engine.monitor.judging.subject import WHOLE, FeedId, Subject

_TAKEN_OVER = 0.5  # of the rows that some feeds lack must have turned up elsewhere
_ERRORS = 3.0  # standard errors by which the whole feed must lack rows, for a tag's rows to count as lost
_MOST_KEYS = 100  # that are remembered, of those that went and of those that came
_SIZE = 100.0  # as that of a column that is all null
_OVERLAP_STEPS = 2  # by so many, new names may come before or after the old ones stop


@dataclass
class Turnover(Finding):
    check: ClassVar = "moves"

    start: int
    gone: list[str]
    came: list[str]

    def troubles(self) -> TroubleFlags:
        return TroubleFlags({self.check: np.ones(1, bool)} if self.gone else {})

    def faults(self, topic: str) -> Iterator[Fault]:
        if self.gone and topic == self.check:
            names = [[*map(key_of, labels)] for labels in (self.gone, self.came)]
            yield Fault(self.check, None, ["new_values"], "keys", len(self.came), 0, _SIZE, names=names)


class _KeysTopic(Topic):
    has_columns: ClassVar = False
    is_in_rows: ClassVar = False


@dataclass
class Moves(Check):
    name: ClassVar = "moves"
    reasons: ClassVar = ["new_values"]
    topics: ClassVar = [_KeysTopic("moves", "moves")]
    first_look: ClassVar = "Look for a change in how the keys are spelt around {time}."

    since: int = 0
    gone: list[str] = field(default_factory=list)  # the labels of the keys that have stopped,
    came: list[str] = field(default_factory=list)  # and of the new ones that have their rows
    leaving: list[str] = field(default_factory=list)  # new keys whose rows are going back to the old ones

    def review(self, steps: Mapping[FeedId, Observation], verdicts: Mapping[FeedId, Verdict]) -> None:
        counts = {feed: count for feed, verdict in verdicts.items() if (count := verdict.get(RowCount))}
        self._follow_returns(steps, counts)
        for kind in ("tag", "source", "key"):
            short = {feed: count for feed, count in counts.items() if feed.kind == kind and count.shortfall}
            short = {feed: count for feed, count in short.items() if kind == "tag" or not _was_short(steps[feed])}
            if not short:
                continue
            heirs = _heirs_of_tags(short, steps, counts) if kind == "tag" else _new_names(kind, short, steps)
            # One batch under a new source may be a stray, so the old source is still awaited until a second comes.
            is_settled = kind != "source" or any(steps[x].first_step != steps[x].start for x in heirs)
            for feed, count in short.items() if heirs else ():
                if kind == "key" and not count.rows:
                    self._note_turnover(count.start, feed, heirs)
                if is_settled:
                    steps[feed].checks[Volume.name].expect(count.rows / max(count.usual, count.rows, 1))
                count.shortfall = None
        if verdicts[WHOLE].rows:
            verdicts[WHOLE].findings.append(Turnover(self.since, self.gone, self.came))

    def _follow_returns(self, steps: Mapping[FeedId, Observation], counts: Mapping[FeedId, RowCount]) -> None:
        """Once old keys send again, the keys that came in their place may stop."""
        back = [label for label in self.gone if (step := steps.get(FeedId("key", label))) and step.rows]
        if back:
            self.leaving = [*dict.fromkeys([*self.leaving, *self.came])][-_MOST_KEYS:]
            self.gone = [label for label in self.gone if label not in back]
            self.came = self.came if self.gone else []
        for feed in [FeedId("key", label) for label in self.leaving]:
            if feed in counts:
                counts[feed].shortfall = None
            if feed not in steps or not steps[feed].rows:
                self.leaving.remove(feed.label)
            if feed in steps and not steps[feed].rows:
                steps[feed].checks[Volume.name].expect(0)

    def _note_turnover(self, since: int, gone: FeedId, heirs: list[FeedId]) -> None:
        self.since = since
        self.gone = [*dict.fromkeys([*self.gone, gone.label])][:_MOST_KEYS]
        self.came = [*dict.fromkeys([*self.came, *(heir.label for heir in heirs)])][:_MOST_KEYS]

    def accept(self, subject: Subject, acceptance: Acceptance) -> None:
        if self.name in acceptance.troubles:
            self.gone, self.came = [], []

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        gone, came = fault.names
        return f"the keys {listed(gone)} have gone, and the new keys {listed(came)} have come"


def _heirs_of_tags(
    short: Mapping[FeedId, RowCount], steps: Mapping[FeedId, Observation], counts: Mapping[FeedId, RowCount]
) -> list[FeedId]:
    """Return the whole feed if other traffic has taken over the rows that these tags lack.

    The whole feed's noise hides a small tag's rows. Unless other tags have gained as many, the doubt counts against it.
    """
    whole, needed = counts.get(WHOLE), _TAKEN_OVER * _absent_rows(short)
    others = [feed for feed in steps if feed.kind == "tag" and feed not in short]
    have_gained = sum(steps[x].rows - (counts[x].usual if x in counts else 0) for x in others) >= needed
    if not steps[WHOLE].rows or (not have_gained and any(_was_short(steps[feed]) for feed in short)):
        return []
    lost, noise = (whole.usual - whole.rows, math.sqrt(whole.usual)) if whole else (0, 0)
    of_sources = _absent_rows({x: count for x, count in counts.items() if x.kind == "source" and count.shortfall})
    doubt = -_ERRORS * noise - of_sources if have_gained else noise
    return [WHOLE] if lost + doubt < needed else []


def _new_names(kind: str, short: Mapping[FeedId, RowCount], steps: Mapping[FeedId, Observation]) -> list[FeedId]:
    """Return the new sources or keys that have the rows that these lack. An outage sends rows to known ones."""
    stopped = min(min(count.start, count.last_rows_at) for count in short.values())
    began = stopped - _OVERLAP_STEPS * steps[WHOLE].subject.settings.step
    sending = (feed for feed, step in steps.items() if feed.kind == kind and feed not in short and step.rows)
    new = [feed for feed in sending if (steps[feed].first_step or 0) > began]
    return new if sum(steps[feed].rows for feed in new) >= _TAKEN_OVER * _absent_rows(short) > 0 else []


def _absent_rows(short: Mapping[FeedId, RowCount]) -> float:
    return sum(max(count.usual - count.rows, 0) for count in short.values())


def _was_short(step: Observation) -> bool:
    """A shortfall that has lasted is an outage, and a name that comes much later does not explain it."""
    lacking = step.checks[Volume.name].lacking
    return bool(lacking and step.start - lacking.since > _OVERLAP_STEPS * step.subject.settings.step)
