"""Reading a request's body into one buffer, within the limits."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from bn_core.errors import excerpt
from service.codecs import codec_for
from service.codecs.json_arrays import parsed_bytes
from service.errors import RequestError
from service.http.call import Call
from service.http.exchange import Exchange, Headers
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


@dataclass(frozen=True, slots=True)
class BodyRules:
    """What a request's route and content type allow of its body."""

    limit: int
    stall_seconds: float
    heavy_from: float = math.inf  # the size from which its work belongs in a thread
    is_document: bool = False  # FastAPI will parse it
    json_length: int = 0  # of a JSON part that a tensor's bytes follow
    json_limit: float = math.inf


def body_rules(route: Route, headers: Headers, runtime: Runtime) -> BodyRules:
    settings = runtime.settings
    if not route.direct:
        return BodyRules(min(settings.max_text_bytes, _DOCUMENT_BYTES), settings.upload_timeout, is_document=True)
    json_length = header_length(headers) if route.open_inference else None
    codec = codec_for(headers.get(b"content-type", b""))
    binary = codec.binary or json_length is not None
    light = min(_LIGHT_BINARY_BYTES if binary else _LIGHT_TEXT_BYTES, runtime.gpu_from_values)
    return BodyRules(
        limit=settings.max_binary_bytes if binary else settings.max_text_bytes,
        stall_seconds=settings.upload_timeout,
        heavy_from=0 if codec.tables_only else light,  # a table's size says little of its work
        json_length=json_length or 0,
        json_limit=settings.max_text_bytes if route.open_inference else math.inf,
    )


def take_if_here(call: Call, exchange: Exchange, rules: BodyRules) -> bool:
    """Give the call its body if nothing has to be waited for, inflated or refused. Otherwise `read` does it."""
    body = exchange.whole_body()
    if body is None or len(body) > rules.limit or b"content-encoding" in call.headers:
        return False
    call.reserve(len(body) + _REQUEST_OVERHEAD_BYTES)
    _hand_over(call, body, rules)
    return True


async def read(call: Call, exchange: Exchange, rules: BodyRules) -> None:
    """Give the call its body, decompressed."""
    body = await _receive(call, exchange, rules)
    encoding = call.headers.get(b"content-encoding", b"identity")
    if encoding.lower() in _WINDOW_BITS:
        call.heavy = True  # a small body can inflate to a large one
        body = await call.compute(_inflate, call, body, _WINDOW_BITS[encoding.lower()], rules.limit)
    elif encoding.lower() != b"identity":
        raise RequestError("unsupported_media_type", f"Content-Encoding is gzip or deflate, got {excerpt(encoding)}")
    _hand_over(call, body, rules)


def _hand_over(call: Call, body: Buffer, rules: BodyRules) -> None:
    size = len(body)
    if size > rules.json_limit and (rules.json_length or size) > rules.json_limit:
        raise RequestError("body_too_large", f"the JSON part of a body may have {rules.json_limit} bytes")
    if rules.is_document and size:
        call.reserve(parsed_bytes(body))
    call.body, call.heavy = body, size >= rules.heavy_from


async def _receive(call: Call, exchange: Exchange, rules: BodyRules) -> Buffer:
    """Return the body as it was sent. The byte after a JSON part is aligned, so a tensor can be used in place."""
    declared = call.headers.get(b"content-length")
    if declared and b"transfer-encoding" in call.headers:  # uvicorn's parser lets that through
        raise RequestError("malformed_header", "a request may have Content-Length or Transfer-Encoding, not both")
    size = int(declared[-20:]) if declared else 0  # the parser allows 64 bits, after any number of zeros
    if size > rules.limit:
        raise _too_large(rules.limit, f"{size} bytes")
    if size > _REQUEST_OVERHEAD_BYTES:
        call.budget.check(size, 0)
    body: Buffer = b""
    filled, more, in_place = 0, True, False
    while more:
        try:
            chunk, more = await exchange.receive()
        except TimeoutError:
            raise RequestError("upload_stalled", f"no byte of the body came for {rules.stall_seconds:g} s") from None
        end = filled + len(chunk)
        if end > rules.limit:
            raise _too_large(rules.limit, "more")
        # As bytes arrive, not as they are declared: a header alone must not tie up the budget.
        call.reserve(end - filled if filled else end + _REQUEST_OVERHEAD_BYTES)
        if not filled and not more:
            body = chunk
        elif not in_place:
            if not filled:
                body = _untouched_memory(size, rules.json_length) if size else bytearray()
            body[filled:end] = chunk  # type: ignore[index]
            in_place = more and isinstance(body, memoryview) and exchange.receive_into(body[end:])
        filled = end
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
