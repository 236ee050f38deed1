"""An HTTP/1.1 connection for uvicorn, on the same parser (llhttp) as its own. It hands requests to the gateway.

uvicorn's own copies a body four times on its way, and makes a task and a timer for every request. This
one lets the socket fill the application's buffer. It also bounds a request's head, in size and in time.
"""

import asyncio
import logging
from collections import deque
from functools import lru_cache
from typing import Any, cast
from urllib.parse import unquote

import httptools
from uvicorn import Config
from uvicorn.server import ServerState

from service.http.cycle import Cycle
from service.http.exchange import Answerer, Headers, RequestLine
from service.http.headers import add_header
from service.http.known_head import KnownHead
from service.http.routing import LONGEST_REMEMBERED, MOST_REMEMBERED
from service.http.scheduler import Scheduler

log = logging.getLogger(__name__)

_LONGEST_HEAD = 64 << 10
_SCRATCH = memoryview(bytearray(32 << 10))  # one for all connections: what is kept of it is copied
_READ_AT_ONCE = 1 << 20  # of a large body, before the gateway counts it. A socket may hold 32 MiB
_RELEARN_EVERY = 16  # parsed requests. Learning a head takes longer than parsing it, and some callers never repeat one


def _request_line(method: bytes, target: bytes) -> RequestLine:
    url = httptools.parse_url(target)
    return RequestLine(method.decode(), unquote((url.path or b"/").decode("ascii")), url.query or b"")


_remembered_line = lru_cache(MOST_REMEMBERED)(_request_line)


@lru_cache(1)
def _turns_of(server: ServerState) -> Scheduler:
    return Scheduler(server.tasks)


class Connection(asyncio.BufferedProtocol):
    _url: bytes
    _headers: Headers

    def __init__(self, config: Config, server_state: ServerState, stall_seconds: float, **_: Any) -> None:
        self.stall_seconds = stall_seconds
        self._answerer: Answerer = config.loaded_app
        self._idle_limit = config.timeout_keep_alive
        self.server = server_state
        self.loop = asyncio.get_running_loop()
        self.turns = _turns_of(server_state)
        self.drained: asyncio.Future[None] | None = None  # set while the socket takes no more
        self._cycles: deque[Cycle] = deque()  # the first is being answered; the others are pipelined
        self._arriving: Cycle | None = None  # the one whose body is on its way
        self._direct_bytes = 0  # what remains of a body that bypasses the parser
        self._head_bytes = 0  # since the last byte of a body, so that trailers count too
        self._known_head: KnownHead | None = None
        self._parsed_alone = 0  # requests that came in one piece, with no other in progress
        self._lingering = False
        self._paused = False
        self._idle_since = self.loop.time()
        self._new_parser()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.server.connections.add(self)  # type: ignore[arg-type]
        self._close_if_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.connections.discard(self)
        self._idle_timer.cancel()
        self.resume_writing()
        for cycle in self._cycles:
            cycle.disconnect()
        self._cycles.clear()
        self._arriving = None
        del self._parser  # it refers back to this object

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._direct_bytes and self._arriving:
            return (self._arriving.destination or _SCRATCH)[: min(self._direct_bytes, _READ_AT_ONCE)]
        return _SCRATCH

    def buffer_updated(self, nbytes: int) -> None:
        if self._direct_bytes and self._arriving:
            self._arriving.note_written(nbytes)
            self._direct_bytes -= nbytes
            if not self._direct_bytes:
                self.on_message_complete()
                self._new_parser()  # the old one still waits for those bytes
            elif nbytes == _READ_AT_ONCE:
                self._pause_reading()
            return
        data = _SCRATCH[:nbytes].tobytes()
        is_alone = self._between_requests and not self._cycles
        known = self._known_head
        if is_alone and known and (headers := known.headers_in(data)) is not None:
            self._begin(known.line, headers, True).note_whole(bytearray(data[known.size :]))
            return
        self._parse(data)
        if is_alone and self._between_requests and len(self._cycles) == 1:
            self._learn_head(data, self._cycles[0])
        self._head_bytes += nbytes
        if self._head_bytes > _LONGEST_HEAD + len(_SCRATCH):
            self._refuse(b"431 Request Header Fields Too Large")
        if len(self._cycles) > 1 or (self._arriving and self._arriving.arrived):
            self._pause_reading()

    def eof_received(self) -> bool:
        """A client may close its side after a whole request, and still wait for the answer."""
        if self._cycles and self._arriving is None:
            self._cycles[-1].keep_alive = False
            return True
        return False

    def pause_writing(self) -> None:
        self.drained = self.loop.create_future()

    def resume_writing(self) -> None:
        if self.drained and not self.drained.done():
            self.drained.set_result(None)
        self.drained = None

    # Called by the parser.

    def on_message_begin(self) -> None:
        self._between_requests = False

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # else it is a chunked body's trailer
            add_header(self._headers, name.lower(), value.rstrip(b" \t"))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade() or self.transport.is_closing():
            return
        read_line = _remembered_line if len(self._url) < LONGEST_REMEMBERED else _request_line
        line = read_line(parser.get_method(), self._url)
        is_current = parser.get_http_version() == "1.1"
        if not is_current:
            self._headers.pop(b"expect", None)  # HTTP/1.0 has no 100 Continue
        elif b"host" not in self._headers:
            raise ValueError("HTTP/1.1 needs a Host header")  # the parser then refuses the request
        self._arriving = self._begin(line, self._headers, is_current and parser.should_keep_alive())
        self._url, self._headers, self._head_bytes = b"", {}, 0

    def on_body(self, chunk: bytes) -> None:
        self._head_bytes = 0
        if self._arriving:
            self._arriving.note_chunk(chunk)

    def on_message_complete(self) -> None:
        self._between_requests = True
        if self._arriving:
            self._arriving.note_complete()
            self._arriving = None
        if self._lingering:
            self.transport.close()

    # Called by uvicorn and by cycles.

    def retire(self, within: float) -> None:
        """The server drains. This answer or the next closes the connection, so that no request is lost in between."""
        if self._cycles and not self._cycles[-1].answering:
            self._cycles[-1].keep_alive = False

    def shutdown(self) -> None:
        """Close now if idle, or else after the answer in progress."""
        if self._cycles:
            self._cycles[0].keep_alive = False
        else:
            self.transport.close()

    def resume_reading(self) -> None:
        if self._paused and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()

    def bypass_parser(self, size: int) -> None:
        """Let the socket write the next bytes straight into the arriving cycle's destination."""
        self._direct_bytes = size

    def finish(self) -> None:
        """End the first cycle's answer. What is still to come of its request's body is read and dropped."""
        if self.transport.is_closing():
            return
        cycle = self._cycles.popleft()
        self.transport.write(cycle.last_bytes)
        self._idle_since = self.loop.time()
        if not cycle.keep_alive and self._arriving is cycle:
            self._lingering = True  # closing on unread bytes would reset the connection, and lose the answer
            self.transport.write_eof()
            self.resume_reading()
        elif not cycle.keep_alive:
            self.transport.close()
        elif self._cycles:
            self.turns.start(self._cycles[0].run(self._answerer))
        elif self._paused:
            self.resume_reading()

    def _begin(self, line: RequestLine, headers: Headers, keep_alive: bool) -> Cycle:
        cycle = Cycle(self, line, headers, keep_alive and not self.server.lame_duck)
        self._cycles.append(cycle)
        if len(self._cycles) == 1:
            self.turns.start(cycle.run(self._answerer))
        return cycle

    def _pause_reading(self) -> None:
        self._paused = True  # until the application asks for more
        self.transport.pause_reading()

    def _learn_head(self, data: bytes, cycle: Cycle) -> None:
        if cycle.keep_alive and self._parsed_alone % _RELEARN_EVERY == 0:
            self._known_head = KnownHead.of(data, cycle.line, cycle.headers)
        self._parsed_alone += 1

    def _new_parser(self) -> None:
        self._between_requests = True
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers = {}

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client and curl offer HTTP/2 this way. The parser has skipped the body, so it starts over.
            method, url, version = self._parser.get_method(), self._url, self._parser.get_http_version().encode()
            headers = b"".join(b"%b: %b\r\n" % header for header in self._headers.items() if header[0] != b"upgrade")
            if method == b"CONNECT":
                return self._refuse(b"400 Bad Request")
            self._new_parser()
            self._parse(b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, url, version, headers, bytes(data[upgrade.args[0] :])))
        except httptools.HttpParserError as error:
            log.debug("a request is not HTTP: %s", error)
            self._refuse(b"400 Bad Request")

    def _refuse(self, status: bytes) -> None:
        if self._cycles and self._cycles[0] is not self._arriving:  # a sound request before it gets its answer
            self._cycles[0].keep_alive = False
            self.transport.pause_reading()
            return
        if not self._lingering:
            self.transport.write(b"HTTP/1.1 %b\r\ncontent-length: 0\r\nconnection: close\r\n\r\n" % status)
        self.transport.close()

    def _close_if_idle(self) -> None:
        """A head that trickles in counts as idleness."""
        idle = 0 if self._cycles else self.loop.time() - self._idle_since
        self._idle_timer = self.loop.call_later(max(self._idle_limit - idle, 1), self._close_if_idle)
        if idle >= self._idle_limit:
            self.transport.close()
