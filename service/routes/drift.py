"""Drift and history."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from bn_engine.config import StrictSchema
from bn_engine.errors import InvalidInput
from bn_engine.monitor.buckets import LONGEST_WINDOW
from bn_engine.monitor.reports import DEFAULT_WINDOW
from service.async_engine import CurrentEngine
from service.http.access import Access
from service.http.call import CurrentCall
from service.http.routing import serves
from service.reply import Reply
from service.routes.documents import LINE_BYTES
from service.routes.drift_documents import (
    BYTES_PER_CHANNEL,
    DriftDocument,
    DriftRankingDocument,
    HistoryDocument,
    drift_document,
    history_document,
    ranking_line,
)
from service.routes.queries import LayerName, ReadQuery

router = APIRouter(prefix="/v1", tags=["drift"])

_HISTORY_BYTES = 1 << 20


class WindowQuery(StrictSchema):
    window: int = Field(default=DEFAULT_WINDOW, ge=1, le=LONGEST_WINDOW, description="Seconds to look back.")


class DriftQuery(ReadQuery, WindowQuery):
    source: str | None = Field(default=None, description="Only this source's traffic.")


class HistoryQuery(DriftQuery):
    channels: str | None = Field(
        default=None,
        pattern=r"^[0-9]{1,5}(,[0-9]{1,5}){0,63}$",
        description="Up to 64 channel indices, separated by commas. By default, the 8 that drift most.",
    )


@router.get("/drift", response_model=DriftRankingDocument)
@serves(Access.READ, heeds_prefix=True)
async def rank_drift(call: CurrentCall, engine: CurrentEngine, query: Annotated[WindowQuery, Query()]) -> Reply:
    """Every layer's drift in one line each, worst first."""
    ranking = await asyncio.wrap_future(engine.ranking.ask(query.window))
    own = [entry for entry in ranking.layers if call.grant.covers(entry.layer.name)]
    call.reserve(len(own) * 2 * LINE_BYTES)
    return await engine.report(
        lambda: Reply.json({"window": query.window, "age": round(ranking.age, 3), "layers": [*map(ranking_line, own)]})
    )


@router.get("/layers/{name}/drift", response_model=DriftDocument)
@serves(Access.READ)
async def drift(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[DriftQuery, Query()]
) -> Reply:
    """The window's inference traffic against the baseline, or without one against the statistics that serve it."""
    layer = call.uses(await engine.layer(name, query.pin, query.min_version))
    call.reserve(layer.config.num_features * BYTES_PER_CHANNEL)
    report = await engine.report(engine.reports.drift, name, query.window, query.pin, query.source)
    call.version = report.reference.version
    return await engine.report(lambda: Reply.json(drift_document(report, query.window)))


@router.get("/layers/{name}/history", response_model=HistoryDocument)
@serves(Access.READ)
async def history(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[HistoryQuery, Query()]
) -> Reply:
    """Statistics, traffic and drift over time, in a size that does not grow with the layer or the window."""
    layer = call.uses(await engine.layer(name, query.pin, query.min_version))
    channels = None if query.channels is None else [int(index) for index in query.channels.split(",")]
    if channels and max(channels) >= layer.config.num_features:
        raise InvalidInput("invalid_query", f"channels run to {layer.config.num_features - 1}, got {max(channels)}")
    call.reserve(layer.config.num_features * BYTES_PER_CHANNEL + _HISTORY_BYTES)
    report = await engine.report(engine.reports.history, name, query.window, query.pin, query.source, channels)
    call.version = report.drift.reference.version
    return await engine.report(lambda: Reply.json(history_document(report, query.window, engine.clock.now())))
