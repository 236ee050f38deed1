"""One feed's troubles, and which incident each belongs to."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bn_engine.monitor.alarm.incident import EndedBy, Incident, Trouble
from bn_engine.monitor.judging.check import Observation, Troubles, Verdict
from bn_engine.monitor.judging.subject import Subject

_CALM_STEPS = 3  # usual ones end a trouble. Fewer would split one flickering fault into many pages
_MOST_OPEN = 10  # incidents. Further troubles join the newest
_CROWDS = (5, 100)  # beyond each number of peers, a faint trouble must last a step longer, or chance would page
_GROSS_SIZE = 10.0


@dataclass
class Docket:
    incidents: list[Incident] = field(default_factory=list)  # the open ones, the oldest first
    unreported: list[Trouble] = field(default_factory=list)  # another feed answers for them, or they are faint so far
    last_number: float = -math.inf
    spared: list[tuple[str, int]] = field(default_factory=list)  # the whole feed's troubles that it has been free of

    @property
    def reported(self) -> list[Trouble]:
        return [trouble for incident in self.incidents for trouble in incident.troubles]

    def worsened(self, shown: Sequence[Trouble]) -> list[Trouble]:
        """Return those of a step's troubles that are far worse than they first were."""
        known = {trouble.key: trouble for trouble in [*self.unreported, *self.reported]}
        return [each for each in shown if each.key in known and known[each.key].worsens_to(each)]

    def unlike(self, whole: "Docket", verdict: Verdict, shown: Sequence[Trouble]) -> list[Trouble]:
        """Return the gross troubles that begin in this subfeed, which the whole feed's like ones had spared."""
        new = [each for each in shown if each.key in self.spared and each.size >= _GROSS_SIZE]
        self.spared = [
            each.key
            for each in whole.reported
            if each.key not in {x.key for x in shown} and each.steps > 1 and not each.calm_steps
            if each.key in self.spared or any(x.rules_out(each.faults[0]) for x in verdict.findings)
        ]
        return new

    def note(
        self, step: Observation, verdict: Verdict, shown: Sequence[Trouble], own: Troubles, anew: Troubles
    ) -> list[Incident]:
        """Follow the troubles through one step, and return the incidents that changed.

        The feed answers for those that are its `own`. Of those that have worsened, it answers `anew` for some.
        """
        changed, unreported = list(self.incidents), {trouble.key: trouble for trouble in self.unreported}
        by_key, due, self.unreported = {self._key_of(step.subject, each): each for each in shown}, [], []
        for incident in changed:
            for trouble in incident.troubles:
                later = by_key.get(trouble.key)
                if later and _has(anew, later) and trouble.worsens_to(later):
                    incident.release(trouble, "worsened", later.since)
                    due.append(by_key.pop(trouble.key))
                elif later and trouble.worsens_to(later):  # another feed's fault, which this one shows too
                    by_key.pop(trouble.key)
                elif later and _has(own, later):
                    trouble.extend(by_key.pop(trouble.key))
                else:
                    by_key.pop(trouble.key, None)
                    _calm_down(step, verdict, incident, trouble)
        for key, later in by_key.items():
            earlier, later.is_own = unreported.get(key), _has(own, later) or _has(anew, later)
            if earlier and earlier.is_own == later.is_own and not earlier.worsens_to(later):
                (trouble := earlier).extend(later)
            else:
                trouble = later
            is_due = trouble.is_own and (later.is_certain or trouble.steps > sum(step.peers > x for x in _CROWDS))
            (due if is_due else self.unreported).append(trouble)
        self.unreported += [x for key, x in unreported.items() if key not in by_key and _is_hidden(step, verdict, x)]
        self.incidents = [incident for incident in self.incidents if incident.end is None]
        return changed + self._report(step, due) if due else changed

    def close(self, incident: Incident, troubles: Iterable[Trouble], why: EndedBy, at: int) -> None:
        """Take some troubles out of an incident."""
        for trouble in list(troubles):
            incident.release(trouble, why, at)
        self.incidents = [each for each in self.incidents if each.end is None]

    def _key_of(self, subject: Subject, trouble: Trouble) -> tuple[str, int]:
        """A trouble of many channels goes on while a few of them still show it."""
        together = trouble.topic, len(subject.depths)
        if subject.width > len(subject.depths) and any(each.key == together for each in self.reported):
            return together
        return trouble.key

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


def _has(troubles: Troubles, trouble: Trouble) -> bool:
    return any(topic in troubles and troubles[topic][trouble.column] for topic in trouble.shows)


def _is_hidden(step: Observation, verdict: Verdict, trouble: Trouble) -> bool:
    """Say whether a step could not have shown a trouble. So it is with the rows of a lineage that wait for more."""
    topic = step.subject.topics[trouble.topic]
    if trouble.witness in step.waiting or (not step.due if topic.has_columns else topic.may_hide(verdict)):
        return True
    is_waiting = topic.is_in_rows and trouble.lineage in step.arrived.keys() - {rows.lineage for rows in step.due}
    return is_waiting or any(finding.hides(fault) for finding in verdict.findings for fault in trouble.faults[:1])


def _calm_down(step: Observation, verdict: Verdict, incident: Incident, trouble: Trouble) -> None:
    """Count a usual step. Enough of them in a row end the trouble, as of the first."""
    if _is_hidden(step, verdict, trouble):
        return
    trouble.calm_steps += 1
    if trouble.calm_since is None:
        trouble.calm_since = max(min((rows.start for rows in step.due), default=step.start), trouble.until)
    if trouble.calm_steps >= _CALM_STEPS:
        is_relearnt = step.subject.topics[trouble.topic].is_in_rows and trouble.lineage < max(step.arrived, default=0)
        incident.release(
            trouble, "relearnt" if is_relearnt and trouble.lineage not in step.arrived else "mended", trouble.calm_since
        )
