"""Reading a request's body into one buffer, within the limits."""

import asyncio
import time
import zlib
from typing import Any

import numpy as np
from starlette.types import Receive

from bn_engine.errors import excerpt
from service.errors import RequestError
from service.http.call import Call
from service.http.reply import Buffer

_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_INFLATE_STEP = 1 << 20
_ALIGNMENT = 64


class Uploads:
    """A timer for each read would cost a tenth of a small request, so one sweep watches them all."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._waiting_since: dict[asyncio.Task[Any] | None, float] = {}

    def abort_stalled(self) -> None:
        overdue = time.monotonic() - self._timeout
        for task in [task for task, since in self._waiting_since.items() if since < overdue]:
            del self._waiting_since[task]
            if task:
                task.cancel()

    async def read(self, call: Call, receive: Receive, limit: int, payload_offset: int = 0) -> Buffer:
        """The body, decompressed. The byte at `payload_offset` is aligned, so a tensor can be used in place."""
        declared = call.headers.get(b"content-length")
        size = None if declared is None else int(declared)
        encoding = call.headers.get(b"content-encoding", b"identity").lower()
        if encoding != b"identity" and encoding not in _WINDOW_BITS:
            raise RequestError(
                "unsupported_media_type", f"Content-Encoding is gzip or deflate, got {excerpt(encoding)}"
            )
        if size is not None:
            if size > limit:
                raise _too_large(limit, f"{size} bytes")
            call.runtime.budget.check(size, call.reserved)
        task = asyncio.current_task()
        try:
            body = await self._receive(call, receive, task, size, limit, payload_offset)
        except asyncio.CancelledError:
            if task is None or task in self._waiting_since:
                raise
            task.uncancel()
            raise RequestError("upload_stalled", f"no byte of the body came for {self._timeout:g} s") from None
        finally:
            self._waiting_since.pop(task, None)
        if encoding == b"identity":
            return body
        call.heavy = True  # a small body can inflate to a large one
        return await call.compute(_inflate, call, body, _WINDOW_BITS[encoding], limit)

    async def _receive(
        self, call: Call, receive: Receive, task: Any, size: int | None, limit: int, payload_offset: int
    ) -> Buffer:
        body: bytearray | memoryview = bytearray()
        filled, more = 0, True
        while more:
            self._waiting_since[task] = time.monotonic()
            message = await receive()
            if message["type"] != "http.request":
                raise RequestError("client_disconnected", "the client left before its body was complete")
            chunk: bytes = message.get("body", b"")
            more = message.get("more_body", False)
            if filled + len(chunk) > limit:
                raise _too_large(limit, "more")
            call.reserve(len(chunk))  # as they arrive: a header alone must not tie up the budget
            if not filled:
                if not more:
                    return chunk
                if size is not None:
                    body = _untouched_memory(size, payload_offset)
            body[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return body


def _untouched_memory(size: int, aligned_at: int) -> memoryview:
    """Unlike a bytearray it is not zeroed, so its pages are spent only as bytes arrive."""
    padding = -aligned_at % _ALIGNMENT
    return np.empty(size + padding, np.uint8).data[padding:]


def _inflate(call: Call, compressed: Buffer, window_bits: int, limit: int) -> bytearray:
    inflater, body, source = zlib.decompressobj(window_bits), bytearray(), memoryview(compressed)
    try:
        for start in range(0, len(source), _INFLATE_STEP):
            pending: Buffer = source[start : start + _INFLATE_STEP]
            while not inflater.eof and (piece := inflater.decompress(pending, _INFLATE_STEP)):
                if len(body) + len(piece) > limit:
                    raise _too_large(limit, "more after decompression")
                call.reserve(len(piece))
                body += piece
                pending = inflater.unconsumed_tail
            if inflater.eof and (inflater.unused_data or start + _INFLATE_STEP < len(source)):
                raise zlib.error("more bytes follow its end")
        if not inflater.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise RequestError("malformed_body", f"the compressed body cannot be read: {error}") from None
    return body


def _too_large(limit: int, got: str) -> RequestError:
    return RequestError("body_too_large", f"a body of this type may have {limit} bytes, got {got}")
