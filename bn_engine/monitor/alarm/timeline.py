"""Dated profiles in, incidents out. The live alarm, `fit --time` and `backtest` all go through here.

It is pure: it has no store, cache, clock or randomness. So the same steps always give the same incidents.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bn_core.profile.profile import Profile
from bn_core.steps import DAY
from bn_engine.monitor.alarm.attribution import Attribution, Standing, attribute
from bn_engine.monitor.alarm.evidence import FOLLOWED, Evidence
from bn_engine.monitor.alarm.feed import Feed
from bn_engine.monitor.alarm.incident import Incident, Trouble, as_flags
from bn_engine.monitor.judging.check import Acceptance, Joined, Observation, Troubles, Verdict
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.subject import KINDS, WHOLE, FeedId, Subject
from bn_engine.monitor.judging.values import Values
from bn_engine.monitor.parts import Arrival, Served

MOST_FEEDS = {"source": 1000, "key": 10_000}  # of one layer or model. Tags are bounded by its snapshots
IDLE_SECONDS = 30 * DAY  # then a source is forgotten, and so is a key that no file taught

_MOST_STRANGERS = 100  # names that have come in one step only. A name that may be junk must not cost anything for long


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
        subject, length = self.subject, self.subject.settings.step
        if step.start < (subject.settings.paused_until or -math.inf):
            for identity in self.feeds:
                self.feed(identity).volume.break_off()
            return {}
        seen = self._observe(step)
        verdicts = self._judge(seen)
        flags = {identity: verdict.troubles() for identity, verdict in verdicts.items()}
        shown = {x: Trouble.all_in(subject, verdicts[x], step.start + length) for x, own in flags.items() if own}
        reported = {x: as_flags(subject, self.feeds[x].docket.reported) for x in verdicts}
        owned, witness = self._attribute(step, seen, verdicts, flags, reported)
        anew, anew_witness = self._attribute(step, seen, verdicts, self._new_within_old(verdicts, shown), {})
        troubled = [(identity.kind, own) for each in (reported, owned) for identity, own in each.items() if own]
        around = {kind: sum((own for other, own in troubled if other != kind), Troubles()) for kind in KINDS}
        waiting = {identity for identity, each in seen.items() if each.arrived and not each.due}
        for identity, verdict in verdicts.items():
            feed, own = self.feeds[identity], {trouble.key: trouble for trouble in shown.get(identity, ())}
            for other in filter(None, [witness, anew_witness]) if identity == WHOLE else ():
                unseen = (owned.get(WHOLE, Troubles()) + anew.get(WHOLE, Troubles())) - flags[WHOLE]
                own = {x.key: replace(x, witness=other) for x in shown[other] if as_flags(subject, [x]) & unseen} | own
            mine = (each.get(identity, Troubles()) for each in (owned, anew))
            seen[identity].around, seen[identity].waiting = around[identity.kind], waiting
            changed = feed.docket.note(seen[identity], verdict, list(own.values()), *mine)
            feed.conclude(seen[identity], verdict, flags[identity])
            for incident in changed:
                self._gather_evidence(feed, incident, step.start + length, verdicts)
                self._record(incident)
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
            return self._accept(identity, accepted)
        return None

    def accept_elsewhere(self, acceptance: Acceptance) -> None:
        """Let the feeds that share an accepted trouble's rows take it for usual too."""
        for identity in [identity for identity in self.feeds if identity.kind in acceptance.kinds]:
            self.feed(identity).accept(acceptance)

    def accept_lasting(self, seconds: int) -> None:
        """Accept each change of level or spread that has lasted this long, as a backtest does."""
        for feed in self.feeds.values():
            for incident in list(feed.docket.incidents):
                lasting = [
                    each
                    for each in incident.troubles
                    if each.until - each.since >= seconds and not each.calm_steps
                    if {"mean", "spread"} & {*each.latest_reasons} and "stuck" not in each.latest_reasons
                ]
                if lasting:
                    feed.docket.close(incident, lasting, "lasting", max(each.until for each in lasting))
                    self.accept_elsewhere(self._accept(feed.id, lasting))

    def mute(self, now: int) -> None:
        """Apply the subject's muted channels to the open incidents."""
        for incident in [incident for feed in self.feeds.values() for incident in feed.mute(now)]:
            self._record(incident)

    def _accept(self, identity: FeedId, troubles: Sequence[Trouble]) -> Acceptance:
        """A subfeed's trouble may also show in feeds of other kinds. The whole feed's is in all of them."""
        feed, kinds = self.feeds[identity], [kind for kind in KINDS if kind != identity.kind]
        flags, since = as_flags(self.subject, troubles), min(trouble.since for trouble in troubles)
        lineages = sorted({*self.feed(WHOLE).usuals.by_lineage, *(trouble.lineage for trouble in troubles)})
        acceptance = Acceptance([*kinds], flags, since, lineages, feed.rows_left(since))
        feed.accept(acceptance)
        return acceptance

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
        """Start feeds for new names of one kind, and forget idle ones. Known names go first, and strangers last."""
        is_known, own = self.subject.is_known, [feed for feed in self.feeds.values() if feed.id.kind == kind]
        absent = [feed for feed in own if feed.id not in rows and feed.is_disposable]
        strangers = sorted((x for x in absent if x.is_stranger), key=lambda x: -x.rows_lately)
        idle = (x for x in absent if (x.state.last_step or now) <= now - IDLE_SECONDS and not x.docket.unreported)
        gone = {*strangers[_MOST_STRANGERS:], *idle}
        new = sorted(rows.keys() - self.feeds.keys(), key=lambda x: (not is_known(x), -rows[x], x))
        faint = [x for x in new if not is_known(x) and rows[x] < FEWEST_ROWS_A_STEP]
        new = new[: len(new) - max(len(faint) - _MOST_STRANGERS, 0)]
        spare = [x for x in reversed(strangers) if x not in gone]
        gone |= {*spare[: max(len(own) - len(gone) + len(new) - MOST_FEEDS[kind], 0)]}
        unknown = (
            [x for x in own if x not in gone and x.is_disposable and not is_known(x.id)]
            if new and is_known(new[0])
            else []
        )
        gone |= {*unknown[: max(len(own) - len(gone) + sum(map(is_known, new)) - MOST_FEEDS[kind], 0)]}
        for feed in gone:
            self.changed.add(self.feeds.pop(feed.id).id)
        room = MOST_FEEDS[kind] - len(own) + len(gone)
        self.full |= {kind} if len(new) > room else set()
        for identity in new[: max(room, 0)]:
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
        in_rows = Troubles(
            {name: x for name, x in verdicts[WHOLE].troubles().items() if self.subject.topics[name].is_in_rows}
        )
        for identity, step in seen.items() if in_rows else ():  # a subfeed with few rows can still spoil the whole feed
            self.feeds[identity].judge_early(step, verdicts[identity], in_rows)
        return verdicts

    def _new_within_old(
        self, verdicts: Mapping[FeedId, Verdict], shown: Mapping[FeedId, list[Trouble]]
    ) -> dict[FeedId, Troubles]:
        """Return the troubles that an open incident of the same column must not hide."""
        new = {}
        for identity, verdict in verdicts.items():
            docket, own = self.feeds[identity].docket, shown.get(identity, [])
            unlike = [] if identity == WHOLE else docket.unlike(self.feeds[WHOLE].docket, verdict, own)
            new[identity] = as_flags(self.subject, docket.worsened(own) + unlike)
        return new

    def _attribute(
        self,
        step: Step,
        seen: Mapping[FeedId, Observation],
        verdicts: Mapping[FeedId, Verdict],
        shown: Mapping[FeedId, Troubles],
        reported: Mapping[FeedId, Troubles],
    ) -> Attribution:
        if len(verdicts) <= 1 or not any(shown.values()):
            return Attribution({identity: own for identity, own in shown.items() if own}, None)

        def rest(left_out: list[FeedId]) -> Troubles:
            by_key, suspects, others = left_out[0].kind == "key", set(left_out), defaultdict[int, list[Profile]](list)
            for profile, source, tag, key, lineage in step.arrivals:
                if (
                    (key is not None) == by_key
                    and suspects.isdisjoint(feeds_of(source, tag, key))
                    and lineage in seen[WHOLE].arrived
                ):
                    others[lineage].append(profile)
            rows = (Joined(step.start, Profile.merged(own), lineage) for lineage, own in others.items())
            found, of_all = (self.feeds[WHOLE].usuals.probe(seen[WHOLE], x) for x in rows), verdicts[WHOLE].get(Values)
            # Leaving rows out changes the mix, so the rest may be a little unusual for that alone.
            return Verdict(0, [each.excuse_beside(of_all) if of_all else each for each in found]).troubles()

        nothing = Troubles()
        standings = {x: Standing(own, shown.get(x, nothing), reported.get(x, nothing)) for x, own in verdicts.items()}
        return attribute(self.subject.topics, standings, rest)

    def _gather_evidence(self, feed: Feed, incident: Incident, end: int, verdicts: Mapping[FeedId, Verdict]) -> None:
        assert feed.state.counts is not None
        incident.evidence = incident.evidence or Evidence(feed.state.counts[:-1])
        worst = [
            (x.witness or feed.id, y.channel) for x in incident.worst_first for y in x.faults if y.channel is not None
        ][:FOLLOWED]
        for shown_by in (identity for identity, _ in worst if identity in verdicts):
            channels = [*dict.fromkeys(channel for _, channel in worst)]
            incident.evidence.follow(channels, shown_by, verdicts[shown_by], self.feeds[shown_by].trail, incident.start)
        incident.evidence.extend(feed.state.counts[-1], verdicts, end)

    def _record(self, incident: Incident) -> None:
        self.incidents[incident.id(self.subject)] = incident
        self.changed.add(incident.feed)


def feeds_of(source: str | None, tag: str | None, key: str | None) -> list[FeedId]:
    """Return the feeds that an arrival counts in."""
    if key is not None:
        return [FeedId("key", key)]
    of_source = [] if source is None else [FeedId("source", source)]
    of_tag = [] if tag is None else [FeedId("tag", tag)]
    return [WHOLE, *of_source, *of_tag]
