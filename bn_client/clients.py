"""The two clients: the same plans, carried out with blocking I/O or under asyncio."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

import httpx

from bn_client import calls
from bn_client.calls.session import Plan, Session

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

    Args:
        url: The service's address. The default is BN_URL, or else http://127.0.0.1:8000.
        api_key: The bearer token. The default is BN_API_KEY.
        timeout: The longest silence in one attempt, in seconds. The default is 60, and 5 to connect.
        retries: How many attempts may follow the first.
        **httpx_options: Options for httpx, such as `headers` and `verify`.
    >>> with Client(timeout=10) as client:
    ...     client.infer("sensors", [[4.0, 10.0]])
    array([[ 2., -1.]])
    """

    _pool = httpx.Client

    def close(self) -> None:
        """Close the connections. A `with` block does so at its end.

        >>> client.close()
        """
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    create = _blocking(calls.layers.create)
    get = _blocking(calls.layers.get)
    layers = _blocking(calls.layers.layers)
    patch = _blocking(calls.layers.patch)
    delete = _blocking(calls.layers.delete)
    reset = _blocking(calls.layers.reset)
    put_state = _blocking(calls.layers.put_state)
    step = _blocking(calls.layers.step)

    drift = _blocking(calls.drift.drift)
    compare = _blocking(calls.drift.compare)
    put_baseline = _blocking(calls.drift.put_baseline)
    baseline = _blocking(calls.drift.baseline)
    delete_baseline = _blocking(calls.drift.delete_baseline)

    incidents = _blocking(calls.incidents.incidents)
    incident = _blocking(calls.incidents.incident)
    evidence = _blocking(calls.incidents.evidence)
    alarms = _blocking(calls.incidents.alarms)
    accept = _blocking(calls.incidents.accept)
    alarm = _blocking(calls.incidents.alarm)
    patch_alarm = _blocking(calls.incidents.patch_alarm)

    fit = _blocking(calls.fitting.fit)
    check = _blocking(calls.deliveries.check)
    local = _blocking(calls.local.local)
    _report = _blocking(calls.local._report)

    train = _blocking(calls.batches.train)
    infer = _blocking(calls.batches.infer)
    forward = _blocking(calls.batches.forward)
    inverse = _blocking(calls.batches.inverse)
    observe = _blocking(calls.batches.observe)
    observe_and_infer = _blocking(calls.batches.observe_and_infer)
    backward = _blocking(calls.batches.backward)
    moments = _blocking(calls.batches.moments)
    model_moments = _blocking(calls.batches.model_moments)

    snapshot = _blocking(calls.history.snapshot)
    snapshots = _blocking(calls.history.snapshots)
    delete_snapshot = _blocking(calls.history.delete_snapshot)
    rollback = _blocking(calls.history.rollback)
    versions = _blocking(calls.history.versions)

    models = _blocking(calls.models.models)
    get_model = _blocking(calls.models.get_model)
    put_model = _blocking(calls.models.put_model)
    delete_model = _blocking(calls.models.delete_model)
    snapshot_model = _blocking(calls.models.snapshot_model)
    model_snapshots = _blocking(calls.models.model_snapshots)
    delete_model_snapshot = _blocking(calls.models.delete_model_snapshot)
    rollback_model = _blocking(calls.models.rollback_model)
    model_drift = _blocking(calls.models.model_drift)
    compare_model = _blocking(calls.models.compare_model)
    source_moments = _blocking(calls.models.source_moments)

    streams = _blocking(calls.streams.streams)
    delete_stream = _blocking(calls.streams.delete_stream)
    observe_by = _blocking(calls.streams.observe_by)
    infer_by = _blocking(calls.streams.infer_by)


class AsyncClient(_Base[httpx.AsyncClient]):
    """`Client` for asyncio, with the same methods as coroutines.

    Args:
        url, api_key, timeout, retries, **httpx_options: As for `Client`.
    >>> async with AsyncClient() as client:
    ...     await client.infer("sensors", [[4.0, 10.0]])
    array([[ 2., -1.]])
    """

    _pool = httpx.AsyncClient

    async def aclose(self) -> None:
        """Close the connections. An `async with` block does so at its end.

        >>> await AsyncClient().aclose()
        """
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    create = _awaitable(calls.layers.create)
    get = _awaitable(calls.layers.get)
    layers = _awaitable(calls.layers.layers)
    patch = _awaitable(calls.layers.patch)
    delete = _awaitable(calls.layers.delete)
    reset = _awaitable(calls.layers.reset)
    put_state = _awaitable(calls.layers.put_state)
    step = _awaitable(calls.layers.step)

    drift = _awaitable(calls.drift.drift)
    compare = _awaitable(calls.drift.compare)
    put_baseline = _awaitable(calls.drift.put_baseline)
    baseline = _awaitable(calls.drift.baseline)
    delete_baseline = _awaitable(calls.drift.delete_baseline)

    incidents = _awaitable(calls.incidents.incidents)
    incident = _awaitable(calls.incidents.incident)
    evidence = _awaitable(calls.incidents.evidence)
    alarms = _awaitable(calls.incidents.alarms)
    accept = _awaitable(calls.incidents.accept)
    alarm = _awaitable(calls.incidents.alarm)
    patch_alarm = _awaitable(calls.incidents.patch_alarm)

    fit = _awaitable(calls.fitting.fit)
    check = _awaitable(calls.deliveries.check)
    local = _awaitable(calls.local.local)
    _report = _awaitable(calls.local._report)

    train = _awaitable(calls.batches.train)
    infer = _awaitable(calls.batches.infer)
    forward = _awaitable(calls.batches.forward)
    inverse = _awaitable(calls.batches.inverse)
    observe = _awaitable(calls.batches.observe)
    observe_and_infer = _awaitable(calls.batches.observe_and_infer)
    backward = _awaitable(calls.batches.backward)
    moments = _awaitable(calls.batches.moments)
    model_moments = _awaitable(calls.batches.model_moments)

    snapshot = _awaitable(calls.history.snapshot)
    snapshots = _awaitable(calls.history.snapshots)
    delete_snapshot = _awaitable(calls.history.delete_snapshot)
    rollback = _awaitable(calls.history.rollback)
    versions = _awaitable(calls.history.versions)

    models = _awaitable(calls.models.models)
    get_model = _awaitable(calls.models.get_model)
    put_model = _awaitable(calls.models.put_model)
    delete_model = _awaitable(calls.models.delete_model)
    snapshot_model = _awaitable(calls.models.snapshot_model)
    model_snapshots = _awaitable(calls.models.model_snapshots)
    delete_model_snapshot = _awaitable(calls.models.delete_model_snapshot)
    rollback_model = _awaitable(calls.models.rollback_model)
    model_drift = _awaitable(calls.models.model_drift)
    compare_model = _awaitable(calls.models.compare_model)
    source_moments = _awaitable(calls.models.source_moments)

    streams = _awaitable(calls.streams.streams)
    delete_stream = _awaitable(calls.streams.delete_stream)
    observe_by = _awaitable(calls.streams.observe_by)
    infer_by = _awaitable(calls.streams.infer_by)
