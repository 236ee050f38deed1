"""Threads for reports, in lanes by the report's size, so that a cheap one never waits behind a dear one."""

import asyncio
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bn_core.errors import Unavailable

T = TypeVar("T")


class Lane:
    """Runs reports of up to `largest` stored values. It refuses one when `most` have not finished yet."""

    def __init__(self, name: str, largest: float, threads: int, most: int) -> None:
        self.largest = largest
        self._name = name
        self._threads = ThreadPoolExecutor(threads, f"bn-{name}-report")
        self._places = threading.Semaphore(most)

    async def run(self, work: Callable[[], T]) -> T:
        if not self._places.acquire(blocking=False):
            raise Unavailable("overloaded", f"too many {self._name} reports are waiting; try again")
        future = self._threads.submit(work)
        future.add_done_callback(lambda _: self._places.release())
        return await asyncio.wrap_future(future)


# A million stored values take roughly a second. Few threads bound the memory, and leave the GIL to small reports.
_LANES = (
    Lane("small", largest=100_000, threads=2, most=512),
    Lane("medium", largest=1_000_000, threads=1, most=64),
    Lane("large", largest=math.inf, threads=1, most=8),
)


def lane_for(size: float) -> Lane:
    return next(lane for lane in _LANES if size <= lane.largest)
