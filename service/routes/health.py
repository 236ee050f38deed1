"""Liveness, readiness and metrics."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from pydantic import BaseModel

from bn_engine.errors import Unavailable
from service.async_engine import AsyncEngine, CurrentEngine
from service.http.access import Access
from service.http.routing import serves
from service.metrics.exposition import CONTENT_TYPE, Scrape
from service.reply import Reply
from service.runtime import Runtime

router = APIRouter(tags=["health"])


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
async def readyz(engine: CurrentEngine) -> Reply:
    """The store is reachable and the device is warm."""
    require_store(engine)
    return Reply.json({"status": "ready", "device": engine.device})


@router.get("/metrics", response_class=PlainTextResponse)
@serves(Access.READ, budgeted=False)
async def metrics(request: Request) -> Reply:
    """Prometheus metrics of all this server's workers."""
    runtime: Runtime = request.app.state.runtime
    runtime.workers.share(runtime.counters)
    own = runtime.counters.tally()

    def render() -> bytes:
        tallies = [own, *runtime.workers.others()]
        return generate_latest(Scrape(runtime.engine, runtime.settings, tallies, runtime.budget.used))

    return Reply([await asyncio.to_thread(render)], CONTENT_TYPE)


def require_store(engine: AsyncEngine) -> None:
    if not engine.cache.in_touch:
        raise Unavailable("store_unavailable", "the store does not answer; inference goes on from the cache")
