"""Incidents, and the alarms that open them."""

import math
import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import httpx

from bn_client.calls.session import Plan, Session, segment
from bn_client.data.wire import has_text, json_body, time_parameter
from bn_client.documents import Alarm, AlarmSummary, Incident
from bn_core.profile.categories import Watchlist, watchlist_of

_WATCHLIST_SECONDS, _MOST_WATCHLISTS = 60, 1000
_UNCHANGED: Any = object()  # None is a value: it ends a pause


def incidents(
    session: Session,
    prefix: str = "",
    *,
    name: str | None = None,
    key: str | int | None = None,
    open: bool = False,
    since: datetime | float | None = None,
    until: datetime | float | None = None,
) -> Plan[list[Incident]]:
    """List incidents, newest first.

    Args:
        prefix: Keep only the names that start with this text.
        name, key: Keep only this layer, table or model, and only this key of it.
        open: Keep only the open incidents.
        since, until: Keep only the incidents that overlap this time. Each is a datetime, or seconds since 1970.
    >>> client.incidents(name="sensors", open=True)
    []
    """
    query = {
        "prefix": prefix,
        "open": open or None,
        "since": time_parameter(since),
        "until": time_parameter(until),
        "limit": 1000,
    }
    query |= {"name": name, "key": key}
    found, after = list[Incident](), ""
    while after is not None:
        page = (yield from session.send("GET", "/v1/incidents", None, query | {"after": after})).json()
        found += map(Incident.read, page["incidents"])
        after = page["next"]
    return found


def incident(session: Session, id: str) -> Plan[Incident]:
    """Fetch one incident.

    Args:
        id: The incident's id.
    >>> client.incident(incident.id).reasons
    ['missing']
    """
    return Incident.read((yield from session.send("GET", _incident_path(id), None, {})).json())


def evidence(session: Session, id: str) -> Plan[dict[str, Any]]:
    """Fetch an incident's rows and worst channels, step by step, as JSON.

    Args:
        id: The incident's id.
    >>> [channel["name"] for channel in client.evidence(incident.id)["channels"]]
    ['heat']
    """
    document: dict[str, Any] = (yield from session.send("GET", f"{_incident_path(id)}/evidence", None, {})).json()
    return document


def accept(session: Session, id: str, note: str | None = None) -> Plan[Incident]:
    """Accept an incident as normal: the incident ends, and what it showed becomes usual.

    Args:
        id, note: The incident's id, and a remark to keep with it.
    >>> client.accept(incident.id, note="the sensor was removed").state
    'accepted'
    """
    response = yield from session.send(
        "POST", f"{_incident_path(id)}/accept", json_body({"note": note}), {}, writes=True
    )
    return Incident.read(response.json())


def alarms(session: Session, of: str | None = None) -> Plan[list[AlarmSummary]]:
    """List the alarms in brief, sorted by name.

    Args:
        of: Keep only the alarms that have this name or watch this layer.
    >>> [each.name for each in client.alarms(of="cnn.1")]
    ['cnn']
    """
    document = (yield from session.send("GET", "/v1/alarms", None, {"of": of})).json()
    return [AlarmSummary.read(line) for line in document["alarms"]]


def alarm(session: Session, name: str, *, model: bool = False) -> Plan[Alarm]:
    """Fetch an alarm's settings and all its feeds.

    Args:
        name, model: The name of a layer or, with `model=True`, of a whole model.
    >>> client.alarm("cnn", model=True).step
    300
    """
    path = _alarm_path(name, model)
    return (yield from _with_all_feeds(session, path, (yield from session.send("GET", path, None, {}))))


def patch_alarm(
    session: Session,
    name: str,
    *,
    model: bool = False,
    step: int | None = None,
    learning: int | None = None,
    muted: Iterable[str | int] | None = None,
    categories: Iterable[str] | None = None,
    paused_until: datetime | float | None = _UNCHANGED,
) -> Plan[Alarm]:
    """Change an alarm's settings. A setting that is not given stays as it is.

    Args:
        name, model: The name of a layer or, with `model=True`, of a whole model.
        step: The seconds of traffic that are judged together. A new step starts the learning again.
        learning: The seconds for which a feed learns before it can open an incident.
        muted: The channels, by name or index, that open no incident.
        categories: The columns that are watched and not scaled. Incidents may name a new one's common values.
        paused_until: A time before which nothing is judged or learnt. None ends a pause.
    >>> client.patch_alarm("sensors", step=60, muted=["load"]).muted
    ['load']
    """
    channels = [muted] if isinstance(muted, str) else None if muted is None else list(muted)
    changes: dict[str, Any] = {"step": step, "learning": learning, "muted": channels}
    changes["categories"] = (
        [categories] if isinstance(categories, str) else None if categories is None else list(categories)
    )
    changes = {field: value for field, value in changes.items() if value is not None}
    if paused_until is not _UNCHANGED:
        changes["paused_until"] = time_parameter(paused_until)
    path = _alarm_path(name, model)
    response = yield from session.send("PATCH", path, json_body(changes), {}, writes=True)
    session.watchlists.pop(name, None)
    return (yield from _with_all_feeds(session, path, response))


def watchlist(session: Session, name: str, is_fresh: bool = False) -> Plan[Watchlist]:
    """Return a layer's categories, as they were at most a minute ago."""
    fetched_at, known = session.watchlists.get(name, (-math.inf, {}))
    if is_fresh or time.monotonic() - fetched_at > _WATCHLIST_SECONDS:
        page = yield from session.read(name, "alarm", limit=1)
        known = watchlist_of(page.json()["common_values"])
        if len(session.watchlists) >= _MOST_WATCHLISTS:
            session.watchlists.clear()
        session.watchlists[name] = time.monotonic(), known
    return known


def watchlist_for(session: Session, name: str, batch: object, key: str | None = None) -> Plan[Watchlist]:
    """Only a batch that holds text needs it."""
    return (yield from watchlist(session, name)) if has_text(batch, key) else {}


def _with_all_feeds(session: Session, path: str, first_page: httpx.Response) -> Plan[Alarm]:
    document = first_page.json()
    while document["next"] is not None:
        page = (yield from session.send("GET", path, None, {"after": document["next"], "limit": 10_000})).json()
        document = page | {"feeds": document["feeds"] + page["feeds"]}
    return Alarm.read(document)


def _alarm_path(name: str, model: bool) -> str:
    return f"/v1/{'models' if model else 'layers'}/{segment(name, 'layer name')}/alarm"


def _incident_path(id: str) -> str:
    return f"/v1/incidents/{segment(id, 'id')}"
