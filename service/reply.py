"""An answer whose memory is sent as it is."""

from collections.abc import Sequence
from typing import Self

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

Buffer = bytes | bytearray | memoryview

JSON_TYPE = b"application/json"
JOIN_BELOW = 1 << 16  # copying this much is cheaper than a second write
_SENT_AT_ONCE = 1 << 20  # through ASGI, whose server copies what it is given


class Reply(Response):
    def __init__(self, parts: Sequence[Buffer] = (), media_type: bytes | None = None, status: int = 200) -> None:
        self.parts = parts
        self.status_code = status
        self.size = sum(map(len, parts))
        self.background = None
        self.raw_headers = [] if status in (204, 304) else [(b"content-length", b"%d" % self.size)]
        if media_type:
            self.raw_headers.append((b"content-type", media_type))

    @classmethod
    def json(cls, document: object, status: int = 200) -> Self:
        """NumPy arrays become lists, and NaN becomes null."""
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_UTC_Z
        return cls([orjson.dumps(document, option=options)], JSON_TYPE, status)

    def with_etag(self, etag: str) -> Self:
        self.raw_headers.append((b"etag", f'"{etag}"'.encode()))
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        if self.size < JOIN_BELOW:
            await send({"type": "http.response.body", "body": b"".join(self.parts)})
            return
        for part in self.parts:
            for start in range(0, len(part), _SENT_AT_ONCE):
                piece = memoryview(part)[start : start + _SENT_AT_ONCE]
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        # This last send waits for the socket to drain, so the memory counts as in flight for as long as it is.
        await send({"type": "http.response.body", "body": b""})
