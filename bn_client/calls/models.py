"""Models: all the layers under one name. Each call is one transaction."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import httpx

from bn_client.calls.batches import shards_document
from bn_client.calls.session import Plan, Session, new_key, segment
from bn_client.data.wire import json_body, time_parameter
from bn_client.documents import ModelDrift, ModelInfo, ModelSnapshot, ModelSummary
from bn_core.profile.shard import Shard


def models(session: Session, prefix: str = "") -> Plan[list[ModelSummary]]:
    """Every model whose name starts with the prefix, by name."""
    found, after = list[ModelSummary](), ""
    while after is not None:
        query = {"prefix": prefix, "after": after, "limit": 1000}
        page = (yield from session.send("GET", "/v1/models", None, query)).json()
        found += map(ModelSummary.read, page["models"])
        after = page["next"]
    return found


def get_model(
    session: Session, name: str, *, snapshot: str | None = None, partial: bool = False, known: ModelInfo | None = None
) -> Plan[ModelInfo]:
    """The layers at one moment. With `partial`, any that lack the snapshot are left out.

    An earlier answer given as `known` comes back itself if nothing has changed, which costs next to nothing.
    """
    query, headers = {"snapshot": snapshot, "partial": partial or None}, {"If-None-Match": known.etag} if known else {}
    response = yield from session.send("GET", _path(name), None, query, headers=headers)
    return known if known and response.status_code == 304 else _model(session, response)


def put_model(
    session: Session,
    name: str,
    layers: Iterable[Mapping[str, Any]],
    *,
    snapshot: str | None = None,
    replace: bool = False,
    ordered: bool = True,
    if_match: str | None = None,
    idempotency_key: str | None = None,
) -> Plan[ModelInfo]:
    """Create or overwrite layers. Each maps `name`, `config`, `state`, and perhaps `baseline` and `fingerprint`."""
    entries = [
        {**layer, "baseline": None if layer.get("baseline") is None else shards_document(layer["baseline"])}
        for layer in layers
    ]
    body = {"layers": entries, "snapshot": snapshot, "ordered": ordered}
    response = yield from _write(session, "PUT", _path(name), body, if_match, idempotency_key, replace=replace)
    return _model(session, response)


def delete_model(
    session: Session, name: str, force: bool = False, *, if_match: str | None = None, idempotency_key: str | None = None
) -> Plan[None]:
    """Delete all its layers. A model with snapshots needs `force`."""
    yield from _write(session, "DELETE", _path(name), None, if_match, idempotency_key, force=force)


def snapshot_model(
    session: Session,
    name: str,
    tag: str,
    *,
    source: str | None = None,
    replace: bool = False,
    if_match: str | None = None,
    idempotency_key: str | None = None,
) -> Plan[ModelSnapshot]:
    """Keep every layer's current version, or the one that the tag `source` holds, under a tag."""
    path, body = _path(name, "snapshots", segment(tag, "tag")), {"snapshot": source}
    response = yield from _write(session, "PUT", path, body, if_match, idempotency_key, replace=replace)
    return ModelSnapshot.read(response.json())


def model_snapshots(session: Session, name: str) -> Plan[list[ModelSnapshot]]:
    """The tags that any of its layers has."""
    response = yield from session.send("GET", _path(name, "snapshots"), None, {})
    return [*map(ModelSnapshot.read, response.json()["snapshots"])]


def delete_model_snapshot(
    session: Session, name: str, tag: str, *, if_match: str | None = None, idempotency_key: str | None = None
) -> Plan[None]:
    """Delete a snapshot from every layer."""
    yield from _write(session, "DELETE", _path(name, "snapshots", segment(tag, "tag")), None, if_match, idempotency_key)


def rollback_model(
    session: Session, name: str, tag: str, *, if_match: str | None = None, idempotency_key: str | None = None
) -> Plan[ModelInfo]:
    """Make a snapshot every layer's next version."""
    response = yield from _write(session, "POST", _path(name, "rollback"), {"snapshot": tag}, if_match, idempotency_key)
    return _model(session, response)


def model_drift(
    session: Session,
    name: str,
    window: int | None = None,
    *,
    snapshot: str | None = None,
    source: str | None = None,
    until: datetime | float | None = None,
) -> Plan[ModelDrift]:
    """One verdict on `window` seconds of a model's traffic, or of one source's. They end now, or at `until`."""
    query = {"window": window, "snapshot": snapshot, "source": source, "until": time_parameter(until)}
    return ModelDrift.read((yield from session.send("GET", _path(name, "drift"), None, query)).json())


def compare_model(
    session: Session, name: str, layers: Mapping[str, Iterable[Shard]], *, snapshot: str | None = None
) -> Plan[ModelDrift]:
    """The verdict on these shards alone, by each layer's name relative to the model. Records nothing."""
    body = json_body({"layers": {path: shards_document(shards) for path, shards in layers.items()}})
    response = yield from session.send("POST", _path(name, "compare"), body, {"snapshot": snapshot})
    return ModelDrift.read(response.json())


def _write(
    session: Session,
    method: str,
    path: str,
    body: Mapping[str, Any] | None,
    if_match: str | None,
    key: str | None,
    **query: object,
) -> Plan[httpx.Response]:
    headers, key = {} if if_match is None else {"If-Match": if_match}, new_key() if key is None else key
    return session.send(method, path, json_body(body) if body else None, query, key, writes=True, headers=headers)


def _model(session: Session, response: httpx.Response) -> ModelInfo:
    model = ModelInfo.read(response.json() | {"etag": response.headers["etag"]})
    for layer in model.layers:
        session.saw(layer.name, layer.version)
    return model


def _path(name: str, *steps: str) -> str:
    return "/".join(["/v1/models", segment(name, "model name"), *steps])
