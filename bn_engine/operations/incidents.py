"""Reading and accepting incidents."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from bn_core.errors import Conflict, NotFound, excerpt
from bn_core.names import NAME_PATTERN, covers
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.monitor.judging.subject import WHOLE, FeedId
from bn_engine.monitor.live import subjects
from bn_engine.monitor.live.saving import with_acceptance
from bn_engine.operations.alarms import changing, locked_deliveries
from bn_engine.store import alarms, incidents
from bn_engine.store.database import Row, Session
from bn_engine.store.incidents import Filter, StoredIncident
from bn_engine.store.layers import Head

_MOST_NAMED = 200  # in the metrics, where each is a series
_ID = re.compile(r"[0-9a-f]{16}")


def search(core: Core, wanted: Filter, limit: int) -> list[StoredIncident]:
    """Return the incidents that pass the filter, the newest first."""
    if wanted.prefix and not re.fullmatch(NAME_PATTERN, wanted.prefix):
        return []
    with core.database.reading() as session:
        return incidents.search(session, wanted, limit)


class OpenIncidents(NamedTuple):
    counts: dict[str, int]  # for each name that has any
    oldest: list[Row]  # each one's name, id and `what`


def open_ones(core: Core) -> OpenIncidents:
    with core.database.reading() as session:
        return OpenIncidents(incidents.open_counts(session), incidents.oldest_open(session, _MOST_NAMED))


def read(core: Core, incident: str, visible: str = "") -> StoredIncident:
    """Return one incident. To a key with the prefix `visible`, another team's does not exist."""
    with core.database.reading() as session:
        return _require(session, incident, visible)


def evidence(core: Core, incident: str, visible: str = "") -> str:
    """Return what one incident's pictures are drawn from, as JSON."""
    with core.database.reading() as session:
        return incidents.evidence(session, _require(session, incident, visible).id)


def accept(core: Core, found: StoredIncident, note: str | None) -> Write[StoredIncident]:
    """End an open incident, and make what it showed usual. Of one that has ended, only store the note."""
    core.cache.refresh([found.name])
    watched = subjects.heads_of(core.cache, found.name)

    def apply(drafts: Mapping[str, Draft]) -> StoredIncident:
        ledger = drafts[found.name].ledger
        session = ledger.session
        alarms.lock(session, found.name)
        incident = _require(session, found.id, "")
        if incident.ends_at is None:
            if "statistics" in incident.details["present_reasons"]:
                raise Conflict(
                    "incident_conflict",
                    "wrong statistics cannot be accepted, since they spoil every answer; follow its advice",
                )
            if watched and incident.details.get("delivery"):
                feed = FeedId(incident.kind, incident.label)  # type: ignore[arg-type]
                locked_deliveries(core, session, drafts[found.name].head).accept(feed, incident.id, ledger.clock.now())
            incidents.accept(session, incident.id, ledger.author, ledger.clock.now())
            if watched and not incident.details.get("delivery"):
                _make_usual(core, session, [drafts[head.name].head for head in watched], incident)
        if note is not None:
            incidents.annotate(session, incident.id, note)
        return _require(session, found.id, "")

    return Write([found.name, *(head.name for head in watched)], apply, compound=True)


def _make_usual(core: Core, session: Session, watched: list[Head], incident: StoredIncident) -> None:
    """Its own feed learns at once. The others, which may be thousands, do so with the next step."""
    feed = FeedId(incident.kind, incident.label)  # type: ignore[arg-type]
    with changing(core, session, watched, list({feed, WHOLE})) as timeline:
        if feed not in timeline.feeds:
            return
        acceptance = timeline.accept(feed, incident.id, int(core.clock.now()))
    alarm = alarms.lock(session, incident.name)
    if alarm and acceptance:
        alarms.update(session, with_acceptance(alarm, acceptance))


def _require(session: Session, incident: str, visible: str) -> StoredIncident:
    found = incidents.read(session, incident) if _ID.fullmatch(incident) else None
    if found is None or not covers(visible, found.name):
        raise NotFound(
            "incident_not_found", f"there is no incident {excerpt(incident)}; ended ones are kept for 90 days"
        )
    return found
