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
    """List the models, sorted by name.

    Args:
        prefix: Keep only the names that start with this text.
    >>> [(each.name, each.layers) for each in client.models("cnn")]
    [('cnn', 1)]
    """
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
    """Fetch all of a model's layers at one moment.

    Args:
        name: The model's name, which its layers' names start with.
        snapshot: The tag to read. The default is the current versions.
        partial: Leave out the layers that lack the tag, instead of raising `NotFound`.
        known: An earlier answer. If nothing has changed, that object is returned, which costs almost nothing.
    >>> [layer.name for layer in client.get_model("cnn", snapshot="prod").layers]
    ['cnn.1']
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
    """Create or overwrite a model's layers, in one transaction.

    Args:
        name: The model's name, which its layers' names start with.
        layers: In forward order, mappings of a relative `name`, `config`, `state`, and optionally `baseline` (shards)
            and `fingerprint`.
        snapshot, replace: A tag for the result, and whether to move that tag if it exists.
        ordered: Whether the layers become a whole model, with one verdict and one alarm.
        if_match: Raise `Conflict` unless the model still has this `etag`.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> layer = {"name": "bn1", "config": {"num_features": 1}, "state": {"running_mean": [2.0], "running_var": [4.0]}}
    >>> client.put_model("features", [layer]).layers[0].name
    'features.bn1'
    """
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
    """Delete all of a model's layers.

    Args:
        name: The model's name, which its layers' names start with.
        force: Delete the model even if it has snapshots.
        if_match: Raise `Conflict` unless the model still has this `etag`.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> client.delete_model("cnn", force=True)
    """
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
    """Keep a version of each of a model's layers under one tag.

    Args:
        name, tag: The model's name, and the tag to set.
        source: Another tag, whose versions to keep. The default is the current versions.
        replace: Move the tag if it holds other versions. By default that raises `Conflict`.
        if_match: Raise `Conflict` unless the model still has this `etag`.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> client.snapshot_model("cnn", "previous", source="prod").layers
    1
    """
    path, body = _path(name, "snapshots", segment(tag, "tag")), {"snapshot": source}
    response = yield from _write(session, "PUT", path, body, if_match, idempotency_key, replace=replace)
    return ModelSnapshot.read(response.json())


def model_snapshots(session: Session, name: str) -> Plan[list[ModelSnapshot]]:
    """List the tags that any of a model's layers has.

    Args:
        name: The model's name, which its layers' names start with.
    >>> [each.tag for each in client.model_snapshots("cnn")]
    ['prod']
    """
    response = yield from session.send("GET", _path(name, "snapshots"), None, {})
    return [*map(ModelSnapshot.read, response.json()["snapshots"])]


def delete_model_snapshot(
    session: Session, name: str, tag: str, *, if_match: str | None = None, idempotency_key: str | None = None
) -> Plan[None]:
    """Delete a snapshot from all of a model's layers.

    Args:
        name, tag: The model's name, and the snapshot's tag.
        if_match: Raise `Conflict` unless the model still has this `etag`.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> client.delete_model_snapshot("cnn", "prod")
    """
    yield from _write(session, "DELETE", _path(name, "snapshots", segment(tag, "tag")), None, if_match, idempotency_key)


def rollback_model(
    session: Session, name: str, tag: str, *, if_match: str | None = None, idempotency_key: str | None = None
) -> Plan[ModelInfo]:
    """Bring back a snapshot, as the next version of each of a model's layers. No tag moves.

    Args:
        name, tag: The model's name, and the snapshot's tag.
        if_match: Raise `Conflict` unless the model still has this `etag`.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> restored = client.rollback_model("cnn", "prod")
    """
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
    """Give one verdict on the traffic of all of a model's layers.

    Args:
        name: The model's name, which its layers' names start with.
        window, until: How many seconds to cover (default 300), and when they end (default now).
        snapshot: Compare all the traffic with this tag's versions.
        source: Judge only this sender's traffic.
    >>> client.model_drift("cnn", window=3600).drifted
    False
    """
    query = {"window": window, "snapshot": snapshot, "source": source, "until": time_parameter(until)}
    return ModelDrift.read((yield from session.send("GET", _path(name, "drift"), None, query)).json())


def compare_model(
    session: Session, name: str, layers: Mapping[str, Iterable[Shard]], *, snapshot: str | None = None
) -> Plan[ModelDrift]:
    """Give a model's verdict on some shards alone. Nothing is recorded.

    Args:
        name: The model's name, which its layers' names start with.
        layers: The shards of each layer, by its name relative to the model.
        snapshot: The tag to compare with. The default is the current versions.
    >>> client.compare_model("cnn", {"1": [Shard(500, [9.0, 9.0], [1.0, 1.0])]}).drifted
    True
    """
    body = json_body({"layers": {path: shards_document(shards) for path, shards in layers.items()}})
    response = yield from session.send("POST", _path(name, "compare"), body, {"snapshot": snapshot})
    return ModelDrift.read(response.json())


def source_moments(session: Session, name: str, source: str) -> Plan[list[dict[str, Shard]]]:
    """Fetch each layer's moments in up to two periods of a source's usual traffic, as `diagnose` uses them.

    Args:
        name, source: The model's name, and the sender.
    >>> client.source_moments("cnn", "cam7")
    []
    """
    response = yield from session.send("GET", _path(name, "moments"), None, {"source": source})
    return [{layer: Shard(**own) for layer, own in each["layers"].items()} for each in response.json()["periods"]]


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
