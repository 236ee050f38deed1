"""What normal traffic looks like, and how a batch compares with it."""

import re
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from bn_core.profile.accumulator import WHOLE_ROOM
from bn_core.profile.quantiles import MOST_CHANNELS, MOST_POINTS
from bn_core.profile.shard import Shard
from bn_engine.layers.batch import Batch
from bn_engine.layers.config import StrictSchema
from bn_engine.layers.layer import Layer
from bn_engine.monitor.record.buckets import LONGEST_WINDOW
from bn_engine.operations import alarms, baselines, inference, writes
from service.async_engine import CurrentEngine
from service.codecs import JSON, codec_for
from service.codecs.options import FormatQuery
from service.http.call import Call, CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.openapi import IDEMPOTENT
from service.reply import Reply
from service.routes.tensors.body import TensorBody
from service.schemas.drift import Channel, ComparisonDocument, comparison_document
from service.schemas.layers import read_document
from service.schemas.queries import LayerName, ReadQuery, WriteQuery
from service.schemas.shards import Shards
from service.schemas.tensors import BASELINE, COMPARE

router = APIRouter(prefix="/v1/layers/{name}", tags=["drift"])

_FIRST_FIELD = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"(\w+)"')
_BYTES_PER_SAMPLED_VALUE = 36  # picked, kept, thinned and sorted
_BYTES_PER_ANSWERED_NUMBER = 64


class BaselineQuery(WriteQuery, FormatQuery):
    pass


class CompareQuery(ReadQuery, FormatQuery):
    pass


class Window(StrictSchema):
    window: int = Field(ge=1, le=LONGEST_WINDOW, strict=True)


class ChannelBaseline(Channel):
    count: int
    missing_rate: float
    mean: float | None
    var: float | None = Field(description="The biased variance.")
    quantiles: list[float] | None = Field(description="k values, the i-th at the rank (i + ½)/k; null if not known.")


class BaselineDocument(BaseModel):
    version: int
    samples: int
    channels: list[ChannelBaseline]


@router.put("/baseline", response_model=BaselineDocument, openapi_extra=BASELINE | IDEMPOTENT)
@serves(Access.WRITE, direct=True)
async def put_baseline(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[BaselineQuery, Query()]
) -> Reply:
    """Take a batch, shards or the recorded traffic for normal. Makes a version with the same statistics."""
    layer = _prepare(call, await engine.layer(name, min_version=query.min_version))
    conditions = call.conditions(query.if_version)
    if _first_field(call) == b"window":
        seconds = (await call.compute(read_document, call, Window)).window
        change = await engine.report_on([layer], seconds, lambda: baselines.taking_window(engine, layer, seconds))
    else:
        change = await call.compute(lambda: baselines.taking(engine, layer, _rows(call, layer, query)))
    outcome = call.made(await engine.commit(writes.update(name, change, conditions)))
    return await call.compute(_baseline_reply, outcome.layer)


@router.get("/baseline", response_model=BaselineDocument)
@serves(Access.READ)
async def get_baseline(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[ReadQuery, Query()]
) -> Reply:
    """This version's baseline."""
    layer = _prepare(call, await engine.layer(name, query.pin, query.min_version))
    return await call.compute(_baseline_reply, layer)


@router.delete("/baseline", status_code=204, openapi_extra=IDEMPOTENT)
@serves(Access.ADMIN)
async def delete_baseline(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[WriteQuery, Query()]
) -> Reply:
    """Make a version without a baseline."""
    call.made(await engine.commit(writes.update(name, baselines.dropping, call.conditions(query.if_version))))
    return Reply(status=204)


@router.post("/compare", response_model=ComparisonDocument, openapi_extra=COMPARE)
@serves(Access.READ, direct=True)
async def compare(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[CompareQuery, Query()]
) -> Reply:
    """The drift of this batch, or of these shards, alone, and whether it is unusual as a step. Records nothing."""
    layer = _prepare(call, await engine.layer(name, query.pin, query.min_version))
    report, rows = await call.compute(lambda: inference.compare(engine, layer, query.pin, _rows(call, layer, query)))
    unusual = await call.compute(alarms.unusual, engine, layer, rows)
    return await call.compute(lambda: Reply.json(comparison_document(report, unusual)))


def _prepare(call: Call, layer: Layer) -> Layer:
    """This work grows with the layer, however small the body is."""
    channels, call.heavy = layer.config.num_features, True
    call.reserve(channels * (16 + MOST_POINTS * (channels <= MOST_CHANNELS)) * _BYTES_PER_ANSWERED_NUMBER)
    return call.uses(layer)


def _first_field(call: Call) -> bytes | None:
    """Shards and a window are each a JSON object's only field."""
    found = codec_for(call.headers.get(b"content-type", b"")) is JSON and _FIRST_FIELD.match(call.body)
    return found[1] if found else None


def _rows(call: Call, layer: Layer, query: FormatQuery) -> Batch | list[Shard]:
    if _first_field(call) == b"shards":
        return read_document(call, Shards).parts()
    [batch] = TensorBody(call, layer.config, query, answers=False).batches
    call.reserve(min(batch.values.size, WHOLE_ROOM.values) * _BYTES_PER_SAMPLED_VALUE)
    return batch


def _baseline_reply(layer: Layer) -> Reply:
    profile = baselines.of(layer).profile
    moments, quantiles = profile.moments, profile.quantiles
    mean, var = np.where(moments.count > 0, [moments.mean, moments.var], np.nan)
    rows = zip(moments.count, profile.missing_rate, mean, var, profile.has_quantiles, strict=True)
    channels: list[dict[str, Any]] = [
        {
            "index": index,
            "name": layer.config.feature_name(index),
            "count": int(count),
            **dict(zip(("missing_rate", "mean", "var"), numbers, strict=True)),
            "quantiles": quantiles.points[index].tolist() if quantiles and summarized else None,
        }
        for index, (count, *numbers, summarized) in enumerate(rows)
    ]
    return Reply.json({"version": layer.version, "samples": profile.rows, "channels": channels})
