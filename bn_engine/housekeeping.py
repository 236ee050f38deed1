"""The background work that keeps the store current and bounded."""

import logging
import threading
import time
from collections.abc import Callable

from bn_engine.catalog.cache import Cache
from bn_engine.catalog.policy import Policy
from bn_engine.catalog.writer import Write, Writer
from bn_engine.errors import Unavailable
from bn_engine.monitor.record.recorder import Recorder
from bn_engine.store import receipts
from bn_engine.store.database import Database

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0
_TIDY_SECONDS = 5.0
_RECEIPTS_A_TRANSACTION = 1000
_LAYERS_A_TRANSACTION = 50


class Housekeeper:
    def __init__(self, database: Database, cache: Cache, writer: Writer, recorder: Recorder, policy: Policy) -> None:
        self._database = database
        self._cache = cache
        self._writer = writer
        self._recorder = recorder
        self._policy = policy

    def keep_flushing(self, stop: threading.Event) -> None:
        while not stop.wait(_FLUSH_SECONDS):
            _surviving(lambda: self._recorder.flush_if_due(time.monotonic()))

    def keep_tidying(self, stop: threading.Event) -> None:
        while not stop.wait(_TIDY_SECONDS):
            _surviving(self.tidy)

    def flush(self) -> None:
        _surviving(self._recorder.flush)

    def tidy(self) -> None:
        self._recorder.thin(self._recorder.clock.now())
        self._expire_idle_versions()
        deleted = _RECEIPTS_A_TRANSACTION
        while deleted == _RECEIPTS_A_TRANSACTION:
            with self._database.writing() as session:
                deleted = receipts.delete_expired(session, time.time(), _RECEIPTS_A_TRANSACTION)

    def _expire_idle_versions(self) -> None:
        """Every write expires its layer's old versions, so a layer that has gone quiet gets an empty one."""
        overdue = [
            head.name
            for head in list(self._cache.heads.values())
            if head.layer and head.version - head.oldest_version >= self._policy.retain_versions
        ]
        for start in range(0, len(overdue), _LAYERS_A_TRANSACTION):
            self._writer.submit(Write(overdue[start : start + _LAYERS_A_TRANSACTION], lambda _: None)).result()


def _surviving(job: Callable[[], None]) -> None:
    try:
        job()
    except Unavailable as error:
        log.debug("housekeeping waits for the store: %s", error)
    except Exception:
        log.exception("housekeeping failed, and will try again")
