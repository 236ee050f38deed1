"""Dated profiles in, incidents out. The live alarm, `fit --time` and `backtest` all go through here.

It is pure: it has no store, cache, clock or randomness. So the same steps always give the same incidents.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bn_core.profile.profile import Profile
from bn_engine.monitor.alarm.admission import MOST_FEEDS, admit
from bn_engine.monitor.alarm.evidence import FOLLOWED, Evidence
from bn_engine.monitor.alarm.feed import Feed
from bn_engine.monitor.alarm.incident import Incident, Trouble, as_flags
from bn_engine.monitor.alarm.sharing import feeds_of, shares
from bn_engine.monitor.judging.check import Acceptance, Observation, TroubleFlags, Verdict
from bn_engine.monitor.judging.lineages import Fit
from bn_engine.monitor.judging.ranges import Lesson
from bn_engine.monitor.judging.subject import KINDS, WHOLE, FeedId, Subject
from bn_engine.monitor.parts import Arrival, Served


class Step(NamedTuple):
    start: int
    arrivals: Sequence[Arrival]
    uptime: float = 1  # the share of it for which the service and its store were there


class Timeline:
    """One subject's feeds. `incidents` gathers, by id, those that have opened, changed or ended."""

    def __init__(self, subject: Subject, feeds: Iterable[Feed] = ()) -> None:
        self.subject = subject
        self.feeds = {feed.id: feed for feed in feeds}
        self.incidents: dict[str, Incident] = {}
        self.changed: set[FeedId] = set()  # including those that were forgotten
        self.full: set[str] = set()  # the kinds of feed that had no room for a name

    def feed(self, identity: FeedId) -> Feed:
        """Return a feed that is about to change. It is new if there is none."""
        self.changed.add(identity)
        return self.feeds.get(identity) or self.feeds.setdefault(identity, Feed(self.subject, identity))

    def advance(self, step: Step) -> dict[FeedId, Verdict]:
        """Judge the next step, and return the verdict of each feed that it means something to."""
        if step.start < (self.subject.settings.paused_until or -math.inf):
            for identity in self.feeds:
                self.feed(identity).volume.break_off()
            return {}
        seen = self._observe(step)
        verdicts = self._judge(seen)
        for identity, share in shares(self.feeds, step.arrivals, seen, verdicts).items():
            feed, observation, verdict = self.feeds[identity], seen[identity], verdicts[identity]
            changed = feed.docket.note(observation, verdict, share)
            feed.conclude(observation, verdict, share.unusual)
            for incident in changed:
                self._gather_evidence(feed, incident, observation.end, verdicts)
                self._record(incident)
            self._end_if_retired(feed, step.start)
        return verdicts

    def accept(self, identity: FeedId, incident_id: str, now: int) -> Acceptance | None:
        """Close an incident and take its troubles for usual. Return what `accept_elsewhere` takes.

        Accepting a silence accepts nothing else. So if the feed comes back with its other troubles, those open again.
        """
        docket = self.feed(identity).docket
        for incident in (each for each in docket.incidents if each.id(self.subject) == incident_id):
            silences = [each for each in incident.troubles if "silent" in each.latest_reasons]
            accepted = silences or incident.troubles
            docket.close(incident, incident.troubles, "accepted", now)
            self._record(incident)
            acceptance = self._accept(identity, accepted)
            self._end_if_retired(self.feeds[identity], now)
            return acceptance
        return None

    def accept_elsewhere(self, acceptance: Acceptance) -> None:
        """Let the feeds that share an accepted trouble's rows take it for usual too."""
        for identity in [identity for identity in self.feeds if identity.kind in acceptance.kinds]:
            self.feed(identity).accept(acceptance)
            self._end_if_retired(self.feeds[identity], self.feeds[identity].state.last_step or acceptance.since)

    def accept_lasting(self, seconds: int) -> None:
        """Accept each change of level or spread that has lasted this long, as a backtest does."""
        for feed in self.feeds.values():
            for incident in list(feed.docket.incidents):
                lasting = [
                    each
                    for each in incident.troubles
                    if each.until - each.since >= seconds and not each.calm_steps
                    if {"mean", "spread", "mix", "relation"} & {*each.latest_reasons}
                    or each.faults[0].measure in ("rare_share", "new_share")
                    if "stuck" not in each.latest_reasons
                ]
                if lasting:
                    feed.docket.close(incident, lasting, "lasting", max(each.until for each in lasting))
                    self.accept_elsewhere(self._accept(feed.id, lasting))

    def teach(self, lessons: Mapping[FeedId, Lesson], fit: Fit, now: float) -> None:
        """Teach a fit's lessons, and end the troubles that they make usual, unless pinned traffic shows them."""
        tags = (feed.docket for feed in self.feeds.values() if feed.id.kind == "tag")
        pinned = {trouble.key for docket in tags for trouble in [*docket.reported, *docket.unreported]}
        for identity, lesson in lessons.items():
            feed = self.feed(identity)
            feed.teach(lesson, fit)
            for incident in list(feed.docket.incidents):
                faults = ((x, x.faults[0]) for x in incident.troubles if x.key not in pinned)
                usual = [trouble for trouble, fault in faults if lesson.shows(self.subject, fault)]
                feed.docket.close(incident, usual, "relearnt", int(now))
                self._record(incident)

    def mute(self, now: int) -> None:
        """Apply the subject's muted channels to the open incidents."""
        for incident in [incident for feed in self.feeds.values() for incident in feed.mute(now)]:
            self._record(incident)

    def _accept(self, identity: FeedId, troubles: Sequence[Trouble]) -> Acceptance:
        """A subfeed's trouble may also show in feeds of other kinds. The whole feed's is in all of them."""
        feed, kinds = self.feeds[identity], [kind for kind in KINDS if kind != identity.kind]
        flags, since = as_flags(self.subject, troubles), min(trouble.since for trouble in troubles)
        serving = self.feed(WHOLE).lineages.by_lineage
        lineages = sorted({y for x in troubles for y in x.lineages if y in serving or y == x.lineages[-1]})
        acceptance = Acceptance([*kinds], flags, since, lineages, feed.rows_left(since))
        feed.accept(acceptance)
        return acceptance

    def _end_if_retired(self, feed: Feed, now: int) -> None:
        for incident in feed.retire(now) if feed.volume.is_retired else ():
            self._record(incident)

    def _observe(self, step: Step) -> dict[FeedId, Observation]:
        """Give each feed its rows, by lineage."""
        by_feed: defaultdict[FeedId, defaultdict[int, list[Profile]]] = defaultdict(lambda: defaultdict(list))
        for profile, source, tag, key, lineage in step.arrivals:
            for identity in feeds_of(source, tag, key):
                is_served_for_it = identity.kind != "source" and (tag is None or identity.kind != "whole")
                by_feed[identity][lineage].append(profile if is_served_for_it else profile.without(Served))
        rows = {
            identity: sum(x.rows for own in by_lineage.values() for x in own)
            for identity, by_lineage in by_feed.items()
        }
        for kind in MOST_FEEDS:
            self._admit(kind, {identity: own for identity, own in rows.items() if identity.kind == kind}, step.start)
        for identity in (identity for identity in by_feed if identity.kind not in MOST_FEEDS):
            self.feed(identity)
        active = [feed for feed in self.feeds.values() if feed.id in by_feed or not feed.is_dormant]
        if not active:
            return {}
        whole, peers, seen = self.feed(WHOLE), Counter(feed.id.kind for feed in active), {}
        kin = [whole.state.checks, *(feed.state.checks for feed in self.feeds.values() if feed.id.kind == "tag")]
        for feed in dict.fromkeys([whole, *active]):
            arrived = {lineage: Profile.merged(own) for lineage, own in by_feed.get(feed.id, {}).items()}
            seen[feed.id] = self.feed(feed.id).observe(step.start, step.uptime, arrived, kin, peers[feed.id.kind] or 1)
        return seen

    def _admit(self, kind: str, rows: Mapping[FeedId, int], now: int) -> None:
        feeds = [feed for feed in self.feeds.values() if feed.id.kind == kind]
        if feeds or rows:
            admission = admit(self.subject, MOST_FEEDS[kind], feeds, rows, now)
            self.changed.update(self.feeds.pop(feed.id).id for feed in admission.forgotten)
            self.full |= {kind} if admission.is_full else set()
            for identity in admission.new:
                self.feed(identity)

    def _judge(self, seen: Mapping[FeedId, Observation]) -> dict[FeedId, Verdict]:
        verdicts = {identity: self.feeds[identity].judge(step) for identity, step in seen.items()}
        if not verdicts:
            return verdicts
        findings = [finding for verdict in verdicts.values() for finding in verdict.findings]
        explained = [channels for finding in findings if (channels := finding.explains()) is not None]
        for finding in findings if explained else ():
            finding.excuse(np.logical_or.reduce(explained))
        for check in seen[WHOLE].checks.values():
            check.review(seen, verdicts)
        in_rows = TroubleFlags(
            {name: x for name, x in verdicts[WHOLE].troubles().items() if self.subject.topics[name].is_in_rows}
        )
        for identity, step in seen.items() if in_rows else ():  # a subfeed with few rows can still spoil the whole feed
            self.feeds[identity].judge_early(step, verdicts[identity], in_rows)
        return verdicts

    def _gather_evidence(self, feed: Feed, incident: Incident, end: int, verdicts: Mapping[FeedId, Verdict]) -> None:
        assert feed.state.counts is not None
        incident.evidence = incident.evidence or Evidence(feed.state.counts[:-1])
        worst = [(x.witness or feed.id, y) for x in incident.worst_first for y in x.faults if y.channel is not None][
            :FOLLOWED
        ]
        for shown_by in (identity for identity, _ in worst if identity in verdicts):
            faults = [fault for _, fault in worst]
            incident.evidence.follow(faults, shown_by, verdicts[shown_by], self.feeds[shown_by].trail, incident.start)
        incident.evidence.extend(feed.state.counts[-1], verdicts, end)

    def _record(self, incident: Incident) -> None:
        self.incidents[incident.id(self.subject)] = incident
        self.changed.add(incident.feed)
