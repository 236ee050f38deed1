"""The engine's core for a server, which waits for the store without holding a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Annotated, Any, ParamSpec, TypeVar

from fastapi import Depends, Request

from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.errors import Unavailable
from bn_engine.layer import CURRENT, Layer, Pin

T = TypeVar("T")
P = ParamSpec("P")

AUTHOR: ContextVar[str | None] = ContextVar("author", default=None)  # of the request's writes; the gateway sets it

# Apart, so that looking up a pinned version never waits behind a report. Two reports at a time bound their memory.
_LOOKUPS, _REPORTS = ThreadPoolExecutor(4, "bn-lookup"), ThreadPoolExecutor(2, "bn-report")


class AsyncEngine(Core):
    async def layer(self, name: str, pin: Pin = CURRENT, min_version: int = 0) -> Layer:
        return self.cache.peek(name, pin, min_version) or await self.look_up(self.cache.get, name, pin, min_version)

    async def look_up(self, read: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A short read of the store."""
        return await asyncio.wrap_future(_LOOKUPS.submit(read, *args, **kwargs))

    async def report(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Work that grows with the history or with the number of layers."""
        return await asyncio.wrap_future(_REPORTS.submit(work, *args, **kwargs))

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
