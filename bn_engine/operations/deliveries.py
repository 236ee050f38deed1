"""Judging a job's delivery at once, as one step of a feed of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from bn_core.errors import Conflict, InvalidInput
from bn_core.names import label_of
from bn_core.profile.categories import Categories
from bn_core.profile.groups import ANY
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.monitor.live.deliveries import Delivery
from bn_engine.operations.alarms import locked_deliveries
from bn_engine.operations.measured_table import MeasuredTable
from bn_engine.store import incidents
from bn_engine.store.incidents import StoredIncident


class Checked(NamedTuple):
    unusual: bool | None
    start: int  # of its step
    rows: int
    incidents: list[StoredIncident]


def check(core: Core, name: str, table: MeasuredTable, at: float | None) -> Write[Checked]:
    """Judge a table as a delivery. Its history has one step, whose start is ignored."""
    history = table.history
    if history is None or history.first != history.last or ANY not in history.keys:
        raise InvalidInput("invalid_value", "a delivery is a table with one step, as a whole and perhaps by key")
    profiles = {key: history.profile(group) for group, key in enumerate(history.keys.tolist())}
    rows = profiles.pop(ANY)
    by_key = {label_of(history.labels[key]): profile for key, profile in profiles.items()}

    def apply(drafts: Mapping[str, Draft]) -> Checked:
        draft, now = drafts[name], core.clock.now()
        layer, settings, session = draft.layer, draft.head.alarm, draft.ledger.session
        if not layer.config.reads_batches_like(table.config):
            raise Conflict("config_conflict", f"layer {name!r} now has other channels; check the delivery again")
        if at is not None and at > now + settings.step:
            raise InvalidInput("invalid_value", f"at lies more than a step of {settings.step} s in the future")
        if not settings.has_deliveries:
            draft.set_alarm(replace(settings, has_deliveries=True))
        told = rows.get(Categories)
        whole = rows.without(Categories).having(told and Categories.of(told.counts(), settings.watchlist))
        delivery = Delivery(settings.step_start(now if at is None else at), now, layer.lineage, whole, by_key)
        judged = locked_deliveries(core, session, draft.head).judge(delivery)
        found = (incidents.read(session, each) for each in judged.incidents)
        return Checked(judged.unusual, judged.start, judged.rows.rows, [*filter(None, found)])

    return Write([name], apply, compound=True)
