"""Each request in turn is admitted, read, answered and counted."""

import logging
import time

from starlette.types import ASGIApp, Receive, Scope, Send

from bn_core.errors import BatchNormError
from service.async_engine import AUTHOR, PRECONDITIONS
from service.errors import as_refusal, drop_tracebacks, error_reply
from service.gateway import bodies, journal
from service.gateway.admission import Admission, Admissions
from service.gateway.cross_origin import CrossOrigin
from service.gateway.framework import ask_fastapi
from service.http.asgi import AsgiExchange
from service.http.call import Call
from service.http.exchange import Exchange
from service.http.routing import RouteTable
from service.reply import Reply
from service.runtime import Runtime

log = logging.getLogger(__name__)

# The refusals that depend on a layer's config. All come before the body or the store is changed.
_REFUSED_BY_A_CONFIG = frozenset(
    ["shape_mismatch", "column_mismatch", "config_conflict", "non_finite_input", "batch_too_small", "not_acceptable"]
)


class Gateway:
    """Stands before the FastAPI application. Our own connection calls `answer`, and any other server speaks ASGI."""

    def __init__(self, app: ASGIApp, runtime: Runtime, routes: RouteTable) -> None:
        self._app, self._runtime, self._routes = app, runtime, routes
        self._admissions = Admissions(runtime, routes)
        self._cross_origin = CrossOrigin(app, runtime.settings.origins) if runtime.settings.origins else None
        self._log_every_request = log.isEnabledFor(logging.DEBUG)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self.answer(AsgiExchange(scope, receive, send, self._runtime.settings.upload_timeout))
        else:
            await self._app(scope, receive, send)

    async def answer(self, exchange: Exchange) -> None:
        if self._cross_origin and (preflight := self._cross_origin.preflight(exchange)):
            return await exchange.send(preflight)
        start = time.perf_counter()
        admission = self._admissions.of(exchange.line, exchange.headers)
        call = Call(exchange.line, exchange.headers, admission.grant, admission.budget, self._runtime.threads)
        identifier, code = journal.request_id(exchange.headers), None
        try:
            try:
                if admission.refusal:
                    raise admission.refusal
                if admission.writes:
                    AUTHOR.set(admission.grant.label)
                    PRECONDITIONS.set(admission.preconditions)
                elif admission.preconditions:
                    engine = self._runtime.engine
                    await engine.look_up(admission.preconditions.check_read, engine, admission.pin)
                if admission.body and not bodies.take_if_here(call, exchange, admission.body):
                    await bodies.read(call, exchange, admission.body)
                reply = (admission.repeat and admission.repeat(call)) or await self._route(admission, call, exchange)
            except Exception as error:
                reply, code = self._refuse(call, identifier, error)
            self._account(admission, call, identifier, reply, code, time.perf_counter() - start)
            await exchange.send(reply)
        finally:
            call.budget.give_back(call.reserved)

    async def _route(self, admission: Admission, call: Call, exchange: Exchange) -> Reply:
        if not admission.endpoint:
            return await ask_fastapi(self._app, call, exchange.scope(), admission.matched)
        held, engine = call.reserved, self._runtime.engine
        try:
            reply: Reply = await admission.endpoint(call, *admission.arguments)
        except BatchNormError as error:
            # Another process may have created the layer again a moment ago, and the body may be right for the new one.
            if error.code not in _REFUSED_BY_A_CONFIG or not call.layers:
                raise
            if not await engine.look_up(engine.cache.were_replaced, call.layers):
                raise
            drop_tracebacks(error)
            call.reserve(held - call.reserved)
            reply = await admission.endpoint(call, *admission.arguments)
        admission.repeat = call.repeat or admission.repeat
        return reply

    def _refuse(self, call: Call, identifier: bytes, error: Exception) -> tuple[Reply, str]:
        refusal, path = as_refusal(error), call.line.path
        if refusal.code == "internal_error":
            log.error("a request failed", exc_info=error, extra=journal.describe(call, identifier))
        reply = error_reply(refusal, path)
        drop_tracebacks(error)
        if refusal.code == "method_not_allowed":
            reply.raw_headers.append((b"allow", ", ".join(self._routes.methods(path)).encode()))
        return reply, refusal.code

    def _account(
        self, admission: Admission, call: Call, identifier: bytes, reply: Reply, code: str | None, seconds: float
    ) -> None:
        """Say what happened: in the answer's headers, the metrics and the log."""
        layer = self._runtime.engine.cache.peek(admission.layer_name)
        version = layer.version if layer and call.version is None else call.version
        if version is not None:
            reply.raw_headers.append((b"bn-version", b"%d" % version))
        reply.raw_headers += [(b"x-request-id", identifier), *call.answer_headers]
        if self._cross_origin:
            reply.raw_headers += self._cross_origin.answer_headers(call.headers)
        self._runtime.counters.count_request(layer, admission.operation, reply.status_code, code, seconds)
        if admission.audited or self._log_every_request:
            details = journal.describe(call, identifier) | {"status": reply.status_code, "code": code}
            log.debug("request", extra={**details, "seconds": round(seconds, 6)})
            if admission.audited:
                asked = {"operation": admission.operation, "query": call.line.query[:1000].decode("latin-1")}
                journal.audit.info("audit", extra={**details, **asked, "version": version})
