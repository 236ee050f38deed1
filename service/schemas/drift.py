"""The JSON documents about drift. The models describe them, and the functions build them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from bn_core.profile.profile import Profile
from bn_engine.layers.layer import Layer
from bn_engine.monitor.drift.comparison import REASONS
from bn_engine.monitor.drift.explanation import Explanation
from bn_engine.monitor.drift.history import DriftHistory
from bn_engine.monitor.drift.model_verdict import Kind
from bn_engine.monitor.drift.ranking import Ranked
from bn_engine.monitor.drift.verdicts import Drift, PinComparison
from bn_engine.monitor.record.series import OTHER_PINS
from bn_engine.operations.model_drift import ModelDrift
from service.schemas.layers import moment

BYTES_PER_CHANNEL = 1536  # to judge it and to write it down

_NUMBERS = ("mean", "var", "mean_shift", "std_ratio", "score", "missing_rate", "distance", "drifted")


class Channel(BaseModel):
    index: int
    name: str | None


class ChannelDrift(Channel):
    """The traffic's numbers are null for a channel without values in the window."""

    mean: float | None
    var: float | None
    serving: tuple[float, float] = Field(description="The running mean and variance of `reference_version`.")
    mean_shift: float | None
    std_ratio: float | None
    score: float | None
    missing_rate: float | None
    distance: float | None = Field(description="Between the two distributions, 0 to 1; null where it is not known.")
    drifted: bool
    reasons: list[str] = Field(description=f"Why it is drifted: any of {', '.join(REASONS)}.")
    strength: float = Field(description="Its largest change, in multiples of the least that counts; 0 unless drifted.")


class PartDrift(BaseModel):
    samples: int
    score: float | None
    drifted: bool


class PinDrift(PartDrift):
    snapshot: str | None = Field(description="`_other` stands for the pins beyond the limit.")
    version: int | None = Field(description="Null for unpinned traffic.")


class SourceDrift(PartDrift):
    source: str


class Dated(BaseModel):
    since: datetime | None = Field(description="When the shift most likely began; null unless drifted.")
    maybe_earlier: bool = Field(description="Nothing in the window came before `since`, so a longer one may tell more.")


class Promotable(BaseModel):
    latest_misfit: float | None = Field(
        description="By how many σ the latest version fits the pinned traffic worse than its own; null unless clearly."
    )


class WorstChannel(Channel):
    """The most drifted one, or else the one with the largest score."""

    score: float | None = Field(description="Its own, which may be less than the layer's; null without values.")
    reasons: list[str]


class DriftDocument(Dated, Promotable):
    """The top-level fields describe the worst drifted pin that has a tenth of the rows, or else the busiest."""

    window: int = Field(description="0 for `compare`.")
    against: Literal["baseline", "statistics"]
    reference_version: int
    samples: int
    score: float | None = Field(description="The worst channel's; null without traffic.")
    threshold: float
    drifted: bool
    worst_channel: WorstChannel
    channels: list[ChannelDrift]
    pins: list[PinDrift]
    sources: list[SourceDrift]


class ChannelComparison(ChannelDrift):
    unusual: list[str] | None = Field(description="Why it would open an incident; null if the alarm cannot tell.")


class ComparisonDocument(DriftDocument):
    channels: list[ChannelComparison]  # type: ignore[assignment]
    unusual: bool | None = Field(
        description="As one step of the whole feed; null while it learns, or for too few rows."
    )


class LayerDrift(Dated, Promotable):
    name: str
    samples: int
    score: float = Field(description="The largest of its channels'.")
    threshold: float
    drifted: bool
    worst_channel: WorstChannel
    strength: float = Field(description="The worst channel's.")
    reasons: list[str]
    drifted_sources: list[str]


class ModelVerdict(BaseModel):
    samples: int
    score: float | None = Field(description="The mean of the layers' scores; null without traffic.")
    drifted: bool
    kind: Kind | None = Field(
        description="`input` if the early layers moved, `content` if mainly the deep ones did, and `statistics` if "
        "the trouble begins at a layer whose statistics are wrong."
    )
    severe: bool = Field(description="Whether the input has moved far enough for adapting to be worth a try.")


class ModelLine(ModelVerdict):
    name: str
    drifted_sources: list[str]


class DriftRankingDocument(BaseModel):
    window: int
    age: float = Field(description="In seconds, of the oldest verdict. With thousands of busy layers they lag.")
    layers: list[LayerDrift] = Field(description="Those with traffic: the drifted first, then by score.")
    models: list[ModelLine] = Field(description="Likewise. A layer counts towards the innermost model around it.")


class Refusal(BaseModel):
    layer: str
    operation: str = Field(description="The route's `operationId`.")
    status: int
    batches: int


class RefusalsDocument(BaseModel):
    refusals: list[Refusal]


class Distribution(BaseModel):
    mean: float | None
    var: float | None
    missing_rate: float | None
    quantiles: list[float] | None = Field(description="k values of equal weight, ascending; null if not known.")


class Statistics(BaseModel):
    version: int
    mean: float
    var: float


class ExplanationDocument(Dated):
    """One channel's traffic from `since` to `until`. If it has not changed, or the statistics have, the window's."""

    reasons: list[str]
    at_latest: datetime | None = Field(description="Traffic is kept in buckets, so it began between `since` and this.")
    until: datetime | None = Field(description="From when the traffic has been normal again, if it has.")
    samples: int
    mean_shift: float | None
    std_ratio: float | None
    score: float | None
    distance: float | None
    live: Distribution
    baseline: Distribution | None
    statistics: Statistics = Field(description="Those that serve the traffic.")
    last_good: Statistics | None = Field(description="For the reason `statistics`: the last kept version that fits.")


class HistoryPoint(BaseModel):
    """The lists follow `channels`, and those named `band_` follow `bands`."""

    time: datetime = Field(description="The start of the step.")
    span: tuple[datetime, datetime] = Field(description="The part of the step that had traffic or writes.")
    version: int
    batch_shift: float | None = Field(description="The drift score of the batch that made the version, if one did.")
    running_mean: list[float]
    running_var: list[float]
    samples: int
    all_samples: int = Field(description="The step's rows, also those of the pins that the report does not cover.")
    score: float | None
    drifted: bool
    mean: list[float | None]
    var: list[float | None]
    band_scores: list[float | None] = Field(description="The worst score in each band of channels.")
    band_strengths: list[float] = Field(description="The greatest `strength` in each band; 0 where none is drifted.")
    band_channels: list[int] = Field(description="The worst channel of each band.")


class HistoryDocument(BaseModel):
    window: int
    step: int = Field(description="Seconds a point. Steps without traffic or a write have none.")
    now: datetime
    reference_version: int
    channels: list[Channel]
    bands: list[tuple[int, int]] = Field(description="The first and last channel of each band; 64 at most.")
    points: list[HistoryPoint] = Field(description="Oldest first; 120 at most.")
    explanation: ExplanationDocument | None = Field(description="Null unless `channels` names exactly one.")


def drift_document(report: Drift, window: int) -> dict[str, Any]:
    columns = {field: getattr(report.channels, field).tolist() for field in _NUMBERS}
    columns["reasons"] = [report.channels.reasons_of(c) if yes else [] for c, yes in enumerate(columns["drifted"])]
    columns["strength"] = report.channels.drifted_strength.tolist()
    columns["serving"] = report.reference.state.table[:2].T.tolist()
    config, worst = report.layer.config, report.channels.culprit
    return {
        "window": window,
        "against": "baseline" if report.baseline else "statistics",
        "reference_version": report.reference.version,
        "samples": report.samples,
        "score": report.channels.worst_score,
        "threshold": config.drift_threshold,
        "drifted": report.drifted,
        **dating(report),
        "worst_channel": _worst_channel(report.layer, worst, columns["score"][worst], columns["reasons"][worst]),
        "latest_misfit": report.latest_misfit,
        "channels": [
            {"index": index, "name": config.feature_name(index), **dict(zip(columns, row, strict=True))}
            for index, row in enumerate(zip(*columns.values(), strict=True))
        ],
        "pins": [
            {"snapshot": each.pin.snapshot, "version": _pinned_version(each), **_brief(each)} for each in report.pins
        ],
        "sources": [{"source": source, **_brief(each)} for source, each in report.sources.items()],
    }


def comparison_document(report: Drift, unusual: list[list[str]] | None) -> dict[str, Any]:
    document = drift_document(report, 0)
    for index, channel in enumerate(document["channels"]):
        channel["unusual"] = unusual and unusual[index]
    return document | {"unusual": unusual and any(unusual)}


def ranking_line(entry: Ranked) -> dict[str, Any]:
    return {
        "name": entry.layer.name,
        "samples": entry.samples,
        "score": entry.score,
        "threshold": entry.layer.config.drift_threshold,
        "drifted": entry.drifted,
        **dating(entry),
        "worst_channel": _worst_channel(entry.layer, entry.channel, entry.channel_score, entry.channel_reasons),
        "strength": entry.channel_strength,
        "latest_misfit": entry.latest_misfit,
        "reasons": [*entry.reasons],
        "drifted_sources": [source for source, reading in entry.sources.items() if reading.drifted],
    }


def model_line(report: ModelDrift) -> dict[str, Any]:
    drifted = [source for source, verdict in report.sources.items() if verdict.drifted]
    return {"name": report.name, **report.verdict._asdict(), "drifted_sources": drifted}


def dating(verdict: Drift | Ranked) -> dict[str, Any]:
    return {"since": verdict.since and moment(verdict.since), "maybe_earlier": verdict.maybe_earlier}


def history_document(
    report: DriftHistory, window: int, now: float, shifts: Mapping[int, float | None]
) -> dict[str, Any]:
    """`shifts` has the batch shift of each retained version."""
    config, bands = report.drift.layer.config, report.bands
    # Of an expired version only the last batch's score is known, which a rollback or a patch merely carries on.
    makers = {point.batch_shift: point.version for point in reversed(report.points)}
    shifts = {**{version: shift for shift, version in makers.items()}, **shifts}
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
                "span": [*map(moment, point.span)],
                "version": point.version,
                "batch_shift": shifts.get(point.version),
                "running_mean": point.statistics[0].tolist(),
                "running_var": point.statistics[1].tolist(),
                "samples": point.samples,
                "all_samples": point.all_samples,
                "score": point.score,
                "drifted": point.drifted,
                "mean": point.channels.mean,
                "var": point.channels.var,
                "band_scores": point.band_scores,
                "band_strengths": point.band_strengths,
                "band_channels": point.band_channels,
            }
            for point in report.points
        ],
        "explanation": report.explanation and _explanation(report.explanation, report.drift, report.channels[0]),
    }


def _worst_channel(layer: Layer, index: int, score: float, reasons: list[str]) -> dict[str, Any]:
    return {"index": index, "name": layer.config.feature_name(index), "score": score, "reasons": reasons}


def _explanation(found: Explanation, drift: Drift, channel: int) -> dict[str, Any]:
    def numbers(*fields: str) -> dict[str, float]:
        return {field: float(getattr(found.live, field)[0]) for field in fields}

    return {
        "reasons": found.reasons,
        "since": found.since and moment(found.since.time),
        "maybe_earlier": bool(found.since and found.since.maybe_earlier),
        "at_latest": found.at_latest and moment(found.at_latest),
        "until": found.until and moment(found.until),
        "samples": found.samples,
        **numbers("mean_shift", "std_ratio", "score", "distance"),
        "live": {**numbers("mean", "var", "missing_rate"), "quantiles": found.quantiles},
        "baseline": drift.baseline and _distribution(drift.baseline.profile, channel),
        "statistics": _statistics(drift.reference, channel),
        "last_good": found.last_good and _statistics(found.last_good, channel),
    }


def _distribution(profile: Profile, channel: int) -> dict[str, Any]:
    moments, summary = profile.moments, profile.quantiles
    mean, var = (moments.mean[channel], moments.var[channel]) if moments.count[channel] else (None, None)
    quantiles = summary.points[channel].tolist() if summary and profile.has_quantiles[channel] else None
    return {"mean": mean, "var": var, "missing_rate": profile.missing_rate[channel], "quantiles": quantiles}


def _statistics(layer: Layer, channel: int) -> dict[str, Any]:
    state = layer.state
    return {"version": layer.version, "mean": state.running_mean[channel], "var": state.running_var[channel]}


def _brief(verdict: PinComparison) -> dict[str, Any]:
    return {"samples": verdict.samples, "score": verdict.channels.worst_score, "drifted": verdict.drifted}


def _pinned_version(verdict: PinComparison) -> int | None:
    return verdict.version.version if verdict.pin.snapshot and verdict.pin != OTHER_PINS else verdict.pin.version
