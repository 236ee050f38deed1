"""The application factory."""

import asyncio
import gc
import logging
import signal
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from types import FrameType

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from service.dashboard import routes as dashboard
from service.dashboard.views import routes as dashboard_views
from service.gateway.framework import refuse_invalid_request, skip_matching
from service.gateway.pipeline import Gateway
from service.http.routing import RouteTable
from service.oip import routes as oip
from service.openapi import describe
from service.routes import health, pages
from service.routes.layers import fitting, models, snapshots, state, streams
from service.routes.layers import settings as layer_settings
from service.routes.monitor import alarms, baselines, deliveries, drift, incidents, model_drift
from service.routes.tensors import batches, keyed, moments
from service.runtime import Runtime
from service.settings import Settings

log = logging.getLogger(__name__)

ROUTERS = [
    m.router
    for m in (
        layer_settings,
        batches,
        moments,
        fitting,
        state,
        snapshots,
        drift,
        baselines,
        models,
        model_drift,
        alarms,
        incidents,
        deliveries,
        dashboard_views,
        keyed,
        streams,
        oip,
        health,
        pages,
        dashboard,
    )
]


def create_app(settings: Settings | None = None) -> ASGIApp:
    """The FastAPI application behind its gateway. Opens the store and warms the device, or raises `SetupError`."""
    runtime = Runtime(settings or Settings())
    routes = RouteTable(ROUTERS)
    runtime.counters.start_at_zero({route.name: route.path for route in routes.all})

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        gc.collect()
        gc.freeze()  # or each full collection would stall requests to walk the libraries' objects
        gc.set_threshold(10_000)  # above what the requests in flight hold, so that they alone start no collection
        _notice_sigterm(runtime)
        runtime.engine.evaluator.presence.interrupt()  # while it warmed up, it served nobody
        ticker = asyncio.create_task(runtime.tick_forever())
        engine, count = runtime.engine, runtime.engine.cache.layer_count
        log.info("ready", extra={"store": engine.database.label, "device": engine.device, "layers": count})
        try:
            yield
        finally:
            ticker.cancel()
            runtime.close()

    app = FastAPI(
        title="batchnorm-service",
        summary="Batch Normalization with exact, durable, versioned and watched statistics.",
        version=version("batchnorm-service"),
        lifespan=lifespan,
        openapi_url=None,  # served by routes of our own, which pass the gateway like the rest
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys([RequestValidationError, HTTPException], refuse_invalid_request),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.runtime = runtime
    for router in ROUTERS:
        app.include_router(router)
    skip_matching(app)
    describe(app, routes)
    return Gateway(app, runtime, routes)


def _notice_sigterm(runtime: Runtime) -> None:
    """ASGI tells an application of the end only when it has come, and readiness must fail before that."""
    stop = signal.getsignal(signal.SIGTERM)
    if callable(stop) and threading.current_thread() is threading.main_thread():

        def drain(number: int, frame: FrameType | None) -> None:
            runtime.draining = True
            runtime.engine.evaluator.presence.stop_vouching()
            stop(number, frame)

        signal.signal(signal.SIGTERM, drain)
