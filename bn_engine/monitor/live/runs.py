"""Which processes are running, how far each has stored its traffic, and when the service was down.

A *run* is an unbroken stretch in which one process was up and in touch with the store. Each process reports its run
about once a second. A step is judged once every live run has stored it, by the process whose run is the oldest.
"""

import math
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from bn_core.errors import Unavailable
from bn_core.steps import DAY, LONGEST_STEP
from bn_engine.catalog.cache import Cache
from bn_engine.clock import Clock
from bn_engine.errors import Contended
from bn_engine.monitor.blindness import Blindness
from bn_engine.store import alarms
from bn_engine.store.database import PATIENCE_SECONDS, Database, Session
from bn_engine.tuning import TUNING

_TUNED = TUNING.downtime
_REPORT_SECONDS = 2  # at the latest, even if nothing more has been stored
_PATIENCE_SECONDS = 1
_STALLED_SECONDS = 45  # longer than a flush of every layer, and than a stopping server's drain
_KEPT_SECONDS = LONGEST_STEP + DAY


class Run(NamedTuple):
    id: int
    state: str  # "live", "ended", or "lost" if it ended without storing all its traffic
    since: float
    flushed_until: float
    reports: int


class Uptime:
    """When the service is known to have been up, with all of its traffic stored."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._up: list[tuple[float, float]] = []
        for run in sorted(runs, key=lambda run: run.since):
            if self._up and run.since <= self._up[-1][1]:
                self._up[-1] = (self._up[-1][0], max(self._up[-1][1], run.flushed_until))
            elif run.since < run.flushed_until:
                self._up.append((run.since, run.flushed_until))
        self._losses = [run.flushed_until for run in runs if run.state == "lost"]

    def share(self, start: int, end: int) -> float:
        """Return the share of a span for which the service was up, and no sender was lost."""
        up = sum(max(min(until, end) - max(since, start), 0) for since, until in self._up)
        lost = sum(max(min(loss + _TUNED.restart_seconds, end) - max(loss, start), 0) for loss in self._losses)
        return max(up - lost, 0) / (end - start)

    def next_up(self, moment: float) -> float:
        """Return the first time from `moment` on at which the service was up, or infinity."""
        return next((max(since, moment) for since, until in self._up if until > moment), math.inf)


class Horizon(NamedTuple):
    until: float  # every step that had ended by then is in the store
    uptime: Uptime


class Presence:
    """This process's run, and its view of the others."""

    def __init__(self, database: Database, cache: Cache, clock: Clock, blindness: Blindness) -> None:
        self._blindness = blindness
        self._reporting = threading.Lock()
        self._database = database
        self._cache = cache
        self._clock = clock
        self._run: Run | None = None
        self._began_at = self._reported_at = time.monotonic()
        self._clock_offset = time.time() - time.monotonic()
        self._jumps = clock.jumps
        self._is_broken = False
        self._slowest = math.inf  # the least `flushed_until` of the live runs
        self._vouches_until = math.inf
        self._heard: dict[int, tuple[int, float]] = {}  # each live run's reports, and since when they have stood there

    def interrupt(self) -> None:
        """Note that this process has not been serving, or not storing, all along. Its next report starts a new run."""
        self._is_broken = True

    def stop_vouching(self) -> None:
        """Note that this process is about to stop, and that senders are leaving it. It still stores what it gets."""
        self._vouches_until = self._clock.now()

    def report(self, flushed_until: float) -> None:
        """Tell the others that this process is alive, and how far it has stored its traffic."""
        with self._reporting:
            self._report(min(flushed_until, self._vouches_until))

    def _report(self, flushed_until: float) -> None:
        now, offset = time.monotonic(), time.time() - time.monotonic()
        has_slept = abs(offset - self._clock_offset) > _TUNED.away_seconds  # as a suspended machine does
        has_slept, self._jumps = has_slept or self._clock.jumps != self._jumps, self._clock.jumps
        self._is_broken |= has_slept or self._cache.steady_since > self._began_at
        self._clock_offset = offset
        has_advanced = self._run is None or flushed_until > self._run.flushed_until
        if not self._cache.in_touch or (not has_advanced and now - self._reported_at < _REPORT_SECONDS):
            return
        starts_anew = self._is_broken and has_advanced  # not before, or each failed flush would make a run
        if starts_anew:
            self._is_broken = False
        try:
            with self._database.writing(_PATIENCE_SECONDS) as session:
                run = None if starts_anew else self._continued(session, flushed_until)
                run = run or self._begun(session, flushed_until)
        except BaseException as error:
            self._is_broken |= starts_anew
            if isinstance(error, Unavailable):  # then no other process can store its traffic either
                patience = PATIENCE_SECONDS if isinstance(error, Contended) else 0
                self._blindness.note("presence", "storing", error, after=patience)
            raise
        self._blindness.clear("presence")
        self._run, self._reported_at = run, now

    def leave(self, flushed_until: float) -> None:
        """End the run, once all of its traffic is stored."""
        if self._run:
            until = self._run.flushed_until if self._is_broken else min(flushed_until, self._vouches_until)
            with self._database.writing(_PATIENCE_SECONDS) as session:
                sql = "UPDATE bn_runs SET state = 'ended', flushed_until = ? WHERE id = ? AND state = 'live'"
                session.run(sql, [float(until), self._run.id])

    def horizon(self) -> Horizon | None:
        """Return how far steps can be judged, or None if that is another process's task."""
        with self._database.reading() as session:
            live = _runs(session, "WHERE state = 'live'")
        own, now = self._run.id if self._run else None, time.monotonic()
        self._heard = {run.id: self._last_change(run, now) for run in live}
        dead = [run for run in live if run.id != own and now - self._heard[run.id][1] > _TUNED.dead_seconds]
        if dead:
            with self._database.writing(_PATIENCE_SECONDS) as session:
                sql = "UPDATE bn_runs SET state = 'lost' WHERE id = ? AND reports = ? AND state = 'live'"
                session.run_many(sql, sorted((run.id, run.reports) for run in dead))
            return self.horizon()
        self._mind_progress(min((run.flushed_until for run in live), default=math.inf))
        if not live or min(live, key=lambda run: (run.since, run.id)).id != own:
            return None
        with self._database.reading() as session:
            uptime = Uptime(_runs(session, ""))
        return Horizon(min(run.flushed_until for run in live), uptime)

    def _mind_progress(self, flushed_until: float) -> None:
        """A process that lives but stores nothing holds up every step."""
        if flushed_until != self._slowest:
            self._slowest = flushed_until
            self._blindness.clear("slowest")
        why = "a process has stopped storing its traffic, and its log says why"
        self._blindness.note("slowest", "storing", why, after=_STALLED_SECONDS)

    def _last_change(self, run: Run, now: float) -> tuple[int, float]:
        """Go by this process's own clock. While the store was away, the others could not report either."""
        reports, at = self._heard.get(run.id, (run.reports, now))
        return run.reports, max(at, self._cache.steady_since, self._began_at) if reports == run.reports else now

    def _continued(self, session: Session, flushed_until: float) -> Run | None:
        """Return the run after one more report, or None if there is none or the others have given it up."""
        if self._run is None:
            return None
        sql = "UPDATE bn_runs SET flushed_until = ?, reports = reports + 1 WHERE id = ? AND state = 'live' RETURNING *"
        rows = session.run(sql, [float(flushed_until), self._run.id])
        return Run(*rows[0]) if rows else None

    def _begun(self, session: Session, flushed_until: float) -> Run:
        if self._run:
            session.run("UPDATE bn_runs SET state = 'ended' WHERE id = ? AND state = 'live'", [self._run.id])
        has_senders = bool(session.run("SELECT 1 FROM bn_alarms LIMIT 1"))
        since = self._clock.now() + _TUNED.return_seconds * has_senders
        run = Run(alarms.new_id(), "live", float(since), float(flushed_until), 0)
        session.run("INSERT INTO bn_runs VALUES (?, ?, ?, ?, ?)", run)
        self._began_at = time.monotonic()
        return run


def forget_old_runs(session: Session, now: float) -> None:
    session.run("DELETE FROM bn_runs WHERE state <> 'live' AND flushed_until < ?", [now - _KEPT_SECONDS])


def _runs(session: Session, where: str) -> list[Run]:
    return [Run(*row) for row in session.run(f"SELECT * FROM bn_runs {where}")]
