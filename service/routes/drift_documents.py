"""The JSON documents about drift. The models describe them, and the functions build them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from bn_engine.monitor.assessment import Drift, Verdict
from bn_engine.monitor.drift import REASONS
from bn_engine.monitor.history import History
from bn_engine.monitor.ranking import Ranked
from bn_engine.monitor.series import OTHER_PINS
from service.routes.documents import moment

BYTES_PER_CHANNEL = 1536  # to judge it and to write it down

_NUMBERS = ("mean", "var", "mean_shift", "std_ratio", "score", "missing_rate", "distance", "drifted")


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
    missing_rate: float | None
    distance: float | None = Field(description="Between the two distributions, 0 to 1; null where it is not known.")
    drifted: bool
    reasons: list[str] = Field(description=f"Why it is drifted: any of {', '.join(REASONS)}.")


class PartDrift(BaseModel):
    samples: int
    score: float | None
    drifted: bool


class PinDrift(PartDrift):
    snapshot: str | None = Field(description="`_other` stands for the pins beyond the limit.")
    version: int | None = Field(description="Null for unpinned traffic.")


class SourceDrift(PartDrift):
    source: str


class DriftDocument(BaseModel):
    """The top-level fields describe the worst drifted pin that has a tenth of the rows, or else the busiest."""

    window: int = Field(description="0 for `compare`.")
    against: Literal["baseline", "statistics"]
    reference_version: int
    samples: int
    score: float | None = Field(description="The worst channel's; null without traffic.")
    threshold: float
    drifted: bool
    since: datetime | None = Field(description="When the shift most likely began; null unless drifted.")
    channels: list[ChannelDrift]
    pins: list[PinDrift]
    sources: list[SourceDrift]


class LayerDrift(BaseModel):
    name: str
    samples: int
    score: float
    threshold: float
    drifted: bool
    since: datetime | None
    worst_channel: Channel
    reasons: list[str]
    drifted_sources: list[str]


class DriftRankingDocument(BaseModel):
    window: int
    age: float = Field(description="In seconds, of the oldest verdict. With thousands of busy layers they lag.")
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


def drift_document(report: Drift, window: int) -> dict[str, Any]:
    columns = {field: getattr(report.channels, field).tolist() for field in _NUMBERS}
    columns["reasons"] = [report.channels.reasons_of(c) if yes else [] for c, yes in enumerate(columns["drifted"])]
    config = report.layer.config
    return {
        "window": window,
        "against": "baseline" if report.baseline else "statistics",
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
        "pins": [
            {"snapshot": each.pin.snapshot, "version": _pinned_version(each), **_brief(each)} for each in report.pins
        ],
        "sources": [{"source": source, **_brief(each)} for source, each in report.sources.items()],
    }


def ranking_line(entry: Ranked) -> dict[str, Any]:
    return {
        "name": entry.layer.name,
        "samples": entry.samples,
        "score": entry.score,
        "threshold": entry.layer.config.drift_threshold,
        "drifted": entry.drifted,
        "since": entry.since and moment(entry.since),
        "worst_channel": {"index": entry.channel, "name": entry.layer.config.feature_name(entry.channel)},
        "reasons": [*entry.reasons],
        "drifted_sources": [source for source, reading in entry.sources.items() if reading.drifted],
    }


def history_document(report: History, window: int, now: float) -> dict[str, Any]:
    config, bands = report.drift.layer.config, report.bands
    return {
        "window": window,
        "step": report.step,
        "now": moment(now),
        "reference_version": report.drift.reference.version,
        "channels": [{"index": index, "name": config.feature_name(index)} for index in report.channels],
        "bands": [(start, min(start + bands.step, bands.stop) - 1) for start in bands],
        "points": [
            {
                "time": moment(point.starts_at),
                "version": point.version,
                "batch_shift": point.batch_shift,
                "running_mean": point.statistics[0].tolist(),
                "running_var": point.statistics[1].tolist(),
                "samples": point.samples,
                "score": point.score,
                "drifted": point.drifted,
                "mean": point.channels.mean,
                "var": point.channels.var,
                "band_scores": point.band_scores,
            }
            for point in report.points
        ],
    }


def _brief(verdict: Verdict) -> dict[str, Any]:
    return {"samples": verdict.samples, "score": verdict.channels.worst_score, "drifted": verdict.drifted}


def _pinned_version(verdict: Verdict) -> int | None:
    return verdict.version.version if verdict.pin.snapshot and verdict.pin != OTHER_PINS else verdict.pin.version
