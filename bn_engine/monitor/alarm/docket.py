"""One feed's troubles, and which incident each belongs to."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bn_engine.monitor.alarm.incident import EndedBy, Incident, Trouble
from bn_engine.monitor.judging.check import GROSS_SIZE, Observation, TroubleFlags, Verdict
from bn_engine.monitor.judging.subject import Subject

_CALM_STEPS = 3  # usual ones end a trouble. Fewer would split one flickering fault into many pages
_MOST_OPEN = 10  # incidents. Further troubles join the newest
_CROWDS = (5, 100)  # beyond each number of peers, a faint trouble must last a step longer, or chance would page


class Share(NamedTuple):
    """One feed's share of a step's troubles."""

    unusual: TroubleFlags  # in its own rows
    shown: list[Trouble]  # the same, and those that only its subfeeds show
    own: TroubleFlags  # that it answers for
    own_anew: TroubleFlags  # that it answers for, although an incident has their like


@dataclass
class Docket:
    incidents: list[Incident] = field(default_factory=list)  # the open ones, the oldest first
    unreported: list[Trouble] = field(default_factory=list)  # another feed answers for them, or they are faint so far
    last_number: float = -math.inf
    spared: list[tuple[str, int]] = field(default_factory=list)  # the whole feed's troubles that it has been free of

    @property
    def reported(self) -> list[Trouble]:
        return [trouble for incident in self.incidents for trouble in incident.troubles]

    def new_within_old(self, shown: Sequence[Trouble]) -> list[Trouble]:
        """Return those of a step's troubles that an open incident of the same column must not hide."""
        known = {trouble.key: trouble for trouble in [*self.unreported, *self.reported]}
        return [
            each
            for each in shown
            if (each.key in known and known[each.key].worsens_to(each))
            or (each.key in self.spared and each.size >= GROSS_SIZE)
        ]

    def note_spared(self, whole: "Docket", verdict: Verdict, shown: Sequence[Trouble]) -> None:
        """Note which of the whole feed's troubles this subfeed is free of."""
        keys = {trouble.key for trouble in shown}
        self.spared = [
            each.key
            for each in whole.reported
            if each.key not in keys and each.steps > 1 and not each.calm_steps
            if each.key in self.spared or any(finding.rules_out(each.faults[0]) for finding in verdict.findings)
        ]

    def note(self, step: Observation, verdict: Verdict, share: Share) -> list[Incident]:
        """Follow the troubles through one step, and return the incidents that changed."""
        changed = list(self.incidents)
        shown = {self._key_of(step.subject, each): each for each in share.shown}
        due = self._follow_reported(step, verdict, share, shown)
        due += self._follow_unreported(step, verdict, share, shown)
        self.incidents = [incident for incident in self.incidents if incident.end is None]
        return changed + self._report(step, due) if due else changed

    def _follow_reported(
        self, step: Observation, verdict: Verdict, share: Share, shown: dict[tuple[str, int], Trouble]
    ) -> list[Trouble]:
        """Take the incidents' troubles out of `shown`, and return those that need a new incident."""
        worsened = []
        for incident in self.incidents:
            for trouble in incident.troubles:
                later = shown.pop(trouble.key, None)
                if later and trouble.worsens_to(later):
                    if _has(share.own_anew, later):  # or it is another feed's fault, which this one shows too
                        incident.release(trouble, "worsened", later.since)
                        worsened.append(later.led_by_newcomers(trouble))
                elif later and (_has(share.own, later) or trouble.is_like(later)):
                    trouble.extend(later)
                else:
                    _calm_down(step, verdict, incident, trouble)
        return worsened

    def _follow_unreported(
        self, step: Observation, verdict: Verdict, share: Share, shown: dict[tuple[str, int], Trouble]
    ) -> list[Trouble]:
        """Return the troubles that are now due to be reported, and keep the others."""
        earlier, due = {trouble.key: trouble for trouble in self.unreported}, list[Trouble]()
        self.unreported = [x for key, x in earlier.items() if key not in shown and _is_hidden(step, verdict, x)]
        for key, trouble in shown.items():
            trouble.is_own = _has(share.own, trouble) or _has(share.own_anew, trouble)
            is_certain, before = trouble.is_certain, earlier.get(key)
            if before and before.is_own == trouble.is_own and not before.worsens_to(trouble):
                before.extend(trouble)
                trouble = before
            has_lasted = trouble.steps > sum(step.peers > crowd for crowd in _CROWDS)
            (due if trouble.is_own and (is_certain or has_lasted) else self.unreported).append(trouble)
        return due

    def close(self, incident: Incident, troubles: Iterable[Trouble], why: EndedBy, at: int) -> None:
        """Take some troubles out of an incident."""
        for trouble in list(troubles):
            incident.release(trouble, why, at)
        self.incidents = [each for each in self.incidents if each.end is None]

    def _key_of(self, subject: Subject, trouble: Trouble) -> tuple[str, int]:
        """A trouble of many channels goes on while a few of them still show it."""
        together = trouble.topic, subject.common_column or 0
        return together if subject.common_column and any(x.key == together for x in self.reported) else trouble.key

    def _report(self, step: Observation, troubles: list[Trouble]) -> list[Incident]:
        """Put new troubles into the incident that has just begun, or else into a new one."""
        length, since = step.subject.settings.step, min(trouble.since for trouble in troubles)
        newest = self.incidents[-1] if self.incidents else None
        began_with_it = newest and (newest.opened_at == step.start or abs(since - newest.start) <= length)
        if newest and (began_with_it or len(self.incidents) >= _MOST_OPEN):
            newest.troubles += troubles
            return []
        self.last_number = max(step.start, self.last_number + 1)
        incident = Incident(step.feed, int(self.last_number), min(since, step.start), step.start + length, "", troubles)
        incident.describe(step.subject)
        self.incidents.append(incident)
        return [incident]


def _has(troubles: TroubleFlags, trouble: Trouble) -> bool:
    return any(topic in troubles and troubles[topic][trouble.column] for topic in trouble.shows)


def _is_hidden(step: Observation, verdict: Verdict, trouble: Trouble) -> bool:
    """Say whether a step could not have shown a trouble. So it is with the rows of a lineage that wait for more."""
    topic = step.subject.topics[trouble.topic]
    if trouble.witness in step.waiting or (not step.due if topic.has_columns else topic.may_hide(verdict)):
        return True
    is_waiting = topic.is_in_rows and trouble.lineages[-1] in step.arrived.keys() - {rows.lineage for rows in step.due}
    return is_waiting or any(finding.hides(fault) for finding in verdict.findings for fault in trouble.faults[:1])


def _calm_down(step: Observation, verdict: Verdict, incident: Incident, trouble: Trouble) -> None:
    """Count a usual step. Enough of them in a row end the trouble, as of the first."""
    if _is_hidden(step, verdict, trouble):
        return
    trouble.calm_steps += 1
    if trouble.calm_since is None:
        trouble.calm_since = max(min((rows.start for rows in step.due), default=step.start), trouble.until)
    if trouble.calm_steps >= (1 if step.subject.is_delivered else _CALM_STEPS):
        lineage, is_in_rows = trouble.lineages[-1], step.subject.topics[trouble.topic].is_in_rows
        is_relearnt = is_in_rows and lineage not in step.arrived and lineage < max(step.arrived, default=0)
        incident.release(trouble, "relearnt" if is_relearnt else "mended", trouble.calm_since)
