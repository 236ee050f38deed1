"""One verdict on a model's traffic."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import Field

from bn_engine.layers.config import StrictSchema
from bn_engine.layers.layer import Layer
from bn_engine.monitor.drift.reports import BUCKET_OVERHEAD
from bn_engine.operations import model_drift as reports
from bn_engine.operations.model_drift import ModelDrift
from service.async_engine import AsyncEngine, CurrentEngine
from service.http.call import Call, CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.openapi import json_request
from service.reply import Reply
from service.routes.monitor.drift import RangeQuery
from service.schemas.drift import BYTES_PER_CHANNEL, Dated, ModelVerdict, Promotable, dating
from service.schemas.layers import LINE_BYTES, read_document
from service.schemas.queries import ModelName
from service.schemas.shards import SHARDS_EXAMPLE, Shards

router = APIRouter(prefix="/v1/models/{model}", tags=["models"])


class SnapshotQuery(StrictSchema):
    snapshot: str | None = Field(default=None, description="Hold all traffic against the versions of this tag.")


class ModelDriftQuery(SnapshotQuery, RangeQuery):
    source: str | None = Field(default=None, description="Only this source's traffic.")


class ModelComparison(StrictSchema):
    layers: dict[str, Shards] = Field(
        min_length=1, max_length=10_000, fail_fast=True, description="By each layer's name, relative to the model."
    )


class ModelSourceDrift(ModelVerdict):
    source: str


class ModelLayerDrift(Dated, Promotable):
    name: str
    samples: int
    score: float | None = Field(description="Its median channel's; null without traffic.")
    drifted: bool = Field(description="The layer's own verdict.")
    reasons: list[str]


class ModelDriftDocument(ModelVerdict):
    name: str
    window: int = Field(description="0 for `compare`.")
    against: Literal["baseline", "statistics"] = Field(description="`baseline` if every layer has one.")
    layers: list[ModelLayerDrift]
    sources: list[ModelSourceDrift]


@router.get("/drift", response_model=ModelDriftDocument)
@serves(Access.READ)
async def model_drift(
    call: CurrentCall, engine: CurrentEngine, model: ModelName, query: Annotated[ModelDriftQuery, Query()]
) -> Reply:
    """Whether the window's traffic has moved, and whether that is the input or the content."""
    work = partial(reports.drift, engine, model, query.window, query.snapshot, query.source, query.end)
    report = await engine.report_on(_reserve(call, engine, model), query.reach(engine.clock.now()), work)
    return Reply.json(_document(report, query.window))


@router.post(
    "/compare",
    response_model=ModelDriftDocument,
    openapi_extra=json_request(ModelComparison, {"layers": {"": SHARDS_EXAMPLE}}),
)
@serves(Access.READ, direct=True)
async def compare_model(
    call: CurrentCall, engine: CurrentEngine, model: ModelName, query: Annotated[SnapshotQuery, Query()]
) -> Reply:
    """The verdict on these shards alone. Records nothing."""
    body = await call.compute(read_document, call, ModelComparison)
    shards = {f"{model}.{name}" if name else model: entry.parts() for name, entry in body.layers.items()}
    size = sum(layer.config.num_features + BUCKET_OVERHEAD for layer in _reserve(call, engine, model))
    return Reply.json(_document(await engine.report(size, reports.compare, engine, model, shards, query.snapshot), 0))


def _reserve(call: Call, engine: AsyncEngine, model: str) -> list[Layer]:
    """Reserve the memory for a report on the model, and return its layers."""
    layers = [head.layer for head in engine.cache.members(model) if head.layer]
    widest = max((layer.config.num_features for layer in layers), default=0)
    call.reserve(len(layers) * LINE_BYTES + widest * BYTES_PER_CHANNEL)
    return layers


def _document(report: ModelDrift, window: int) -> dict[str, Any]:
    return {
        "name": report.name,
        "window": window,
        "against": "baseline" if all(entry.reading.has_baseline for entry in report.layers) else "statistics",
        **report.verdict._asdict(),
        "layers": [
            {
                "name": entry.layer.name,
                "samples": entry.samples,
                "score": entry.reading.median if entry.samples else None,
                "drifted": entry.drifted,
                "reasons": [*entry.reasons],
                **dating(entry),
                "latest_misfit": entry.latest_misfit,
            }
            for entry in report.layers
        ],
        "sources": [{"source": source, **verdict._asdict()} for source, verdict in report.sources.items()],
    }
