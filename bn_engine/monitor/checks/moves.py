"""Traffic that has moved between feeds. A rollout or a rename is no fault, but keys that come under new names are."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import ClassVar

import numpy as np

from bn_core.errors import listed
from bn_core.names import key_of
from bn_engine.monitor.checks.volume import RowCount, Volume
from bn_engine.monitor.judging.check import Acceptance, Check, Fault, Finding, Observation, Topic, Troubles, Verdict
from bn_engine.monitor.judging.subject import WHOLE, FeedId, Subject

_TAKEN_OVER = 0.5  # of the rows that some feeds lack must have turned up elsewhere
_ERRORS = 3.0  # standard errors by which the whole feed must lack rows, for a tag's rows to count as lost
_NOTABLE_SURGE = 0.1  # of the whole feed's rows. A surge of that many changes the mix in every feed
_MOST_KEYS = 100  # that are remembered, of those that went and of those that came
_SIZE = 100.0


@dataclass
class Turnover(Finding):
    check: ClassVar = "moves"

    start: int
    gone: list[str]
    came: list[str]

    def troubles(self) -> Troubles:
        return Troubles({self.check: np.ones(1, bool)} if self.gone else {})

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

    def review(self, steps: Mapping[FeedId, Observation], verdicts: Mapping[FeedId, Verdict]) -> None:
        counts = {feed: count for feed, verdict in verdicts.items() if (count := verdict.get(RowCount))}
        if any(x.is_surge and x.rows - x.usual >= _NOTABLE_SURGE * verdicts[WHOLE].rows for x in counts.values()):
            for finding in chain.from_iterable(verdict.findings for verdict in verdicts.values()):
                finding.excuse()
        for kind in ("tag", "source", "key"):
            short = {feed: count for feed, count in counts.items() if feed.kind == kind and count.shortfall}
            short = {feed: count for feed, count in short.items() if kind == "tag" or not _was_short(steps[feed])}
            heirs = _heirs(kind, short, steps, counts) if short else []
            for feed, count in short.items() if heirs else ():
                if kind == "key" and not count.rows:
                    self.since = self.since if self.gone else count.start
                    self.gone = [*dict.fromkeys([*self.gone, feed.label])][:_MOST_KEYS]
                    self.came = [*dict.fromkeys([*self.came, *(heir.label for heir in heirs)])][:_MOST_KEYS]
                steps[feed].checks[Volume.name].expect(count.rows / max(count.usual, count.rows, 1))
                count.shortfall = None
        sending = (
            {feed.label for feed, step in steps.items() if feed.kind == "key" and step.rows} if self.gone else set()
        )
        self.gone = [label for label in self.gone if label not in sending]
        self.came = self.came if self.gone else []
        if verdicts[WHOLE].rows:
            verdicts[WHOLE].findings.append(Turnover(self.since, self.gone, self.came))

    def accept(self, subject: Subject, acceptance: Acceptance) -> None:
        if self.name in acceptance.troubles:
            self.gone, self.came = [], []

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        gone, came = fault.names
        return f"the keys {listed(gone)} have gone, and the new keys {listed(came)} have come"


def _heirs(
    kind: str, short: Mapping[FeedId, RowCount], steps: Mapping[FeedId, Observation], counts: Mapping[FeedId, RowCount]
) -> list[FeedId]:
    """Return the feeds that have taken over the rows that these lack, if any have.

    Any other traffic can take over from a tag. Only new sources or keys can from theirs, since an outage also sends
    rows to the known ones.
    """
    whole, lacking = counts.get(WHOLE), sum(max(count.usual - count.rows, 0) for count in short.values())
    if kind == "tag":
        lost = whole.usual - whole.rows - _ERRORS * math.sqrt(whole.usual) if whole else 0
        return [WHOLE] if steps[WHOLE].rows and not (whole and whole.shortfall) and lost < _TAKEN_OVER * lacking else []
    began = (
        min(min(count.start, count.last_rows_at) for count in short.values()) - 2 * steps[WHOLE].subject.settings.step
    )
    new = [
        x
        for x, step in steps.items()
        if x.kind == kind and x not in short and step.rows and (step.first_step or 0) > began
    ]
    return new if sum(steps[feed].rows for feed in new) >= _TAKEN_OVER * lacking > 0 else []


def _was_short(step: Observation) -> bool:
    """A shortfall that has lasted is an outage, and a name that comes much later does not explain it."""
    lacking = step.checks[Volume.name].lacking
    return bool(lacking and step.start - lacking.since > 2 * step.subject.settings.step)
