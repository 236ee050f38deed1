"""The routes that take a batch."""

import math
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import Field, model_validator

from bn_core.names import check_source
from bn_engine.layers.layer import Layer
from bn_engine.monitor.record.series import Series
from bn_engine.operations import inference
from bn_engine.operations.learning import BatchUpdate, Output
from service.async_engine import AsyncEngine, CurrentEngine
from service.codecs.options import FormatQuery
from service.http.call import Call, CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.openapi import IDEMPOTENT
from service.reply import Reply
from service.routes.tensors.body import TensorBody
from service.routes.tensors.stencil import InferOptions, Stencil, suits_stencil
from service.schemas.queries import ClipQuery, LayerName, ReadQuery, RecordQuery, SourceQuery, StreamQuery, WriteQuery
from service.schemas.tensors import BACKWARD, NORMALIZE, OBSERVE

router = APIRouter(prefix="/v1/layers/{name}", tags=["tensors"])


class InverseQuery(ReadQuery, FormatQuery):
    pass


class InferQuery(InverseQuery, ClipQuery, RecordQuery):
    pass


class BackwardQuery(InverseQuery):
    mode: Literal["train", "infer"] = Field(default="train", description="Which forward pass to differentiate.")


class TrainQuery(WriteQuery, StreamQuery, FormatQuery):
    pass


class ObserveQuery(TrainQuery, ClipQuery, SourceQuery):
    normalize: bool = Field(default=False, description="Also answer as `infer` would at the new version.")
    record: bool = Field(default=False, description="With `normalize`: also count the batch towards drift.")

    @model_validator(mode="after")
    def _options_need_output(self) -> "ObserveQuery":
        if self.clip and not self.normalize:
            raise ValueError("clip bounds the output, so it needs normalize=true")
        if self.record and not self.normalize:
            raise ValueError("record counts a normalized batch, so it needs normalize=true")
        return self


@router.post("/train", openapi_extra=NORMALIZE | IDEMPOTENT)
@serves(Access.WRITE, direct=True)
async def train(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[TrainQuery, Query()]
) -> Reply:
    """Normalize the batch with its own statistics, and update the running ones."""
    return await _learn(call, engine, name, query, Output.BATCH)


@router.post("/infer", openapi_extra=NORMALIZE)
@serves(Access.READ, direct=True)
async def infer(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[InferQuery, Query()]
) -> Reply:
    """Normalize with the stored statistics, and change none."""
    layer = call.uses(await engine.layer(name, query.pin, query.min_version))
    return await call.compute(_infer, call, engine, layer, query)


@router.post("/inverse", openapi_extra=NORMALIZE)
@serves(Access.READ, direct=True)
async def inverse(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[InverseQuery, Query()]
) -> Reply:
    """Undo `infer`."""
    layer = call.uses(await engine.layer(name, query.pin, query.min_version))
    return await call.compute(_inverse, call, engine, layer, query)


@router.post("/observe", openapi_extra=OBSERVE | IDEMPOTENT)
@serves(Access.WRITE, direct=True)
async def observe(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[ObserveQuery, Query()]
) -> Reply:
    """Update the running statistics as `train` does, and answer with the new version."""
    check_source(query.source, query.record)
    output, series = Output.RUNNING if query.normalize else Output.NONE, Series(source=query.source)
    return await _learn(call, engine, name, query, output, query.bound, series if query.record else None)


@router.post("/backward", openapi_extra=BACKWARD)
@serves(Access.READ, direct=True)
async def backward(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[BackwardQuery, Query()]
) -> Reply:
    """The gradients of the input, γ and β. Changes nothing."""
    layer = call.uses(await engine.layer(name, query.pin, query.min_version))
    return await call.compute(_backward, call, engine, layer, query)


def _infer(call: Call, engine: AsyncEngine, layer: Layer, query: InferQuery) -> Reply:
    alarm = engine.cache.heads[layer.name].alarm
    body = TensorBody(call, layer.config, query, categories=tuple(alarm.watchlist))
    [batch] = body.batches
    output = inference.infer(engine, layer, query.pin, batch, query.bound, query.source, query.record, body.categories)
    call.note_unfitted(layer.unfitted)
    reply = body.reply({"data": output}, layer.version)
    if suits_stencil(call, batch) and body.frame:
        options = InferOptions(query.pin, query.bound, query.source, query.record, alarm)
        call.repeat = Stencil(engine, layer, options, batch, body.frame, reply).answer
    return reply


def _inverse(call: Call, engine: AsyncEngine, layer: Layer, query: InverseQuery) -> Reply:
    body = TensorBody(call, layer.config, query)
    output = engine.normalizer.inverse(layer, *body.batches)
    call.note_unfitted(layer.unfitted)
    return body.reply({"data": output}, layer.version)


def _backward(call: Call, engine: AsyncEngine, layer: Layer, query: BackwardQuery) -> Reply:
    body = TensorBody(call, layer.config, query, ("data", "grad_output"))
    gradients = engine.normalizer.backward(layer, *body.batches, training=query.mode == "train")
    return body.reply(gradients._asdict(), layer.version)


async def _learn(
    call: Call,
    engine: AsyncEngine,
    name: str,
    query: TrainQuery,
    output: Output,
    clip: float = math.inf,
    record_as: Series | None = None,
) -> Reply:
    layer = call.uses(await engine.layer(name, min_version=query.min_version))
    call.reserve(layer.state.table.nbytes * 3)  # the moments and the next version, while they wait in line

    def prepare() -> tuple[TensorBody, BatchUpdate]:
        conditions = call.conditions(query.if_version, query.offsets)
        body = TensorBody(call, layer.config, query, answers=output is not Output.NONE)
        return body, BatchUpdate(engine, layer, body.batches[0], output, conditions, clip, record_as)

    body, update = await call.compute(prepare)
    outcome = call.made(await engine.commit(update.write))
    if output is Output.NONE:
        update.finish(outcome)
        return Reply.json({"version": outcome.version})
    if output is Output.RUNNING:
        call.note_unfitted(outcome.layer.unfitted)
    return await call.compute(lambda: body.reply({"data": update.finish(outcome)}, outcome.version))
