"""The routes that the dashboard's pages read. They ship with those pages, and are no part of the API."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import Field

from bn_core.names import NAME_PATTERN
from bn_engine.monitor.blindness import TASKS
from bn_engine.monitor.drift.ranking import Ranked
from bn_engine.monitor.drift.reports import DEFAULT_WINDOW
from service.async_engine import AsyncEngine, CurrentEngine
from service.dashboard.views import comparison
from service.dashboard.views.incident import incident
from service.dashboard.views.states import Refusal, States
from service.dashboard.views.subject import blind_notes, subject
from service.http.call import Call, CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.reply import Reply
from service.routes.monitor.drift import RangeQuery, WindowQuery, ranking_of, refused_batches
from service.routes.monitor.incidents import IncidentId
from service.schemas.layers import LINE_BYTES
from service.schemas.queries import LayerName, ModelName

router = APIRouter(prefix="/v1/dashboard", include_in_schema=False)

Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]

_MOST_ROWS = 10_000
_PATIENCE_SECONDS = 0.5  # for the drift of thousands of busy layers. A page then shows the last that is known


class SearchQuery(WindowQuery):
    q: str = Field(default="", max_length=200)
    limit: int = Field(default=50, ge=1, le=_MOST_ROWS)


class OverviewQuery(SearchQuery):
    status: str | None = None
    model: Name | None = None


class SubjectQuery(SearchQuery, RangeQuery):
    source: str | None = None


class ComparisonQuery(SearchQuery):
    first: Name | None = Field(default=None, alias="from")
    second: Name | None = Field(default=None, alias="to")


@router.get("/overview")
@serves(Access.READ, heeds_prefix=True)
async def dashboard_overview(
    request: Request, call: CurrentCall, engine: CurrentEngine, query: Annotated[OverviewQuery, Query()]
) -> Reply:
    def view(states: States) -> dict[str, Any]:
        return states.overview(query.q, query.status, query.model, query.limit) | {"notes": _blind_notes(engine)}

    return await _answer(request, call, engine, query, None, view)


@router.get("/layers/{name}")
@serves(Access.READ)
async def dashboard_subject(
    request: Request, call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[SubjectQuery, Query()]
) -> Reply:
    """A whole model answers here too, so that a link need not know what a name is."""

    def view(states: States) -> dict[str, Any]:
        found = subject(engine, states, name, query.source, query.end)
        keys = [states.keys(alarm) for alarm in states.alarms if (alarm.name, alarm.watches) == (name, "table")]
        page = states.page(keys[0], query.q, None, query.limit) if keys else None
        return found | {"notes": _blind_notes(engine) + found["notes"], "keys": page}

    await engine.look_up(engine.cache.refresh, [name])
    return await _answer(request, call, engine, query, name, view)


@router.get("/layers/{name}/comparison")
@serves(Access.READ)
async def dashboard_layer_comparison(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[ComparisonQuery, Query()]
) -> Reply:
    layer = await engine.layer(name)
    call.reserve((query.limit + layer.config.num_features) * LINE_BYTES)
    pins = query.first, query.second or str(layer.version)
    work = partial(comparison.of_layer, engine, name, *pins, query.q, query.limit, query.window)
    return Reply.json(await engine.report_on([layer], query.window, work))


@router.get("/models/{model}/comparison")
@serves(Access.READ)
async def dashboard_model_comparison(
    call: CurrentCall, engine: CurrentEngine, model: ModelName, query: Annotated[ComparisonQuery, Query()]
) -> Reply:
    layers = [head.layer for head in engine.cache.members(model) if head.layer]
    call.reserve(len(layers) * LINE_BYTES)
    work = partial(comparison.of_model, engine, model, [query.first, query.second], query.q, query.limit, query.window)
    return Reply.json(await engine.report_on(layers, query.window, work))


@router.get("/incidents/{id}")
@serves(Access.READ, heeds_prefix=True)
async def dashboard_incident(call: CurrentCall, engine: CurrentEngine, id: IncidentId) -> Reply:
    return Reply.json(await engine.look_up(incident, engine, id, call.grant.prefix))


async def _answer(
    request: Request,
    call: Call,
    engine: AsyncEngine,
    query: SearchQuery,
    of: str | None,
    view: Callable[[States], dict[str, Any]],
) -> Reply:
    """A state is that of now, so it does not depend on the window that a page shows."""
    call.reserve((engine.cache.layer_count + query.limit) * LINE_BYTES)
    refusals = defaultdict[str, list[Refusal]](list)
    for (layer, operation, status), batches in (await refused_batches(request, call, engine, DEFAULT_WINDOW)).items():
        if ("infer" in operation or "moments" in operation) and status != 409:  # only a write can conflict
            refusals[layer].append(Refusal(operation, status, batches))
    present = await _ranked(engine, DEFAULT_WINDOW, call.grant.prefix)
    shown = present if of or query.window == DEFAULT_WINDOW else await _ranked(engine, query.window, call.grant.prefix)

    def answer() -> Reply:
        return Reply.json(view(States(engine, call.grant.prefix, present, shown, refusals, of)))

    return await engine.report(engine.cache.layer_count, answer)


async def _ranked(engine: AsyncEngine, window: int, prefix: str) -> Sequence[Ranked]:
    """The ranking goes on in the background if it takes long."""
    task = asyncio.ensure_future(ranking_of(engine, window, prefix))
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([task], timeout=_PATIENCE_SECONDS)
    ranking = task.result() if task.done() else engine.ranking.last(window, prefix)
    return ranking.layers if ranking else ()


def _blind_notes(engine: AsyncEngine) -> list[dict[str, Any]]:
    return blind_notes([task for task in TASKS if engine.blindness.why(task)])
