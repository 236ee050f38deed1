"""Running the requests of one turn of the event loop together, and giving a task only to one that has to wait."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine, Generator
from typing import Any

log = logging.getLogger(__name__)

Work = Coroutine[Any, Any, None]


class Turns:
    """First every request that has arrived runs, and then every answer is written.

    A system call between each two requests would leave all of them to run on cold caches.
    """

    def __init__(self, tasks: set[asyncio.Task[None]]) -> None:
        """`tasks` holds the work that waits, for as long as it does."""
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._arrived: list[Work] = []
        self._writes: list[Callable[[], None]] = []
        self._is_scheduled = False

    def start(self, work: Work) -> None:
        self._arrived.append(work)
        if not self._is_scheduled:
            self._schedule()

    def write(self, write: Callable[[], None]) -> None:
        self._writes.append(write)
        if not self._is_scheduled:
            self._schedule()

    def _schedule(self) -> None:
        self._is_scheduled = True
        self._loop.call_soon(self._run)

    def _run(self) -> None:
        arrived, self._arrived = self._arrived, []
        for work in arrived:
            context = contextvars.Context()  # or one request's variables would be the next one's
            try:
                awaited = context.run(work.send, None)
            except StopIteration:
                continue
            except (Exception, asyncio.CancelledError):  # the other requests still run
                log.exception("a request failed before it had a task")
                continue
            task = self._loop.create_task(_Waiting(work, awaited), context=context)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        writes, self._writes = self._writes, []
        self._is_scheduled = False
        for write in writes:
            try:
                write()
            except Exception:  # the other connections still get their answers
                log.exception("an answer could not be written")


class _Waiting(Work):
    """A coroutine that has run up to its first wait, for a task to take over. Python 3.12 calls this an eager start."""

    def __init__(self, work: Work, awaited: object) -> None:
        self._work = work
        self._untold = [awaited]  # what it waits for, until the task knows
        _mark_as_yielded(awaited, False)  # or nobody else could wait for it meanwhile

    def send(self, value: Any) -> Any:
        if not self._untold:
            return self._work.send(value)
        awaited = self._untold.pop()
        _mark_as_yielded(awaited, True)
        return awaited

    def throw(self, *error: Any) -> Any:
        self._untold.clear()
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, None, None]:
        raise TypeError("only a task can run this")


def _mark_as_yielded(awaited: object, is_yielded: bool) -> None:
    """Set the flag that a future raises when it is awaited, and that the task lowers when it takes note."""
    if asyncio.isfuture(awaited):
        awaited._asyncio_future_blocking = is_yielded
