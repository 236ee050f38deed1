"""Each request in turn is matched, authorized, read, answered and counted."""

import logging
import time

from pydantic import BaseModel
from starlette.types import ASGIApp, Receive, Scope, Send

from service.async_engine import AUTHOR
from service.errors import RequestError, as_refusal, drop_tracebacks, error_reply
from service.gateway import journal
from service.gateway.bodies import read_body
from service.gateway.framework import ask_fastapi
from service.http.access import Access
from service.http.call import Call
from service.http.routing import Route, RouteTable
from service.metrics.counters import UNKNOWN_OPERATION
from service.reply import Reply
from service.runtime import Runtime

log = logging.getLogger(__name__)


class Gateway:
    """ASGI middleware around the FastAPI application."""

    def __init__(self, app: ASGIApp, runtime: Runtime, routes: RouteTable) -> None:
        self._app, self._runtime, self._routes = app, runtime, routes
        self._log_every_request = log.isEnabledFor(logging.DEBUG)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, runtime = time.perf_counter(), self._runtime
        call, operation, layer_name, code = Call(scope, runtime.budget, runtime.threads), UNKNOWN_OPERATION, "", None
        identifier = journal.request_id(call.headers)
        try:
            try:
                route, path = self._routes.match(scope["method"], scope["path"])
                operation = route.name
                call.grant = runtime.guard.identify(call.headers, route.requirement)
                named = path.get(route.layer_parameter, "")
                if not call.grant.prefix or call.grant.covers(named):
                    layer_name = named  # only now, so that a stranger learns nothing about it
                query = self._admit(call, route, path)
                if route.budgeted:
                    await read_body(call, receive, route, runtime)
                if route.direct:
                    reply = await route.endpoint(call=call, engine=runtime.engine, query=query, **path)
                else:
                    reply = await ask_fastapi(self._app, call)
            except Exception as error:
                reply, code = self._refuse(call, identifier, error)
            self._account(call, identifier, reply, operation, layer_name, code, time.perf_counter() - start)
            await reply(scope, receive, send)
        finally:
            call.budget.give_back(call.reserved)

    def _admit(self, call: Call, route: Route, path: dict[str, str]) -> BaseModel:
        """Check the key against the route, and give the call its part of the budget. Returns the query."""
        runtime, grant = self._runtime, call.grant
        query = route.query(call.scope["query_string"])
        needed = route.needed(query)
        call.audited = route.audited or needed is Access.ADMIN
        runtime.guard.authorize(call.headers, grant.scope, needed)
        if grant.prefix and not route.heeds_prefix:
            if (name := path.get("name") or path.get("model")) is None:
                raise RequestError("insufficient_scope", "this route is not for a key with a prefix")
            grant.require(name)
        if needed >= Access.WRITE:
            AUTHOR.set(grant.label)
            call.budget = runtime.budget_for_writes
        elif not route.direct:
            call.budget = runtime.budget_for_reports
        return query

    def _refuse(self, call: Call, identifier: bytes, error: Exception) -> tuple[Reply, str]:
        refusal, scope = as_refusal(error), call.scope
        if refusal.code == "internal_error":
            log.error("a request failed", exc_info=error, extra=journal.describe(call, identifier))
        reply = error_reply(refusal, scope["path"])
        drop_tracebacks(error)
        if refusal.code == "method_not_allowed":
            reply.raw_headers.append((b"allow", ", ".join(self._routes.methods(scope["path"])).encode()))
        return reply, refusal.code

    def _account(
        self, call: Call, identifier: bytes, reply: Reply, operation: str, name: str, code: str | None, seconds: float
    ) -> None:
        """Say what happened: in the answer's headers, the metrics and the log."""
        layer = self._runtime.engine.cache.peek(name)
        version = layer.version if layer and call.version is None else call.version
        if version is not None:
            reply.raw_headers.append((b"bn-version", b"%d" % version))
        reply.raw_headers += [(b"x-request-id", identifier), *call.answer_headers]
        self._runtime.counters.count_request(layer, operation, reply.status_code, code, seconds)
        if call.audited or self._log_every_request:
            details = journal.describe(call, identifier) | {"status": reply.status_code, "code": code}
            log.debug("request", extra={**details, "seconds": round(seconds, 6)})
            if call.audited:
                query = call.scope["query_string"][:1000].decode("latin-1")
                journal.audit.info(
                    "audit", extra={**details, "operation": operation, "query": query, "version": version}
                )
