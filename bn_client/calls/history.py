"""Versions: listing them, naming them, and going back to them."""

from bn_client.calls.session import Plan, Session, segment
from bn_client.data.wire import json_body
from bn_client.documents import LayerInfo, Snapshot, VersionSummary
from bn_core.errors import Conflict, NotFound


def versions(session: Session, name: str, limit: int = 100) -> Plan[list[VersionSummary]]:
    """The newest of the retained versions, newest first."""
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
    """Keep a version under a tag: the current one, `version`, or the one that the tag `source` holds.

    `replace` moves a tag that holds another version.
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
    """A layer's snapshots, by tag."""
    response = yield from session.read(name, "snapshots")
    return [Snapshot.read(summary) for summary in response.json()["snapshots"]]


def delete_snapshot(session: Session, name: str, tag: str, *, if_version: int | None = None) -> Plan[None]:
    """Delete a snapshot."""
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
    """Make an earlier version's state and `eps` the next version."""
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
