"""Layers, their settings and their state."""

from typing import Any

from bn_client.calls.session import Plan, Session, version_of
from bn_client.data.wire import json_body, tensors_body
from bn_client.documents import LayerInfo, LayerSummary
from bn_core.errors import Conflict, NotFound

_PAGE = 1000


def create(session: Session, /, name: str, num_features: int | None = None, **config: Any) -> Plan[LayerInfo]:
    """Create a layer. If it exists with this config, nothing changes; with another, that is a `Conflict`."""
    if num_features is not None:
        config["num_features"] = num_features
    response = yield from session.write("PUT", name, "", json_body(config), {})
    return LayerInfo.read(response.json())


def get(session: Session, name: str, *, snapshot: str | None = None, version: int | None = None) -> Plan[LayerInfo]:
    """A layer's config and state: now, or as a snapshot or a version holds them."""
    response = yield from session.read(name, snapshot=snapshot, version=version)
    return LayerInfo.read(response.json())


def layers(session: Session, prefix: str = "") -> Plan[list[LayerSummary]]:
    """Every layer whose name starts with the prefix, by name."""
    found, after = [], ""
    while after is not None:
        query = {"prefix": prefix, "after": after, "limit": _PAGE}
        page = (yield from session.send("GET", "/v1/layers", None, query)).json()
        found += [LayerSummary.read(summary) for summary in page["layers"]]
        after = page["next"]
    return found


def patch(session: Session, /, name: str, *, if_version: int | None = None, **changes: Any) -> Plan[LayerInfo]:
    """Change `momentum`, `eps`, `frozen` or `drift_threshold`."""
    try:
        response = yield from session.write("PATCH", name, "", json_body(changes), {"if_version": if_version})
    except Conflict as error:
        if if_version is None or not error.maybe_applied:
            raise
        try:  # the version that is in the way may be the one that our lost attempt made
            successor = yield from get(session, name, version=if_version + 1)
        except NotFound:
            raise error from None
        if any(successor.config[field] != value for field, value in changes.items()):
            raise
        return successor
    return LayerInfo.read(response.json())


def delete(session: Session, name: str, force: bool = False, *, if_version: int | None = None) -> Plan[None]:
    """Delete a layer. One with snapshots needs `force`."""
    try:
        response = yield from session.write("DELETE", name, "", None, {"force": force, "if_version": if_version})
    except NotFound as error:
        if not (error.maybe_applied and error.code == "layer_not_found"):
            raise
    else:
        session.saw(name, version_of(response) + 1)  # so that no worker answers from what it remembers


def reset(
    session: Session, name: str, *, if_version: int | None = None, idempotency_key: str | None = None
) -> Plan[LayerInfo]:
    """Set statistics and counters back to their start. γ, β and the baseline stay: `fit(replace=True)` starts over."""
    response = yield from session.update("POST", name, "reset", None, idempotency_key, if_version=if_version)
    return LayerInfo.read(response.json())


def put_state(
    session: Session, /, name: str, *, if_version: int | None = None, idempotency_key: str | None = None, **fields: Any
) -> Plan[LayerInfo]:
    """Replace any of the state's fields, in one version. Those given as None stay as they are."""
    body = tensors_body({field: value for field, value in fields.items() if value is not None})
    response = yield from session.update("PUT", name, "state", body, idempotency_key, if_version=if_version)
    return LayerInfo.read(response.json())


def step(
    session: Session,
    name: str,
    grad_weight: Any,
    grad_bias: Any,
    lr: float,
    *,
    if_version: int | None = None,
    idempotency_key: str | None = None,
) -> Plan[LayerInfo]:
    """One step of plain SGD on γ and β."""
    body = tensors_body({"grad_weight": grad_weight, "grad_bias": grad_bias, "lr": lr})
    response = yield from session.update("POST", name, "step", body, idempotency_key, if_version=if_version)
    return LayerInfo.read(response.json())
