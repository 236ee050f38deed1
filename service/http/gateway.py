"""The one door: every request is matched, authorized, read, answered and counted here."""

import logging
import time
from collections.abc import AsyncIterator

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bn_engine.errors import BatchNormError, explain_findings
from service.codecs import JSON, codec_for, media_type_of, unsupported_media_type
from service.errors import RequestError, error_reply
from service.http.access import Access
from service.http.call import SCOPE_KEY, Call
from service.http.operations import Operation, Operations
from service.http.reply import Buffer, Reply
from service.http.uploads import read_body
from service.metrics.counters import UNKNOWN_OPERATION
from service.oip.wire import header_length
from service.runtime import Runtime

log = logging.getLogger(__name__)

_DOCUMENT_BYTES = 16 << 20  # a config with 65,536 long names; FastAPI parses documents on the event loop
_DOCUMENT_GROWTH = 24  # JSON as Python objects, at worst
# Below these sizes, a request's work takes about a millisecond at most, unless it waits for a GPU.
_LIGHT_BINARY_BYTES = 1 << 20
_LIGHT_TEXT_BYTES = 1 << 18


class Gateway:
    """ASGI middleware around the FastAPI application."""

    def __init__(self, app: ASGIApp, runtime: Runtime, operations: Operations) -> None:
        self._app = app
        self._runtime = runtime
        self._operations = operations
        self._log_every_request = log.isEnabledFor(logging.DEBUG)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, runtime = time.perf_counter(), self._runtime
        call, name, layer_name, code = Call(runtime, scope), UNKNOWN_OPERATION, "", None
        try:
            try:
                operation, path = self._operations.match(scope["method"], scope["path"])
                name = operation.name
                granted = Access.OPEN if operation.requirement is Access.OPEN else runtime.guard.identify(call.headers)
                layer_name = path.get("name", "")  # only now, so that a stranger learns nothing about it
                reply = await self._answer(call, receive, operation, path, granted)
            except Exception as error:
                refusal = _as_refusal(error)
                reply, code = error_reply(refusal, scope["path"]), refusal.code
                _drop_tracebacks(error)
                if code == "method_not_allowed":
                    reply.raw_headers.append((b"allow", ", ".join(self._operations.methods(scope["path"])).encode()))
            layer = runtime.engine.cache.peek(layer_name)
            version = layer.version if layer and call.version is None else call.version
            if version is not None:
                reply.raw_headers.append((b"bn-version", b"%d" % version))
            reply.raw_headers += call.answer_headers
            seconds = time.perf_counter() - start
            runtime.counters.count_request(layer, name, reply.status_code, code, seconds)
            if self._log_every_request:
                details = {"method": scope["method"], "path": scope["path"], "status": reply.status_code}
                log.debug("request", extra={**details, "code": code, "seconds": round(seconds, 6)})
            return await reply(scope, receive, send)
        finally:
            runtime.budget.give_back(call.reserved)

    async def _answer(
        self, call: Call, receive: Receive, operation: Operation, path: dict[str, str], granted: Access
    ) -> Reply:
        runtime, settings, needed = self._runtime, self._runtime.settings, operation.requirement
        if needed is None:
            raise RequestError("insufficient_scope", "this route declares no scope, so nobody may call it")
        query = operation.query(call.scope["query_string"])
        runtime.guard.authorize(call.headers, granted, needed if isinstance(needed, Access) else needed(query))
        if not operation.budgeted:
            return await self._through_router(call)
        if not operation.direct:
            call.body = await read_body(call, receive, min(settings.max_text_bytes, _DOCUMENT_BYTES))
            call.reserve(len(call.body) * _DOCUMENT_GROWTH)
            return await self._through_router(call)
        json_length = header_length(call.headers) if operation.open_inference else None
        codec = codec_for(call.headers.get(b"content-type", b""))
        binary = codec.binary or json_length is not None
        limit = settings.max_binary_bytes if binary else settings.max_text_bytes
        call.body = await read_body(call, receive, limit, json_length or 0)
        light = min(_LIGHT_BINARY_BYTES if binary else _LIGHT_TEXT_BYTES, runtime.gpu_from_values)
        call.heavy = len(call.body) >= light or codec.tables_only  # a table's size says little of its work
        reply: Reply = await operation.route.endpoint(call=call, query=query, **path)
        return reply

    async def _through_router(self, call: Call) -> Reply:
        """Let FastAPI validate and answer, and collect its answer. Its errors come back as exceptions."""
        content_type = call.headers.get(b"content-type", b"")
        if call.body and media_type_of(content_type) not in (
            "",
            JSON.media_type,
            "application/merge-patch+json",
        ):
            raise unsupported_media_type(content_type, [JSON.media_type])
        reply, parts = Reply(), list[Buffer]()

        async def requests() -> AsyncIterator[Message]:
            yield {"type": "http.request", "body": bytes(call.body)}
            yield {"type": "http.disconnect"}

        async def collect(message: Message) -> None:
            if message["type"] == "http.response.start":
                reply.status_code, reply.raw_headers = message["status"], list(message["headers"])
            else:
                parts.append(message.get("body", b""))

        await self._app({**call.scope, SCOPE_KEY: call}, requests().__anext__, collect)
        reply.parts, reply.size = parts, sum(map(len, parts))
        return reply


async def refuse_invalid_request(_: Request, error: Exception) -> Reply:
    """FastAPI's handler for a body that it cannot parse or validate: pass it on as one of our errors."""
    if not isinstance(error, RequestValidationError):
        raise RequestError("malformed_body", "the body is not JSON that can be read")
    for finding in error.errors():
        _drop_tracebacks(finding.get("ctx", {}).get("error"))  # what a validator raised
    findings = [{**finding, "loc": finding["loc"][1:] or finding["loc"]} for finding in error.errors()[:5]]
    if findings[0]["type"] == "json_invalid":
        reason, position = findings[0]["ctx"]["error"], findings[0]["loc"][0]
        raise RequestError("malformed_body", f"the body is not JSON: {reason} at character {position}")
    raise RequestError("invalid_value", explain_findings(findings))


def _as_refusal(error: Exception) -> BatchNormError:
    if isinstance(error, BatchNormError):
        return error
    if isinstance(error, MemoryError):
        return RequestError("overloaded", "the server ran out of memory for this request; try again")
    log.error("a request failed", exc_info=error)
    return RequestError("internal_error", "the server failed; its log has the cause")


def _drop_tracebacks(error: object) -> None:
    """They lead to frames that hold both the error and the body, a cycle that would outlive the body's budget."""
    while isinstance(error, BaseException):
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
