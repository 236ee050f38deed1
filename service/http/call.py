"""One request, as a route sees it: what came, what it may spend, and what its answer's headers will say."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Annotated, Any, ParamSpec, TypeVar

import xxhash
from fastapi import Depends, Request

from bn_core.errors import excerpt
from bn_engine.layers.layer import Layer
from bn_engine.operations.conditions import Conditions, Offsets
from bn_engine.operations.writes import Outcome
from service.errors import RequestError
from service.http.budget import Budget
from service.http.exchange import Headers, RequestLine
from service.http.keys import Grant
from service.libraries import LOADER, NotLoaded
from service.reply import Buffer, Reply

T = TypeVar("T")
P = ParamSpec("P")

SCOPE_ENTRY = "batchnorm.call"
REPLAYED = (b"idempotent-replayed", b"true")
_IDEMPOTENCY_KEY = re.compile(rb'"([ -~]{1,255})"|([ !#-~][ -~]{0,254})')
_LIGHT_RECORD_CELLS = 1 << 17


class Call:
    __slots__ = (
        "_threads",
        "answer_headers",
        "body",
        "budget",
        "grant",
        "headers",
        "heavy",
        "layers",
        "line",
        "repeat",
        "reserved",
        "version",
    )

    def __init__(self, line: RequestLine, headers: Headers, grant: Grant, budget: Budget, threads: Executor) -> None:
        self.line = line
        self.headers = headers
        self.grant = grant
        self.budget = budget
        self._threads = threads
        self.body: Buffer = b""
        self.heavy = False  # whether its work would hold up the event loop
        self.reserved = 0
        self.layers: tuple[Layer, ...] = ()  # the cached ones that its body is read for
        self.version: int | None = None  # for BN-Version, where that is not the layer's current one
        self.answer_headers: list[tuple[bytes, bytes]] = []
        self.repeat: Repeat | None = None  # a route may set it, to answer the next request with this head

    def reserve(self, size: int) -> None:
        """Claim memory before spending it. It is given back when the answer has left."""
        self.budget.take(size, self.reserved)
        self.reserved += size

    async def compute(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Small work runs here; large work in a thread, so that small requests need not wait behind it."""
        reserved = self.reserved
        try:
            if not self.heavy:
                return work(*args, **kwargs)
            return await asyncio.wrap_future(self._threads.submit(work, *args, **kwargs))
        except NotLoaded as error:
            library = error.library
        self.reserve(reserved - self.reserved)
        await asyncio.wrap_future(LOADER.submit(library.load))
        return await self.compute(work, *args, **kwargs)

    def uses(self, layer: Layer) -> Layer:
        self.layers, self.version, config = (layer,), layer.version, layer.config
        if config.feature_names and config.missing == "skip":  # then `{}` is a whole row
            self.heavy |= len(self.body) * config.num_features > _LIGHT_RECORD_CELLS
        return layer

    def note_unfitted(self, channels: int) -> None:
        if channels:
            self.answer_headers.append((b"bn-unfitted", b"%d" % channels))

    def made(self, outcome: Outcome) -> Outcome:
        """Say in the answer's headers what became of a write."""
        self.version = outcome.version
        if outcome.replayed:
            self.answer_headers.append(REPLAYED)
            if outcome.layer.version != outcome.version:
                self.answer_headers.append((b"bn-computed-with", b"%d" % outcome.layer.version))
        return outcome

    def conditions(self, if_version: int | None, offsets: Offsets | None = None) -> Conditions:
        """For a write. If it is refused, the answer names the current version."""
        self.version, header = None, self.headers.get(b"idempotency-key")
        if header is None:
            return Conditions(if_version, offsets=offsets)
        if not (match := _IDEMPOTENCY_KEY.fullmatch(header)):
            rule = "Idempotency-Key is 1 to 255 ASCII characters, quoted or bare"
            raise RequestError("malformed_header", f"{rule}; got {excerpt(header)}")
        return Conditions(if_version, (match[1] or match[2]).decode(), former_fingerprint=self._digest, offsets=offsets)

    def model_conditions(self) -> Conditions:
        """For a write to a whole model, which is known again by the request's bytes."""
        key = self.conditions(None).key
        fingerprint = b"" if key is None else xxhash.xxh3_128_digest(self.line.method.encode() + self._digest())
        return Conditions(key=key, fingerprint=fingerprint)

    def _digest(self) -> bytes:
        query = sorted(self.line.query.split(b"&"))
        digest = xxhash.xxh3_128(b"%b?%b\n" % (self.line.path.encode(), b"&".join(query)))
        digest.update(self.body)
        return digest.digest()


Repeat = Callable[[Call], Reply | None]  # answers as its route would, without waiting; None if it cannot


async def _current_call(request: Request) -> Any:
    return request.scope[SCOPE_ENTRY]


CurrentCall = Annotated[Call, Depends(_current_call)]
