"""Everything that one server process holds."""

import asyncio
import ctypes
import gc
import itertools
import logging
import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from bn_engine import Policy
from bn_engine.backends.devices import usable_cores, wants_gpu
from bn_engine.operations import incidents
from bn_engine.store import open_store
from bn_engine.warmup import warm_up
from service.async_engine import AsyncEngine
from service.codecs.json_arrays import HAS_FAST_PARSER
from service.http.access import Guard
from service.http.budget import Budget, Share
from service.libraries import PYARROW, TORCH
from service.metrics.counters import Counters
from service.metrics.workers import WorkerExchange
from service.settings import Settings

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
# glibc keeps the gaps that thousands of layers' samples leave, until it is asked for them. Asking also gives up what
# `_keep_freed_memory` holds, so it is seldom done.
_TICKS_A_TRIM = 40
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_CLOSING_SECONDS = 3  # without progress. The store takes a hundred layers' traffic in a small part of that
_KEPT_ONE_IN = 16  # of the budget's bytes: freed memory that is kept for the next request
_MOST_KEPT = 128 << 20  # glibc takes no threshold above a quarter of this
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.guard = Guard(settings)
        _keep_freed_memory(settings.max_inflight_bytes)
        self.budget = Budget(settings.max_inflight_bytes)
        self.budget_for_writes, self.budget_for_reports = Share(self.budget, 1 / 2), Share(self.budget, 1 / 4)
        self.draining = False
        with closing(open_store(settings.store)) as store:  # before anything is slow, or runs in the background
            self.guard.protect(store)
        cores = max(usable_cores() // settings.workers, 1)
        if settings.preload or not settings.fused_kernels or wants_gpu(settings.device):
            TORCH.load()
        if settings.preload:
            PYARROW.load()
        self.threads = ThreadPoolExecutor(max(cores, 2), "bn-compute")
        policy = Policy(**{field: getattr(settings, field) for field in Policy.__dataclass_fields__})
        self.engine = AsyncEngine(
            settings.store, device=settings.device, fused_kernels=settings.fused_kernels, policy=policy
        )
        if not HAS_FAST_PARSER:
            log.warning("pysimdjson is not installed, so large JSON bodies are read several times more slowly")
        log.info("warming up; a first start compiles the kernels")
        backends = self.engine.normalizer.backends
        backends.before_torch, self.gpu_from_values = TORCH.require, backends.gpu_from_values
        warm_up(self.engine.normalizer)
        self.counters = Counters(self.engine.cache, backends.batches)
        self.engine.on_rows = self.counters.count_samples
        self.engine.writer.on_commit.append(lambda _, seconds: self.counters.count_commit(seconds))
        self.open_incidents = incidents.open_ones(self.engine)  # as of the last scrape
        self.workers = WorkerExchange(settings.worker_directory, self.counters)
        gc.freeze()  # a full collection holds every thread up, and need not visit what the libraries have loaded

    async def tick_forever(self) -> None:
        for tick in itertools.count(1):
            await asyncio.sleep(_TICK_SECONDS)
            if _GLIBC and tick % _TICKS_A_TRIM == 0:
                self.threads.submit(_GLIBC.malloc_trim, 0)
            self.counters.forget_deleted_layers()
            self.workers.share()

    def close(self) -> None:
        self.workers.share()
        closing = threading.Thread(target=self.engine.close, daemon=True)
        closing.start()
        while closing.is_alive():
            stored = self.engine.recorder.layers_stored
            closing.join(_CLOSING_SECONDS)
            if closing.is_alive() and self.engine.recorder.layers_stored == stored:
                log.warning("stopping without the store, which does not answer; the latest traffic may be lost")
                return


def _keep_freed_memory(budget: int) -> None:
    """glibc would hand a body's pages back after each request, and fault them in again, zeroed, for the next."""
    if _GLIBC:
        kept = min(budget // _KEPT_ONE_IN, _MOST_KEPT)
        mallopt = _GLIBC.mallopt
        mallopt(_M_TRIM_THRESHOLD, kept)
        mallopt(_M_MMAP_THRESHOLD, kept // 4)  # a larger block goes back at once
        mallopt(_M_ARENA_MAX, 1)  # or each thread would keep as much, and no other could use it
