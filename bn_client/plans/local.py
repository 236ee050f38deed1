"""Fetching a layer to scale with in this process, and reporting its traffic."""

from collections.abc import Mapping
from typing import Any

from bn_client import names
from bn_client.documents import LayerInfo
from bn_client.errors import InvalidInput, NotFound
from bn_client.local.layer import LocalLayer
from bn_client.local.scaling import Scaling
from bn_client.plans import layers, models
from bn_client.session import Plan, Session
from bn_client.wire import Body

# A report is sent once, since a repeat would count twice. Until it times out, the next one waits.
REPORTING: dict[str, Any] = {"timeout": 3.0, "retries": 0}


def local(
    session: Session,
    name: str,
    *,
    snapshot: str | None = None,
    version: int | None = None,
    source: str | None = None,
    by: str | int | None = None,
    min_count: int = 30,
) -> Plan[LocalLayer]:
    """Fetch one version of a layer, and keep it, to scale with in this process. Its traffic counts under `source`.

    With `by`, each row takes the statistics of its key in that column, if the key has seen `min_count` values.
    """
    if by is None:
        layer = yield from layers.get(session, name, snapshot=snapshot, version=version)
        scaling = Scaling.of(layer)
    else:
        if version is not None:
            raise InvalidInput("invalid_value", "each key has versions of its own, so by= takes a snapshot instead")
        by = names.column_name(by, "by")
        layer, keys = yield from _with_keys(session, name, snapshot)
        if names.match(layer.config["feature_names"] or (), [by]):
            raise names.mismatch(f"{by!r} is one of the layer's features, so it cannot be the key")
        scaling = Scaling.of(layer, by, keys, min_count)
    return LocalLayer(session.another_client(**REPORTING), scaling, snapshot, source)


def _report(session: Session, name: str, traffic: Body, query: Mapping[str, object]) -> Plan[None]:
    """Count a measured table as a layer's traffic."""
    yield from session.send("POST", f"/v1/layers/{name}/traffic", traffic, query)


def _with_keys(session: Session, name: str, snapshot: str | None) -> Plan[tuple[LayerInfo, list[LayerInfo]]]:
    """Layers under a table that are no keys may lack its tag. If all do, the server says whether that is wrong."""
    members = (yield from models.get_model(session, name, snapshot=snapshot, partial=snapshot is not None)).layers
    if len(members) == 1 and snapshot is not None:
        members = (yield from models.get_model(session, name, snapshot=snapshot)).layers
    for layer in members:
        if layer.name == name:
            return layer, [key for key in members if key.name.rpartition(".")[0] == name]
    raise NotFound("layer_not_found", f"model {name!r} has no layer of its own name, so it is no keyed table")
