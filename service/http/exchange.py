"""What a server and the gateway know of each other."""

from collections.abc import Coroutine
from typing import Any, NamedTuple, Protocol

from starlette.types import Scope

from service.errors import RequestError
from service.reply import Buffer, Reply

Headers = dict[bytes, bytes]  # by their names in lower case; `add_header` joins a repeated one


class RequestLine(NamedTuple):
    method: str
    path: str  # without its percent escapes
    query: bytes


class Exchange(Protocol):
    """One request, whose head has arrived, and the way to answer it."""

    line: RequestLine
    headers: Headers

    def whole_body(self) -> Buffer | None:
        """Return the body if all of it is here already."""

    async def receive(self) -> tuple[Buffer, bool]:
        """Return the next part of the body, and whether more follows.

        Raises `TimeoutError` if the body stalls, and `client_left()` if it will never come.
        """

    def receive_into(self, destination: memoryview) -> bool:
        """Offer the memory for exactly the rest of the body. If it is taken, `receive` returns views of it."""

    async def send(self, reply: Reply) -> None:
        """Answer. For a large reply this returns when it has left."""

    def scope(self) -> Scope:
        """Return the request's head as ASGI has it."""


class Answerer(Protocol):
    def answer(self, exchange: Exchange) -> Coroutine[Any, Any, None]:
        """Answer one request."""


def client_left() -> RequestError:
    return RequestError("client_disconnected", "the client left before its body was complete")
