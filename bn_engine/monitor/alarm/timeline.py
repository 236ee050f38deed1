"""Dated sketches in, incidents out. The live alarm, `fit --time` and `backtest` all go through here.

It is pure: it has no store, cache, clock or randomness. So the same steps always give the same incidents.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bn_engine.alarm_settings import DAY
from bn_engine.arrays import Flags
from bn_engine.monitor.alarm.attribution import Attribution, Standing, attribute
from bn_engine.monitor.alarm.evidence import FOLLOWED, Course, Evidence, with_step
from bn_engine.monitor.alarm.feed import Feed, Moment
from bn_engine.monitor.alarm.incident import Incident
from bn_engine.monitor.alarm.knowledge import Lesson
from bn_engine.monitor.alarm.measures import MISSING
from bn_engine.monitor.alarm.subject import KINDS, WHOLE, FeedId, Subject
from bn_engine.monitor.alarm.trail import trail_length
from bn_engine.monitor.alarm.verdict import GAPS, VALUES, VOLUME, Verdict, no_topics
from bn_engine.monitor.sketch import Part, Sketch

MOST_FEEDS = {"source": 1000, "key": 10_000}  # of one layer or model. Tags are bounded by its snapshots
IDLE_SECONDS = 30 * DAY  # then a source is forgotten, and so is a key that no file taught


class Step(NamedTuple):
    start: int
    parts: Sequence[Part]
    complete: bool = True  # the service and its store were there throughout


class Timeline:
    """One subject's feeds. `incidents` gathers, by id, those that have opened, changed or ended."""

    def __init__(self, subject: Subject, feeds: Iterable[Feed] = ()) -> None:
        self.subject = subject
        self.feeds = {feed.id: feed for feed in feeds}
        self.incidents: dict[str, Incident] = {}
        self.changed: set[FeedId] = set()  # including those that were forgotten

    def advance(self, step: Step) -> dict[FeedId, Verdict]:
        """Judge the next step, and return the verdict of each feed that it means something to."""
        subject, moment = self.subject, Moment(step.start, step.complete)
        if (paused_until := subject.settings.paused_until) and step.start < paused_until:
            for feed in self.feeds.values():
                feed.state.rhythm.break_off()
            self.changed.update(self.feeds)
            return {}
        sketches = self._sketches(step.parts)
        for feed in list(self.feeds.values()):
            if feed.id not in sketches:
                self._forget_if_idle(feed, step.start)
        active = [feed for feed in self.feeds.values() if feed.id in sketches or not feed.is_dormant]
        if not active:
            return {}
        whole = self._feed(WHOLE)
        verdicts = {WHOLE: Verdict(0)}
        for feed in active:
            verdicts[feed.id] = feed.judge(subject, moment, sketches.get(feed.id), whole)
        if subject.is_model:
            self._spare_later_layers(verdicts.values())
        topics = {identity: verdict.topics(subject) for identity, verdict in verdicts.items()}
        attribution = self._attribute(step, verdicts, topics)
        for identity, verdict in verdicts.items():
            feed = self.feeds[identity]
            self._open_or_extend(feed, moment, verdicts, attribution)
            feed.leave_trail(subject, moment, verdict, topics[identity])
            if feed.state.incident:
                self._gather_evidence(feed, feed.state.incident, moment, verdicts)
            feed.conclude(subject, moment, verdict, topics[identity])
            if identity not in attribution.own:
                self._calm_down(feed, moment, verdict)
        self.changed.update(verdicts)
        return verdicts

    def teach(self, identity: FeedId, lesson: Lesson, follows_on: bool = False) -> None:
        """Teach a feed a history, which ends its learning. With `follows_on`, the next step follows that history."""
        feed = self._feed(identity)
        feed.state.knowledge.adopt(feed.memory, lesson, follows_on)
        feed.state.from_file = True
        self.changed.add(identity)

    def unlearn(self, identities: Iterable[FeedId], now: int) -> None:
        """Let these feeds forget what they know of values, and end their incidents. They keep their rhythm."""
        for feed in filter(None, map(self.feeds.get, identities)):
            if feed.state.incident:
                feed.state.incident.end = max(now, feed.state.incident.start)
                self._record(feed, feed.state.incident)
            feed.unlearn()
            self.changed.add(feed.id)

    def teach_volume(
        self, identity: FeedId, rows_by_start: Mapping[int, int], end: int, cut_short: Container[int] = ()
    ) -> None:
        """Teach a feed its volume from a history of all its traffic, up to the step that starts at `end`."""
        state, length = self._feed(identity).state, self.subject.settings.step
        state.first_step, state.last_step = min(rows_by_start), max(rows_by_start)
        for start in range(state.first_step + length, end, length):
            if start in cut_short:
                continue
            rows = rows_by_start.get(start, 0)
            state.rhythm.count_silence(length, rows, learn=True)
            state.rhythm.learn(start, length, rows)
        state.knows_volume = state.knowledge.usual is not None

    def accept(self, identity: FeedId) -> Flags:
        """Close a feed's incident and take what it showed for usual. Returns what `accept_elsewhere` takes.

        A part's fault may also show in feeds of other kinds, which share its rows. The whole feed's shows in any.
        """
        feed = self.feeds[identity]
        incident, feed.state.incident = feed.state.incident, None
        topics = no_topics(self.subject) if incident is None else incident.topics
        feed.accept(self.subject, topics)
        self.changed.add(identity)
        still_open = self.feeds[WHOLE].state.incident if WHOLE in self.feeds else None
        shared = topics & ~still_open.topics if still_open else topics
        return np.array([shared & (kind != identity.kind) for kind in KINDS])

    def accept_elsewhere(self, topics_by_kind: Flags) -> None:
        """Let the feeds that showed an accepted fault, without answering for it, take it for usual too."""
        for feed in self.feeds.values():
            if feed.state.incident is None and (feed.state.shown or feed.state.lacking):
                feed.accept(self.subject, topics_by_kind[KINDS.index(feed.id.kind)])
                self.changed.add(feed.id)

    def mute(self, now: int) -> None:
        """Apply the subject's muted channels to the open incidents."""
        for feed in self.feeds.values():
            if feed.state.incident:
                feed.state.incident.mute(self.subject, now)
                self._record(feed, feed.state.incident)

    def _feed(self, identity: FeedId) -> Feed:
        if identity not in self.feeds:
            self.feeds[identity] = Feed(identity)
        return self.feeds[identity]

    def _sketches(self, parts: Sequence[Part]) -> dict[FeedId, Sketch]:
        """Merge the parts by feed, and start the feeds that are new while there is room for them."""
        by_feed: defaultdict[FeedId, list[Sketch]] = defaultdict(list)
        for part in parts:
            for identity in feeds_of(part.source, part.tag, part.key):
                serves_this_feed = part.tag is None or identity.kind in ("tag", "key")
                by_feed[identity].append(part.sketch if serves_this_feed else replace(part.sketch, served=None))
        present = Counter(identity.kind for identity in self.feeds)
        sketches = {}
        for identity, own in by_feed.items():
            if identity not in self.feeds:
                if present[identity.kind] >= MOST_FEEDS.get(identity.kind, np.inf):
                    continue
                present[identity.kind] += 1
            sketches[identity] = Sketch.merged(own)
            feed = self._feed(identity)
            if identity.kind == "source":
                sketches[identity] = replace(sketches[identity], served=None)
            elif feed.state.trusted is None and sketches[identity].served:
                self._start_trusting(feed, sketches[identity])
        return sketches

    def _start_trusting(self, feed: Feed, sketch: Sketch) -> None:
        """A feed's first statistics are held against those that serve its siblings, or else against its baseline's."""
        siblings = [each for each in self.feeds.values() if each.id.kind in ("whole", "tag") and feed.id.kind != "key"]
        known = next((each.state.trusted for each in siblings if each.state.trusted), None)
        baseline = None if known else self.subject.baseline(feed.id)
        feed.state.trusted = known or (baseline.served if baseline else sketch.served)

    def _spare_later_layers(self, verdicts: Iterable[Verdict]) -> None:
        """Spoilt statistics shift the input of every later layer, which is no feed's own fault."""
        verdicts = list(verdicts)
        depths = self.subject.depths
        spoilt = [depths[verdict.spoilt.by > 0].min() for verdict in verdicts if verdict.spoilt]
        for verdict in verdicts if spoilt else ():
            if verdict.values:
                verdict.values.excess[MISSING + 1 :, depths[self.subject.watched] > min(spoilt)] = 0

    def _attribute(self, step: Step, verdicts: dict[FeedId, Verdict], topics: dict[FeedId, Flags]) -> Attribution:
        unusual = {identity: flags for identity, flags in topics.items() if flags.any()}
        if not unusual or len(verdicts) == 1:
            return Attribution(unusual, None)
        if topics[WHOLE][[GAPS, VALUES]].any():
            self._question_small_parts(step, verdicts, topics)

        def still_unusual(left_out: list[FeedId]) -> Flags:
            by_key = left_out[0].kind == "key"
            suspects, same_split = set(left_out), (x for x in step.parts if (x.key is not None) == by_key)
            others = [x for x in same_split if suspects.isdisjoint(feeds_of(x.source, x.tag, x.key))]
            if not others:
                return topics[WHOLE]
            whole, rest = self.feeds[WHOLE], Sketch.merged([part.sketch for part in others])
            values = whole.judge_values(self.subject, step.start, step.start, rest, whole)
            return Verdict(rest.rows, values).topics(self.subject)

        standings = {identity: self._standing(identity, verdicts[identity], topics[identity]) for identity in verdicts}
        return attribute(standings, still_unusual)

    def _question_small_parts(self, step: Step, verdicts: dict[FeedId, Verdict], topics: dict[FeedId, Flags]) -> None:
        """A part with too few rows can still spoil the whole feed. If it shows that fault, it is judged at once."""
        for identity, verdict in verdicts.items():
            if verdict.rows and verdict.values is None:
                early = Verdict(verdict.rows, shortfall=verdict.shortfall)
                self.feeds[identity].judge_waiting(self.subject, Moment(step.start, False), early, self.feeds[WHOLE])
                early.spoilt = None
                shown = early.topics(self.subject)
                if (shown & topics[WHOLE])[[GAPS, VALUES]].any():
                    verdicts[identity], topics[identity] = early, shown

    def _standing(self, identity: FeedId, verdict: Verdict, topics: Flags) -> Standing:
        state = self.feeds[identity].state
        shortfall = verdict.shortfall
        lacking = max(shortfall.usual - verdict.rows, 0) if shortfall else 0
        return Standing(
            unusual=topics,
            open=state.incident.topics if state.incident else np.zeros_like(topics),
            rows=verdict.rows,
            judged=bool(verdict.values and verdict.values.limits),
            lacking=lacking if state.knows_volume else None,
        )

    def _open_or_extend(
        self, feed: Feed, moment: Moment, verdicts: Mapping[FeedId, Verdict], attribution: Attribution
    ) -> None:
        own = attribution.own.get(feed.id)
        if own is None:
            return
        shown_by = [feed.id, attribution.witness] if feed.id == WHOLE and attribution.witness else [feed.id]
        for identity in shown_by:
            verdict = verdicts[identity]
            topics = own & verdict.topics(self.subject)
            if topics.any():
                if feed.state.incident is None:
                    start = max(_start_of(verdict, topics), feed.state.last_incident + self.subject.settings.step)
                    feed.state.incident = Incident(feed.id, int(min(start, moment.start)), topics)
                    feed.state.last_incident = feed.state.incident.start
                feed.state.incident.note(self.subject, verdict, topics, moment.start + self.subject.settings.step)
                feed.state.incident.witness = None if identity == feed.id else identity
                self._record(feed, feed.state.incident)
                own = own & ~topics

    def _gather_evidence(
        self, feed: Feed, incident: Incident, moment: Moment, verdicts: Mapping[FeedId, Verdict]
    ) -> None:
        """Add a step to the incident's pictures, and begin a course for each of the worst channels that has none."""
        counts = feed.state.counts
        assert counts is not None
        if incident.evidence is None:
            incident.evidence = Evidence(counts)
        else:
            incident.evidence.counts = with_step(incident.evidence.counts, counts[-1])
        evidence, shown_by = incident.evidence, incident.witness or feed.id
        worst = [fault.channel for fault in incident.faults[:FOLLOWED]]
        new = [channel for channel in worst if not evidence.follows(channel)]
        values = verdicts[shown_by].values if shown_by in verdicts else None
        if new and values:
            footprints = self.feeds[shown_by].trail.latest(trail_length(self.subject, shown_by))
            earlier = [footprint for footprint in footprints if footprint.start < values.start]
            for channel in new:
                evidence.add(Course.begun(self.subject, shown_by, channel, values, earlier, incident.start), worst)
        for course in evidence.courses:
            if course.feed in verdicts:
                course.extend(self.subject, verdicts[course.feed], moment.start + self.subject.settings.step)

    def _calm_down(self, feed: Feed, moment: Moment, verdict: Verdict) -> None:
        """Count a step towards the end of the feed's incident, if it was judged in all that the incident is about."""
        incident = feed.state.incident
        if incident is None or verdict.values is None:
            return
        if incident.topics[VOLUME].any() and not moment.complete:
            return
        if verdict.values.limits is None and incident.lingers_in(self.subject, verdict.values):
            return
        incident.note_calm(verdict.values.start)
        self._record(feed, incident)

    def _record(self, feed: Feed, incident: Incident) -> None:
        self.incidents[incident.id(self.subject)] = incident
        self.changed.add(feed.id)
        if incident.end is not None:
            feed.state.incident = None

    def _forget_if_idle(self, feed: Feed, now: int) -> None:
        state = feed.state
        is_idle = state.last_step is not None and now - state.last_step >= IDLE_SECONDS
        if is_idle and feed.id.kind in MOST_FEEDS and not state.from_file and state.incident is None:
            del self.feeds[feed.id]
            self.changed.add(feed.id)


def feeds_of(source: str | None, tag: str | None, key: str | None) -> list[FeedId]:
    """Return the feeds that a part counts in."""
    if key is not None:
        return [FeedId("key", key)]
    of_source = [] if source is None else [FeedId("source", source)]
    of_tag = [] if tag is None else [FeedId("tag", tag)]
    return [WHOLE, *of_source, *of_tag]


def _start_of(verdict: Verdict, topics: Flags) -> int:
    """Return the start of the first unusual step: joined steps and a run of thin ones count from their first."""
    starts = []
    if verdict.values and topics[:VOLUME].any():
        starts.append(verdict.values.start)
    if verdict.shortfall and topics[VOLUME].any():
        starts.append(verdict.shortfall.since)
    return min(starts)
