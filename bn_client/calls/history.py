"""Versions: listing them, naming them, and going back to them."""

from bn_client.calls.session import Plan, Session, segment
from bn_client.data.wire import json_body
from bn_client.documents import LayerInfo, Snapshot, VersionSummary
from bn_core.errors import Conflict, NotFound


def versions(session: Session, name: str, limit: int = 100) -> Plan[list[VersionSummary]]:
    """List a layer's retained versions, newest first.

    Args:
        name: The layer's name.
        limit: The most versions to list.
    >>> [each.version for each in client.versions("sensors", limit=1)]
    [1]
    """
    response = yield from session.read(name, "versions", limit=limit)
    return [VersionSummary.read(summary) for summary in response.json()["versions"]]


def snapshot(
    session: Session,
    name: str,
    tag: str,
    *,
    version: int | None = None,
    source: str | None = None,
    replace: bool = False,
    if_version: int | None = None,
) -> Plan[Snapshot]:
    """Keep a version of a layer under a tag.

    Args:
        name, tag: The layer's name, and the tag to set.
        version, source: The version to keep, by its number or by another tag. The default is the current version.
        replace: Move the tag if it holds another version. By default that raises `Conflict`.
        if_version: Raise `Conflict` unless the layer is at this version.
    >>> client.snapshot("sensors", "previous", source="prod").version
    1
    """
    # The layer may move on between two attempts. Only the tag's earlier state then tells the conflict with
    # our own lost attempt from a real one.
    before = (yield from _held(session, name, tag)) if version is None else None
    body, query = json_body({"version": version, "snapshot": source}), {"replace": replace, "if_version": if_version}
    try:
        response = yield from session.write("PUT", name, _route(tag), body, query)
    except Conflict as error:
        held = (yield from _held(session, name, tag)) if error.maybe_applied else None
        if held is None or version not in (None, held.version) or (before and before.version == held.version):
            raise
        return held
    return Snapshot.read(response.json())


def snapshots(session: Session, name: str) -> Plan[list[Snapshot]]:
    """List a layer's snapshots, sorted by tag.

    Args:
        name: The layer's name.
    >>> [each.tag for each in client.snapshots("sensors")]
    ['prod']
    """
    response = yield from session.read(name, "snapshots")
    return [Snapshot.read(summary) for summary in response.json()["snapshots"]]


def delete_snapshot(session: Session, name: str, tag: str, *, if_version: int | None = None) -> Plan[None]:
    """Delete a layer's snapshot.

    Args:
        name, tag: The layer's name, and the snapshot's tag.
        if_version: Raise `Conflict` unless the layer is at this version.
    >>> client.delete_snapshot("sensors", "prod")
    """
    try:
        yield from session.write("DELETE", name, _route(tag), None, {"if_version": if_version})
    except NotFound as error:
        if not (error.maybe_applied and error.code == "snapshot_not_found"):
            raise


def rollback(
    session: Session,
    name: str,
    tag_or_version: str | int,
    *,
    if_version: int | None = None,
    idempotency_key: str | None = None,
) -> Plan[LayerInfo]:
    """Bring back an earlier version's state, baseline and `eps`, as a layer's next version.

    Args:
        name: The layer's name.
        tag_or_version: A snapshot's tag, or a version's number.
        if_version: Raise `Conflict` unless the layer is at this version.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> version = client.observe("sensors", rows * 1000)
    >>> client.rollback("sensors", "prod").running_mean
    array([ 2., 20.])
    """
    body = json_body({"snapshot" if isinstance(tag_or_version, str) else "version": tag_or_version})
    response = yield from session.update("POST", name, "rollback", body, idempotency_key, if_version=if_version)
    return LayerInfo.read(response.json())


def _route(tag: str) -> str:
    return f"snapshots/{segment(tag, 'tag')}"


def _held(session: Session, name: str, tag: str) -> Plan[Snapshot | None]:
    try:
        response = yield from session.read(name, _route(tag))
    except NotFound:
        return None
    return Snapshot.read(response.json())
