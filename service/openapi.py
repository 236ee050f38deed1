"""The OpenAPI document: what FastAPI derives, plus what the gateway and the codecs add."""

from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from service.errors import PROBLEM_TYPE, Problem
from service.http.access import Access
from service.http.routing import Route, RouteTable

Schema = dict[str, Any]

IDEMPOTENT: Schema = {
    "parameters": [
        {
            "name": "Idempotency-Key",
            "in": "header",
            "description": "A repeat under the same key is answered again, but not applied again.",
            "schema": {"type": "string", "minLength": 1, "maxLength": 255},
        }
    ]
}
_CONDITIONS = {
    "If-Match": "Refuse with 412, unless the layer or model has one of these ETags, or exists if this is `*`.",
    "If-None-Match": "Refuse a write with 412 if the layer or model has one of these ETags, or exists if this is `*`.",
}
_VERSION_HEADER = {"BN-Version": {"description": "The version used or made.", "schema": {"type": "integer"}}}


def reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


_TENSOR = {
    "type": "array",
    "description": "Nested lists of numbers, a flat list, or records by feature name. Null is a missing value.",
    "items": {},  # generators cannot compile a list that may hold itself
}


def schema_of(model: type[BaseModel]) -> Schema:
    """A model's schema, for a body that FastAPI does not see. `describe` moves its `$defs` to the components."""
    return model.model_json_schema(ref_template="#/components/schemas/{model}")


def json_request(model: type[BaseModel], example: object) -> Schema:
    content = {"application/json": {"schema": schema_of(model), "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def describe(app: FastAPI, routes: RouteTable) -> None:
    derive = app.openapi

    @cache
    def document() -> Schema:
        openapi = derive()
        components = openapi["components"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schemas = components["schemas"]
        schemas |= {"Problem": schema_of(Problem), "Tensor": _TENSOR}
        del schemas["HTTPValidationError"], schemas["ValidationError"]
        for route in routes.all:
            for method in route.methods if route.documented else ():
                _complete(openapi["paths"][route.path][method.lower()], route, schemas)
        return openapi

    app.openapi = document  # type: ignore[method-assign]


def _complete(entry: Schema, route: Route, schemas: Schema) -> None:
    for message in (entry.get("requestBody", {}), *entry["responses"].values()):
        for body in message.get("content", {}).values():
            schemas |= body["schema"].pop("$defs", {})
    for parameter in entry.get("parameters", ()):  # a query can leave a parameter out, but not make it null
        schema = parameter["schema"]
        schema |= schema.pop("anyOf", [{}])[0]
    if route.path.startswith("/v1") and ("{name}" in route.path or "{model}" in route.path):
        declared = {parameter["name"].lower() for parameter in entry["parameters"]}
        entry["parameters"] += [
            {"name": name, "in": "header", "description": meaning, "schema": {"type": "string"}}
            for name, meaning in _CONDITIONS.items()
            if name.lower() not in declared
        ]
    responses = entry["responses"]
    responses.pop("422", None)
    if "{name}" in route.path:
        for response in responses.values():
            response["headers"] = _VERSION_HEADER
    if route.path.startswith("/v2"):
        error = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
        content = {"application/json": {"schema": error}}
    else:
        content = {PROBLEM_TYPE: {"schema": reference("Problem")}}
    responses["4XX"] = {"description": "Refused. Nothing changed.", "content": content}
    responses["503"] = {"description": "Overloaded, or the store is away. See Retry-After.", "content": content}
    if route.requirement is not Access.OPEN:
        entry["security"] = [{}, {"key": []}]  # a server without keys asks for none
        if isinstance(route.requirement, Access):
            entry["description"] += f"\n\nScope: `{route.requirement.name.lower()}`."
