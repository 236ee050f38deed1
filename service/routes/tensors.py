"""The routes that take a batch."""

import math
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import Field, model_validator

from bn_engine import writes
from bn_engine.catalog.writer import Write
from bn_engine.layer import Layer
from bn_engine.learning import Lesson, Output
from service.http.access import Access
from service.http.call import Call, CurrentCall
from service.http.operations import serves
from service.http.reply import Reply
from service.openapi import IDEMPOTENT
from service.routes.exchange import Exchange
from service.routes.queries import ClipQuery, FormatQuery, LayerName, ReadQuery, WriteQuery
from service.routes.tensor_schemas import BACKWARD, NORMALIZE, OBSERVE

router = APIRouter(prefix="/v1/layers/{name}", tags=["tensors"])


class InverseQuery(ReadQuery, FormatQuery):
    pass


class InferQuery(InverseQuery, ClipQuery):
    pass


class BackwardQuery(InverseQuery):
    mode: Literal["train", "infer"] = Field(default="train", description="Which forward pass to differentiate.")


class TrainQuery(WriteQuery, FormatQuery):
    pass


class ObserveQuery(TrainQuery, ClipQuery):
    normalize: bool = Field(default=False, description="Also answer as `infer` would at the new version.")

    @model_validator(mode="after")
    def _clip_needs_output(self) -> "ObserveQuery":
        if self.clip and not self.normalize:
            raise ValueError("clip bounds the output, so it needs normalize=true")
        return self


@router.post("/train", openapi_extra=NORMALIZE | IDEMPOTENT)
@serves(Access.WRITE, direct=True)
async def train(call: CurrentCall, name: LayerName, query: Annotated[TrainQuery, Query()]) -> Reply:
    """Normalize the batch with its own statistics, and update the running ones."""
    return await _learn(call, name, query, Output.BATCH, math.inf)


@router.post("/infer", openapi_extra=NORMALIZE)
@serves(Access.READ, direct=True)
async def infer(call: CurrentCall, name: LayerName, query: Annotated[InferQuery, Query()]) -> Reply:
    """Normalize with the stored statistics, and change none."""
    layer = await call.layer(name, query.pin, query.min_version)
    return await call.compute(_infer, call, layer, query)


@router.post("/inverse", openapi_extra=NORMALIZE)
@serves(Access.READ, direct=True)
async def inverse(call: CurrentCall, name: LayerName, query: Annotated[InverseQuery, Query()]) -> Reply:
    """Undo `infer`."""
    layer = await call.layer(name, query.pin, query.min_version)
    return await call.compute(_inverse, call, layer, query)


@router.post("/observe", openapi_extra=OBSERVE | IDEMPOTENT)
@serves(Access.WRITE, direct=True)
async def observe(call: CurrentCall, name: LayerName, query: Annotated[ObserveQuery, Query()]) -> Reply:
    """Update the running statistics as `train` does, and answer with the new version."""
    return await _learn(call, name, query, Output.RUNNING if query.normalize else Output.NONE, query.bound)


@router.post("/backward", openapi_extra=BACKWARD)
@serves(Access.READ, direct=True)
async def backward(call: CurrentCall, name: LayerName, query: Annotated[BackwardQuery, Query()]) -> Reply:
    """The gradients of the input, γ and β. Changes nothing."""
    layer = await call.layer(name, query.pin, query.min_version)
    return await call.compute(_backward, call, layer, query)


def _infer(call: Call, layer: Layer, query: InferQuery) -> Reply:
    exchange = Exchange(call, layer.config, query)
    [batch] = exchange.batches
    output = call.engine.serve(layer, query.pin, batch, query.bound)
    call.runtime.counters.count_samples(layer, "infer", batch.samples)
    return exchange.reply({"data": output}, layer.version)


def _inverse(call: Call, layer: Layer, query: InverseQuery) -> Reply:
    exchange = Exchange(call, layer.config, query)
    return exchange.reply({"data": call.engine.normalizer.inverse(layer, *exchange.batches)}, layer.version)


def _backward(call: Call, layer: Layer, query: BackwardQuery) -> Reply:
    exchange = Exchange(call, layer.config, query, ("data", "grad_output"))
    gradients = call.engine.normalizer.backward(layer, *exchange.batches, training=query.mode == "train")
    return exchange.reply(gradients._asdict(), layer.version)


async def _learn(call: Call, name: str, query: TrainQuery, output: Output, clip: float) -> Reply:
    layer = await call.layer(name, min_version=query.min_version)
    call.reserve(layer.state.table.nbytes * 3)  # the moments and the next version, while they wait in line

    def prepare() -> tuple[Exchange, Lesson, Write[writes.Outcome]]:
        conditions = call.conditions(query.if_version)
        exchange = Exchange(call, layer.config, query, answers=output is not Output.NONE)
        lesson = Lesson(call.engine.normalizer, exchange.batches[0], output, clip)
        return exchange, lesson, writes.update(name, lesson.change, conditions)

    exchange, lesson, write = await call.compute(prepare)
    outcome = await call.update(write)
    if not outcome.replayed:
        call.runtime.counters.count_samples(layer, "train", lesson.batch.samples)
    if output is Output.NONE:
        return Reply.json({"version": outcome.version})
    return await call.compute(lambda: exchange.reply({"data": lesson.output(outcome.layer)}, outcome.version))
