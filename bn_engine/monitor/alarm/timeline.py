"""Dated profiles in, incidents out. The live alarm, `fit --time` and `backtest` all go through here.

It is pure: it has no store, cache, clock or randomness. So the same steps always give the same incidents.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bn_core.profile.profile import Profile
from bn_core.steps import DAY
from bn_engine.monitor.alarm.attribution import Attribution, Standing, attribute
from bn_engine.monitor.alarm.evidence import FOLLOWED, Evidence
from bn_engine.monitor.alarm.feed import Feed
from bn_engine.monitor.alarm.incident import Incident
from bn_engine.monitor.judging.check import Joined, Observation, Troubles, Verdict
from bn_engine.monitor.judging.subject import KINDS, WHOLE, FeedId, Subject
from bn_engine.monitor.parts import Arrival, Served

MOST_FEEDS = {"source": 1000, "key": 10_000}  # of one layer or model. Tags are bounded by its snapshots
IDLE_SECONDS = 30 * DAY  # then a source is forgotten, and so is a key that no file taught


class Step(NamedTuple):
    start: int
    arrivals: Sequence[Arrival]
    complete: bool = True  # the service and its store were there throughout


class Timeline:
    """One subject's feeds. `incidents` gathers, by id, those that have opened, changed or ended."""

    def __init__(self, subject: Subject, feeds: Iterable[Feed] = ()) -> None:
        self.subject = subject
        self.feeds = {feed.id: feed for feed in feeds}
        self.incidents: dict[str, Incident] = {}
        self.changed: set[FeedId] = set()  # including those that were forgotten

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
        verdicts = {identity: self.feed(identity).judge(own) for identity, own in seen.items()}
        findings = [finding for verdict in verdicts.values() for finding in verdict.findings.values()]
        explained = [channels for finding in findings if (channels := finding.explains()) is not None]
        for finding in findings if explained else ():
            finding.excuse(np.logical_or.reduce(explained))
        troubles = {identity: verdict.troubles() for identity, verdict in verdicts.items()}
        owned, witness = self._attribute(step, seen, verdicts, troubles)
        for identity, verdict in verdicts.items():
            feed, own = self.feeds[identity], owned.get(identity, Troubles())
            for shown_by in (identity, witness) if identity == WHOLE and witness else (identity,):
                if shown := own & troubles[shown_by]:
                    self._record(
                        feed.report(
                            seen[identity], verdicts[shown_by], shown, None if shown_by == identity else shown_by
                        )
                    )
                    own -= shown
            feed.leave_trail(seen[identity], verdict, bool(troubles[identity]))
            if feed.state.incident:
                self._gather_evidence(feed, feed.state.incident, step.start, verdicts)
            feed.conclude(seen[identity], verdict, bool(troubles[identity]))
            if identity not in owned:
                self._record(feed.calm_down(seen[identity], verdict))
        return verdicts

    def unlearn(self, identities: Iterable[FeedId], now: int) -> None:
        for identity in self.feeds.keys() & identities:
            self._record(self.feed(identity).unlearn(now))

    def accept(self, identity: FeedId) -> dict[str, Troubles]:
        """Close a feed's incident and take what it showed for usual. Return what `accept_elsewhere` takes.

        A subfeed's trouble may also show in feeds of other kinds, which share its rows. The whole feed's shows in any.
        """
        troubles, whole = self.feed(identity).accept(), self.feeds.get(WHOLE)
        shared = troubles - whole.state.incident.troubles if whole and whole.state.incident else troubles
        return {kind: shared for kind in KINDS if kind != identity.kind}

    def accept_elsewhere(self, by_kind: Mapping[str, Troubles]) -> None:
        """Let the feeds that showed an accepted trouble, without answering for it, take it for usual too."""
        for identity, feed in self.feeds.items():
            if feed.state.incident is None and identity.kind in by_kind:
                self.feed(identity).accept(by_kind[identity.kind])

    def mute(self, now: int) -> None:
        """Apply the subject's muted channels to the open incidents."""
        for feed in self.feeds.values():
            self._record(feed.mute(now))

    def _observe(self, step: Step) -> dict[FeedId, Observation]:
        """Give each feed its rows. New feeds start while there is room for them, and idle ones are forgotten."""
        by_feed: defaultdict[FeedId, list[Profile]] = defaultdict(list)
        for profile, source, tag, key in step.arrivals:
            for identity in feeds_of(source, tag, key):
                is_served_for_it = identity.kind != "source" and (tag is None or identity.kind != "whole")
                by_feed[identity].append(profile if is_served_for_it else profile.without(Served))
        for identity, feed in list(self.feeds.items()):
            if identity.kind in MOST_FEEDS and identity not in by_feed and feed.is_idle(step.start - IDLE_SECONDS):
                self.changed.add(self.feeds.pop(identity).id)
        present = Counter(identity.kind for identity in self.feeds)
        for identity in by_feed:
            if identity not in self.feeds and present[identity.kind] < MOST_FEEDS.get(identity.kind, math.inf):
                present[self.feed(identity).id.kind] += 1
        active = [feed for feed in self.feeds.values() if feed.id in by_feed or not feed.is_dormant]
        if not active:
            return {}
        whole = self.feed(WHOLE)
        kin = [whole.state.checks, *(feed.state.checks for feed in self.feeds.values() if feed.id.kind == "tag")]
        return {
            feed.id: feed.observe(
                step.start, step.complete, Profile.merged(by_feed[feed.id]) if feed.id in by_feed else None, kin
            )
            for feed in dict.fromkeys([whole, *active])
        }

    def _attribute(
        self,
        step: Step,
        seen: Mapping[FeedId, Observation],
        verdicts: dict[FeedId, Verdict],
        troubles: dict[FeedId, Troubles],
    ) -> Attribution:
        if len(verdicts) <= 1 or not any(troubles.values()):
            return Attribution({identity: own for identity, own in troubles.items() if own}, None)
        in_rows = Troubles({name: x for name, x in troubles[WHOLE].items() if self.subject.topics[name].is_in_rows})
        for identity, own in seen.items() if in_rows else ():
            # A subfeed with too few rows can still spoil the whole feed. Then it is judged at once.
            waiting = self.feeds[identity].state.waiting
            if (
                own.rows
                and waiting
                and own.due is None
                and (early := self.feeds[identity].probe(own, waiting)).troubles() & in_rows
            ):
                own.due = waiting
                verdicts[identity].findings = early.findings | verdicts[identity].findings
                troubles[identity] = verdicts[identity].troubles()

        def rest(left_out: list[FeedId]) -> Troubles:
            by_key, suspects = left_out[0].kind == "key", set(left_out)
            alike = (arrival for arrival in step.arrivals if (arrival.key is not None) == by_key)
            others = [profile for profile, *sender in alike if suspects.isdisjoint(feeds_of(*sender))]
            if not others:
                return troubles[WHOLE]
            return self.feeds[WHOLE].probe(seen[WHOLE], Joined(step.start, Profile.merged(others), False)).troubles()

        standings = {}
        for identity, verdict in verdicts.items():
            incident = self.feeds[identity].state.incident
            standings[identity] = Standing(verdict, troubles[identity], incident.troubles if incident else Troubles())
        return attribute(self.subject.topics, standings, rest)

    def _gather_evidence(self, feed: Feed, incident: Incident, start: int, verdicts: Mapping[FeedId, Verdict]) -> None:
        assert feed.state.counts is not None
        shown_by, worst = incident.witness or feed.id, [fault.channel or 0 for fault in incident.faults[:FOLLOWED]]
        incident.evidence = incident.evidence or Evidence(feed.state.counts[:-1])
        if shown_by in verdicts:
            incident.evidence.follow(worst, shown_by, verdicts[shown_by], self.feeds[shown_by].trail, incident.start)
        incident.evidence.extend(feed.state.counts[-1], verdicts, start + self.subject.settings.step)

    def _record(self, incident: Incident | None) -> None:
        if incident:
            self.incidents[incident.id(self.subject)] = incident
            self.changed.add(incident.feed)


def feeds_of(source: str | None, tag: str | None, key: str | None) -> list[FeedId]:
    """Return the feeds that an arrival counts in."""
    if key is not None:
        return [FeedId("key", key)]
    of_source = [] if source is None else [FeedId("source", source)]
    of_tag = [] if tag is None else [FeedId("tag", tag)]
    return [WHOLE, *of_source, *of_tag]
