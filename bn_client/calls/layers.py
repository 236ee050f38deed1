"""Layers, their settings and their state."""

from typing import Any

from bn_client.calls.session import Plan, Session, version_of
from bn_client.data.wire import json_body, tensors_body
from bn_client.documents import LayerInfo, LayerSummary
from bn_core.errors import Conflict, NotFound

_PAGE = 1000


def create(session: Session, /, name: str, num_features: int | None = None, **config: Any) -> Plan[LayerInfo]:
    """Create a layer. If it exists with this config, nothing changes. Another config raises `Conflict`.

    Args:
        name: The layer's name.
        num_features: The number of channels. It is not needed with `feature_names`.
        **config: The settings, such as `averaging` and `eps`. `bn_engine.LayerConfig` explains them all.
    >>> client.create("features", 3, averaging="exact").running_mean
    array([0., 0., 0.])
    """
    if num_features is not None:
        config["num_features"] = num_features
    response = yield from session.write("PUT", name, "", json_body(config), {})
    return LayerInfo.read(response.json())


def get(session: Session, name: str, *, snapshot: str | None = None, version: int | None = None) -> Plan[LayerInfo]:
    """Fetch a layer's config and state.

    Args:
        name: The layer's name.
        snapshot, version: The tag or the number of the version to use. The default is the current version.
    >>> client.get("sensors", snapshot="prod").running_mean
    array([ 2., 20.])
    """
    response = yield from session.read(name, snapshot=snapshot, version=version)
    return LayerInfo.read(response.json())


def layers(session: Session, prefix: str = "") -> Plan[list[LayerSummary]]:
    """List the layers, sorted by name.

    Args:
        prefix: Keep only the names that start with this text.
    >>> [layer.name for layer in client.layers("sensors")]
    ['sensors']
    """
    found, after = [], ""
    while after is not None:
        query = {"prefix": prefix, "after": after, "limit": _PAGE}
        page = (yield from session.send("GET", "/v1/layers", None, query)).json()
        found += [LayerSummary.read(summary) for summary in page["layers"]]
        after = page["next"]
    return found


def patch(session: Session, /, name: str, *, if_version: int | None = None, **changes: Any) -> Plan[LayerInfo]:
    """Change a layer's settings.

    Args:
        name: The layer's name.
        if_version: Raise `Conflict` unless the layer is at this version.
        **changes: New values for `momentum`, `eps`, `frozen` or `drift_threshold`.
    >>> client.patch("sensors", frozen=True).config["frozen"]
    True
    """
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
    """Delete a layer with all its versions.

    Args:
        name: The layer's name.
        force: Delete the layer even if it has snapshots.
        if_version: Raise `Conflict` unless the layer is at this version.
    >>> client.delete("sensors", force=True)
    """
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
    """Set a layer's statistics and counters back to their start.

    γ, β and the baseline stay. To replace the baseline too, use `fit(replace=True)`.
    Args:
        name: The layer's name.
        if_version: Raise `Conflict` unless the layer is at this version.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> client.reset("sensors").running_mean
    array([0., 0.])
    """
    response = yield from session.update("POST", name, "reset", None, idempotency_key, if_version=if_version)
    return LayerInfo.read(response.json())


def put_state(
    session: Session, /, name: str, *, if_version: int | None = None, idempotency_key: str | None = None, **fields: Any
) -> Plan[LayerInfo]:
    """Replace some of a layer's statistics or parameters, in one new version.

    Args:
        name: The layer's name.
        if_version: Raise `Conflict` unless the layer is at this version.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
        **fields: Any of `running_mean`, `running_var`, `weight`, `bias`, `num_batches_tracked`, `count` and `batches`.
            None keeps a field. Under the averaging "exact" or "decay", new statistics need `count`.
    >>> client.put_state("sensors", running_mean=[5.0, 50.0], count=100).running_mean
    array([ 5., 50.])
    """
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
    """Update a layer's γ and β by one step of plain SGD.

    Args:
        name: The layer's name.
        grad_weight, grad_bias: The gradients of γ and β, as `backward` returns them.
        lr: The learning rate.
        if_version: Raise `Conflict` unless the layer is at this version.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> client.step("sensors", [1.0, 2.0], [0.0, 0.0], lr=0.1).weight
    array([0.9, 0.8])
    """
    body = tensors_body({"grad_weight": grad_weight, "grad_bias": grad_bias, "lr": lr})
    response = yield from session.update("POST", name, "step", body, idempotency_key, if_version=if_version)
    return LayerInfo.read(response.json())
