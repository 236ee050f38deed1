"""Judges each step once, as soon as every process has stored its part of it."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from typing import NamedTuple

from bn_core.errors import Unavailable
from bn_engine.catalog.cache import Cache
from bn_engine.clock import Clock
from bn_engine.monitor.alarm.admission import MOST_FEEDS
from bn_engine.monitor.alarm.timeline import Timeline
from bn_engine.monitor.blindness import Blindness
from bn_engine.monitor.judging.subject import Subject
from bn_engine.monitor.live import saving, steps, subjects
from bn_engine.monitor.live.deliveries import Deliveries
from bn_engine.monitor.live.runs import Horizon, Presence
from bn_engine.monitor.live.saving import Changes
from bn_engine.monitor.record.recorder import Recorder
from bn_engine.store import alarms, layers
from bn_engine.store.alarms import LONGEST_WAIT_SECONDS, Alarm, ArrivalRow
from bn_engine.store.database import Database, Session
from bn_engine.store.layers import Head

log = logging.getLogger(__name__)

_ALARMS_A_TRANSACTION = 50  # writes wait for these transactions, so they stay short
_BYTES_A_TRANSACTION = 4 << 20
_STEPS_AT_ONCE = 100  # of one alarm that has fallen behind
_RETRY_SECONDS = 60  # for an alarm that could not be judged,
_KEPT_WHILE_DAMAGED_SECONDS = 3600  # and how much of its traffic waits
_LATE_SECONDS = 300  # the monitor is blind once verdicts have been this late for this long


class _Result(NamedTuple):
    alarm: Alarm  # as it is to be stored, under the revision that was read
    changes: Changes | None = None
    starts_over: bool = False  # its feeds were those of other layers, or of another step
    is_orphan: bool = False  # it has no layers any more
    used_arrivals: tuple[int, ...] = ()
    new_arrivals: tuple[ArrivalRow, ...] = ()
    drops_arrivals_before: float | None = None


class Evaluator:
    def __init__(
        self, database: Database, cache: Cache, recorder: Recorder, clock: Clock, blindness: Blindness
    ) -> None:
        self.presence = Presence(database, cache, clock, blindness)
        self._blindness = blindness
        self._database = database
        self._cache = cache
        self._recorder = recorder
        self._clock = clock
        self._said_full: dict[str, set[str]] = {}
        self._turn = threading.Lock()

    def catch_up(self, is_stopping: Callable[[], bool] = lambda: False) -> None:
        """Report this process's run. If it is the one that judges, judge every step that is ready."""
        with self._turn:
            while not is_stopping():
                self.presence.report(self._recorder.flushed_until)
                horizon = self.presence.horizon() if self._cache.in_touch else None
                if horizon is None or not self._judge_some(horizon):
                    self._blindness.clear("backlog")
                    return

    def leave(self, flushed_until: float) -> None:
        with self._turn:
            self.presence.leave(flushed_until)

    def _judge_some(self, horizon: Horizon) -> bool:
        """Judge the alarms that have waited longest, and return whether there were any."""
        with self._database.reading() as session:
            due = alarms.due(session, horizon.until, _ALARMS_A_TRANSACTION)
        if due and horizon.until - due[0].due_at > _LATE_SECONDS:
            self._blindness.note("backlog", "judging", "steps end faster than they are judged", after=_LATE_SECONDS)
        else:
            self._blindness.clear("backlog")
        results, size = [], 0
        for alarm in due:
            results.append(self._judged_or_postponed(alarm, horizon))
            size += results[-1].changes.size if results[-1].changes else 0
            if size > _BYTES_A_TRANSACTION:
                break
        if results:
            with self._database.writing() as session:
                for result in sorted(results, key=lambda result: result.alarm.name):  # one order prevents deadlocks
                    self._store(session, result)
        return bool(results)

    def _judged_or_postponed(self, alarm: Alarm, horizon: Horizon) -> _Result:
        """One alarm that cannot be judged must not hold up the others."""
        try:
            return self._judged(alarm, horizon)
        except Exception as error:
            if isinstance(error, Unavailable) and error.code != "store_corrupt":
                raise
            why = f"the traffic of {alarm.name} cannot be judged: {error}. A new `step` starts its alarm afresh"
            self._blindness.note("damaged alarm", "judging", why, lasts=2 * _RETRY_SECONDS)
            log.debug("%s", why, exc_info=True)
            postponed = alarm._replace(due_at=int(horizon.until) + _RETRY_SECONDS)
            return _Result(postponed, drops_arrivals_before=horizon.until - _KEPT_WHILE_DAMAGED_SECONDS)

    def _judged(self, alarm: Alarm, horizon: Horizon) -> _Result:
        with self._database.reading() as session:
            heads = self._current_heads(session, alarm)
            if not heads:
                return _Result(alarm, is_orphan=True)
            subject = subjects.subject_of(self._cache, heads)
            settings, starts_over = subject.settings, alarm.identity not in (None, subject.identity)
            if alarm.judged_until > horizon.until + LONGEST_WAIT_SECONDS:  # a wrong clock has judged the future
                alarm = alarm._replace(judged_until=settings.step_start(horizon.until))
            starts = range(settings.step_start(alarm.judged_until), settings.step_start(horizon.until), settings.step)
            rows = alarms.arrivals(session, alarm.name, starts.stop if starts else horizon.until)
            if starts:
                timeline = Timeline(subject) if starts_over else saving.load(session, self._database.reading, subject)
        if not starts:
            used, merged = steps.compacted_rows(rows)
            waiting = alarm._replace(due_at=_next_visit(subject, starts.start, horizon))
            return _Result(waiting, used_arrivals=tuple(used), new_arrivals=tuple(merged))
        if alarm.accepted and not starts_over:
            for acceptance in saving.acceptances_of(alarm):
                timeline.accept_elsewhere(acceptance)
        judged_until = starts.stop
        ended = steps.ended_steps(subject, heads, rows, starts, horizon.uptime)
        for step in islice(ended, _STEPS_AT_ONCE):
            timeline.advance(step)
        for step in islice(ended, 1):
            judged_until = step.start
        due_at = _next_visit(subject, judged_until, horizon)
        for kind in timeline.full - self._said_full.get(alarm.name, set()):
            log.warning(
                "%s has its limit of %d feeds for %ss; further ones count only in the whole",
                alarm.name,
                MOST_FEEDS[kind],
                kind,
            )
            self._said_full.setdefault(alarm.name, set()).add(kind)
        changes = Changes.of(self._cache, timeline)
        if settings.has_deliveries and not starts_over:
            changes.incidents.extend(self._missed_deliveries(subject, judged_until).incidents)
        return _Result(
            Alarm(alarm.name, alarm.revision, subject.identity, judged_until, due_at, None),
            changes,
            starts_over,
            used_arrivals=tuple(row.id for row in rows if row.starts_at < judged_until),
        )

    def _missed_deliveries(self, subject: Subject, now: int) -> Changes:
        with self._database.reading() as session:
            deliveries = Deliveries(session, lambda: nullcontext(session), self._cache, subject)
            latest, until = deliveries.latest, deliveries.missed_until(now)
            if latest and until > latest.start + subject.settings.step:
                deliveries.play(until)
            return Changes.of(self._cache, deliveries.timeline, incidents_only=True)

    def _current_heads(self, session: Session, alarm: Alarm) -> list[Head]:
        """Another process may just have changed the settings, or made the layers."""
        heads = subjects.heads_of(self._cache, alarm.name)
        if not heads or layers.revision(session, heads[0].name) > heads[0].revision:
            self._cache.refresh([alarm.name])
            return subjects.heads_of(self._cache, alarm.name)
        return heads

    def _store(self, session: Session, result: _Result) -> None:
        """If the alarm has changed meanwhile, its result is dropped and its steps are judged again."""
        name = result.alarm.name
        if not alarms.update(session, result.alarm):
            return
        if result.is_orphan:
            alarms.forget(session, [name], self._clock.now())
        if result.starts_over:
            alarms.forget_feeds(session, name, self._clock.now())
        if result.changes:
            result.changes.store(session)
        alarms.delete_arrivals(session, name, result.used_arrivals)
        if result.drops_arrivals_before:
            alarms.delete_arrivals_before(session, name, result.drops_arrivals_before)
        if result.new_arrivals:
            alarms.insert_arrivals(session, result.new_arrivals)


def _next_visit(subject: Subject, judged_until: int, horizon: Horizon) -> int:
    return min(judged_until + subject.settings.step, int(horizon.until) + alarms.LONGEST_WAIT_SECONDS)
