"""Everything that one server process holds."""

import asyncio
import ctypes
import logging
import platform
from concurrent.futures import ThreadPoolExecutor

import torch

from bn_engine import Engine, Policy
from bn_engine.backends.devices import usable_cores
from bn_engine.warmup import warm_up
from service.http.access import Guard
from service.http.budget import Budget
from service.metrics.counters import Counters
from service.metrics.ranking import DriftRanking
from service.metrics.workers import WorkerExchange
from service.settings import Settings

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.guard = Guard(settings)
        _keep_freed_memory()
        self.budget = Budget(settings.max_inflight_bytes)
        cores = max(usable_cores() // settings.workers, 1)
        torch.set_num_threads(1)  # requests run side by side instead, and results do not depend on the cores
        self.threads = ThreadPoolExecutor(max(cores, 2), "bn-compute")
        policy = Policy(**{field: getattr(settings, field) for field in Policy.__dataclass_fields__})
        self.engine = Engine(
            settings.store, device=settings.device, fused_kernels=settings.fused_kernels, policy=policy
        )
        log.info("warming up; a first start compiles the kernels")
        warm_up(self.engine.normalizer)
        self.gpu_from_values = self.engine.normalizer.backends.gpu_from_values
        self.counters = Counters(self.engine.cache)
        self.engine.writer.on_commit.append(lambda _, seconds: self.counters.count_commit(seconds))
        self.workers = WorkerExchange(settings.worker_directory)
        self.ranking = DriftRanking(self.engine)

    @property
    def device(self) -> str:
        return str(self.engine.normalizer.backends.device)

    async def tick_forever(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.counters.forget_deleted_layers()
            self.workers.share(self.counters)

    def close(self) -> None:
        self.threads.shutdown()
        self.engine.close()
        self.workers.share(self.counters)


def _keep_freed_memory() -> None:
    """glibc would hand a body's pages back after each request, and fault them in again, zeroed, for the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
