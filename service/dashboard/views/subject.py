"""The top of a layer's, a key's or a model's page: its state, what to know of it, and its incidents."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from bn_core.errors import NotFound
from bn_core.names import key_of, label_of
from bn_core.profile.categories import Categories
from bn_engine.core import Core
from bn_engine.monitor.advice.remedies import advice
from bn_engine.monitor.alarm.documents import incident_document, step_document
from bn_engine.monitor.alarm.feed import Feed
from bn_engine.monitor.alarm.trail import LONGEST
from bn_engine.monitor.checks.categories import CategoryCheck
from bn_engine.monitor.judging.numbers import utc
from bn_engine.monitor.judging.subject import WHOLE
from bn_engine.monitor.live import saving, subjects
from bn_engine.monitor.live.deliveries import Deliveries
from bn_engine.operations import incidents
from bn_engine.operations.alarm_list import AlarmLine
from bn_engine.store.incidents import Filter
from service.dashboard.views.states import Refusal, Row, States, counted
from service.errors import RequestError

_MOST_INCIDENTS = 200  # of the open ones, and of the latest
_CAUSES = {
    400: "a malformed request",
    403: "a key without the scope",
    404: "an unknown snapshot or version",
    410: "an expired version",
    413: "too large a body",
    415: "an unknown format",
    422: "values or columns that do not fit the layer",
    503: "an overloaded server or an absent store",
}


def callout(tone: str, text: str, command: str | None = None, link: dict[str, str] | None = None) -> dict[str, Any]:
    """Return a remark for the top of a page. A `link` has its `text`, and the parts of an address."""
    return {"tone": tone, "text": text, "command": command, "link": link or {}}


def blind_notes(tasks: Sequence[str]) -> list[dict[str, Any]]:
    text = f"The monitor is blind, since {' and '.join(tasks)} traffic fails. A fault can go unseen."
    return [callout("bad", f"{text} The server's log says why.")] * bool(tasks)


def subject(core: Core, states: States, name: str, source: str | None, until: float | None) -> dict[str, Any]:
    own = next((alarm for alarm in states.alarms if alarm.name == name), None)
    owner = next((alarm for alarm in states.alarms if alarm is not own), None)
    alarm = own or owner
    if alarm is None:
        if place := core.cache.heads[name].place:
            raise RequestError("insufficient_scope", f"this page needs an API key that covers all of {place.model}")
        raise NotFound("layer_not_found", f"there is no layer {name!r}")
    parts = [*states.parts(alarm)]
    row = states.whole(own) if own else next(row for row in parts if row.layer == name)
    found = _incidents(core, row, owner, source, until)
    return states.document(row) | {
        "key": key_of(name) if owner and owner.watches == "table" else None,
        "owner": owner and states.document(states.whole(owner)),
        "layers": alarm.layers if row.kind == "model" else [],
        "step": alarm.settings.step,
        "muted": alarm.settings.muted,
        "states": {kind: {x.title: x.state for x in parts if x.kind == kind} for kind in ("source", "member")},
        "notes": [*_notes(core, states, row)],
        "incidents": found,
        "has_more_incidents": len(found) >= _MOST_INCIDENTS,
        "charts": [*_charts(core, own)] if own and until is None else [],
    }


def _incidents(
    core: Core, row: Row, owner: AlarmLine | None, source: str | None, until: float | None
) -> list[dict[str, Any]]:
    """Return the open incidents, and then the latest ones up to a time."""
    scopes = [Filter(name=row.alarm.name)] if row.kind != "key" else []
    if owner and owner.watches == "table":
        scopes.append(Filter(name=owner.name, key_label=label_of(row.layer or row.alarm.name)))
    lists = (x for scope in scopes for x in (scope._replace(open_only=True), scope._replace(until=until)))
    found = {each.id: each for wanted in lists for each in incidents.search(core, wanted, _MOST_INCIDENTS)}
    shown = (x for x in found.values() if source is None or x.kind != "source" or x.label == source)
    in_order = sorted(shown, key=lambda each: (each.ends_at is not None, -each.starts_at))
    return [incident_document(each, advice(core.cache, each)) for each in in_order]


def _notes(core: Core, states: States, row: Row) -> Iterator[dict[str, Any]]:
    alarm, settings = row.alarm, row.alarm.settings
    if refused := states.refused(row):
        yield callout("warning", _refused(refused))
    if unfit := states.unfit(row):
        text = f"It would fit the pinned traffic {unfit.latest_misfit:.3g} σ worse than the version that serves it."
        link = {"text": "See the versions", "page": "layers/versions", "name": unfit.layer.name}
        yield callout("warning", f"Do not promote the latest version of {unfit.layer.name}. {text}", link=link)
    if alarm.state == "paused":
        text = f"Paused until {utc(settings.paused_until or 0)}: nothing is judged or learnt. To resume:"
        yield callout("warning", text, f"bnserve alarm {alarm.name} --pause 0")
    if "learning" in row.marks:
        yield callout(
            "calm", "It is learning what is usual. Meanwhile, only what is wrong at any hour opens an incident."
        )
    if settings.muted:
        flags = shlex.join(f"--unmute={channel}" for channel in settings.muted)
        text = f"These channels are muted, and open no incident: {', '.join(map(str, settings.muted))}. To undo that:"
        yield callout("calm", text, f"bnserve alarm {alarm.name} {flags}" if flags.isprintable() else None)
    if settings.watchlist and row.kind != "key":
        names = (name + " (its values stay private)" * (known is None) for name, known in settings.watchlist.items())
        yield callout("calm", f"Watched as categories: {', '.join(names)}.")
    layer = core.cache.peek(alarm.name) if row.kind in ("layer", "table") else None
    if layer and not layer.baseline and row.state != "incident":
        text = (
            "This layer has no baseline, so drift sees only means and variances. Take one from a file of normal rows:"
        )
        yield callout("faint", text, f"bnserve baseline {alarm.name} FILE")


def _refused(refusals: Sequence[Refusal]) -> str:
    alike = Counter[str]()
    for operation, status, batches in refusals:
        alike[f"for {operation} with {status}" + f" ({_CAUSES.get(status)})" * (status in _CAUSES)] += batches
    parts = ", and ".join(f"{counted(batches, 'batch', 'batches')} {how}" for how, batches in alike.items())
    return f"Since it started, this server has refused {parts}. The caller's error names the cause."


def _charts(core: Core, alarm: AlarmLine) -> Iterator[dict[str, Any]]:
    """Yield the latest steps of the deliveries' rows, and of each category's commonest values."""
    heads = subjects.heads_of(core.cache, alarm.name)
    if not heads or not (alarm.settings.watchlist or alarm.settings.has_deliveries):
        return
    live = subjects.subject_of(core.cache, heads)
    with core.database.reading() as session:
        deliveries = Deliveries(session, lambda: nullcontext(session), core.cache, live)
        deliveries.play(until=0)  # only in memory
        if (delivered := deliveries.timeline.feeds.get(WHOLE)) and delivered.state.counts is not None:
            counts = delivered.state.counts.tolist()
            steps = [step_document(x, x + live.settings.step, n, (usual, usual), low) for x, n, usual, low in counts]
            yield {"title": "Deliveries", "measure": "rows", "steps": steps, "delivery": True}
        for feed in (delivered, saving.load(session, lambda: nullcontext(session), live, [WHOLE]).feeds.get(WHOLE)):
            yield from _mixes(feed) if feed else ()


def _mixes(feed: Feed) -> Iterator[dict[str, Any]]:
    habits, trail = feed.state.checks[CategoryCheck.name].by_lineage, feed.trail.latest(LONGEST)
    for habit in [*habits.values()][-1:] if trail else ():
        values = [each for each in habit.commonest() if each[0] in feed.subject.settings.watchlist]
        tables = [habit.shares(values, step.profile.get(Categories)).T.tolist() for step in trail]
        for place, (name, value) in enumerate(values):
            own = ((step, table[place]) for step, table in zip(trail, tables, strict=True))
            steps = [step_document(step.start, step.end, share, usual, False) for step, (share, *usual) in own]
            title = name + ", in the deliveries" * feed.subject.is_delivered
            if any(step["value"] is not None for step in steps):
                about = {"column": name, "of": value, "delivery": feed.subject.is_delivered}
                yield {"title": title, "measure": "value_share", "steps": steps, **about}
