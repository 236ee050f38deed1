"""The answers that let pages from the allowed origins call the service."""

from starlette.datastructures import Headers as StarletteHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from service.http.exchange import Exchange, Headers
from service.reply import Reply

_EXPOSED = b"BN-Version, BN-Computed-With, BN-Unfitted, ETag, Idempotent-Replayed, Retry-After, X-Request-ID"


class CrossOrigin:
    def __init__(self, app: ASGIApp, origins: list[str]) -> None:
        self._policy = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"])

    def preflight(self, exchange: Exchange) -> Reply | None:
        """Return the answer if this is a browser's question whether it may send a request."""
        headers = exchange.headers
        if exchange.line.method != "OPTIONS" or not headers.keys() >= {b"origin", b"access-control-request-method"}:
            return None
        response = self._policy.preflight_response(StarletteHeaders(raw=[*headers.items()]))
        reply = Reply([response.body], status=response.status_code)
        reply.raw_headers = response.raw_headers
        return reply

    def answer_headers(self, headers: Headers) -> list[tuple[bytes, bytes]]:
        origin, vary = headers.get(b"origin"), (b"vary", b"Origin")
        if origin is None or not self._policy.is_allowed_origin(origin.decode("latin-1")):
            return [vary]
        allowed = b"*" if self._policy.allow_all_origins else origin
        return [(b"access-control-allow-origin", allowed), (b"access-control-expose-headers", _EXPOSED), vary]
