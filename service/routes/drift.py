"""Drift and history."""

import asyncio
from datetime import UTC, datetime
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from bn_engine.config import StrictSchema
from bn_engine.errors import InvalidInput
from bn_engine.monitor.buckets import LONGEST_WINDOW
from bn_engine.monitor.reports import DEFAULT_WINDOW, Drift, History
from service.async_engine import CurrentEngine
from service.http.access import Access
from service.http.call import CurrentCall
from service.http.routing import serves
from service.reply import Reply
from service.routes.documents import moment
from service.routes.queries import LayerName, ReadQuery

router = APIRouter(prefix="/v1", tags=["drift"])

_MOST_BANDS = 64
_DEFAULT_CHANNELS = 8


class WindowQuery(StrictSchema):
    window: int = Field(default=DEFAULT_WINDOW, ge=1, le=LONGEST_WINDOW, description="Seconds to look back.")


class DriftQuery(ReadQuery, WindowQuery):
    pass


class HistoryQuery(DriftQuery):
    channels: str | None = Field(
        default=None,
        pattern=r"^[0-9]{1,5}(,[0-9]{1,5}){0,63}$",
        description="Up to 64 channel indices, separated by commas. By default, the 8 that drift most.",
    )


class Channel(BaseModel):
    index: int
    name: str | None


class ChannelDrift(Channel):
    """The numbers are null for a channel without values in the window."""

    mean: float | None
    var: float | None
    mean_shift: float | None
    std_ratio: float | None
    score: float | None
    drifted: bool


class DriftDocument(BaseModel):
    window: int
    reference_version: int
    samples: int
    score: float | None = Field(description="The worst channel's; null without traffic.")
    threshold: float
    drifted: bool
    since: datetime | None = Field(description="When the shift most likely began; null unless drifted.")
    channels: list[ChannelDrift]


class LayerDrift(BaseModel):
    name: str
    samples: int
    score: float
    threshold: float
    drifted: bool
    since: datetime | None
    worst_channel: Channel


class DriftRankingDocument(BaseModel):
    window: int
    layers: list[LayerDrift] = Field(description="Those with traffic: the drifted first, then by score.")


class HistoryPoint(BaseModel):
    """The lists follow `channels`, and `band_scores` follows `bands`."""

    time: datetime = Field(description="The start of the step.")
    version: int
    batch_shift: float | None
    running_mean: list[float]
    running_var: list[float]
    samples: int
    score: float | None
    drifted: bool
    mean: list[float | None]
    var: list[float | None]
    band_scores: list[float | None] = Field(description="The worst score in each band of channels.")


class HistoryDocument(BaseModel):
    window: int
    step: int = Field(description="Seconds a point. Steps without traffic or a write have none.")
    now: datetime
    reference_version: int
    channels: list[Channel]
    bands: list[tuple[int, int]] = Field(description="The first and last channel of each band; 64 at most.")
    points: list[HistoryPoint] = Field(description="Oldest first; 120 at most.")


@router.get("/drift", response_model=DriftRankingDocument)
@serves(Access.READ)
async def rank_drift(engine: CurrentEngine, query: Annotated[WindowQuery, Query()]) -> Reply:
    """Every layer's drift in one line each, worst first."""
    layers = [
        {
            "name": entry.layer.name,
            "samples": entry.samples,
            "score": entry.score,
            "threshold": entry.layer.config.drift_threshold,
            "drifted": entry.drifted,
            "since": entry.since and moment(entry.since),
            "worst_channel": {"index": entry.channel, "name": entry.layer.config.feature_name(entry.channel)},
        }
        for entry in await asyncio.to_thread(engine.ranking.get, query.window)
    ]
    return Reply.json({"window": query.window, "layers": layers})


@router.get("/layers/{name}/drift", response_model=DriftDocument)
@serves(Access.READ)
async def drift(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[DriftQuery, Query()]
) -> Reply:
    """The window's inference traffic against the statistics that serve it."""
    layer = call.uses(await engine.layer(name, query.pin, query.min_version))
    call.reserve(layer.config.num_features * 1024)
    report = await asyncio.to_thread(engine.reports.drift, name, query.window, query.pin)
    call.version = report.reference.version
    return Reply.json(await asyncio.to_thread(_drift_document, report, query.window))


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
    call.reserve(layer.config.num_features * 8192)
    report = await asyncio.to_thread(engine.reports.history, name, query.window, query.pin)
    call.version = report.drift.reference.version
    return Reply.json(await asyncio.to_thread(_history_document, report, query.window, channels))


def _drift_document(report: Drift, window: int) -> dict[str, Any]:
    columns = {field: values.tolist() for field, values in vars(report.channels).items()}
    config = report.layer.config
    return {
        "window": window,
        "reference_version": report.reference.version,
        "samples": report.samples,
        "score": report.channels.worst_score,
        "threshold": config.drift_threshold,
        "drifted": report.drifted,
        "since": report.since and moment(report.since),
        "channels": [
            {"index": index, "name": config.feature_name(index), **dict(zip(columns, row, strict=True))}
            for index, row in enumerate(zip(*columns.values(), strict=True))
        ],
    }


def _history_document(report: History, window: int, channels: list[int] | None) -> dict[str, Any]:
    config = report.drift.layer.config
    if channels is None:
        worst_first = np.argsort(-np.nan_to_num(report.drift.channels.score), kind="stable")
        channels = sorted(worst_first[:_DEFAULT_CHANNELS].tolist())
    band_width = -(-config.num_features // _MOST_BANDS)
    band_starts = range(0, config.num_features, band_width)
    return {
        "window": window,
        "step": report.step,
        "now": datetime.now(UTC),
        "reference_version": report.drift.reference.version,
        "channels": [{"index": index, "name": config.feature_name(index)} for index in channels],
        "bands": [(start, min(start + band_width, config.num_features) - 1) for start in band_starts],
        "points": [
            {
                "time": moment(bucket.starts_at),
                "version": bucket.version,
                "batch_shift": bucket.batch_shift,
                "running_mean": bucket.statistics[0, channels],
                "running_var": bucket.statistics[1, channels],
                "samples": bucket.traffic.rows if bucket.traffic else 0,
                "score": comparison.worst_score,
                "drifted": bool(comparison.drifted.any()),
                "mean": comparison.mean[channels],
                "var": comparison.var[channels],
                "band_scores": np.fmax.reduceat(comparison.score, band_starts),
            }
            for bucket, comparison in report.points
        ],
    }
