"""Liveness, readiness and metrics."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from pydantic import BaseModel

from bn_core.errors import Unavailable
from bn_engine.monitor.drift.ranking import Ranking
from bn_engine.monitor.drift.reports import DEFAULT_WINDOW
from bn_engine.operations import incidents
from service.async_engine import AsyncEngine, CurrentEngine
from service.errors import RequestError
from service.http.call import CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.metrics.exposition import CONTENT_TYPE, Scrape
from service.reply import Reply
from service.runtime import Runtime

router = APIRouter(tags=["health"])

_SCRAPES = ThreadPoolExecutor(1, "bn-scrape")
_RANKING_PATIENCE_SECONDS = 0.5


class Health(BaseModel):
    status: str


class Readiness(Health):
    device: str


@router.get("/healthz", response_model=Health)
@serves(Access.OPEN, budgeted=False)
async def healthz() -> Reply:
    """The process is alive. It listens only once its device is warm and its layers are loaded."""
    return Reply.json({"status": "ok"})


@router.get("/readyz", response_model=Readiness)
@serves(Access.OPEN, budgeted=False)
async def readyz(request: Request, engine: CurrentEngine) -> Reply:
    """The store is reachable, the device works, and the server is not about to stop."""
    require_ready(request.app.state.runtime)
    return Reply.json({"status": "ready", "device": engine.device})


@router.get("/metrics", response_class=PlainTextResponse)
@serves(Access.READ, budgeted=False, heeds_prefix=True)
async def metrics(request: Request, call: CurrentCall) -> Reply:
    """Prometheus metrics of all this server's workers."""
    runtime: Runtime = request.app.state.runtime
    ranking = await _recent_ranking(runtime.engine)
    if runtime.engine.blindness.why("storing"):  # no verdict is better than a stale "not drifted"
        ranking = None
    await _count_incidents(runtime)
    runtime.workers.share()
    own = runtime.counters.tally()

    def render() -> bytes:
        tallies = [own, *runtime.workers.others()]
        engine, prefix, found = runtime.engine, call.grant.prefix, runtime.open_incidents
        return generate_latest(Scrape(engine, runtime.settings, prefix, tallies, ranking, found, runtime.budget.used))

    return Reply([await asyncio.wrap_future(_SCRAPES.submit(render))], CONTENT_TYPE)


def require_ready(runtime: Runtime) -> None:
    if runtime.draining:
        raise RequestError("overloaded", "the server is about to stop")
    if failure := runtime.engine.normalizer.backends.failure:
        raise Unavailable("device_failed", f"{failure}; restart the server")
    if not runtime.engine.cache.in_touch:
        raise Unavailable("store_unavailable", "the store does not answer; inference goes on from the cache")


async def _count_incidents(runtime: Runtime) -> None:
    """While the store is away or slow, the last counts stand, so that no alert resolves for that."""
    if runtime.engine.cache.in_touch:
        with suppress(Unavailable, TimeoutError):
            counting = runtime.engine.look_up(incidents.open_ones, runtime.engine)
            runtime.open_incidents = await asyncio.wait_for(counting, _RANKING_PATIENCE_SECONDS)


async def _recent_ranking(engine: AsyncEngine) -> Ranking | None:
    """A slow round goes on without this scrape, and the next one has its result."""
    if engine.cache.in_touch:
        with suppress(Unavailable, TimeoutError):
            return await asyncio.wait_for(asyncio.wrap_future(engine.ranking.ask()), _RANKING_PATIENCE_SECONDS)
    latest = engine.ranking.latest
    return latest if latest and latest.age < DEFAULT_WINDOW else None
