"""A timeline's feeds and incidents, from the store and back into it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from bn_engine.catalog.cache import Cache
from bn_engine.monitor import blame
from bn_engine.monitor.alarm import documents
from bn_engine.monitor.alarm.blocks import Block, Memory
from bn_engine.monitor.alarm.feed import Feed, FeedState
from bn_engine.monitor.alarm.incident import Incident
from bn_engine.monitor.alarm.subject import FeedId, Subject
from bn_engine.monitor.alarm.timeline import Timeline
from bn_engine.monitor.packing import Packing
from bn_engine.store import alarms, incidents
from bn_engine.store.database import Session
from bn_engine.store.incidents import StoredIncident

Reading = Callable[[], AbstractContextManager[Session]]

_STATES, _BLOCKS = Packing(FeedState), Packing(Block)


class Changes(NamedTuple):
    """The rows that a timeline's work comes to. They are made before the transaction, which then stays short."""

    name: str
    feeds: list[tuple[str, str, str, str, bytes]]
    memories: list[tuple[str, str, str, bytes]]
    forgotten: list[FeedId]
    incidents: list[StoredIncident]

    @classmethod
    def of(cls, cache: Cache, timeline: Timeline) -> "Changes":
        name = timeline.subject.name
        kept = [timeline.feeds[identity] for identity in timeline.changed if identity in timeline.feeds]
        return cls(
            name,
            [(name, *feed.id, _state_of(feed), _STATES.pack([feed.state])) for feed in kept],
            [(name, *feed.id, _BLOCKS.pack(feed.memory.blocks)) for feed in kept if feed.memory.is_read],
            [identity for identity in timeline.changed if identity not in timeline.feeds],
            [_with_mending(cache, timeline, incident) for incident in timeline.incidents.values()],
        )

    @property
    def size(self) -> int:
        return sum(len(row[-1]) for rows in (self.feeds, self.memories) for row in rows)

    def store(self, session: Session) -> None:
        """The caller holds the alarm's lock."""
        if self.feeds:
            alarms.write_feeds(session, self.feeds)
        if self.memories:
            alarms.write_memories(session, self.memories)
        if self.forgotten:
            alarms.delete_feeds(session, self.name, self.forgotten)
        if self.incidents:
            incidents.write(session, self.incidents)


def load(session: Session, reading: Reading, subject: Subject, only: Iterable[FeedId] | None = None) -> Timeline:
    """Return a subject's timeline, with all its feeds or only these. A feed's memory is read when it is needed."""
    if only is None:
        rows = alarms.feeds(session, subject.name)
    else:
        rows = [(*identity, alarms.feed(session, subject.name, *identity)) for identity in only]
    feeds = []
    for kind, label, record in rows:
        if record is not None:
            identity = FeedId(kind, label)
            memory = Memory(partial(_read_blocks, reading, subject.name, identity))
            feeds.append(Feed(identity, _STATES.unpack(record)[0], memory))
    return Timeline(subject, feeds)


def _with_mending(cache: Cache, timeline: Timeline, incident: Incident) -> StoredIncident:
    row, feed = documents.stored(timeline.subject, incident), timeline.feeds.get(incident.feed)
    if incident.end is None and incident.served and feed and feed.state.trusted:
        row.details["mending"] = blame.mending(cache, timeline.subject, incident, feed.state.trusted)
    return row


def _read_blocks(reading: Reading, name: str, identity: FeedId) -> list[Block]:
    with reading() as session:
        blocks = alarms.memory(session, name, *identity)
    return [] if blocks is None else _BLOCKS.unpack(blocks)


def _state_of(feed: Feed) -> str:
    if feed.state.retired:
        return "retired"
    return "learning" if feed.is_learning else "watching"
