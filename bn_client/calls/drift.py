"""Baselines, and how traffic compares with them."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from bn_client.calls.batches import Extra, shards_document
from bn_client.calls.session import Plan, Session
from bn_client.data.wire import Body, batch_body, json_body, time_parameter
from bn_client.documents import Baseline, Drift
from bn_core.errors import InvalidInput
from bn_core.profile.shard import Shard


def drift(
    session: Session,
    name: str,
    window: int | None = None,
    *,
    snapshot: str | None = None,
    version: int | None = None,
    source: str | None = None,
    until: datetime | float | None = None,
) -> Plan[Drift]:
    """Report how far a layer's traffic lies from its baseline, or from its statistics if it has no baseline.

    Args:
        name: The layer's name.
        window, until: How many seconds to cover (default 300), and when they end (default now).
        snapshot, version: Compare all the traffic with this version. The default is the version that it asked for.
        source: Judge only this sender's traffic.
    >>> output = client.infer("sensors", rows + [5, 0])
    >>> [channel.name for channel in client.drift("sensors").channels if channel.drifted]
    ['heat']
    """
    traffic = {"window": window, "source": source, "until": time_parameter(until)}
    response = yield from session.read(name, "drift", None, snapshot=snapshot, version=version, **traffic)
    return Drift.read(response.json())


def compare(
    session: Session,
    name: str,
    x: object = None,
    *,
    shards: Iterable[Shard] | None = None,
    snapshot: str | None = None,
    version: int | None = None,
    extra: Extra | None = None,
) -> Plan[Drift]:
    """Report the drift of one batch alone. Nothing is recorded.

    Args:
        name: The layer's name.
        x, shards: The batch, or the moments of its parts. Give exactly one.
        snapshot, version: The tag or the number of the version to use. The default is the current version.
        extra: "ignore" leaves out a table's columns that the layer lacks. By default they are an error.
    >>> client.compare("sensors", rows + 5).drifted
    True
    """
    body = _rows(x=x, shards=shards)
    response = yield from session.read(name, "compare", body, snapshot=snapshot, version=version, extra=extra)
    return Drift.read(response.json())


def put_baseline(
    session: Session,
    name: str,
    x: object = None,
    *,
    shards: Iterable[Shard] | None = None,
    window: int | None = None,
    extra: Extra | None = None,
    if_version: int | None = None,
    idempotency_key: str | None = None,
) -> Plan[Baseline]:
    """Replace the baseline, which describes a layer's normal traffic, in a new version. It needs 30 rows.

    Args:
        name: The layer's name.
        x, shards, window: A batch, the moments of its parts, or the last so many seconds of traffic. Give exactly one.
        extra: "ignore" leaves out a table's columns that the layer lacks. By default they are an error.
        if_version: Raise `Conflict` unless the layer is at this version.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> client.put_baseline("sensors", rows[:60]).samples
    60
    """
    body, query = _rows(x=x, shards=shards, window=window), {"extra": extra, "if_version": if_version}
    response = yield from session.update("PUT", name, "baseline", body, idempotency_key, **query)
    return Baseline.read(response.json())


def baseline(session: Session, name: str, *, snapshot: str | None = None, version: int | None = None) -> Plan[Baseline]:
    """Fetch a layer's baseline. If it has none, raise `NotFound`.

    Args:
        name: The layer's name.
        snapshot, version: The tag or the number of the version to use. The default is the current version.
    >>> client.baseline("sensors").samples
    100
    """
    response = yield from session.read(name, "baseline", snapshot=snapshot, version=version)
    return Baseline.read(response.json())


def delete_baseline(
    session: Session, name: str, *, if_version: int | None = None, idempotency_key: str | None = None
) -> Plan[None]:
    """Make a new version of a layer, without a baseline.

    Args:
        name: The layer's name.
        if_version: Raise `Conflict` unless the layer is at this version.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> client.delete_baseline("sensors")
    """
    yield from session.update("DELETE", name, "baseline", None, idempotency_key, if_version=if_version)


def _rows(**choices: Any) -> Body:
    given = {name: value for name, value in choices.items() if value is not None}
    if len(given) != 1:
        raise InvalidInput("invalid_value", f"give exactly one of {[*choices]}; got {[*given]}")
    if "x" in given:
        return batch_body(given["x"])
    return json_body(shards_document(given["shards"]) if "shards" in given else given)
