"""The two clients: the same plans, carried out with blocking I/O or under asyncio."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

import httpx

from bn_client import plans
from bn_client.session import Plan, Session

P = ParamSpec("P")
T = TypeVar("T")
Pool = TypeVar("Pool", httpx.Client, httpx.AsyncClient)

DEFAULT_TIMEOUT = httpx.Timeout(60.0, connect=5.0)
DEFAULT_RETRIES = 5

_CREDENTIAL = re.compile("auth|cookie|key|secret|token")


def _blocking(plan_of: Callable[Concatenate[Session, P], Plan[T]]) -> Callable[Concatenate["Client", P], T]:
    @wraps(plan_of)
    def method(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        plan = plan_of(client._session, *args, **kwargs)
        try:
            step = next(plan)
            while True:
                if isinstance(step, httpx.Request):
                    try:
                        step = plan.send(client._http.send(step))
                    except httpx.RequestError as error:
                        step = plan.throw(error)
                else:
                    time.sleep(step)
                    step = next(plan)
        except StopIteration as finished:
            return cast(T, finished.value)

    return method


def _awaitable(
    plan_of: Callable[Concatenate[Session, P], Plan[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(plan_of)
    async def method(client: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        plan = plan_of(client._session, *args, **kwargs)
        try:
            step = next(plan)
            while True:
                if isinstance(step, httpx.Request):
                    try:
                        step = plan.send(await client._http.send(step))
                    except httpx.RequestError as error:
                        step = plan.throw(error)
                else:
                    await asyncio.sleep(step)
                    step = next(plan)
        except StopIteration as finished:
            return cast(T, finished.value)

    return method


class _Base(Generic[Pool]):
    _pool: type[Pool]

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float | httpx.Timeout | None = DEFAULT_TIMEOUT,
        retries: int = DEFAULT_RETRIES,
        **httpx_options: Any,
    ) -> None:
        another = partial(Client, url or os.environ.get("BN_URL"), api_key, **httpx_options)
        self._session = Session(url, api_key, timeout, retries, httpx_options, another)
        self._http: Pool = self._pool(**httpx_options)
        self.url = self._session.url
        self._settings = url, api_key, {"timeout": timeout, "retries": retries, **httpx_options}

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        url, api_key, options = self._settings
        return type(self)(url or self.url, api_key, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its key or any other credential. Where it is unpickled, it takes the key from BN_API_KEY."""
        options = {name: value for name, value in self._settings[2].items() if name not in ("auth", "cookies")}
        headers = httpx.Headers(options.get("headers")).multi_items()
        options["headers"] = [(name, value) for name, value in headers if not _CREDENTIAL.search(name)]
        return partial(type(self), self.url, **options), ()


class Client(_Base[httpx.Client]):
    """A pool of connections to one service. Threads may share it.

    `url` and `api_key` default to BN_URL and BN_API_KEY. `timeout` is in seconds and holds for each attempt;
    `retries` is how many may follow the first. Other options, such as `headers` and `verify`, go to httpx.
    """

    _pool = httpx.Client

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    create = _blocking(plans.layers.create)
    get = _blocking(plans.layers.get)
    layers = _blocking(plans.layers.layers)
    patch = _blocking(plans.layers.patch)
    delete = _blocking(plans.layers.delete)
    reset = _blocking(plans.layers.reset)
    put_state = _blocking(plans.layers.put_state)
    step = _blocking(plans.layers.step)

    drift = _blocking(plans.drift.drift)
    compare = _blocking(plans.drift.compare)
    put_baseline = _blocking(plans.drift.put_baseline)
    baseline = _blocking(plans.drift.baseline)
    delete_baseline = _blocking(plans.drift.delete_baseline)

    incidents = _blocking(plans.incidents.incidents)
    incident = _blocking(plans.incidents.incident)
    evidence = _blocking(plans.incidents.evidence)
    alarms = _blocking(plans.incidents.alarms)
    accept = _blocking(plans.incidents.accept)
    alarm = _blocking(plans.incidents.alarm)
    patch_alarm = _blocking(plans.incidents.patch_alarm)

    fit = _blocking(plans.fitting.fit)
    _fit = _blocking(plans.fitting._fit)
    local = _blocking(plans.local.local)
    _report = _blocking(plans.local._report)

    train = _blocking(plans.batches.train)
    infer = _blocking(plans.batches.infer)
    forward = _blocking(plans.batches.forward)
    inverse = _blocking(plans.batches.inverse)
    observe = _blocking(plans.batches.observe)
    observe_and_infer = _blocking(plans.batches.observe_and_infer)
    backward = _blocking(plans.batches.backward)
    moments = _blocking(plans.batches.moments)
    model_moments = _blocking(plans.batches.model_moments)

    snapshot = _blocking(plans.history.snapshot)
    snapshots = _blocking(plans.history.snapshots)
    delete_snapshot = _blocking(plans.history.delete_snapshot)
    rollback = _blocking(plans.history.rollback)
    versions = _blocking(plans.history.versions)

    models = _blocking(plans.models.models)
    get_model = _blocking(plans.models.get_model)
    put_model = _blocking(plans.models.put_model)
    delete_model = _blocking(plans.models.delete_model)
    snapshot_model = _blocking(plans.models.snapshot_model)
    model_snapshots = _blocking(plans.models.model_snapshots)
    delete_model_snapshot = _blocking(plans.models.delete_model_snapshot)
    rollback_model = _blocking(plans.models.rollback_model)
    model_drift = _blocking(plans.models.model_drift)
    compare_model = _blocking(plans.models.compare_model)

    streams = _blocking(plans.streams.streams)
    delete_stream = _blocking(plans.streams.delete_stream)
    observe_by = _blocking(plans.streams.observe_by)
    infer_by = _blocking(plans.streams.infer_by)


class AsyncClient(_Base[httpx.AsyncClient]):
    """`Client` for asyncio: the same options, and the same methods as coroutines."""

    _pool = httpx.AsyncClient

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    create = _awaitable(plans.layers.create)
    get = _awaitable(plans.layers.get)
    layers = _awaitable(plans.layers.layers)
    patch = _awaitable(plans.layers.patch)
    delete = _awaitable(plans.layers.delete)
    reset = _awaitable(plans.layers.reset)
    put_state = _awaitable(plans.layers.put_state)
    step = _awaitable(plans.layers.step)

    drift = _awaitable(plans.drift.drift)
    compare = _awaitable(plans.drift.compare)
    put_baseline = _awaitable(plans.drift.put_baseline)
    baseline = _awaitable(plans.drift.baseline)
    delete_baseline = _awaitable(plans.drift.delete_baseline)

    incidents = _awaitable(plans.incidents.incidents)
    incident = _awaitable(plans.incidents.incident)
    evidence = _awaitable(plans.incidents.evidence)
    alarms = _awaitable(plans.incidents.alarms)
    accept = _awaitable(plans.incidents.accept)
    alarm = _awaitable(plans.incidents.alarm)
    patch_alarm = _awaitable(plans.incidents.patch_alarm)

    fit = _awaitable(plans.fitting.fit)
    _fit = _awaitable(plans.fitting._fit)
    local = _awaitable(plans.local.local)
    _report = _awaitable(plans.local._report)

    train = _awaitable(plans.batches.train)
    infer = _awaitable(plans.batches.infer)
    forward = _awaitable(plans.batches.forward)
    inverse = _awaitable(plans.batches.inverse)
    observe = _awaitable(plans.batches.observe)
    observe_and_infer = _awaitable(plans.batches.observe_and_infer)
    backward = _awaitable(plans.batches.backward)
    moments = _awaitable(plans.batches.moments)
    model_moments = _awaitable(plans.batches.model_moments)

    snapshot = _awaitable(plans.history.snapshot)
    snapshots = _awaitable(plans.history.snapshots)
    delete_snapshot = _awaitable(plans.history.delete_snapshot)
    rollback = _awaitable(plans.history.rollback)
    versions = _awaitable(plans.history.versions)

    models = _awaitable(plans.models.models)
    get_model = _awaitable(plans.models.get_model)
    put_model = _awaitable(plans.models.put_model)
    delete_model = _awaitable(plans.models.delete_model)
    snapshot_model = _awaitable(plans.models.snapshot_model)
    model_snapshots = _awaitable(plans.models.model_snapshots)
    delete_model_snapshot = _awaitable(plans.models.delete_model_snapshot)
    rollback_model = _awaitable(plans.models.rollback_model)
    model_drift = _awaitable(plans.models.model_drift)
    compare_model = _awaitable(plans.models.compare_model)

    streams = _awaitable(plans.streams.streams)
    delete_stream = _awaitable(plans.streams.delete_stream)
    observe_by = _awaitable(plans.streams.observe_by)
    infer_by = _awaitable(plans.streams.infer_by)
