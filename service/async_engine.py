"""The engine's core for a server, which waits for the store without holding a thread."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Annotated, Any, ParamSpec, TypeVar

from fastapi import Depends, Request

from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.errors import Unavailable
from bn_engine.layer import CURRENT, Layer, Pin
from service.lanes import lane_for

T = TypeVar("T")
P = ParamSpec("P")

AUTHOR: ContextVar[str | None] = ContextVar("author", default=None)  # of the request's writes; the gateway sets it

_LOOKUPS = ThreadPoolExecutor(4, "bn-lookup")  # of their own, so that a pinned version never waits behind a report


class AsyncEngine(Core):
    async def layer(self, name: str, pin: Pin = CURRENT, min_version: int = 0) -> Layer:
        return self.cache.peek(name, pin, min_version) or await self.look_up(self.cache.get, name, pin, min_version)

    async def look_up(self, read: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A short read of the store."""
        return await asyncio.wrap_future(_LOOKUPS.submit(read, *args, **kwargs))

    async def report(self, size: float, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Do work that grows with the history or the number of layers. `size` is how many stored values it reads."""
        return await lane_for(size).run(partial(work, *args, **kwargs))

    async def report_on(self, layers: Sequence[Layer], window: float, work: Callable[[], T]) -> T:
        """Do work that reads these layers' traffic of the last `window` seconds."""
        return await self.report(await self.look_up(self.reports.size, layers, window), work)

    async def commit(self, write: Write[T]) -> T:
        write.author = AUTHOR.get()
        loop = asyncio.get_running_loop()
        settled: asyncio.Future[T] = loop.create_future()
        # After the other requests of this turn of the loop, so that their writes share one sync.
        loop.call_soon(self._enqueue, write, settled)
        return await settled

    def _enqueue(self, write: Write[T], settled: asyncio.Future[T]) -> None:
        try:
            self.writer.enqueue(write, lambda x: settled.get_loop().call_soon_threadsafe(_settle, settled, x))
        except Unavailable as error:
            _settle(settled, error)


def _settle(future: asyncio.Future[Any], outcome: object) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


async def _current_engine(request: Request) -> Any:
    return request.app.state.runtime.engine


CurrentEngine = Annotated[AsyncEngine, Depends(_current_engine)]
