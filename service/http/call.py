"""One request, as a route sees it."""

import asyncio
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeVar

import xxhash
from fastapi import Depends, Request
from starlette.types import Scope

from bn_engine.catalog.writer import Write
from bn_engine.catalog.writes import Conditions, Outcome
from bn_engine.errors import excerpt
from bn_engine.layer import CURRENT, Layer, Pin
from service.errors import RequestError
from service.http.reply import Buffer

if TYPE_CHECKING:
    from service.runtime import Runtime

T = TypeVar("T")
P = ParamSpec("P")

SCOPE_KEY = "batchnorm.call"
_LIGHT_RECORD_CELLS = 1 << 17
_IDEMPOTENCY_KEY = re.compile(rb'"([ -~]{1,255})"|([ !#-~][ -~]{0,254})')


class Call:
    __slots__ = (
        "answer_headers",
        "body",
        "engine",
        "headers",
        "heavy",
        "reserved",
        "runtime",
        "scope",
        "version",
    )

    def __init__(self, runtime: "Runtime", scope: Scope) -> None:
        self.runtime = runtime
        self.engine = runtime.engine
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.body: Buffer = b""
        self.heavy = False  # whether its work would hold up the event loop
        self.reserved = 0
        self.version: int | None = None  # for BN-Version, where that is not the layer's current one
        self.answer_headers: list[tuple[bytes, bytes]] = []

    def reserve(self, size: int) -> None:
        """Claim memory before spending it. It is given back when the answer has left."""
        self.runtime.budget.take(size, self.reserved)
        self.reserved += size

    async def layer(self, name: str, pin: Pin = CURRENT, min_version: int = 0) -> Layer:
        cache = self.engine.cache
        layer = cache.peek(name, pin, min_version) or await asyncio.to_thread(cache.get, name, pin, min_version)
        self.version, config = layer.version, layer.config
        if config.feature_names and config.missing == "skip":  # then `{}` is a whole row
            self.heavy |= len(self.body) * config.num_features > _LIGHT_RECORD_CELLS
        return layer

    async def compute(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Small work runs here; large work in a thread, so that small requests need not wait behind it."""
        if not self.heavy:
            return work(*args, **kwargs)
        return await asyncio.wrap_future(self.runtime.threads.submit(work, *args, **kwargs))

    async def commit(self, write: Write[T]) -> T:
        self.version = None
        loop = asyncio.get_running_loop()
        settled = loop.create_future()
        self.engine.writer.enqueue(write, lambda outcome: loop.call_soon_threadsafe(_settle, settled, outcome))
        outcome: T = await settled
        return outcome

    async def update(self, write: Write[Outcome]) -> Outcome:
        """Commit a new version, and note in the answer's headers what became of it."""
        outcome = await self.commit(write)
        self.version = outcome.version
        if outcome.replayed:
            self.mark_replayed()
            if outcome.layer.version != outcome.version:
                self.answer_headers.append((b"bn-computed-with", b"%d" % outcome.layer.version))
        return outcome

    def mark_replayed(self) -> None:
        self.answer_headers.append((b"idempotent-replayed", b"true"))

    def conditions(self, if_version: int | None) -> Conditions:
        """Call this before decoding: outputs are written over the body."""
        header = self.headers.get(b"idempotency-key")
        if header is None:
            return Conditions(if_version)
        match = _IDEMPOTENCY_KEY.fullmatch(header)
        if not match or header == b'""':
            raise RequestError(
                "malformed_header",
                f"Idempotency-Key is 1 to 255 ASCII characters, quoted or bare; got {excerpt(header)}",
            )
        query = sorted(self.scope["query_string"].split(b"&"))
        digest = xxhash.xxh3_128(b"%b?%b\n" % (self.scope["path"].encode(), b"&".join(query)))
        digest.update(self.body)
        return Conditions(if_version, (match[1] or match[2]).decode(), digest.digest())


def _settle(future: asyncio.Future[Any], outcome: object) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


async def _current_call(request: Request) -> Call:
    call: Call = request.scope[SCOPE_KEY]
    return call


CurrentCall = Annotated[Call, Depends(_current_call)]
