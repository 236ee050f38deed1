"""The parts that every operation works on: the maths, the catalog and the monitor, over one store."""

import os
import threading
from collections.abc import Callable
from typing import Self

from bn_core.errors import Unavailable
from bn_engine.backends.normalizer import Normalizer
from bn_engine.catalog.cache import Cache
from bn_engine.catalog.policy import Policy
from bn_engine.catalog.writer import Writer
from bn_engine.clock import Clock
from bn_engine.errors import SetupError
from bn_engine.housekeeping import Housekeeper
from bn_engine.layers.layer import Layer
from bn_engine.monitor.blindness import Blindness
from bn_engine.monitor.drift.ranking import DriftRanking
from bn_engine.monitor.drift.reports import Reports
from bn_engine.monitor.live.evaluator import Evaluator
from bn_engine.monitor.record.recorder import Recorder
from bn_engine.store import open_store


class Core:
    """Thread-safe, and any number may share a store. A subclass adds a way to wait for that store."""

    def __init__(
        self,
        store: str | os.PathLike[str],
        *,
        device: str = "auto",
        fused_kernels: bool = True,
        policy: Policy | None = None,
    ) -> None:
        policy = policy or Policy()
        self.normalizer = Normalizer(device, fused_kernels=fused_kernels)
        self.database = open_store(store, followed=True)
        try:
            self.cache = Cache(self.database)
        except Unavailable as error:
            self.database.close()
            raise SetupError(error.code, f"cannot open the store {self.database.label}: {error}") from None
        self.clock = Clock()
        self.writer = Writer(self.database, self.cache, policy, self.clock)
        self.blindness = Blindness()
        self.recorder = Recorder(self.database, self.cache, self.clock, self.blindness)
        self.reports = Reports(self.database, self.cache, self.recorder, self.blindness)
        self.ranking = DriftRanking(self.reports, self.cache)
        self.on_rows: Callable[[Layer, str, int], None] = lambda layer, mode, rows: None  # learnt from, or served
        self.writer.on_commit.append(self.recorder.note_commit)
        self.evaluator = Evaluator(self.database, self.cache, self.recorder, self.clock, self.blindness)
        self.housekeeper = Housekeeper(
            self.database, self.cache, self.writer, self.recorder, self.evaluator, self.blindness, policy
        )
        keeper = self.housekeeper
        keeper.enter()
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=job, args=[self._stop], name=f"bn-{job.__name__}", daemon=True)
            for job in (
                self.cache.follow,
                keeper.keep_reporting,
                keeper.keep_flushing,
                keeper.keep_judging,
                keeper.keep_tidying,
            )
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        if not self._stop.is_set():
            self._stop.set()
            self.housekeeper.flush()  # first, in case the caller cannot wait for the rest
            self.ranking.close()
            for thread in self._threads:
                thread.join()
            self.writer.close()
            self.housekeeper.leave()
            self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def device(self) -> str:
        return self.normalizer.backends.device
