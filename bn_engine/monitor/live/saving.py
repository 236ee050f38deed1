"""A timeline's feeds and incidents, from the store and back into it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from bn_engine.catalog.cache import Cache
from bn_engine.monitor.advice.remedies import mending
from bn_engine.monitor.alarm import documents
from bn_engine.monitor.alarm.feed import Feed, FeedState
from bn_engine.monitor.alarm.incident import Incident
from bn_engine.monitor.alarm.timeline import Timeline
from bn_engine.monitor.alarm.trail import Footprint, Trail, trail_length
from bn_engine.monitor.checks.altered import AlteredStatistics
from bn_engine.monitor.checks.statistics import Statistics
from bn_engine.monitor.judging.check import Acceptance
from bn_engine.monitor.judging.lineages import Recollection
from bn_engine.monitor.judging.measures import names_of_rows
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.packing import Packing
from bn_engine.store import alarms, format_3, incidents
from bn_engine.store.alarms import Alarm
from bn_engine.store.database import Session
from bn_engine.store.incidents import StoredIncident

Reading = Callable[[], AbstractContextManager[Session]]

STATES = Packing[FeedState](FeedState, format_3.feed, names_of_rows)
MEMORIES = Packing[Recollection](Recollection, format_3.block, names_of_rows)
FOOTPRINTS = Packing[Footprint](Footprint, format_3.footprint, names_of_rows)
_ACCEPTANCES = Packing[Acceptance](Acceptance, format_3.acceptance)


class Changes(NamedTuple):
    """The rows that a timeline's work comes to. They are made before the transaction, which then stays short."""

    name: str
    feeds: list[tuple[str, str, str, str, bytes]]
    memories: list[tuple[str, str, str, bytes]]
    footprints: list[tuple[str, str, str, int, bytes]]
    forgotten: list[FeedId]
    incidents: list[tuple[StoredIncident, dict[str, Any]]]  # each with its evidence

    @classmethod
    def of(cls, cache: Cache, timeline: Timeline, incidents_only: bool = False) -> "Changes":
        name, changed = timeline.subject.stored_as, set[FeedId]() if incidents_only else timeline.changed
        kept = [timeline.feeds[identity] for identity in changed if identity in timeline.feeds]
        return cls(
            name,
            [(name, *feed.id, feed.status, STATES.pack([feed.state])) for feed in kept],
            [(name, *feed.id, MEMORIES.pack(memory)) for feed in kept if (memory := feed.lineages.changed_memory())],
            [row for feed in kept for row in _footprint_rows(timeline.subject, feed)],
            [identity for identity in changed if identity not in timeline.feeds],
            [
                (_as_stored(cache, timeline, incident), documents.evidence_document(timeline.subject, incident))
                for incident in timeline.incidents.values()
            ],
        )

    @property
    def size(self) -> int:
        return sum(len(row[-1]) for rows in (self.feeds, self.memories, self.footprints) for row in rows)

    def store(self, session: Session) -> None:
        """The caller holds the alarm's lock."""
        if self.feeds:
            alarms.write_feeds(session, self.feeds)
        if self.memories:
            alarms.write_memories(session, self.memories)
        if self.footprints:
            alarms.write_footprints(session, self.footprints)
        if self.forgotten:
            alarms.delete_feeds(session, self.name, self.forgotten)
        if self.incidents:
            incidents.write(session, self.incidents)


def load(session: Session, reading: Reading, subject: Subject, only: Iterable[FeedId] | None = None) -> Timeline:
    """Return a subject's timeline, with all its feeds or only these. A feed's memory is read when it is needed."""
    if only is None:
        rows = alarms.feeds(session, subject.stored_as)
    else:
        rows = [(*identity, alarms.feed(session, subject.stored_as, *identity)) for identity in only]
    feeds = []
    for kind, label, record in rows:
        if record is not None:
            identity = FeedId(kind, label)
            trail = Trail(partial(_read_footprints, reading, subject.stored_as, identity))
            feeds.append(feed := Feed(subject, identity, STATES.unpack(record)[0], trail))
            feed.lineages.read_memory_from(partial(_read_memory, reading, subject.stored_as, identity))
    return Timeline(subject, feeds)


def acceptances_of(alarm: Alarm) -> list[Acceptance]:
    """Return what was accepted since the last step, which the alarm's other feeds are yet to hear of."""
    return _ACCEPTANCES.unpack(format_3.acceptances(bytes(alarm.accepted))) if alarm.accepted else []


def with_acceptance(alarm: Alarm, acceptance: Acceptance) -> Alarm:
    return alarm._replace(accepted=_ACCEPTANCES.pack([*acceptances_of(alarm), acceptance]))


def _as_stored(cache: Cache, timeline: Timeline, incident: Incident) -> StoredIncident:
    """Return an incident as it is stored, with what its advice will need."""
    row, feed = documents.stored(timeline.subject, incident), timeline.feeds.get(incident.feed)
    topics = {each.topic for each in incident.troubles}
    if Statistics.name in topics and feed:
        row.details["mending"] = mending(cache, timeline.subject, feed.id, feed.statistics)
    row.details["is_altered"] = AlteredStatistics.name in topics
    if row.details["kind"] and incident.feed.kind != "source":  # a source that `diagnose` can hold to its past
        sources = (x for x in timeline.feeds.values() if x.id.kind == "source")
        showing = [x for x in sources if topics & {each.topic for each in x.docket.unreported}]
        row.details["shown_by"] = max(showing, key=lambda x: x.rows_lately).id.label if showing else None
    return row


def _read_memory(reading: Reading, name: str, identity: FeedId) -> list[Recollection]:
    with reading() as session:
        packed = alarms.memory(session, name, *identity)
    return [] if packed is None else MEMORIES.unpack(packed)


def _read_footprints(reading: Reading, name: str, identity: FeedId) -> list[Footprint]:
    with reading() as session:
        records = alarms.footprints(session, name, *identity)
    return [FOOTPRINTS.unpack(record)[0] for record in records]


def _footprint_rows(subject: Subject, feed: Feed) -> Iterator[tuple[str, str, str, int, bytes]]:
    """Each new footprint takes the slot of the oldest, so a trail never grows and needs no tidying."""
    length = trail_length(subject, feed.id)
    for footprint in list(feed.trail.added)[-length:]:
        yield subject.stored_as, feed.id.kind, feed.id.label, footprint.number % length, FOOTPRINTS.pack([footprint])
