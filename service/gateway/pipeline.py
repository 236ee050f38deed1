"""Each request in turn is matched, authorized, read, answered and counted."""

import logging
import time

from starlette.types import ASGIApp, Receive, Scope, Send

from service.errors import as_refusal, drop_tracebacks, error_reply
from service.gateway.bodies import read_body
from service.gateway.framework import ask_fastapi
from service.http.call import Call
from service.http.routing import RouteTable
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
        try:
            try:
                route, path = self._routes.match(scope["method"], scope["path"])
                operation = route.name
                call.granted = granted = runtime.guard.identify(call.headers, route.requirement)
                layer_name = path.get("name", "")  # only now, so that a stranger learns nothing about it
                query = route.query(scope["query_string"])
                runtime.guard.authorize(call.headers, granted, route.requirement, query)
                if route.budgeted:
                    await read_body(call, receive, route, runtime)
                if route.direct:
                    reply = await route.endpoint(call=call, engine=runtime.engine, query=query, **path)
                else:
                    reply = await ask_fastapi(self._app, call)
            except Exception as error:
                reply, code = self._refuse(scope, error)
            self._account(call, reply, operation, layer_name, code, time.perf_counter() - start)
            await reply(scope, receive, send)
        finally:
            runtime.budget.give_back(call.reserved)

    def _refuse(self, scope: Scope, error: Exception) -> tuple[Reply, str]:
        refusal = as_refusal(error)
        reply = error_reply(refusal, scope["path"])
        drop_tracebacks(error)
        if refusal.code == "method_not_allowed":
            reply.raw_headers.append((b"allow", ", ".join(self._routes.methods(scope["path"])).encode()))
        return reply, refusal.code

    def _account(self, call: Call, reply: Reply, operation: str, name: str, code: str | None, seconds: float) -> None:
        """Say what happened: in the answer's headers, the metrics and the log."""
        layer = self._runtime.engine.cache.peek(name)
        version = layer.version if layer and call.version is None else call.version
        if version is not None:
            reply.raw_headers.append((b"bn-version", b"%d" % version))
        reply.raw_headers += call.answer_headers
        self._runtime.counters.count_request(layer, operation, reply.status_code, code, seconds)
        if self._log_every_request:
            details = {"method": call.scope["method"], "path": call.scope["path"], "status": reply.status_code}
            log.debug("request", extra={**details, "code": code, "seconds": round(seconds, 6)})
