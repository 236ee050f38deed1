"""The engine's core for a server, which waits for the store without holding a thread."""

import asyncio
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.layer import CURRENT, Layer, Pin

T = TypeVar("T")


class AsyncEngine(Core):
    async def layer(self, name: str, pin: Pin = CURRENT, min_version: int = 0) -> Layer:
        cache = self.cache
        return cache.peek(name, pin, min_version) or await asyncio.to_thread(cache.get, name, pin, min_version)

    async def commit(self, write: Write[T]) -> T:
        loop = asyncio.get_running_loop()
        settled: asyncio.Future[T] = loop.create_future()
        self.writer.enqueue(write, lambda outcome: loop.call_soon_threadsafe(_settle, settled, outcome))
        return await settled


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
