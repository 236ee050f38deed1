"""A layer's or a whole model's alarm: its settings, its feeds, and teaching it a history."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from bn_core.errors import Conflict, InvalidInput, NotFound, Unavailable
from bn_core.names import check_name, within
from bn_core.profile.categories import Watchlist
from bn_core.profile.groups import Groups
from bn_core.profile.profile import Profile
from bn_core.steps import check_step
from bn_engine.catalog import pins
from bn_engine.catalog.cache import in_order
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.wholes import is_key_of
from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.errors import needs_admin
from bn_engine.layers.alarm_settings import AlarmSettings, muted_channels
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.layer import Layer
from bn_engine.monitor.alarm import replay
from bn_engine.monitor.alarm.admission import MOST_FEEDS
from bn_engine.monitor.alarm.feed import Feed
from bn_engine.monitor.alarm.replay import Lessons
from bn_engine.monitor.alarm.sharing import feeds_of
from bn_engine.monitor.alarm.subject import layer_subject
from bn_engine.monitor.alarm.timeline import Timeline
from bn_engine.monitor.checks.volume import Volume
from bn_engine.monitor.judging.check import Joined
from bn_engine.monitor.judging.lineages import Fit
from bn_engine.monitor.judging.measures import FEWEST_GROSS_ROWS, FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.subject import KINDS, WHOLE, FeedId, Subject
from bn_engine.monitor.live import saving, subjects
from bn_engine.monitor.live.deliveries import Deliveries
from bn_engine.monitor.live.saving import Changes
from bn_engine.monitor.parts import Served
from bn_engine.operations import models
from bn_engine.store import alarms, incidents
from bn_engine.store.database import Session
from bn_engine.store.layers import Head


class FeedPage(NamedTuple):
    feeds: list[tuple[FeedId, str]]  # each with its state
    next: str | None
    full: Sequence[str] = ()  # the kinds of feed that have reached their limit


def heads(core: Core, name: str, as_model: bool) -> list[Head]:
    """Return the layers that an alarm route is about, as the store has them now.

    A keyed table is a model too, and its alarm is that of its own layer.
    """
    if as_model:
        models.heads(core, name)
    else:
        core.cache.get(name)
        core.cache.refresh([name])
    return _watched(name, core.cache.members(name) if as_model else core.cache.heads_of([name]), as_model)


def feeds(core: Core, watched: Sequence[Head], limit: int, after: str = "") -> FeedPage:
    """Return a page of the feeds, including those whose first step is still going on."""
    name = watched[0].watched_as
    core.reports.flush([head.layer for head in watched if head.layer], open_steps=True)
    with core.database.reading() as session:
        states = {FeedId(kind, label): state for kind, label, state in alarms.feed_states(session, name)}
        senders = alarms.senders(session, name)
    present = Counter[str](feed.kind for feed in states)
    for feed in sorted({feed for sender in senders for feed in feeds_of(*sender)} - states.keys()):
        is_deleted = feed.kind == "tag" and not any(feed.label in head.tags for head in watched)
        if present[feed.kind] < MOST_FEEDS.get(feed.kind, math.inf) and not is_deleted:
            states[feed] = "learning"
            present[feed.kind] += 1
    listed = sorted((_cursor(feed), feed, state) for feed, state in states.items() if state != "retired")
    later = [each for each in listed if each[0] > after]
    page = later[:limit]
    full = [kind for kind, most in MOST_FEEDS.items() if present[kind] >= most]
    return FeedPage([(feed, state) for _, feed, state in page], page[-1][0] if len(later) > limit else None, full)


def patch(core: Core, name: str, changes: Mapping[str, Any], as_model: bool) -> Write[list[Head]]:
    """Change some of `step`, `learning`, `muted`, `categories` and `paused_until`. It makes no version."""
    check_name(name, "model name" if as_model else "layer name")
    if "step" in changes:
        check_step(changes["step"])

    def apply(drafts: Mapping[str, Draft]) -> list[Head]:
        members = in_order(name, (draft.head for other, draft in drafts.items() if within(other, name)))
        watched = _watched(name, models.require_any(name, members) if as_model else [drafts[name].head], as_model)
        if watched[0].place and not as_model:
            raise _belongs_to_a_model(watched[0])
        before, config = watched[0].alarm, pins.current(watched[0]).config
        plain = {field: value for field, value in changes.items() if field != "categories"}
        settings = dataclasses.replace(before, **plain, step_is_set=before.step_is_set or "step" in changes)
        if "categories" in changes:  # those that it has stay as they are, so a private one stays private
            wanted = {x: before.watchlist.get(x, frozenset()) for x in changes["categories"]}
            settings = settings.watching(config, wanted, alone=True)
        if watched[0].place and (field := "muted" if settings.muted else "categories" if settings.watchlist else None):
            raise InvalidInput(
                "invalid_value", f"a whole model is judged by its layers together, so it has no `{field}`"
            )
        muted_channels(config, settings)
        return _apply_settings(core, [drafts[head.name] for head in watched], settings)

    return Write([name], apply, model=name if as_model else None, compound=True)


def lessons_of(core: Core, name: str, config: LayerConfig, history: Groups, step: int, as_admin: bool) -> Lessons:
    """Work out what a history teaches a layer, which need not exist yet. This is the long part of `teach`."""
    check_step(step)
    replay.check_span(history, step)
    head = core.cache.heads.get(name)
    if head and head.layer:
        _require_right_to_step(head, step, as_admin)
    return replay.lessons_of(layer_subject(name, "", AlarmSettings(step), config), history)


def teach(core: Core, draft: Draft, lessons: Lessons, step: int, fit: Fit, as_admin: bool) -> None:
    """Within a fit, set the step, and teach what is usual under its lineage. Other lineages stay as they are."""
    name, session = draft.head.name, draft.ledger.session
    if draft.head.place:
        raise _belongs_to_a_model(draft.head)
    _require_right_to_step(draft.head, step, as_admin)
    _apply_settings(core, [draft], dataclasses.replace(draft.head.alarm, step=step, step_is_set=True))
    subject, has_feeds = _lock(core, session, [draft.head])
    stored = {FeedId(kind, label) for kind, label, _ in alarms.feed_states(session, name)} if has_feeds else set()
    _require_room_for_keys(name, stored | lessons.by_feed.keys())
    wanted = sorted(feed for feed in stored if feed in lessons.by_feed or feed.kind == "tag")
    timeline = saving.load(session, lambda: nullcontext(session), subject, wanted)
    timeline.teach(lessons.by_feed, fit, core.clock.now())
    Changes.of(core.cache, timeline).store(session)
    deliveries = Deliveries(session, lambda: nullcontext(session), core.cache, subject)
    deliveries.play(until=0)
    deliveries.timeline.teach({WHOLE: lessons.by_feed[WHOLE]}, fit._replace(follows_on=True), core.clock.now())
    if not deliveries.latest:
        deliveries.timeline.feed(WHOLE).state.checks[Volume.name] = Volume()
        deliveries.timeline.feed(WHOLE).teach_volume(lessons.rows, max(lessons.rows))
    deliveries.save()


def watch_categories(core: Core, draft: Draft, wanted: Watchlist) -> None:
    """Within a fit, watch these categories too. It removes none, since callers of other versions may send them."""
    settings = draft.head.alarm.watching(draft.layer.config, wanted)
    if settings != draft.head.alarm:
        if draft.head.place:
            raise _belongs_to_a_model(draft.head)
        _apply_settings(core, [draft], settings)


def locked_deliveries(core: Core, session: Session, head: Head) -> Deliveries:
    """Lock an alarm within a write, and return its deliveries."""
    if head.place:
        raise _belongs_to_a_model(head)
    return Deliveries(session, lambda: nullcontext(session), core.cache, _lock(core, session, [head])[0])


def unusual(core: Core, layer: Layer, profile: Profile) -> list[list[str]] | None:
    """Judge some rows as one step of the whole feed, and return each channel's reasons.

    It is None if the feed has not learnt yet, or if the rows are too few to be called usual. For a key's layer, the
    key's feed in its table stands in.
    """
    watched = subjects.heads_of(core.cache, layer.name)
    if not watched or watched[0].place or pins.current(watched[0]).first_version != layer.first_version:
        return None
    subject = subjects.subject_of(core.cache, watched)
    feed, lineage = _learnt_feed(core, subject, WHOLE, layer.lineage), layer.lineage
    table, _, label = layer.name.rpartition(".")
    of_table = subjects.heads_of(core.cache, table) if table and feed is None else []
    if of_table and is_key_of(of_table[0], watched[0]):
        subject = subjects.subject_of(core.cache, of_table)
        lineage = pins.current(of_table[0]).lineage
        feed = _learnt_feed(core, subject, FeedId("key", label), lineage)
    if feed is None:
        return None
    profile = profile.having(Served([layer.version], layer.yardstick))
    ranges = feed.lineages.by_lineage[lineage]
    values = ranges.values(subject, feed.id, Joined(0, profile, lineage), None, ranges)
    spoilt = feed.statistics.misfit(subject, 0, profile)
    found = ({"statistics": spoilt.by > 0} if spoilt else {}) | values.reasons(values.excess)
    flags = {reason: (own & ~subject.muted).tolist() for reason, own in found.items()}
    reasons = [[reason for reason, own in flags.items() if own[channel]] for channel in range(len(subject.watched))]
    return reasons if profile.rows >= (FEWEST_GROSS_ROWS if any(reasons) else FEWEST_ROWS_A_STEP) else None


@contextmanager
def changing(core: Core, session: Session, watched: Sequence[Head], only: Sequence[FeedId]) -> Iterator[Timeline]:
    """Lock an alarm within a write, and store what the block does to these feeds of its timeline."""
    subject, _ = _lock(core, session, watched)
    timeline = saving.load(session, lambda: nullcontext(session), subject, only)
    yield timeline
    Changes.of(core.cache, timeline).store(session)


def _lock(core: Core, session: Session, watched: Sequence[Head]) -> tuple[Subject, bool]:
    """Lock an alarm, and return its subject and whether it may have feeds. Those of an earlier subject are deleted."""
    subject, now = subjects.subject_of(core.cache, watched), core.clock.now()
    start = subject.settings.step_start(now)
    alarms.start(session, [(subject.name, start, start + subject.settings.step)])
    has_feeds = alarms.lock_as(session, subject.name, subject.identity)
    if not has_feeds:
        alarms.start_over(session, subject.name, subject.identity, now)
    return subject, has_feeds


def _learnt_feed(core: Core, subject: Subject, identity: FeedId, lineage: int) -> Feed | None:
    if core.cache.in_touch:  # drift needs no store, so a comparison is still answered while that is away
        with suppress(Unavailable), core.database.reading() as session:
            alarm = alarms.read(session, subject.name)
            if alarm and alarm.identity == subject.identity:
                feed = saving.load(session, core.database.reading, subject, [identity]).feeds.get(identity)
                return feed if feed and feed.lineages.of(lineage).usual else None
    return None


def _apply_settings(core: Core, drafts: Sequence[Draft], settings: AlarmSettings) -> list[Head]:
    before, session, now = drafts[0].head.alarm, drafts[0].ledger.session, core.clock.now()
    for draft in drafts:
        draft.set_alarm(settings)
    watched = [draft.head for draft in drafts]
    name = watched[0].watched_as
    mutes_others = settings.muted != before.muted or before.watchlist.keys() - settings.watchlist.keys()
    if settings.step != before.step:
        alarms.forget(session, [name], now, "relearnt")
        start = settings.step_start(now)
        alarms.start(session, [(name, start, start + settings.step)])
    elif mutes_others and alarms.lock(session, name):
        troubled = [FeedId(*feed) for feed in incidents.feeds_with_one_open(session, name)]
        with changing(core, session, watched, troubled) as timeline:
            timeline.mute(int(now))
        if settings.has_deliveries:
            locked_deliveries(core, session, watched[0]).mute(now)
    return watched


def _watched(name: str, members: Sequence[Head], as_model: bool) -> list[Head]:
    placed = [head for head in members if head.place and head.place.model == name]
    own = [head for head in members if head.name == name]
    if as_model and not (placed or own):
        raise NotFound(
            "model_not_found", f"{name!r} was not put whole and has no layer of its own; each layer has its own alarm"
        )
    watched = placed if as_model and placed else own
    pins.current(watched[0])
    return watched


def _require_right_to_step(head: Head, step: int, as_admin: bool) -> None:
    if head.alarm.step_is_set and head.alarm.step != step and not as_admin:
        raise needs_admin(f"changing the step from {head.alarm.step} seconds")


def _require_room_for_keys(name: str, feeds: set[FeedId]) -> None:
    if sum(feed.kind == "key" for feed in feeds) > MOST_FEEDS["key"]:
        raise Conflict(
            "limit_reached",
            f"{name!r} would have feeds for over {MOST_FEEDS['key']:,} keys; delete the layers of keys that are gone",
        )


def _belongs_to_a_model(head: Head) -> Conflict:
    return Conflict("model_conflict", f"layer {head.name!r} has no alarm of its own; its whole model's watches it")


def _cursor(feed: FeedId) -> str:
    return f"{KINDS.index(feed.kind)}{feed.label}"
