"""OpenAPI for the bodies that the codecs read, which no pydantic model validates."""

from collections.abc import Iterable
from typing import Any

from service.codecs import CODECS, NAMED_TENSOR_CODECS
from service.codecs.base import Codec
from service.openapi import reference

_BATCH = [[1.0, 10.0, 100.0], [3.0, 30.0, 300.0]]
_SHAPE = {
    "type": ["array", "null"],
    "items": {"type": "integer", "minimum": 0},
    "maxItems": 8,
    "description": "The shape of a flat list.",
}
_VERSION = {"type": "integer"}
_PER_CHANNEL = {"type": ["array", "null"], "items": {"type": "number"}}
_TENSOR = reference("Tensor")


def content(codecs: Iterable[Codec], json_schema: dict[str, Any], example: object) -> dict[str, Any]:
    """One entry a format: `json_schema` for JSON, and an opaque string for the others."""
    return {
        codec.media_type: {"schema": json_schema, "example": example}
        if codec.media_type == "application/json"
        else {"schema": {"type": "string", **({"format": "binary"} if codec.binary else {})}}
        for codec in codecs
    }


def _object(name: str, required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": required | optional, "required": [*required]}
    return reference(name) | {"$defs": {name: schema | {"additionalProperties": False}}}


def _operation(request: dict[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": request}, "responses": {"200": {"content": answer}}}


_DATA = content(CODECS, _object("BatchRequest", {"data": _TENSOR}, shape=_SHAPE), {"data": _BATCH})

NORMALIZE = _operation(
    _DATA,
    content(
        CODECS,
        _object("BatchAnswer", {"data": _TENSOR, "version": _VERSION}, shape=_SHAPE),
        {"data": [[-1.0, -1.0, -1.0], [1.0, 1.0, 1.0]], "version": 1},
    ),
)
OBSERVE = _operation(
    _DATA, content(CODECS, _object("ObserveAnswer", {"version": _VERSION}, data=_TENSOR, shape=_SHAPE), {"version": 1})
)
BACKWARD = _operation(
    content(
        NAMED_TENSOR_CODECS,
        _object("BackwardRequest", {"data": _TENSOR, "grad_output": _TENSOR}, shape=_SHAPE),
        {"data": _BATCH, "grad_output": [[1.0, 1.0, 1.0], [1.0, 1.0, 1.0]]},
    ),
    content(
        NAMED_TENSOR_CODECS,
        _object(
            "BackwardAnswer",
            {"grad_input": _TENSOR, "grad_weight": _PER_CHANNEL, "grad_bias": _PER_CHANNEL, "version": _VERSION},
            shape=_SHAPE,
        ),
        {"grad_input": [[0.0] * 3] * 2, "grad_weight": [0.0] * 3, "grad_bias": [2.0] * 3, "version": 1},
    ),
)


def _rows_request(name: str, example: object, **more: Any) -> dict[str, Any]:
    """Exactly one of the fields that hold rows. As a `oneOf` it would trouble generated clients."""
    shards = {"type": ["array", "null"], "items": reference("ShardBody"), "description": "In place of `data`."}
    schema = _object(name, {}, data={"anyOf": [_TENSOR, {"type": "null"}]}, shape=_SHAPE, shards=shards, **more)
    return {"requestBody": {"required": True, "content": content(CODECS, schema, example)}}


COMPARE = _rows_request("CompareRequest", {"data": _BATCH})
BASELINE = _rows_request(
    "BaselineRequest",
    {"shards": [{"count": 100, "mean": [2.0, 20.0, 200.0], "var": [1.0, 100.0, 10000.0]}]},
    window={"type": "integer", "minimum": 1, "description": "In place of `data`: so many seconds of recorded traffic."},
)

_RECORDS = {"data": [{"sensor": "north", "a": 1.0, "b": 10.0}, {"sensor": "north", "a": 3.0, "b": 30.0}]}
_TABLE_CODECS = [codec for codec in CODECS if codec.tables_only or not codec.binary]
_KEYED = {
    "type": "array",
    "description": "Records: the key, and numbers by feature name.",
    "items": {"type": "object", "additionalProperties": True},
}
_TABLE = content(_TABLE_CODECS, _object("KeyedRequest", {"data": _KEYED}), _RECORDS)

KEYED_INFER = _operation(
    _TABLE,
    content(_TABLE_CODECS, _object("KeyedAnswer", {"data": _KEYED, "version": _VERSION}), _RECORDS | {"version": 1}),
)
KEYED_OBSERVE = {"requestBody": {"required": True, "content": _TABLE}}
