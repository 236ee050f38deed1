"""What a request's head decides: its route, its caller's rights, its query and the rules for its body.

That work is the same for every request with the same head, so it is remembered. It rests only on the routes and the
settings, which last as long as the process. Nothing decided here may depend on a layer, the store or the
server's state.
"""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel
from starlette.types import Scope

from bn_engine.layers.layer import CURRENT, Pin
from service.errors import RequestError
from service.gateway.bodies import BodyRules, body_rules
from service.http.budget import Budget
from service.http.call import Repeat
from service.http.exchange import Headers, RequestLine
from service.http.headers import check_single_headers
from service.http.keys import NOTHING, Access, Grant
from service.http.preconditions import Preconditions
from service.http.routing import LONGEST_REMEMBERED, MOST_REMEMBERED, Route, RouteTable
from service.metrics.counters import UNKNOWN_OPERATION
from service.runtime import Runtime

# The only headers that an admission gets to see. So the others, such as X-Request-ID, may differ in every request.
_DECIDING = (
    *(b"authorization", b"origin", b"host", b"content-type", b"inference-header-content-length"),
    *(b"accept", b"if-match", b"if-none-match"),
)
_PASSING = {"if_version", "start"}  # a query with one of these hardly comes twice


@dataclass(slots=True)
class Admission:
    """A refused one has what was known by then, for the metrics and the log."""

    budget: Budget
    operation: str = UNKNOWN_OPERATION
    grant: Grant = NOTHING
    layer_name: str = ""
    audited: bool = False
    writes: bool = False
    preconditions: Preconditions | None = None
    pin: Pin = CURRENT  # of a read with preconditions
    body: BodyRules | None = None  # None if the route reads no body
    endpoint: Any = None  # a direct route's, which takes the call and then `arguments`
    arguments: list[Any] = field(default_factory=list)
    matched: Scope = field(default_factory=dict)  # for FastAPI: the route and its path parameters
    refusal: Exception | None = None
    repeat: Repeat | None = None  # answers a request like the last one. It checks for itself that it still holds


class Admissions:
    def __init__(self, runtime: Runtime, routes: RouteTable) -> None:
        self._runtime, self._routes = runtime, routes
        self._remembered: dict[tuple[Any, ...], Admission] = {}

    def of(self, line: RequestLine, headers: Headers) -> Admission:
        head = (line, *map(headers.get, _DECIDING))
        return self._remembered.get(head) or self._fresh(head)

    def _fresh(self, head: tuple[Any, ...]) -> Admission:
        """Refusals are not remembered, so a stranger cannot fill this table, nor leave a wrong key in it."""
        line, *values = head
        headers = {name: value for name, value in zip(_DECIDING, values, strict=True) if value is not None}
        admission = Admission(self._runtime.budget)
        try:
            query = self._admit(admission, line, headers)
        except Exception as error:
            admission.refusal = error
            return admission
        size = len(line.path) + len(line.query) + sum(map(len, headers.values()))
        may_return = not admission.preconditions and _PASSING.isdisjoint(query.model_fields_set)
        if admission.endpoint and size < LONGEST_REMEMBERED and may_return:
            if len(self._remembered) >= MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[head] = admission
        return admission

    def _admit(self, admission: Admission, line: RequestLine, headers: Headers) -> BaseModel:
        """Fill in the admission, or raise its refusal. Returns the query."""
        runtime = self._runtime
        check_single_headers(headers)
        route, path = self._routes.match(line.method, line.path)
        admission.operation = route.name
        admission.grant = grant = runtime.guard.identify(headers, route.requirement)
        named = path.get(route.layer_parameter, "")
        if not grant.prefix or grant.covers(named):
            admission.layer_name = named  # only now, so that a stranger learns nothing about it
        query = route.query(line.query)
        needed = route.needed(query)
        admission.audited = route.audited or needed is Access.ADMIN
        runtime.guard.authorize(headers, grant.scope, needed)
        _require_within_prefix(grant, route, path)
        admission.writes = needed >= Access.WRITE
        admission.preconditions = Preconditions.of(line.method, headers, path)
        if admission.preconditions:
            admission.pin = Pin(getattr(query, "snapshot", None), getattr(query, "version", None))
        if admission.writes:
            admission.budget = runtime.budget_for_writes
        elif not route.direct:
            admission.budget = runtime.budget_for_reports
        if route.budgeted:
            admission.body = body_rules(route, headers, runtime)
        if route.direct:
            known = {"engine": runtime.engine, "query": query, **path}
            admission.endpoint, admission.arguments = route.endpoint, [known[name] for name in route.parameters[1:]]
        else:
            admission.matched = {"route": route.api_route, "path_params": path}
        return query


def _require_within_prefix(grant: Grant, route: Route, path: dict[str, str]) -> None:
    if grant.prefix and not route.heeds_prefix:
        name = path.get("name") or path.get("model")
        if name is None:
            raise RequestError("insufficient_scope", "this route is not for a key with a prefix")
        grant.require(name)
