"""One feed through its steps: it runs its checks on them, and keeps its troubles."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter, ValidationInfo

from bn_core.profile.profile import Profile
from bn_engine.monitor.alarm.docket import Docket
from bn_engine.monitor.alarm.incident import Incident, as_flags
from bn_engine.monitor.alarm.trail import LONGEST, Footprint, Trail
from bn_engine.monitor.checks import CHECKS
from bn_engine.monitor.checks.statistics import Statistics
from bn_engine.monitor.checks.volume import RowCount, Volume
from bn_engine.monitor.judging.check import Acceptance, Check, Observation, TroubleFlags, Verdict
from bn_engine.monitor.judging.habits import HabitCheck
from bn_engine.monitor.judging.lineages import Fit, Lineages
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.ranges import Lesson
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.judging.values import Values
from bn_engine.monitor.packing import Packed

_START, _ROWS, _USUAL = range(3)  # the first columns of a feed's `counts`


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
    docket: Docket = field(default_factory=Docket)
    footprints: int = 0  # that it has left in its trail
    counts: Packed | None = None  # the rows of its latest steps, as `Evidence` has them


class Feed:
    """For each step, call `observe`, `judge`, the docket's `note` and `conclude`."""

    def __init__(
        self, subject: Subject, identity: FeedId, state: FeedState | None = None, trail: Trail | None = None
    ) -> None:
        self.subject, self.id = subject, identity
        self.state = state or FeedState()
        self.trail = trail or Trail()

    @property
    def docket(self) -> Docket:
        return self.state.docket

    @property
    def lineages(self) -> Lineages:
        return self.state.checks[Lineages.name]  # type: ignore[no-any-return]

    @property
    def volume(self) -> Volume:
        return self.state.checks[Volume.name]  # type: ignore[no-any-return]

    @property
    def statistics(self) -> Statistics:
        return self.state.checks[Statistics.name]  # type: ignore[no-any-return]

    @property
    def status(self) -> str:
        return "retired" if self.volume.is_retired else "watching" if self.lineages.latest.usual else "learning"

    @property
    def is_dormant(self) -> bool:
        """Whether a step without rows means nothing to it."""
        return self.volume.is_retired or self.state.first_step is None

    @property
    def is_disposable(self) -> bool:
        return not (self.state.from_file or self.docket.incidents)

    @property
    def is_stranger(self) -> bool:
        """Whether its name has come in one step only, and may be junk."""
        return (
            self.is_disposable and self.state.first_step == self.state.last_step and not self.subject.is_known(self.id)
        )

    @property
    def rows_lately(self) -> float:
        return 0 if self.state.counts is None else float(self.state.counts[:, _ROWS].sum())

    def observe(
        self, start: int, uptime: float, arrived: Mapping[int, Profile], kin: Sequence[Mapping[str, Any]], peers: int
    ) -> Observation:
        """Take a step's rows in, and return the step as the checks see it."""
        state = self.state
        if arrived:
            if self.is_dormant:
                state.first_step, self.volume.is_retired = start, False
            state.last_step = start
        is_counted = not self.is_dormant and start != state.first_step
        step = Observation(
            self.subject, self.id, start, arrived, uptime * is_counted, state.first_step, state.checks, kin, peers
        )
        for check in state.checks.values():
            check.take(step)
        return step

    def judge(self, step: Observation) -> Verdict:
        return Verdict(step.rows, [finding for check in self.state.checks.values() for finding in check.judge(step)])

    def judge_early(self, step: Observation, verdict: Verdict, troubles: TroubleFlags) -> None:
        """Add the verdict on the rows that are waiting for more, if they show one of these troubles."""
        for ranges in (self.lineages.by_lineage[lineage] for lineage in step.arrived):
            rows = ranges.waiting.rows
            if rows and (values := self.lineages.probe(step, rows)).troubles() & troubles:
                step.due.append(rows)
                verdict.findings.append(values)
                ranges.waiting.release()

    def conclude(self, step: Observation, verdict: Verdict, shown: TroubleFlags) -> None:
        """Leave a trail, and let the checks learn from all that is not in trouble, whichever feed answers for that."""
        state, count, values = self.state, verdict.get(RowCount), verdict.get(Values)
        line = [step.start, verdict.rows, count.usual if count else np.nan, bool(count and count.shortfall)]
        state.counts = np.vstack([line] if state.counts is None else [state.counts[-LONGEST:], line])
        if values and not values.unusual.all():
            self.trail.added.append(Footprint.of(state.footprints, values, step.end))
            state.footprints += 1
        troubled = shown + as_flags(self.subject, self.docket.reported) if self.docket.incidents else shown
        for check in state.checks.values():
            check.learn(step, verdict, troubled)

    def accept(self, acceptance: Acceptance) -> None:
        """Take some troubles for usual, except those that the feed has an incident of its own for."""
        troubles = acceptance.troubles - as_flags(self.subject, self.docket.reported)
        self.docket.unreported = [
            each for each in self.docket.unreported if not as_flags(self.subject, [each]) & troubles
        ]
        left = self.rows_left(acceptance.since, acceptance.rows_left if acceptance.is_of_whole else 1)
        for check in self.state.checks.values():
            check.accept(self.subject, replace(acceptance, troubles=troubles, rows_left=left))

    def rows_left(self, since: int, otherwise: float = 1) -> float:
        """Return the share of its usual rows that has come since a time, unless too few were due to tell."""
        if self.volume.lacking:
            return self.volume.lacking.share
        counts = np.zeros((0, 3)) if self.state.counts is None else self.state.counts
        rows, usual = counts[(counts[:, _START] >= since) & (counts[:, _USUAL] > 0)][:, [_ROWS, _USUAL]].T
        if usual.sum() < FEWEST_ROWS_A_STEP:
            return otherwise
        return float(np.minimum(rows, usual).sum() / usual.sum())  # a backfill makes up for no other step

    def retire(self, now: int) -> list[Incident]:
        """End the incidents of a feed that sends no more, and return them. If it comes back broken, new ones open."""
        incidents, self.docket.unreported = list(self.docket.incidents), []
        for incident in incidents:
            is_silence = all(trouble.topic == Volume.name for trouble in incident.troubles)
            self.docket.close(incident, incident.troubles, "mended" if is_silence else "deleted", now)
        return incidents

    def mute(self, now: int) -> list[Incident]:
        """Take the muted channels' troubles out of their incidents, and return the incidents."""
        incidents, is_muted = list(self.docket.incidents), self.subject.is_muted
        for incident in incidents:
            own = [x for x in incident.troubles if all(y.channel is not None and is_muted(y.channel) for y in x.faults)]
            self.docket.close(incident, own, "muted", now)
            incident.past = [x for x in incident.past if incident.end is not None or not any(x is y for y in own)]
        return incidents

    def teach(self, lesson: Lesson, fit: Fit) -> None:
        self.lineages.teach(self.subject, lesson, fit, self.id)
        self.state.from_file = True
        for check in self.state.checks.values():
            if isinstance(check, HabitCheck) and lesson.steps:
                check.teach(self.subject, lesson.steps, fit.lineage, fit.parent if fit.adds else None)

    def teach_volume(self, rows_by_start: Mapping[int, int], end: int, cut_short: Container[int] = ()) -> None:
        """Learn the volume from a history of all the feed's traffic, up to the step that starts at `end`."""
        state, length = self.state, self.subject.settings.step
        state.first_step, state.last_step = min(rows_by_start), max(rows_by_start)
        for start in range(state.first_step + length, end, length):
            if start not in cut_short:
                self.volume.count(start, length, rows_by_start.get(start, 0))
        self.volume.is_ready, self.volume.last_rows_at = True, state.last_step + length
