"""Running the application under uvicorn, in one process or several."""

import ipaddress
import logging
import logging.config
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from contextlib import closing
from functools import partial
from typing import Any

import uvicorn
from pydantic import SecretStr
from starlette.types import ASGIApp
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from bn_engine.errors import SetupError
from bn_engine.store import is_postgres, open_store
from bn_engine.store.sqlite import warn_of_sharing
from service.http.access import Guard
from service.logs import log_config
from service.settings import Settings

log = logging.getLogger(__name__)

_TESTED_UVICORN = "0.58."  # the built-in protocol relies on its internals
_KEEP_ALIVE_SECONDS = 75  # longer than proxies keep idle connections, so that they close first


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT. What is wrong with the set-up raises `SetupError` before any request."""
    logging.config.dictConfig(log_config(settings.log_level))
    logging.captureWarnings(True)
    if os.getpid() == 1:  # in a container, where a signal without a handler is ignored
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    has_api_keys = Guard(settings).has_api_keys
    with _bind(settings) as listener:
        address = listener.getsockname()[0]
        if not has_api_keys and not ipaddress.ip_address(address).is_loopback:
            log.warning("listening beyond loopback with no API keys: whoever reaches the port can change any layer")
        url = f"http://{f'[{address}]' if ':' in address else address}:{settings.port}"
        log.info("starting", extra={"url": url, "http_protocol": "builtin" if _is_builtin(settings) else "uvicorn"})
        if settings.workers == 1:
            from service.app import create_app

            uvicorn.Server(_config(create_app(settings), settings)).run([listener])
        else:
            _supervise(settings, listener)


def create_worker_app() -> ASGIApp:
    from service.app import create_app

    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        return create_app()
    except SetupError as error:
        log.error("%s", error)
        sys.exit(STARTUP_FAILURE)


class _Supervisor(Multiprocess):
    def terminate_all(self) -> None:
        """Let go of the port, or it would take connections that no worker answers once they have stopped listening."""
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


def _supervise(settings: Settings, listener: socket.socket) -> None:
    with closing(open_store(settings.store)) as store:  # migrate once, and fail once
        Guard(settings).protect(store)
    if not is_postgres(settings.store):
        warn_of_sharing()
    if settings.device not in ("auto", "cpu"):  # only then is it worth loading torch into the supervisor
        from bn_engine.backends.devices import resolve

        resolve(settings.device)
    with tempfile.TemporaryDirectory(prefix="bnserve-") as directory:
        for name, value in {**dict(settings), "worker_directory": directory}.items():
            if value is not None:  # workers are spawned, and read their settings anew
                os.environ[f"BN_{name.upper()}"] = (
                    value.get_secret_value() if isinstance(value, SecretStr) else str(value)
                )
        supervisor = _Supervisor(_config(f"{__name__}:create_worker_app", settings), [listener])
        supervisor.run()
    if any(process.exitcode == STARTUP_FAILURE for process in supervisor.processes):
        raise SetupError("worker_failed", "a worker could not start; the log above says why")


def _stop_with_parent() -> None:
    """A killed supervisor must not leave workers that hold the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _config(app: ASGIApp | str, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        factory=isinstance(app, str),
        workers=settings.workers,
        loop="auto",  # uvloop, where it is installed
        http=_protocol(settings),
        ws="none",
        lifespan="on",
        log_config=log_config(settings.log_level),
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_lame_duck=settings.drain_seconds,
        timeout_graceful_shutdown=max(settings.shutdown_timeout - settings.drain_seconds, 1),
        timeout_worker_healthcheck=15,
    )


def _is_builtin(settings: Settings) -> bool:
    tested = uvicorn.__version__.startswith(_TESTED_UVICORN)
    return tested if settings.http_protocol == "auto" else settings.http_protocol == "builtin"


def _protocol(settings: Settings) -> Any:
    if not _is_builtin(settings):
        return "h11"  # uvicorn's other one does not bound a request's head, and drops the body of Java's requests
    from service.http.connection import Connection

    return partial(Connection, stall_seconds=settings.upload_timeout)


def _bind(settings: Settings) -> socket.socket:
    """Bound but not yet listening, so that nobody connects to a server that is still warming up."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # drops a client that stops reading its answer
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(settings.upload_timeout * 1000))
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise SetupError(
            "cannot_listen", f"cannot listen on {settings.host}:{settings.port}: {error.strerror}"
        ) from None
    listener.set_inheritable(True)
    return listener
