"""Reading and setting a layer's statistics and parameters directly."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Query
from numpy.typing import ArrayLike
from pydantic import Field

from bn_core.errors import InvalidInput, excerpt
from bn_engine import writes
from bn_engine.layers.config import StrictSchema
from service.async_engine import AsyncEngine, CurrentEngine
from service.codecs import JSON, NAMED_TENSOR_CODECS, SAFETENSORS, negotiate
from service.codecs.safetensors import read_tensors, write_tensors
from service.http.call import Call, CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.openapi import IDEMPOTENT, schema_of
from service.reply import Reply
from service.schemas.layers import (
    COUNTS_SCHEMA,
    LayerDocument,
    Number,
    StateDocument,
    Vector,
    document_reply,
    read_document,
    reserve_document,
)
from service.schemas.queries import LayerName, ReadQuery, WriteQuery
from service.schemas.tensors import content

router = APIRouter(prefix="/v1/layers/{name}", tags=["state"])


class StateChanges(StrictSchema):
    """Any subset of the state. Under `exact`, statistics need `count`."""

    running_mean: Vector | None = None
    running_var: Vector | None = None
    weight: Vector | None = None
    bias: Vector | None = None
    num_batches_tracked: Number | None = None
    count: Annotated[Number | Vector | None, COUNTS_SCHEMA] = None
    batches: Annotated[Number | Vector | None, COUNTS_SCHEMA] = None


class Step(StrictSchema):
    grad_weight: Vector
    grad_bias: Vector
    lr: Number = Field(ge=0, description="The learning rate.")


class NoFields(StrictSchema):
    pass


_STATE_EXAMPLE = {"running_mean": [2.0, 20.0, 200.0], "running_var": [1.0, 100.0, 10000.0]}
_STEP_EXAMPLE = {"grad_weight": [0.1, 0.0, -0.1], "grad_bias": [0.0, 0.2, 0.0], "lr": 0.01}


def _tensors_request(schema: type[StrictSchema], example: object) -> dict[str, Any]:
    formats = content(NAMED_TENSOR_CODECS, schema_of(schema), example)
    return {"requestBody": {"required": True, "content": formats}} | IDEMPOTENT


@router.get(
    "/state",
    response_model=StateDocument,
    responses={200: {"content": {SAFETENSORS.media_type: {"schema": {"type": "string", "format": "binary"}}}}},
)
@serves(Access.READ)
async def get_state(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[ReadQuery, Query()]
) -> Reply:
    """The state alone, as JSON or, by `Accept`, as safetensors."""
    layer = call.uses(await engine.layer(name, query.pin, query.min_version))
    reserve_document(call, layer)
    fields = layer.state.fields(layer.config)
    if negotiate(b"", call.headers.get(b"accept", b""), True)[1] is JSON:
        return Reply.json(fields)
    return Reply(write_tensors(fields, layer.version), SAFETENSORS.media_type.encode())


@router.put("/state", response_model=LayerDocument, openapi_extra=_tensors_request(StateChanges, _STATE_EXAMPLE))
@serves(Access.WRITE, direct=True, audited=True)
async def put_state(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[WriteQuery, Query()]
) -> Reply:
    """Replace any of the state's fields."""
    fields = await call.compute(_read_fields, call, StateChanges)
    if not fields:
        raise InvalidInput("invalid_value", f"give at least one of {[*StateChanges.model_fields]}")
    return await apply_change(call, engine, name, writes.importing(fields), query)


@router.post("/step", response_model=LayerDocument, openapi_extra=_tensors_request(Step, _STEP_EXAMPLE))
@serves(Access.WRITE, direct=True)
async def step(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[WriteQuery, Query()]
) -> Reply:
    """One step of plain SGD on γ and β."""
    fields = await call.compute(_read_fields, call, Step)
    if fields.keys() != Step.model_fields.keys():
        raise InvalidInput("invalid_value", f"expected {[*Step.model_fields]}, got {excerpt([*fields])}")
    return await apply_change(call, engine, name, writes.stepping(**fields), query)  # type: ignore[arg-type]


@router.post("/reset", response_model=LayerDocument, openapi_extra=IDEMPOTENT)
@serves(Access.ADMIN)
async def reset(
    call: CurrentCall,
    engine: CurrentEngine,
    name: LayerName,
    query: Annotated[WriteQuery, Query()],
    body: NoFields | None = None,
) -> Reply:
    """Set statistics and counters back to their start. γ, β and the baseline stay: `fit?replace=true` starts over."""
    return await apply_change(call, engine, name, writes.resetting, query)


async def apply_change(call: Call, engine: AsyncEngine, name: str, change: writes.Change, query: WriteQuery) -> Reply:
    reserve_document(call, engine.cache.peek(name))
    outcome = call.made(await engine.commit(writes.update(name, change, call.conditions(query.if_version))))
    return await document_reply(call, outcome.layer)


def _read_fields(call: Call, model: type[StrictSchema]) -> Mapping[str, ArrayLike | None]:
    if negotiate(call.headers.get(b"content-type", b""), b"", True)[0] is JSON:
        document = read_document(call, model)
        return {name: value for name, value in document if name in document.model_fields_set}
    tensors = read_tensors(call.body)
    call.reserve(8 * sum(tensor.size for tensor in tensors.values()))  # as float64
    return tensors
