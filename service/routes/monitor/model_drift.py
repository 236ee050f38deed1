"""One verdict on a model's traffic."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from bn_core.profile.profile import Profile
from bn_engine.layers.config import StrictSchema
from bn_engine.layers.layer import Layer
from bn_engine.monitor.drift.reports import BUCKET_OVERHEAD
from bn_engine.monitor.record.buckets import LONGEST_WINDOW
from bn_engine.operations import model_drift as reports
from bn_engine.operations.model_drift import ModelDrift
from bn_engine.operations.source_moments import Period, usual_periods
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
from service.schemas.shards import SHARDS_EXAMPLE, ShardBody, Shards

router = APIRouter(prefix="/v1/models/{model}", tags=["models"])

_MOMENTS_BYTES = 256  # for each channel: two periods of moments, as arrays and as text


class SnapshotQuery(StrictSchema):
    snapshot: str | None = Field(default=None, description="Hold all traffic against the versions of this tag.")


class ModelDriftQuery(SnapshotQuery, RangeQuery):
    source: str | None = Field(default=None, description="Only this source's traffic.")


class SourceMomentsQuery(StrictSchema):
    source: str


class UsualPeriod(BaseModel):
    start: datetime
    end: datetime
    layers: dict[str, ShardBody] = Field(description="By each layer's full name.")


class SourceMoments(BaseModel):
    periods: list[UsualPeriod] = Field(description="Empty if the source has sent nothing outside its incidents.")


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


@router.get("/moments", response_model=SourceMoments)
@serves(Access.READ)
async def source_moments(
    call: CurrentCall, engine: CurrentEngine, model: ModelName, query: Annotated[SourceMomentsQuery, Query()]
) -> Reply:
    """A source's usual traffic: its last rows before its incident, and its rows at this time of an earlier day."""
    layers = _reserve(call, engine, model)
    call.reserve(sum(layer.config.num_features for layer in layers) * _MOMENTS_BYTES)
    periods = await engine.report_on(layers, LONGEST_WINDOW, partial(usual_periods, engine, model, query.source))
    return Reply.json({"periods": [_period_document(*each) for each in periods.items()]})


def _period_document(period: Period, layers: Mapping[str, Profile]) -> dict[str, Any]:
    return {
        **{edge: datetime.fromtimestamp(moment, UTC) for edge, moment in period._asdict().items()},
        "layers": {
            name: {"count": int(x.moments.count.max()), "mean": x.moments.mean, "var": x.moments.var, "samples": x.rows}
            for name, x in layers.items()
        },
    }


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
