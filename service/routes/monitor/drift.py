"""Drift and history."""

import asyncio
import re
import time
from collections import Counter
from functools import partial
from typing import Annotated, Self

from fastapi import APIRouter, Query, Request
from pydantic import Field, model_validator

from bn_core.errors import InvalidInput
from bn_core.names import NAME_PATTERN
from bn_engine.layers.config import StrictSchema
from bn_engine.layers.layer import CURRENT, Pin
from bn_engine.monitor.drift.ranking import Ranking
from bn_engine.monitor.drift.reports import DEFAULT_WINDOW
from bn_engine.monitor.drift.versions import Only
from bn_engine.monitor.record.buckets import LONGEST_WINDOW
from bn_engine.operations import listing, model_drift, models
from service.async_engine import AsyncEngine, CurrentEngine
from service.http.call import Call, CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.reply import Reply
from service.runtime import Runtime
from service.schemas.drift import (
    BYTES_PER_CHANNEL,
    DriftDocument,
    DriftRankingDocument,
    HistoryDocument,
    RefusalsDocument,
    drift_document,
    history_document,
    model_line,
    ranking_line,
)
from service.schemas.layers import LINE_BYTES
from service.schemas.queries import LayerName, ReadQuery, Time

router = APIRouter(prefix="/v1", tags=["drift"])

_HISTORY_BYTES = 8 << 20  # the points, and one channel's evidence for every bucket
_VERSIONS_LISTED = 1000
_UNPINNED = "_none"  # no tag can have this name
_BATCH_OPERATIONS = re.compile(r"train|observe|.*infer|.*moments|.*_by_key")


class WindowQuery(StrictSchema):
    window: int = Field(default=DEFAULT_WINDOW, ge=1, le=LONGEST_WINDOW, description="Seconds to look back.")


class RangeQuery(WindowQuery):
    until: Time | None = Field(default=None, description="When the window ends. By default, now.")

    @property
    def end(self) -> float | None:
        return None if self.until is None else self.until.timestamp()

    def reach(self, now: float) -> float:
        """Return how many seconds ago the window starts."""
        return self.window + (0 if self.end is None else max(now - self.end, 0))


class DriftQuery(ReadQuery, RangeQuery):
    source: str | None = Field(default=None, description="Only this source's traffic.")
    pinned_to: str | None = Field(
        default=None,
        pattern=f"^({NAME_PATTERN}|{_UNPINNED}|_other)$",
        description=f"Only the traffic that asked for this tag or version number; `{_UNPINNED}` for the unpinned.",
    )

    @model_validator(mode="after")
    def _one_way_to_pin(self) -> Self:
        if self.pinned_to is not None and self.pin != CURRENT:
            raise ValueError("pinned_to does not go with snapshot or version")
        return self

    @property
    def asked(self) -> Pin:
        if self.pinned_to is None:
            return self.pin
        if self.pinned_to.isdigit():
            return Only(version=int(self.pinned_to))
        return Only(None if self.pinned_to == _UNPINNED else self.pinned_to)


class PrefixQuery(WindowQuery):
    prefix: str = ""


class HistoryQuery(DriftQuery):
    channels: str | None = Field(
        default=None,
        pattern=r"^[0-9]{1,5}(,[0-9]{1,5}){0,63}$",
        description="Up to 64 channel indices, separated by commas. By default, the 8 that drift most.",
    )


@router.get("/drift", response_model=DriftRankingDocument)
@serves(Access.READ, heeds_prefix=True)
async def rank_drift(call: CurrentCall, engine: CurrentEngine, query: Annotated[WindowQuery, Query()]) -> Reply:
    """Every layer's and model's drift in one line each, worst first."""
    ranking = await ranking_of(engine, query.window, call.grant.prefix)
    engine.blindness.require_sight()
    own = ranking.layers
    call.reserve(len(own) * 3 * LINE_BYTES)

    def answer() -> Reply:
        verdicts = model_drift.of_ranking(engine, own, models.summaries(engine, call.grant.prefix))
        lines = {"layers": [*map(ranking_line, own)], "models": [*map(model_line, verdicts)]}
        return Reply.json({"window": query.window, "age": round(ranking.age, 3), **lines})

    return await engine.report(engine.cache.layer_count, answer)


async def ranking_of(engine: AsyncEngine, window: int, prefix: str) -> Ranking:
    if window == DEFAULT_WINDOW and not prefix:
        return await asyncio.wrap_future(engine.ranking.ask())
    if recent := engine.ranking.reusable(window, prefix):
        return recent
    layers = await engine.report(engine.cache.layer_count, engine.cache.layers_under, prefix)
    return await engine.report_on(layers, window, partial(engine.ranking.rank, window, prefix))


@router.get("/refusals", response_model=RefusalsDocument)
@serves(Access.READ, heeds_prefix=True)
async def list_refusals(
    request: Request, call: CurrentCall, engine: CurrentEngine, query: Annotated[PrefixQuery, Query()]
) -> Reply:
    """The kinds of batch that this server has refused within the window, each counted since its start."""
    refused = await refused_batches(request, call, engine, query.window, query.prefix)
    call.reserve(len(refused) * LINE_BYTES)
    lines = [
        {"layer": name, "operation": operation, "status": status, "batches": batches}
        for (name, operation, status), batches in sorted(refused.items())
    ]
    return Reply.json({"refusals": lines})


async def refused_batches(
    request: Request, call: Call, engine: AsyncEngine, window: int, prefix: str = ""
) -> Counter[tuple[str, str, int]]:
    """Count them by layer, operation and status, as far as the caller may see."""
    runtime: Runtime = request.app.state.runtime
    own, since = runtime.counters.tally(), time.monotonic() - window

    def count() -> Counter[tuple[str, str, int]]:
        refused: Counter[tuple[str, str, int]] = Counter()
        for tally in (own, *runtime.workers.others()):
            for name, first_version, operation, status, number, last_at in tally["refusals"]:
                if last_at > since and name.startswith(prefix) and _BATCH_OPERATIONS.fullmatch(operation):
                    layer = engine.cache.peek(name)
                    if layer and layer.first_version == first_version and call.grant.covers(name):
                        refused[name, operation, status] += number
        return refused

    return await engine.report(len(own["refusals"]), count)


@router.get("/layers/{name}/drift", response_model=DriftDocument)
@serves(Access.READ)
async def drift(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[DriftQuery, Query()]
) -> Reply:
    """The window's inference traffic against the baseline, or without one against the statistics that serve it."""
    layer = call.uses(await engine.layer(name, query.pin, query.min_version))
    call.reserve(layer.config.num_features * BYTES_PER_CHANNEL)
    work = partial(engine.reports.drift, name, query.window, query.asked, query.source, query.end)
    report = await engine.report_on([layer], query.reach(engine.clock.now()), work)
    call.version = report.reference.version
    return await engine.report(layer.config.num_features, lambda: Reply.json(drift_document(report, query.window)))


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
    work = partial(engine.reports.history, name, query.window, query.asked, query.source, channels, query.end)
    report = await engine.report_on([layer], query.reach(engine.clock.now()), work)
    call.version = report.drift.reference.version
    retained = await engine.look_up(listing.versions, engine, name, _VERSIONS_LISTED)
    shifts = {summary.version: summary.batch_shift for summary in retained}

    def answer() -> Reply:
        return Reply.json(history_document(report, query.window, engine.clock.now(), shifts))

    return await engine.report(layer.config.num_features, answer)
