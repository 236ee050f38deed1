"""One step's troubles, shared out among the feeds that show them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from bn_core.profile.profile import Profile
from bn_engine.monitor.alarm.attribution import Attribution, Standing, attribute
from bn_engine.monitor.alarm.docket import Share
from bn_engine.monitor.alarm.feed import Feed
from bn_engine.monitor.alarm.incident import Trouble, as_flags
from bn_engine.monitor.judging.check import GROSS_SIZE, Joined, Observation, TroubleFlags, Verdict
from bn_engine.monitor.judging.subject import KINDS, WHOLE, FeedId
from bn_engine.monitor.judging.values import Values
from bn_engine.monitor.parts import Arrival


def feeds_of(source: str | None, tag: str | None, key: str | None) -> list[FeedId]:
    """Return the feeds that an arrival counts in."""
    if key is not None:
        return [FeedId("key", key)]
    of_source = [] if source is None else [FeedId("source", source)]
    of_tag = [] if tag is None else [FeedId("tag", tag)]
    return [WHOLE, *of_source, *of_tag]


def shares(
    feeds: Mapping[FeedId, Feed],
    arrivals: Sequence[Arrival],
    seen: Mapping[FeedId, Observation],
    verdicts: Mapping[FeedId, Verdict],
) -> dict[FeedId, Share]:
    """Return what each feed shows and answers for, and tell each observation of the troubles around it.

    Troubles are attributed twice: all of them, and then, afresh, those that are new within an open incident.
    """
    if not seen:
        return {}
    subject, nothing = seen[WHOLE].subject, TroubleFlags()
    unusual = {identity: verdict.troubles() for identity, verdict in verdicts.items()}
    shown = {x: Trouble.all_in(subject, verdicts[x], seen[x].end) if unusual[x] else [] for x in seen}
    reported = {identity: as_flags(subject, feeds[identity].docket.reported) for identity in seen}
    renewed = {identity: as_flags(subject, feeds[identity].docket.new_within_old(shown[identity])) for identity in seen}
    for identity in seen.keys() - {WHOLE}:
        feeds[identity].docket.note_spared(feeds[WHOLE].docket, verdicts[identity], shown[identity])

    def attributed(flags: Mapping[FeedId, TroubleFlags], known: Mapping[FeedId, TroubleFlags]) -> Attribution:
        if len(seen) == 1 or not any(flags.values()):
            return Attribution(dict(flags), None)
        gross = {x: as_flags(subject, (y for y in shown[x] if y.size >= GROSS_SIZE)) for x in seen}
        standings = {x: Standing(verdicts[x], flags[x], gross[x], known.get(x, nothing)) for x in seen}
        return attribute(
            subject.topics, standings, partial(_rest, feeds[WHOLE], arrivals, seen[WHOLE], verdicts[WHOLE])
        )

    usually, anew = attributed(unusual, reported), attributed(renewed, {})
    for attribution in (each for each in (usually, anew) if each.witness):
        unseen = attribution.own.get(WHOLE, nothing) - as_flags(subject, shown[WHOLE])
        of_witness = (each for each in shown[attribution.witness or WHOLE] if as_flags(subject, [each]) & unseen)
        shown[WHOLE] += [replace(each, witness=attribution.witness) for each in of_witness]

    troubled = [(x.kind, flags) for each in (reported, usually.own) for x, flags in each.items() if flags]
    around = {kind: sum((flags for other, flags in troubled if other != kind), nothing) for kind in KINDS}
    waiting = {identity for identity, step in seen.items() if step.arrived and not step.due}
    for identity, step in seen.items():
        step.around, step.waiting = around[identity.kind], waiting
    return {x: Share(unusual[x], shown[x], usually.own.get(x, nothing), anew.own.get(x, nothing)) for x in seen}


def _rest(
    whole: Feed, arrivals: Sequence[Arrival], step: Observation, verdict: Verdict, left_out: list[FeedId]
) -> TroubleFlags:
    """Return the whole feed's troubles without the rows of some subfeeds of one kind."""
    by_key, suspects, others = left_out[0].kind == "key", set(left_out), defaultdict[int, list[Profile]](list)
    for profile, source, tag, key, lineage in arrivals:
        if (key is not None) == by_key and lineage in step.arrived and suspects.isdisjoint(feeds_of(source, tag, key)):
            others[lineage].append(profile)
    found = [whole.lineages.probe(step, Joined(step.start, Profile.merged(own), x)) for x, own in others.items()]
    if of_all := verdict.get(Values):  # leaving rows out changes the mix, so the rest may be a little unusual for that
        found = [each.excuse_beside(of_all) for each in found]
    return Verdict(0, [*found]).troubles()
