"""An exchange over ASGI, for servers other than our own `Connection`."""

import asyncio

from starlette.types import Receive, Scope, Send

from service.http.exchange import Headers, RequestLine, client_left
from service.http.headers import add_header
from service.reply import Buffer, Reply


class AsgiExchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, stall_seconds: float) -> None:
        self.line = RequestLine(scope["method"], scope["path"], scope["query_string"])
        self.headers: Headers = {}
        for name, value in scope["headers"]:
            add_header(self.headers, name, value)
        self._scope, self._receive, self._send = scope, receive, send
        self._stall_seconds = stall_seconds

    def whole_body(self) -> None:
        """ASGI tells of a body only when it is awaited."""

    async def receive(self) -> tuple[Buffer, bool]:
        message = await asyncio.wait_for(self._receive(), self._stall_seconds)
        if message["type"] != "http.request":
            raise client_left()
        return message.get("body", b""), message.get("more_body", False)

    def receive_into(self, destination: memoryview) -> bool:
        return False

    async def send(self, reply: Reply) -> None:
        await reply(self._scope, self._receive, self._send)

    def scope(self) -> Scope:
        return self._scope
