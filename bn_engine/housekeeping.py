"""The background work that keeps the store current and bounded."""

import logging
import threading
import time
from collections.abc import Callable

from bn_core.errors import Unavailable
from bn_core.steps import DAY
from bn_engine.catalog.cache import Cache
from bn_engine.catalog.policy import Policy
from bn_engine.catalog.writer import Write, Writer
from bn_engine.layers.shelf import SHELF
from bn_engine.monitor.blindness import Blindness, Task
from bn_engine.monitor.live.evaluator import Evaluator
from bn_engine.monitor.live.runs import forget_old_runs
from bn_engine.monitor.record.recorder import Recorder
from bn_engine.store import floors, incidents, receipts
from bn_engine.store.database import PATIENCE_SECONDS, Database, Session

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0
_TIDY_SECONDS = 5.0
_JUDGE_SECONDS = 0.5
_REPORT_SECONDS = 1.0
_BUG_SECONDS = 60  # for which an unexpected error counts, since it may strike only some of the traffic
_INCIDENT_SECONDS = 90 * DAY  # for which an ended one is kept
_ROWS_A_TRANSACTION = 1000
_LAYERS_A_TRANSACTION = 50


class Housekeeper:
    def __init__(
        self,
        database: Database,
        cache: Cache,
        writer: Writer,
        recorder: Recorder,
        evaluator: Evaluator,
        blindness: Blindness,
        policy: Policy,
    ) -> None:
        self._database = database
        self._cache = cache
        self._writer = writer
        self._recorder = recorder
        self._evaluator = evaluator
        self._blindness = blindness
        self._policy = policy

    def enter(self) -> None:
        """Make this process known before it takes traffic, so that no step is judged without it."""
        _surviving(self._report)

    def keep_reporting(self, stop: threading.Event) -> None:
        """It has a thread of its own, since a long flush or a large step must not pass for this process's death."""
        while not stop.wait(_REPORT_SECONDS):
            _surviving(self._report)

    def keep_flushing(self, stop: threading.Event) -> None:
        while not stop.wait(_FLUSH_SECONDS):
            if not self._watched("storing", self._flush_what_is_due):
                self._evaluator.presence.interrupt()
            SHELF.release_memory()

    def keep_judging(self, stop: threading.Event) -> None:
        while not stop.wait(_JUDGE_SECONDS):
            self._watched("judging", lambda: self._judge(stop))

    def keep_tidying(self, stop: threading.Event) -> None:
        while not stop.wait(_TIDY_SECONDS):
            _surviving(self.tidy)

    def flush(self) -> bool:
        """Store all the traffic that this process holds, and return whether that worked."""
        return _surviving(lambda: self._recorder.flush(open_steps=True))

    def leave(self) -> None:
        """Store the last of the traffic, and tell the other processes not to wait for more."""
        now = self._recorder.clock.now()
        if self.flush():
            _surviving(lambda: self._evaluator.leave(now))

    def tidy(self) -> None:
        now = self._recorder.clock.now()
        self._recorder.thin(now)
        self._expire_idle_versions()
        self._cache.forget_expired()
        self._fold_deleted_layers()
        self._delete_in_turns(lambda session, most: receipts.delete_expired(session, time.time(), most))
        self._delete_in_turns(
            lambda session, most: incidents.delete_ended_before(session, now - _INCIDENT_SECONDS, most)
        )
        with self._database.writing() as session:
            forget_old_runs(session, now)

    def _watched(self, task: Task, job: Callable[[], None]) -> bool:
        """Run one of the monitor's tasks, and return whether it worked. If not, the monitor is blind."""
        try:
            job()
        except Unavailable as error:
            self._blindness.note(task, task, error, after=PATIENCE_SECONDS)
        except Exception as error:
            if not self._blindness.why(task):
                log.exception("%s traffic failed, and will be tried again", task)
            self._blindness.note(f"a bug in {task}", task, repr(error), lasts=_BUG_SECONDS)
        else:
            self._blindness.clear(task)
            return True
        return False

    def _report(self) -> None:
        self._evaluator.presence.report(self._recorder.flushed_until)

    def _judge(self, stop: threading.Event) -> None:
        self._evaluator.catch_up(stop.is_set)
        if not self._cache.in_touch:
            raise Unavailable("store_unavailable", "the store does not answer")

    def _flush_what_is_due(self) -> None:
        self._recorder.flush_ended_steps()
        self._recorder.flush_if_due(time.monotonic())

    def _delete_in_turns(self, delete: Callable[[Session, int], int]) -> None:
        deleted = _ROWS_A_TRANSACTION
        while deleted == _ROWS_A_TRANSACTION:
            with self._database.writing() as session:
                deleted = delete(session, _ROWS_A_TRANSACTION)

    def _fold_deleted_layers(self) -> None:
        if len(self._cache.heads) - self._cache.layer_count > floors.MOST_DELETED:
            self._delete_in_turns(floors.fold)

    def _expire_idle_versions(self) -> None:
        """Every write expires its layer's old versions, so a layer that has gone quiet gets an empty one."""
        overdue = [
            head.name
            for head in list(self._cache.heads.values())
            if head.layer and head.version - head.oldest_version >= self._policy.retain_versions
        ]
        for start in range(0, len(overdue), _LAYERS_A_TRANSACTION):
            self._writer.submit(Write(overdue[start : start + _LAYERS_A_TRANSACTION], lambda _: None)).result()


def _surviving(job: Callable[[], None]) -> bool:
    """Run a job, and return whether it worked."""
    try:
        job()
    except Unavailable as error:
        log.debug("housekeeping waits for the store: %s", error)
    except Exception:
        log.exception("housekeeping failed, and will try again")
    else:
        return True
    return False
