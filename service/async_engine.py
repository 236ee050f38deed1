"""The engine's core for a server, which waits for the store without holding a thread."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Annotated, Any, ParamSpec, TypeVar

from fastapi import Depends, Request

from bn_core.errors import Unavailable
from bn_engine.catalog.writer import Write, Writer
from bn_engine.core import Core
from bn_engine.layers.layer import CURRENT, Layer, Pin
from service.http.preconditions import Preconditions
from service.lanes import lane_for

T = TypeVar("T")
P = ParamSpec("P")

# Of the request's writes. The gateway sets them, so that no route can forget them.
AUTHOR: ContextVar[str | None] = ContextVar("author", default=None)
PRECONDITIONS: ContextVar[Preconditions | None] = ContextVar("preconditions", default=None)

_QUIET_TURNS = 8  # a group closes after so many turns without a new write. A large body takes several to arrive
_LONGEST_GATHERING_SECONDS = 0.005  # about what sixteen large batches take

_LOOKUPS = ThreadPoolExecutor(4, "bn-lookup")  # of their own, so that a pinned version never waits behind a report


class AsyncEngine(Core):
    _group: "_WriteGroup | None" = None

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
        if preconditions := PRECONDITIONS.get():
            write = preconditions.guarding(write)
        if self._group is None or self._group.is_enqueued:
            self._group = _WriteGroup(self.writer)
        return await self._group.add(write)


class _WriteGroup:
    """Writes that reach the writer together, so that they share one commit.

    A group gathers while more keep coming. The loop never sleeps for that, so on an idle server a lone write waits
    only microseconds.
    """

    def __init__(self, writer: Writer) -> None:
        self.is_enqueued = False
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._writes: list[tuple[Write[Any], asyncio.Future[Any]]] = []
        self._outcomes: deque[tuple[asyncio.Future[Any], object]] = deque()
        self._is_waking = False
        self._closes_at = time.monotonic() + _LONGEST_GATHERING_SECONDS
        self._quiet_turns = 0
        self._loop.call_soon(self._gather)

    def add(self, write: Write[T]) -> asyncio.Future[T]:
        settled: asyncio.Future[T] = self._loop.create_future()
        self._writes.append((write, settled))
        self._quiet_turns = 0
        return settled

    def _gather(self) -> None:
        self._quiet_turns += 1
        if self._quiet_turns <= _QUIET_TURNS and time.monotonic() < self._closes_at:
            self._loop.call_soon(self._gather)
        else:
            self._enqueue()

    def _enqueue(self) -> None:
        self.is_enqueued = True
        writes, self._writes = self._writes, []
        for write, settled in writes:
            try:
                self._writer.enqueue(write, partial(self._note_outcome, settled))
            except Unavailable as error:
                self._note_outcome(settled, error)

    def _note_outcome(self, settled: asyncio.Future[Any], outcome: object) -> None:
        """The writer's thread calls this. Waking the loop takes a system call, so one serves a whole commit."""
        self._outcomes.append((settled, outcome))
        if not self._is_waking:
            self._is_waking = True
            self._loop.call_soon_threadsafe(self._settle)

    def _settle(self) -> None:
        self._is_waking = False
        while self._outcomes:
            settled, outcome = self._outcomes.popleft()
            if settled.cancelled():
                continue
            if isinstance(outcome, Exception):
                settled.set_exception(outcome)
            else:
                settled.set_result(outcome)


async def _current_engine(request: Request) -> Any:
    return request.app.state.runtime.engine


CurrentEngine = Annotated[AsyncEngine, Depends(_current_engine)]
