"""Fetching a layer to scale with in this process, and reporting its traffic."""

from collections.abc import Mapping
from typing import Any

from bn_client.calls import incidents, layers, models
from bn_client.calls.session import Plan, Session
from bn_client.data.wire import Body
from bn_client.documents import LayerInfo
from bn_client.local.layer import LocalLayer
from bn_client.local.scaling import Scaling
from bn_core.coefficients import DEFAULT_MIN_COUNT
from bn_core.columns import Features, column_name
from bn_core.errors import InvalidInput, NotFound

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
    min_count: int = DEFAULT_MIN_COUNT,
) -> Plan[LocalLayer]:
    """Fetch one version of a layer as a `LocalLayer`, which scales in this process.

    Args:
        name: The layer's name.
        snapshot, version: The tag or the number of the version to use. The default is the current version.
        source: The sender that its traffic counts under.
        by: A key column. Each row then takes its key's statistics. This does not go with `version`.
        min_count: A key that has seen fewer values takes the statistics of the whole table.
    >>> with client.local("sensors", snapshot="prod", source="oslo") as layer:
    ...     layer.infer({"heat": 4.0, "load": None})
    {'heat': 2.0, 'load': None}
    """
    if by is None:
        layer = yield from layers.get(session, name, snapshot=snapshot, version=version)
        scaling = Scaling.of(layer)
    else:
        if version is not None:
            raise InvalidInput("invalid_value", "each key has versions of its own, so by= takes a snapshot instead")
        by = column_name(by, "by")
        layer, keys = yield from _with_keys(session, name, snapshot)
        Features.of(layer.config).refuse_role(by, "key")
        scaling = Scaling.of(layer, by, keys, min_count)
    watchlist = yield from incidents.watchlist(session, name, is_fresh=True)
    return LocalLayer(session.another_client(**REPORTING), scaling, snapshot, source, watchlist)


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
