"""Reading a request's body into one buffer, within the limits."""

import asyncio
import zlib

import numpy as np
from starlette.types import Receive

from bn_engine.errors import excerpt
from service.codecs import codec_for
from service.codecs.base import PARSED_GROWTH
from service.errors import RequestError
from service.http import RECEIVE_INTO
from service.http.call import Call
from service.http.routing import Route
from service.oip.wire import header_length
from service.reply import Buffer
from service.runtime import Runtime

_DOCUMENT_BYTES = 16 << 20  # a config with 65,536 long names; FastAPI parses documents on the event loop
# Below these sizes, a request's work takes about a millisecond at most, unless it waits for a GPU.
_LIGHT_BINARY_BYTES = 1 << 20
_LIGHT_TEXT_BYTES = 1 << 18
_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_INFLATE_STEP = 1 << 20
_ALIGNMENT = 64
_REQUEST_OVERHEAD_BYTES = 8 << 10


async def read_body(call: Call, receive: Receive, route: Route, runtime: Runtime) -> None:
    """Set the call's body, within the limit of its kind, and whether its work belongs in a thread."""
    settings = runtime.settings
    if not route.direct:
        call.body = await _read(call, receive, min(settings.max_text_bytes, _DOCUMENT_BYTES), settings.upload_timeout)
        call.reserve(len(call.body) * PARSED_GROWTH)
        return
    json_length = header_length(call.headers) if route.open_inference else None
    codec = codec_for(call.headers.get(b"content-type", b""))
    binary = codec.binary or json_length is not None
    limit = settings.max_binary_bytes if binary else settings.max_text_bytes
    call.body = await _read(call, receive, limit, settings.upload_timeout, json_length or 0)
    size = len(call.body)
    if route.open_inference and min(size, size if json_length is None else json_length) > settings.max_text_bytes:
        raise RequestError("body_too_large", f"the JSON part of a body may have {settings.max_text_bytes} bytes")
    light = min(_LIGHT_BINARY_BYTES if binary else _LIGHT_TEXT_BYTES, runtime.gpu_from_values)
    call.heavy = size >= light or codec.tables_only  # a table's size says little of its work


async def _read(call: Call, receive: Receive, limit: int, patience: float, payload_offset: int = 0) -> Buffer:
    """The body, decompressed. The byte at `payload_offset` is aligned, so a tensor can be used in place."""
    declared, encoding = call.headers.get(b"content-length"), call.headers.get(b"content-encoding")
    size = int(declared[-20:]) if declared else 0  # the parser allows 64 bits, after any number of zeros
    if size > limit:
        raise _too_large(limit, f"{size} bytes")
    if size > _REQUEST_OVERHEAD_BYTES:
        call.budget.check(size, 0)
    body: Buffer = b""
    filled, more, in_place = 0, True, False
    receive_into = call.scope.get("extensions", {}).get(RECEIVE_INTO)
    while more:
        try:
            # Our own connection keeps the time, and sets a timer only if it has to wait.
            message = await (receive() if receive_into else asyncio.wait_for(receive(), patience))
        except TimeoutError:
            raise RequestError("upload_stalled", f"no byte of the body came for {patience:g} s") from None
        if message["type"] != "http.request":
            raise RequestError("client_disconnected", "the client left before its body was complete")
        chunk, more = message.get("body", b""), message.get("more_body", False)
        end = filled + len(chunk)
        if end > limit:
            raise _too_large(limit, "more")
        # As bytes arrive, not as they are declared: a header alone must not tie up the budget.
        call.reserve(end - filled if filled else end + _REQUEST_OVERHEAD_BYTES)
        if not filled and not more:
            body = chunk
        elif not in_place:
            if not filled:
                body = _untouched_memory(size, payload_offset) if size else bytearray()
            body[filled:end] = chunk  # type: ignore[index]
            if size and receive_into:
                receive_into(body[end:])
                in_place = True
        filled = end
    if encoding is None or encoding.lower() == b"identity":
        return body
    if encoding.lower() not in _WINDOW_BITS:
        raise RequestError("unsupported_media_type", f"Content-Encoding is gzip or deflate, got {excerpt(encoding)}")
    call.heavy = True  # a small body can inflate to a large one
    return await call.compute(_inflate, call, body, _WINDOW_BITS[encoding.lower()], limit)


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
