"""The routes whose bodies FastAPI validates. Their answers and errors come back to the gateway like the others'."""

from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bn_engine.errors import explain_findings
from service.codecs import JSON, media_type_of, unsupported_media_type
from service.errors import RequestError, drop_tracebacks
from service.http.call import SCOPE_ENTRY, Call
from service.reply import JSON_TYPE, Buffer, Reply


def skip_matching(app: FastAPI) -> None:
    """Make the application hand each request to the route that the gateway has matched."""
    original = app.router.middleware_stack

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await (scope["route"].handle if scope["type"] == "http" else original)(scope, receive, send)

    app.router.middleware_stack = dispatch


async def ask_fastapi(app: ASGIApp, call: Call, scope: Scope, matched: Scope) -> Reply:
    content_type = call.headers.get(b"content-type", b"")
    if call.body and media_type_of(content_type) not in ("", JSON.media_type, "application/merge-patch+json"):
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

    method = call.line.method.replace("HEAD", "GET")  # the protocol drops the body
    headers = [*{**call.headers, b"content-type": JSON_TYPE}.items()]  # FastAPI would not take a body without one
    scope = {**scope, **matched, "method": method, "headers": headers, SCOPE_ENTRY: call}
    await app(scope, requests().__anext__, collect)
    reply.parts, reply.size = parts, sum(map(len, parts))
    return reply


async def refuse_invalid_request(_: Request, error: Exception) -> Reply:
    """FastAPI's handler for a body that it cannot parse or validate: pass it on as one of our errors."""
    if not isinstance(error, RequestValidationError):
        raise RequestError("malformed_body", "the body is not JSON that can be read")
    for finding in error.errors():
        drop_tracebacks(finding.get("ctx", {}).get("error"))  # what a validator raised
    findings = [{**finding, "loc": finding["loc"][1:] or finding["loc"]} for finding in error.errors()[:5]]
    if findings[0]["type"] == "json_invalid":
        reason, position = findings[0]["ctx"]["error"], findings[0]["loc"][0]
        raise RequestError("malformed_body", f"the body is not JSON: {reason} at character {position}")
    raise RequestError("invalid_value", explain_findings(findings))
