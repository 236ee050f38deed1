"""Liveness, readiness and metrics."""

import asyncio

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from bn_engine.errors import Unavailable
from service.http.access import Access
from service.http.call import Call, CurrentCall
from service.http.operations import serves
from service.http.reply import Reply
from service.metrics.exposition import CONTENT_TYPE, render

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
async def readyz(call: CurrentCall) -> Reply:
    """The store is reachable and the device is warm."""
    require_store(call)
    return Reply.json({"status": "ready", "device": call.runtime.device})


@router.get("/metrics", response_class=PlainTextResponse)
@serves(Access.READ, budgeted=False)
async def metrics(call: CurrentCall) -> Reply:
    """Prometheus metrics of all this server's workers."""
    runtime = call.runtime
    runtime.workers.share(runtime.counters)
    return Reply([await asyncio.to_thread(render, runtime, runtime.counters.tally())], CONTENT_TYPE)


def require_store(call: Call) -> None:
    if not call.engine.cache.in_touch:
        raise Unavailable("store_unavailable", "the store does not answer; inference goes on from the cache")
