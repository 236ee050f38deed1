"""An incident while it lasts: what its steps have shown, and how many usual ones have come since."""

from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import xxhash

from bn_engine.monitor.alarm.evidence import Evidence
from bn_engine.monitor.checks import listed_reasons
from bn_engine.monitor.judging.check import Fault, PackedTroubles, Troubles, Verdict
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.packing import Packed

_CALM_STEPS = 3  # usual ones end an incident. Fewer would split one flickering fault into many pages
_MOST_CHANNELS = 100  # that an incident lists


@dataclass
class Incident:
    feed: FeedId
    start: int
    troubles: PackedTroubles  # those that its steps have shown, and that are not mended
    end: int | None = None
    faults: list[Fault] = field(default_factory=list)  # those of the latest unusual step first, and the worst first
    feed_fault: Fault | None = None  # the latest that is about no channel
    kind: str | None = None
    witness: FeedId | None = None  # whose numbers the faults are, if the trouble shows only in the subfeeds
    unusual_until: int = 0  # the end of its latest unusual step
    unseen_for: dict[str, Packed] = field(default_factory=dict)  # the judged steps since each trouble last showed
    calm_steps: int = 0
    calm_since: int | None = None
    evidence: Evidence | None = None

    def id(self, subject: Subject) -> str:
        """The same incident has the same id on every replica, so it cannot be stored twice."""
        text = f"{subject.name} {subject.identity} {self.feed.kind} {self.feed.label} {self.start}"
        return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))

    @property
    def reasons(self) -> list[str]:
        return listed_reasons(
            reason for fault in filter(None, [*self.faults, self.feed_fault]) for reason in fault.reasons
        )

    def present_reasons(self, subject: Subject) -> list[str]:
        """Return the reasons, less those of the troubles that another has outlasted."""
        over = {
            reason for name, topic in subject.topics.items() if name not in self.troubles for reason in topic.reasons
        }
        return [reason for reason in self.reasons if reason not in over]

    def note(self, subject: Subject, verdict: Verdict, troubles: Troubles, step_end: int) -> None:
        """Add what an unusual step shows in these troubles."""
        self.unusual_until, self.troubles = step_end, self.troubles + troubles
        self.calm_steps, self.calm_since = 0, None
        shown = []
        for fault in chain.from_iterable(finding.faults(troubles) for finding in verdict.findings.values()):
            if fault.channel is None:
                self.feed_fault = fault.with_reasons(self.feed_fault.reasons if self.feed_fault else ())
            else:
                shown.append(fault)
        if shown:
            self._list(shown)
            self._drop_what_is_over(subject, verdict.troubles())
            self.kind = subject.kind_of(shown)

    def note_calm(self, start: int) -> None:
        """Count a usual step. Enough of them in a row end the incident, as of the first."""
        self.calm_steps += 1
        self.calm_since = start if self.calm_since is None else self.calm_since
        if self.calm_steps >= _CALM_STEPS:
            self.end = max(self.calm_since, self.unusual_until)  # joined steps can begin before a silence

    def mute(self, subject: Subject, now: int) -> None:
        """End the incident if only muted columns have shown it, and else drop those from it."""
        left = self.troubles - Troubles(
            {name: subject.muted for name in self.troubles if subject.topics[name].has_columns}
        )
        if not left:
            self.end = max(now, self.start)
        elif subject.muted.any():
            self.troubles, self.faults = left, [fault for fault in self.faults if not subject.muted[fault.channel]]

    def _drop_what_is_over(self, subject: Subject, shown: Troubles) -> None:
        """What has been mended meanwhile must not become usual when the rest is accepted."""
        left = {}
        for name, flags in self.troubles.items():
            self.unseen_for[name] = np.where(shown[name], 0, 1 + self.unseen_for.get(name, 0 * flags))
            left[name] = (
                flags & (self.unseen_for[name] < _CALM_STEPS) & (subject.topics[name].is_in_rows or name in shown)
            )
        self.troubles = Troubles.where(left)

    def _list(self, shown: list[Fault]) -> None:
        earlier, listed = {fault.channel: fault for fault in self.faults}, dict[int | None, Fault]()
        for fault in shown:
            if fault.channel in listed:  # an earlier check's fault leads
                listed[fault.channel] = listed[fault.channel].with_reasons(fault.reasons)
            else:
                listed[fault.channel] = (
                    earlier.pop(fault.channel).continued(fault) if fault.channel in earlier else fault
                )
        self.faults = [*listed.values(), *earlier.values()][:_MOST_CHANNELS]
