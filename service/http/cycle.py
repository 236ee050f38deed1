"""One request and its answer on a `Connection`."""

import asyncio
import logging
from collections.abc import Sequence
from http import HTTPStatus
from typing import Protocol

from starlette.types import Scope
from uvicorn.server import ServerState

from service.http.exchange import Answerer, Headers, RequestLine, client_left
from service.http.scheduler import Scheduler
from service.reply import JOIN_BELOW, Buffer, Reply

log = logging.getLogger(__name__)

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}
_CLOSE = (b"connection", b"close")
_ASGI = {"version": "3.0", "spec_version": "2.3"}


class Carrier(Protocol):
    """What a cycle needs of its connection."""

    server: ServerState
    loop: asyncio.AbstractEventLoop
    turns: Scheduler
    transport: asyncio.Transport
    drained: asyncio.Future[None] | None
    stall_seconds: float

    def resume_reading(self) -> None: ...

    def bypass_parser(self, size: int) -> None: ...

    def finish(self) -> None: ...


class Cycle:
    """The `Exchange` of our own connection."""

    destination: memoryview | None = None  # the part of the gateway's memory that is still to be filled
    last_bytes = b""  # of the answer, for the connection to write
    answering = False
    _unreported: memoryview | None = None  # the destination, and before it the bytes that `receive` has yet to report
    _arrival: asyncio.Future[bool] | None = None
    _complete = _invited = _over = False

    def __init__(self, connection: Carrier, line: RequestLine, headers: Headers, keep_alive: bool) -> None:
        self._connection = connection
        self.line = line
        self.headers = headers
        self.keep_alive = keep_alive
        self.arrived = bytearray()  # the body's bytes that came through the parser, until the gateway takes them

    # Called by the connection.

    async def run(self, answerer: Answerer) -> None:
        try:
            await answerer.answer(self)
        except Exception:
            log.exception("a request failed outside the gateway")
        finally:
            if not self._over:
                self._connection.transport.abort()

    def note_chunk(self, chunk: bytes) -> None:
        if not self._over:
            self.arrived += chunk
            if self._arrival:
                self._wake()

    def note_written(self, size: int) -> None:
        if self.destination:
            self._unreported = self._unreported or self.destination
            self.destination = self.destination[size:]
            self._wake()

    def note_complete(self) -> None:
        self._complete = True
        if self._arrival:
            self._wake()

    def note_whole(self, body: bytearray) -> None:
        self.arrived, self._complete = body, True

    def disconnect(self) -> None:
        self._over, self.arrived, self.destination, self._unreported = True, bytearray(), None, None
        self._wake()

    # Called by the gateway.

    def whole_body(self) -> Buffer | None:
        return self.arrived if self._complete and not self._over else None

    async def receive(self) -> tuple[Buffer, bool]:
        while not (self._over or self.arrived or self._unreported or self._complete):
            if not self._invited and self._expects_continue():
                self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._invited = True
            self._connection.resume_reading()
            await self._next_arrival()
        if self._over:
            raise client_left()
        part: Buffer = self.arrived
        if self._unreported:
            part = self._unreported[: len(self._unreported) - len(self.destination or b"")]
        self.arrived, self._unreported = bytearray(), None
        return part, not self._complete

    def receive_into(self, destination: memoryview) -> bool:
        self.destination = destination
        self._connection.bypass_parser(len(destination))
        return True

    async def send(self, reply: Reply) -> None:
        connection = self._connection
        if connection.drained:
            await connection.drained
        if self._over:
            return
        head, parts = self._head(reply), () if self.line.method == "HEAD" else reply.parts
        if reply.size < JOIN_BELOW or not parts:
            self.last_bytes = b"".join([head, *parts])
        else:
            await self._write_each(head, parts)
        self._over = True
        if not self._complete:
            self.disconnect()  # drops what has come of a body that nobody wants
        connection.turns.write(connection.finish)

    def scope(self) -> Scope:
        method, path, query = self.line
        request = {"method": method, "path": path, "query_string": query, "headers": [*self.headers.items()]}
        return {"type": "http", "asgi": _ASGI, "http_version": "1.1", **request}

    def _head(self, reply: Reply) -> bytes:
        """Answers carry a Content-Length; the application has no other kind."""
        self.answering = True
        if not (self._complete or self._invited) and self._expects_continue():
            self.keep_alive = False  # whether the body will still come cannot be known
        headers = self._connection.server.default_headers + reply.raw_headers
        if reply.status_code >= 400 and _CLOSE in headers:
            self.keep_alive = False
        elif not self.keep_alive:
            headers.append(_CLOSE)
        return b"\r\n".join([_STATUS_LINES[reply.status_code], *map(b": ".join, headers), b"\r\n"])

    async def _write_each(self, head: bytes, parts: Sequence[Buffer]) -> None:
        """Return when the socket has drained, so that the memory counts as in flight for as long as it is."""
        connection = self._connection
        for part in parts:
            if connection.transport.is_closing():
                return
            connection.transport.writelines((head, part))
            head = b""
            if connection.drained:
                await connection.drained

    async def _next_arrival(self) -> None:
        loop = self._connection.loop
        self._arrival = loop.create_future()
        timer = loop.call_later(self._connection.stall_seconds, self._wake, True)
        stalled = await self._arrival
        timer.cancel()
        if stalled and not self._complete:
            raise TimeoutError

    def _expects_continue(self) -> bool:
        return b"100-continue" in self.headers.get(b"expect", b"").lower()

    def _wake(self, stalled: bool = False) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(stalled)
