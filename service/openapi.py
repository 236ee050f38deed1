"""The OpenAPI document: what FastAPI derives, plus what the gateway and the codecs add."""

import json
from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from service.errors import PROBLEM_TYPE, Problem
from service.http.keys import Access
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
_RETRYING = """Retry after a 503, a 502 or 504 from a proxy, or no answer. Wait for `Retry-After`, and longer each time.
Such a write may have been applied, so give each write an `Idempotency-Key`, and send the same key with every attempt.
A 4xx has changed nothing, and a repeat would fail alike."""
_INT32_END = 2**31
_OTHER_FORMATS = " This is the JSON answer. `Accept`, or else the request's format, can select another: {}."
_ANSWER_HEADERS = {
    "X-Request-ID": ("string", "The request's own, or a new one. The server's log has it too."),
    "BN-Version": ("integer", "The version used or made."),
    "Idempotent-Replayed": ("boolean", "True if an earlier request with this Idempotency-Key was the one applied."),
    "Retry-After": ("integer", "The seconds to wait before the next attempt."),
    "ETag": ("string", "For If-Match and If-None-Match."),
}


def reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


# Generators cannot compile a list that may hold itself, and make a union of forms hard to use. So this has one form.
_TENSOR = {
    "type": "array",
    "description": "Rows, each with one number a channel. Null is a missing value. The server also takes other "
    "ranks, a flat list with `shape`, and records by feature name, and answers in the same form.",
    "items": {"type": "array", "items": {"type": ["number", "null"], "format": "double"}},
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
        openapi["info"]["description"] = _RETRYING
        components = openapi["components"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schemas = components["schemas"]
        schemas |= {"Problem": schema_of(Problem), "Tensor": _TENSOR}
        del schemas["HTTPValidationError"], schemas["ValidationError"]
        for route in routes.all:
            for method in route.methods if route.documented else ():
                _complete(openapi["paths"][route.path][method.lower()], route, schemas)
        for schema in schemas.values():
            _describe_defaults(schema)
            if "description" in schema:  # the rest of a docstring is for Python's readers
                schema["description"] = schema["description"].partition("\f")[0].strip()
        _size_numbers(openapi)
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
        entry["parameters"] = entry["parameters"] + [
            {"name": name, "in": "header", "description": meaning, "schema": {"type": "string"}}
            for name, meaning in _CONDITIONS.items()
        ]
    _complete_answers(entry, route)
    if (needed := route.requirement) is not Access.OPEN:
        entry["security"] = [{}, {"key": []}]  # a server without keys asks for none
        scope = f"`{needed.name.lower()}`." if isinstance(needed, Access) else needed.__doc__
        entry["description"] += f"\n\nScope: {scope}"


def _complete_answers(entry: Schema, route: Route) -> None:
    answers = entry["responses"]
    answers.pop("422", None)
    applies = {
        "X-Request-ID": True,
        "BN-Version": "{name}" in route.path or route.layer_parameter == "model",
        "Idempotent-Replayed": IDEMPOTENT["parameters"][0] in entry.get("parameters", ()),
        "ETag": "304" in answers,
    }
    for answer in answers.values():
        answer["headers"] = _headers(*filter(applies.get, applies))
        content = answer.get("content", {})
        if "application/json" in content and len(content) > 1:  # a generator would type the answer as any of them
            answer["content"] = {"application/json": content.pop("application/json")}
            answer["description"] += "." + _OTHER_FORMATS.format(", ".join(content))
    if route.open_inference:
        error = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
        content = {"application/json": {"schema": error}}
    else:
        content = {PROBLEM_TYPE: {"schema": reference("Problem")}}
    for status, description, headers in (
        ("4XX", "Refused. Nothing changed.", _headers("X-Request-ID")),
        ("503", "Overloaded, or the store is away. Retry.", _headers("X-Request-ID", "Retry-After")),
    ):
        answers[status] = {"description": description, "content": content, "headers": headers}


def _headers(*names: str) -> Schema:
    return {
        name: {"description": _ANSWER_HEADERS[name][1], "schema": {"type": _ANSWER_HEADERS[name][0]}} for name in names
    }


def _describe_defaults(schema: Schema) -> None:
    """Generators make a field with a default required, or send the default, which may contradict another field."""
    for field in schema.get("properties", {}).values():
        if (default := field.pop("default", None)) is not None:
            field["description"] = f"{field.get('description', '')} Default: {json.dumps(default)}.".strip()


def _size_numbers(node: Any) -> None:
    """Without a format, Java takes 32 bits for an integer, which a count or a stream's position outgrows."""
    if isinstance(node, dict):
        if node.get("type") == "number":
            node["format"] = "double"
        elif node.get("type") == "integer" and node.get("maximum", _INT32_END) >= _INT32_END:
            node["format"] = "int64"
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _size_numbers(child)
