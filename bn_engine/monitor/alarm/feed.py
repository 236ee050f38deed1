"""One feed through its steps: it joins small ones, runs its checks on them, and keeps its incident."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter, ValidationInfo

from bn_core.profile.profile import Profile
from bn_engine.monitor.alarm.incident import Incident
from bn_engine.monitor.alarm.trail import LONGEST, Footprint, Trail
from bn_engine.monitor.checks import CHECKS
from bn_engine.monitor.checks.statistics import Statistics
from bn_engine.monitor.checks.volume import Volume
from bn_engine.monitor.judging.check import Check, Joined, Observation, Troubles, Verdict
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.ranges import Lesson, Ranges
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.packing import Packed


def _as_checks(stored: Mapping[str, Any], info: ValidationInfo) -> dict[str, Check]:
    known = (kind for kind in CHECKS if kind.name in stored)
    return _checks(
        {kind.name: _adapter(kind).validate_python(stored[kind.name], context=info.context) for kind in known}
    )


def _as_stored(checks: Mapping[str, Check], info: SerializationInfo) -> dict[str, Any]:
    return {name: _adapter(type(check)).dump_python(check, context=info.context) for name, check in checks.items()}


def _checks(learnt: Mapping[str, Check] | None = None) -> dict[str, Check]:
    """Return every check by name. Those that have learnt nothing start to."""
    return {kind.name: (learnt or {}).get(kind.name) or kind() for kind in CHECKS}


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass
class FeedState:
    """What is stored of a feed with each step."""

    checks: Annotated[dict[str, Any], PlainValidator(_as_checks), PlainSerializer(_as_stored)] = field(
        default_factory=_checks
    )
    first_step: int | None = None  # with live rows; it is partial, so its volume means nothing
    last_step: int | None = None
    from_file: bool = False
    waiting: Joined | None = None
    incident: Incident | None = None
    last_incident: float = -math.inf  # its start. A later one starts later, so that ids never repeat
    footprints: int = 0  # that it has left in its trail
    counts: Packed | None = None  # the rows of its latest steps, as `Evidence` has them


class Feed:
    """For each step, call `observe`, `judge` and `conclude`. Only a feed changes its own state."""

    def __init__(
        self, subject: Subject, identity: FeedId, state: FeedState | None = None, trail: Trail | None = None
    ) -> None:
        self.subject, self.id = subject, identity
        self.state = state or FeedState()
        self.trail = trail or Trail()

    @property
    def ranges(self) -> Ranges:
        return self.state.checks[Ranges.name]  # type: ignore[no-any-return]

    @property
    def volume(self) -> Volume:
        return self.state.checks[Volume.name]  # type: ignore[no-any-return]

    @property
    def statistics(self) -> Statistics:
        return self.state.checks[Statistics.name]  # type: ignore[no-any-return]

    @property
    def status(self) -> str:
        return "retired" if self.volume.is_retired else "watching" if self.ranges.usual else "learning"

    @property
    def is_dormant(self) -> bool:
        """Whether a step without rows means nothing to it."""
        return self.volume.is_retired or self.state.first_step is None

    def is_idle(self, since: int) -> bool:
        """Say whether it has had no rows since then, and nothing else is a reason to keep it."""
        state = self.state
        return state.last_step is not None and state.last_step <= since and not (state.from_file or state.incident)

    def observe(
        self, start: int, complete: bool, arrived: Profile | None, kin: Sequence[Mapping[str, Any]]
    ) -> Observation:
        """Take a step's rows in, and return the step as the checks see it."""
        state = self.state
        if arrived:
            if self.is_dormant:
                state.first_step, self.volume.is_retired = start, False
            earlier, state.last_step = state.waiting, start
            state.waiting = Joined(start, arrived, complete)
            if earlier:
                state.waiting = Joined(
                    earlier.start, Profile.merged([earlier.profile, arrived]), earlier.complete and complete
                )
        due = state.waiting if state.waiting and state.waiting.profile.rows >= FEWEST_ROWS_A_STEP else None
        is_counted = complete and not self.is_dormant and start != state.first_step
        return Observation(self.subject, self.id, start, arrived, complete, is_counted, due, kin)

    def judge(self, step: Observation) -> Verdict:
        findings = {name: check.judge(step) for name, check in self.state.checks.items()}
        return Verdict(step.rows, {name: finding for name, finding in findings.items() if finding})

    def probe(self, step: Observation, rows: Joined) -> Verdict:
        """Return the verdict on the values of these rows alone, however few, and change nothing."""
        values = self.ranges.values(
            self.subject, self.id, rows.start, step.start, rows.profile, step.kin[0][Ranges.name]
        )
        return Verdict(rows.profile.rows, {Ranges.name: values})

    def report(self, step: Observation, verdict: Verdict, troubles: Troubles, witness: FeedId | None) -> Incident:
        """Open an incident for these troubles, or add them to the open one. They may be shown by a `witness`."""
        state, length = self.state, self.subject.settings.step
        if state.incident is None:
            first = min(finding.start for finding in verdict.findings.values() if finding.troubles() & troubles)
            state.last_incident = min(max(first, state.last_incident + length), step.start)
            state.incident = Incident(self.id, int(state.last_incident), troubles)
        state.incident.note(self.subject, verdict, troubles, step.start + length)
        state.incident.witness = witness
        return state.incident

    def leave_trail(self, step: Observation, verdict: Verdict, is_unusual: bool) -> None:
        """Keep a step's number of rows and, if nothing in it is unusual, its footprint."""
        state, counted, values = self.state, verdict.findings.get(Volume.name), verdict.findings.get(Ranges.name)
        count = [step.start, verdict.rows, counted.usual if counted else np.nan, bool(counted and counted.shortfall)]
        state.counts = np.vstack([count] if state.counts is None else [state.counts[-LONGEST:], count])
        if values and not is_unusual:
            self.trail.added.append(Footprint.of(state.footprints, values, step.start + self.subject.settings.step))
            state.footprints += 1

    def conclude(self, step: Observation, verdict: Verdict, is_unusual: bool) -> None:
        """Let the checks learn from the step. It `is_unusual` even if another feed answers for that."""
        checks = self.state.checks
        for name, check in checks.items():
            check.learn(step, verdict.findings.get(name), not is_unusual and self.state.incident is None)
        if step.due:
            self.state.waiting = None
        if all(check.has_seen_enough(self.subject.settings) for check in checks.values()):
            for check in checks.values():
                check.finish_learning(self.subject)

    def calm_down(self, step: Observation, verdict: Verdict) -> Incident | None:
        """Count a step towards the end of the incident, if it was judged in all that the incident is about."""
        incident = self.state.incident
        if incident is None or step.due is None or (Volume.name in incident.troubles and not step.complete):
            return None
        if any(finding.lingers(fault) for finding in verdict.findings.values() for fault in incident.faults):
            return None
        incident.note_calm(step.due.start)
        return self._after_a_change(incident)

    def accept(self, troubles: Troubles | None = None) -> Troubles:
        """Take these troubles for usual, or else close the incident and take its own. Return the troubles."""
        if troubles is None:
            incident, self.state.incident = self.state.incident, None
            troubles = incident.troubles if incident else Troubles()
        for check in self.state.checks.values():
            check.accept(self.subject, troubles)
        return troubles

    def mute(self, now: int) -> Incident | None:
        """Apply the subject's muted channels to the open incident."""
        if self.state.incident:
            self.state.incident.mute(self.subject, now)
        return self._after_a_change(self.state.incident)

    def teach(self, lesson: Lesson, follows_on: bool = False) -> None:
        """Learn a history, which ends the learning. With `follows_on`, the next step follows that history."""
        self.ranges.adopt(self.subject, lesson, follows_on)
        self.state.from_file = True

    def teach_volume(self, rows_by_start: Mapping[int, int], end: int, cut_short: Container[int] = ()) -> None:
        """Learn the volume from a history of all the feed's traffic, up to the step that starts at `end`."""
        state, length = self.state, self.subject.settings.step
        state.first_step, state.last_step = min(rows_by_start), max(rows_by_start)
        for start in range(state.first_step + length, end, length):
            if start not in cut_short:
                self.volume.count(start, length, rows_by_start.get(start, 0))
        self.volume.finish_learning(self.subject)

    def unlearn(self, now: int) -> Incident | None:
        """Forget all that is known of the values, and end the incident. What is known of the volume stays."""
        if self.state.incident:
            self.state.incident.end = max(now, self.state.incident.start)
        self.state.checks[Ranges.name], self.state.from_file = Ranges(), False
        self.ranges.memory.blocks = []
        return self._after_a_change(self.state.incident)

    def _after_a_change(self, incident: Incident | None) -> Incident | None:
        if incident and incident.end is not None:
            self.state.incident = None
        return incident
