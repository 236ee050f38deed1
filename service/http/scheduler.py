"""Running the requests of one turn of the event loop together, without making a task for each."""

import asyncio
import contextvars
import logging
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any

log = logging.getLogger(__name__)

Work = Coroutine[Any, Any, None]


class Scheduler:
    """First every request that has arrived runs, and then every answer is written.

    A system call between each two requests would leave all of them to run on cold caches.

    One task, the runner, starts each request. If a request has to wait, it keeps that task, and the rest of its turn
    each get their own. So a request is within its own task wherever that matters, as under `asyncio.timeout`.
    """

    def __init__(self, tasks: set[asyncio.Task[None]]) -> None:
        """`tasks` holds the work that waits, for as long as it does."""
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._arrived: deque[Work] = deque()
        self._writes: list[Callable[[], None]] = []
        self._runner: asyncio.Task[None] | None = None
        self._next_turn: asyncio.Future[None] | None = None  # set while the runner sleeps

    def start(self, work: Work) -> None:
        self._arrived.append(work)
        self._wake()

    def write(self, write: Callable[[], None]) -> None:
        self._writes.append(write)
        self._wake()

    def _wake(self) -> None:
        if self._next_turn:
            if not self._next_turn.done():
                self._next_turn.set_result(None)
            self._next_turn = None
        elif self._runner is None:
            self._runner = self._loop.create_task(self._run())

    async def _run(self) -> None:
        runner = self._runner
        assert runner
        try:
            while (waiting := self._start_arrived()) is None:
                self._write_answers()
                if self._arrived:  # pipelined ones, which let the other connections go first
                    await asyncio.sleep(0)
                else:
                    self._next_turn = self._loop.create_future()
                    await self._next_turn
        finally:
            self._runner = self._next_turn = None
        self._keep(runner)
        while self._arrived:  # a new runner for each that waits would start only one in each turn of the loop
            self._keep(self._loop.create_task(self._arrived.popleft(), context=contextvars.Context()))
        self._write_answers()
        await waiting

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _start_arrived(self) -> Awaitable[None] | None:
        """Run requests until one has to wait, and return the rest of that one."""
        while self._arrived:
            work = self._arrived.popleft()
            context = contextvars.Context()  # or one request's variables would be the next one's
            try:
                return _resumed(work, context, context.run(work.send, None))
            except StopIteration:
                pass
            except (Exception, asyncio.CancelledError):  # the other requests still run
                log.exception("a request failed before it waited")
        return None

    def _write_answers(self) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            try:
                write()
            except Exception:  # the other connections still get their answers
                log.exception("an answer could not be written")


@types.coroutine
def _resumed(work: Work, context: contextvars.Context, awaited: object) -> Generator[Any, None, None]:
    """Go on with a coroutine that has run up to its first wait, in its own context."""
    while True:
        try:
            try:
                yield awaited
            except BaseException as error:
                awaited = context.run(work.throw, error)
            else:
                awaited = context.run(work.send, None)
        except StopIteration:
            return
