"""The feed of a job's deliveries, each of which is one step.

Its stored timeline ends before the latest delivery, which is kept beside it and played again whenever it is needed. So
another delivery in the same step can take its place, and a late one can fill a step that had been found silent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bn_core.errors import InvalidInput
from bn_core.profile.categories import Categories, Counts
from bn_core.profile.relations import Relations
from bn_engine.catalog.cache import Cache
from bn_engine.monitor.alarm.timeline import Step, Timeline
from bn_engine.monitor.checks.repeated import digest_of
from bn_engine.monitor.checks.surplus import Surplus
from bn_engine.monitor.checks.volume import Volume
from bn_engine.monitor.judging.check import Verdict
from bn_engine.monitor.judging.lineages import Lineages
from bn_engine.monitor.judging.numbers import utc
from bn_engine.monitor.judging.subject import WHOLE, FeedId, Subject
from bn_engine.monitor.judging.track import Track
from bn_engine.monitor.live import saving
from bn_engine.monitor.live.saving import Changes, Reading
from bn_engine.monitor.packing import PackedProfile, Packing
from bn_engine.monitor.parts import Arrival
from bn_engine.store import alarms, incidents
from bn_engine.store.database import Session

_LATEST = ("delivery", "latest")  # where it is kept among the feeds' memories
_MOST_EMPTY_STEPS = 64  # are judged. By then the silence has its incident
_SAMPLE_FACTOR = 4  # a first delivery with so many times the history's most rows shows that the history was a sample


@dataclass
class Delivery:
    start: int  # of its step
    received_at: float
    lineage: int
    rows: PackedProfile
    by_key: dict[str, PackedProfile] = field(default_factory=dict)
    unusual: bool | None = None
    incidents: list[str] = field(default_factory=list)
    is_first: bool = False
    played_until: int | None = None  # the end of the stored timeline, once that has this delivery in it

    def step(self, uptime: float = 1) -> Step:
        keys = (Arrival(profile, key=key, lineage=self.lineage) for key, profile in self.by_key.items())
        return Step(self.start, [Arrival(self.rows, lineage=self.lineage), *keys], uptime)

    def looks(self) -> tuple[Any, ...]:
        """Return all that a verdict rests on. A mended join has the same moments, but other relations."""
        relations, categories = self.rows.get(Relations), self.rows.get(Categories)
        counted = categories.counts().items() if categories else ()
        counts = {name: (own.missing, own.values, own.repeats == own.neighbours) for name, own in counted}
        keys = {key: digest_of(profile) for key, profile in self.by_key.items()}
        return digest_of(self.rows), relations and relations.pairs.tolist(), counts, keys

    def lacking(self, earlier: "Delivery") -> Categories | None:
        """Return the categories that an earlier delivery had and this one has not, as missing in every row."""
        before, own = ((x.rows.get(Categories) or Categories([])).counts() for x in (earlier, self))
        lost = {name: Counts(self.rows.rows, self.rows.rows) for name in before.keys() - own.keys()}
        return Categories.of(lost, dict.fromkeys(lost))


_DELIVERIES = Packing[Delivery](Delivery, lambda record, _: record)


class Deliveries:
    """One layer's deliveries. To change them, the caller holds the alarm's lock."""

    def __init__(self, session: Session, reading: Reading, cache: Cache, live: Subject) -> None:
        self._session, self._reading, self._cache, self._live = session, reading, cache, live
        self._paused_until = live.settings.paused_until or 0  # by the clock, which a job's times need not follow
        settings = replace(live.settings, paused_until=None)
        self._subject = replace(live, identity=f"{live.identity} deliveries", settings=settings, is_delivered=True)
        self.timeline: Timeline = saving.load(session, reading, self._subject)
        packed = alarms.memory(session, self._subject.stored_as, *_LATEST)
        self.latest = None if packed is None else _DELIVERIES.unpack(packed)[0]

    def judge(self, new: Delivery) -> Delivery:
        """Judge a delivery, and store it with its verdict. A retry gets the first one."""
        latest = self.latest
        if latest and new.start < latest.start:
            raise InvalidInput(
                "invalid_value", f"the last delivery was for the step at {utc(latest.start)}, and this one is earlier"
            )
        if new.received_at < self._paused_until:
            return new
        if latest:
            new.rows = new.rows.having(Categories.together([new.rows.get(Categories), new.lacking(latest)]))
        replaces = latest if latest and new.start == latest.start else None
        if replaces and new.looks() == replaces.looks():
            return self._as_it_stands(replaces)
        if not replaces:
            self.play(until=new.start)
        self._learn_of_keys(new)
        self.timeline.mute(new.start)
        Changes.of(self._cache, self.timeline).store(self._session)
        is_counted = bool(replaces and replaces.played_until)  # an accept or a fit has made the replaced one final
        new.is_first = not latest or bool(replaces and replaces.is_first and not is_counted)
        verdict = self._deliver(new, uptime=not is_counted).get(WHOLE)
        found = {id: x for id, x in self.timeline.incidents.items() if any(y.until > new.start for y in x.troubles)}
        ranges = self.timeline.feeds[WHOLE].lineages.by_lineage.get(new.lineage) if verdict else None
        is_judged = bool(verdict and ranges and ranges.usual and verdict.has_judged(Lineages.name))
        new.unusual, new.incidents = True if found else False if is_judged else None, list(found)
        self._store_incidents(new.start, "mended")
        self._keep(new)
        return new

    def play(self, until: int) -> None:
        """Play the latest delivery, and the steps without one that follow it up to a time."""
        if not self.latest:
            return
        step, start = self._subject.settings.step, self.latest.played_until
        if start is None:
            self._deliver(self.latest)
            start = self.latest.start + step
        resumed = start + math.ceil(max(self._paused_until - self.latest.received_at, 0) / step) * step
        for empty in range(resumed, until, step)[:_MOST_EMPTY_STEPS]:
            self._advance(Step(empty, []))
        self.latest.played_until = max(start, until)

    def missed_until(self, now: float) -> int:
        """Return the end of the steps that have passed without a delivery. A job's times may lag behind the clock."""
        settings, latest = self._subject.settings, self.latest
        return latest.start + settings.step_start(now) - settings.step_start(latest.received_at) if latest else 0

    def mute(self, now: float) -> None:
        """End the incidents of the channels that are muted now."""
        self.timeline.mute(int(now))
        self.play(self.missed_until(now))
        self._store_incidents(int(now), "muted")

    def accept(self, feed: FeedId, incident: str, now: float) -> None:
        """Call it while the incident is still stored as open."""
        self.play(self.missed_until(now))
        if feed in self.timeline.feeds and (acceptance := self.timeline.accept(feed, incident, int(now))):
            self.timeline.accept_elsewhere(acceptance)
        self.save()

    def save(self) -> None:
        """Store the timeline as it has been played. The latest delivery can then no longer be taken back."""
        Changes.of(self._cache, self.timeline).store(self._session)
        if self.latest:
            self._keep(self.latest)

    def _as_it_stands(self, delivery: Delivery) -> Delivery:
        """A retry passes once someone has accepted, muted or fitted all that was unusual."""
        stored = [*filter(None, (incidents.read(self._session, each) for each in delivery.incidents))]
        is_settled = stored and all(each.ended_by in ("accepted", "muted", "relearnt") for each in stored)
        return replace(delivery, unusual=False, incidents=[]) if is_settled else delivery

    def _deliver(self, delivery: Delivery, uptime: float = 1) -> dict[FeedId, Verdict]:
        if delivery.is_first:
            self._begin_with(delivery)
        return self._advance(delivery.step(uptime))

    def _advance(self, step: Step) -> dict[FeedId, Verdict]:
        """An incident that a replaced delivery has ended stays ended, so its troubles go on under a new id."""
        verdicts = self.timeline.advance(step)
        for id, incident in list(self.timeline.incidents.items()):
            while incident.end is None and (known := incidents.read(self._session, id)) and known.ends_at is not None:
                del self.timeline.incidents[id]
                incident.number += 1
                self.timeline.incidents[id := incident.id(self._subject)] = incident
        return verdicts

    def _store_incidents(self, now: int, ended_by: str) -> None:
        """Store the timeline's incidents, and end the stored ones that it no longer has."""
        Changes.of(self._cache, self.timeline, incidents_only=True).store(self._session)
        going_on = {x.id(self._subject) for feed in self.timeline.feeds.values() for x in feed.docket.incidents}
        stored = incidents.search(self._session, incidents.Filter(name=self._subject.name, open_only=True), 1 << 30)
        ended = [x.id for x in stored if x.details.get("delivery") and x.id not in going_on]
        incidents.end(self._session, ended, now, ended_by)

    def _begin_with(self, first: Delivery) -> None:
        whole = self.timeline.feed(WHOLE)
        sizes: Sequence[int] = [size.most for size in whole.state.checks[Surplus.name].by_lineage.values()]
        if first.rows.rows > _SAMPLE_FACTOR * max(sizes, default=0):
            whole.state.checks |= {Volume.name: Volume(), Surplus.name: Surplus()}
        if whole.state.last_step is not None and first.start < whole.state.last_step:  # it does not follow the history
            for ranges in whole.lineages.by_lineage.values():
                ranges.track = Track()

    def _learn_of_keys(self, delivery: Delivery) -> None:
        """A key starts from what a fit has taught its live feed. Teaching both would double a large fit's work."""
        feeds, keys = self.timeline.feeds, [FeedId("key", key) for key in delivery.by_key]
        new = [x for x in keys if x not in feeds or delivery.lineage not in feeds[x].lineages.by_lineage]
        for feed in saving.load(self._session, self._reading, self._live, new).feeds.values():
            if feed.state.from_file and (ranges := feed.lineages.of(delivery.lineage)).usual:
                own = self.timeline.feed(feed.id)
                own.lineages.by_lineage[delivery.lineage], own.state.from_file = ranges.inherited(), True

    def _keep(self, delivery: Delivery) -> None:
        alarms.write_memories(self._session, [(self._subject.stored_as, *_LATEST, _DELIVERIES.pack([delivery]))])
