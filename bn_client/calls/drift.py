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
    """How far `window` seconds of inference traffic, or one source's, lie from normal. They end now, or at `until`."""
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
    """The drift of one batch, or of some shards, alone. Records nothing."""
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
    """Take a batch, some shards, or the last `window` seconds of traffic for normal."""
    body, query = _rows(x=x, shards=shards, window=window), {"extra": extra, "if_version": if_version}
    response = yield from session.update("PUT", name, "baseline", body, idempotency_key, **query)
    return Baseline.read(response.json())


def baseline(session: Session, name: str, *, snapshot: str | None = None, version: int | None = None) -> Plan[Baseline]:
    """A version's baseline. Without one it is `NotFound`."""
    response = yield from session.read(name, "baseline", snapshot=snapshot, version=version)
    return Baseline.read(response.json())


def delete_baseline(
    session: Session, name: str, *, if_version: int | None = None, idempotency_key: str | None = None
) -> Plan[None]:
    """Make a version without a baseline."""
    yield from session.update("DELETE", name, "baseline", None, idempotency_key, if_version=if_version)


def _rows(**choices: Any) -> Body:
    given = {name: value for name, value in choices.items() if value is not None}
    if len(given) != 1:
        raise InvalidInput("invalid_value", f"give exactly one of {[*choices]}; got {[*given]}")
    if "x" in given:
        return batch_body(given["x"])
    return json_body(shards_document(given["shards"]) if "shards" in given else given)
