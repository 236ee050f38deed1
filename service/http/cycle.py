"""One request and its answer on a `Connection`: the `receive` and `send` of ASGI."""

import asyncio
import logging
from http import HTTPStatus
from typing import Protocol

from starlette.types import ASGIApp, Message, Scope
from uvicorn.server import ServerState

log = logging.getLogger(__name__)

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}


class Carrier(Protocol):
    """What a cycle needs of its connection."""

    server: ServerState
    loop: asyncio.AbstractEventLoop
    transport: asyncio.Transport
    drained: asyncio.Future[None] | None
    stall_seconds: float

    def resume_reading(self) -> None: ...

    def finish(self, cycle: "Cycle", last_bytes: bytes) -> None: ...


class Cycle:
    destination: memoryview | None = None  # the part of the application's memory that is still to be filled
    task: asyncio.Task[None] | None = None
    _unreported: memoryview | None = None  # that, and before it the bytes that `receive` has yet to report
    _arrival: asyncio.Future[bool] | None = None
    _head = b""
    answering = _complete = _delivered = _invited = _over = False

    def __init__(self, connection: Carrier, scope: Scope, keep_alive: bool) -> None:
        self._connection = connection
        self._scope = scope
        self.keep_alive = keep_alive
        self.chunks: list[bytes] = []

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self.receive, self.send)
        except Exception:
            log.exception("a request failed outside the gateway")
        finally:
            self._connection.server.tasks.discard(self.task)
            if not self._over:
                self._connection.transport.abort()

    def note_chunk(self, chunk: bytes) -> None:
        if not self._over:
            self.chunks.append(chunk)
            self._wake()

    def note_written(self, size: int) -> None:
        if self.destination:
            self._unreported = self._unreported or self.destination
            self.destination = self.destination[size:]
            self._wake()

    def note_complete(self) -> None:
        self._complete = True
        self._wake()

    def disconnect(self) -> None:
        self._over, self.chunks, self.destination, self._unreported = True, [], None, None
        self._wake()

    async def receive(self) -> Message:
        """Raises `TimeoutError` if the body stalls."""
        while not (self._over or self.chunks or self._unreported or (self._complete and not self._delivered)):
            if not self._invited and self._expects_continue():
                self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._invited = True
            if not self._complete:
                self._connection.resume_reading()
            await self._next_arrival()
        if self._over:
            return {"type": "http.disconnect"}
        body: bytes | memoryview
        if self._unreported:
            body = self._unreported[: len(self._unreported) - len(self.destination or b"")]
        else:
            body = b"".join(self.chunks)
        self.chunks, self._unreported, self._delivered = [], None, self._complete
        return {"type": "http.request", "body": body, "more_body": not self._complete}

    async def send(self, message: Message) -> None:
        """Answers carry a Content-Length; the application has no other kind."""
        connection = self._connection
        if connection.drained:
            await connection.drained
        if self._over or connection.transport.is_closing():
            return
        if message["type"] == "http.response.start":
            self.answering = True
            if not (self._complete or self._invited) and self._expects_continue():
                self.keep_alive = False  # whether the body will still come cannot be known
            headers = [*connection.server.default_headers, *message["headers"]]
            if (b"connection", b"close") in headers:
                self.keep_alive = False
            elif not self.keep_alive:
                headers.append((b"connection", b"close"))
            self._head = b"\r\n".join([_STATUS_LINES[message["status"]], *map(b": ".join, headers), b"\r\n"])
            return
        body = b"" if self._scope["method"] == "HEAD" else message.get("body", b"")
        head, self._head = self._head, b""
        if message.get("more_body"):
            connection.transport.writelines((head, body))
        else:
            self.disconnect()
            # In one write, and after the other requests of this turn of the loop: a system call between each two
            # would leave every one of them to run on cold caches.
            connection.loop.call_soon(connection.finish, self, head + body)

    async def _next_arrival(self) -> None:
        loop = self._connection.loop
        self._arrival = loop.create_future()
        timer = loop.call_later(self._connection.stall_seconds, self._wake, True)
        stalled = await self._arrival
        timer.cancel()
        if stalled and not self._complete:
            raise TimeoutError

    def _expects_continue(self) -> bool:
        return any(name == b"expect" and value.lower() == b"100-continue" for name, value in self._scope["headers"])

    def _wake(self, stalled: bool = False) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(stalled)
