"""The routes as the gateway knows them: how each is matched, who may call it, and what its query is."""

import inspect
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, get_type_hints
from urllib.parse import parse_qsl

from fastapi import APIRouter
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from bn_core.errors import excerpt
from bn_engine.errors import explain
from bn_engine.layers.config import StrictSchema
from service.errors import RequestError
from service.http.access import Requirement
from service.http.keys import Access

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

MOST_REMEMBERED = 1 << 14  # requests that differ in their heads; room for one to every layer, and some more
LONGEST_REMEMBERED = 512  # bytes
_NOT_OFFERED = "Triton's statistics, tracing, logging, shared memory and loading are not offered; see /docs"


class _Declaration(NamedTuple):
    requirement: Requirement | None = None
    direct: bool = False
    budgeted: bool = True
    heeds_prefix: bool = False
    audited: bool = False


_DECLARATIONS: dict[Callable[..., Any], _Declaration] = {}


def serves(
    requirement: Requirement,
    *,
    direct: bool = False,
    budgeted: bool = True,
    heeds_prefix: bool = False,
    audited: bool = False,
) -> Callable[[Endpoint], Endpoint]:
    """Declare who may call an endpoint. One without this declaration is refused to everyone.

    A `direct` endpoint reads its own body, and the gateway calls it without FastAPI's dependency
    resolution, which takes longer than all the rest of a small inference.

    The gateway holds a key's prefix against the layer or model in the path. A route without one is refused to such
    keys, unless it says that it `heeds_prefix` itself. What needs `admin` is always `audited`.
    """

    def declare(endpoint: Endpoint) -> Endpoint:
        _DECLARATIONS[endpoint] = _Declaration(requirement, direct, budgeted, heeds_prefix, audited)
        return endpoint

    return declare


class Route:
    def __init__(self, route: APIRoute) -> None:
        self.name, self.path, self.methods, self.endpoint = route.name, route.path, route.methods or (), route.endpoint
        self.api_route = route
        self.pattern, self.documented = route.path_regex, route.include_in_schema
        declared = _DECLARATIONS.get(route.endpoint, _Declaration())
        self.requirement, self.direct, self.budgeted, self.heeds_prefix, self.audited = declared
        self.allowed = {*self.methods, *(["HEAD"] if "GET" in self.methods else [])}
        self.open_inference = route.path.startswith("/v2")
        # A keyed request is traffic of the layer that has its model's name, so its refusals are that layer's too.
        self.layer_parameter = "model" if route.name.endswith("_by_key") else "name"
        self.parameters = [*inspect.signature(route.endpoint).parameters]
        self._strict_query = route.path.startswith("/v1/")
        self._query_model: type[BaseModel] = get_type_hints(route.endpoint).get("query", StrictSchema)
        self._remembered_query = lru_cache(256)(self._parse_query)

    def needed(self, query: BaseModel) -> Access:
        if self.requirement is None:
            raise RequestError("insufficient_scope", "this route declares no scope, so nobody may call it")
        return self.requirement if isinstance(self.requirement, Access) else self.requirement(query)

    def query(self, text: bytes) -> BaseModel:
        return self._remembered_query(text) if len(text) < LONGEST_REMEMBERED else self._parse_query(text)

    def _parse_query(self, text: bytes) -> BaseModel:
        known, values = [field.alias or name for name, field in self._query_model.model_fields.items()], {}
        for name, value in parse_qsl(text.decode("latin-1"), keep_blank_values=True):
            if name in values:
                raise RequestError("invalid_query", f"the query gives {excerpt(name)} twice")
            if name in known:
                values[name] = value
            # A misspelt pin must not serve other statistics.
            elif self._strict_query or (self.open_inference and name in ("snapshot", "version")):
                takes = ", ".join(known) or "none"
                raise RequestError("invalid_query", f"unknown parameter {excerpt(name)}; this route takes {takes}")
        try:
            return self._query_model.model_validate(values)
        except ValidationError as error:
            raise RequestError("invalid_query", explain(error)) from None


class RouteTable:
    def __init__(self, routers: Iterable[APIRouter]) -> None:
        self.all = [Route(r) for router in routers for r in router.routes if isinstance(r, APIRoute)]
        self._remembered_match = lru_cache(MOST_REMEMBERED)(self._match)

    def match(self, method: str, path: str) -> tuple[Route, dict[str, str]]:
        """The route and its path parameters, which the caller must not alter."""
        return (self._remembered_match if len(path) < LONGEST_REMEMBERED else self._match)(method, path)

    def methods(self, path: str) -> list[str]:
        return sorted({method for route in self.all if route.pattern.fullmatch(path) for method in route.allowed})

    def _match(self, method: str, path: str) -> tuple[Route, dict[str, str]]:
        for route in self.all:
            if method in route.allowed and (found := route.pattern.fullmatch(path)):
                return route, found.groupdict()
        if methods := self.methods(path):
            raise RequestError("method_not_allowed", f"{excerpt(path)} takes {', '.join(methods)}, not {method}")
        raise no_route(path)


def no_route(path: str) -> RequestError:
    hint = _NOT_OFFERED if path.startswith("/v2/") else "/docs lists them"
    return RequestError("route_not_found", f"there is no route {excerpt(path)}; {hint}")
