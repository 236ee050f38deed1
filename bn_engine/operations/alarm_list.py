"""All the alarms in brief: what each watches, and how far it has come."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from bn_core.errors import InvalidInput
from bn_core.names import covers, key_layer, key_of, within, without_padding
from bn_engine.catalog.wholes import is_key_of
from bn_engine.core import Core
from bn_engine.layers.alarm_settings import DEFAULT_ALARM, AlarmSettings
from bn_engine.store import alarms, incidents
from bn_engine.store.layers import Head

Watched = Literal["layer", "table", "model"]
State = Literal["paused", "learning", "watching"]


@dataclass
class AlarmLine:
    name: str
    watches: Watched
    settings: AlarmSettings
    layers: list[str] = field(default_factory=list)  # a whole model's in their order, or those of a table's keys
    state: State = "learning"  # of the whole feed
    feeds: Counter[str] = field(default_factory=Counter)  # by their state
    open: int = 0  # incidents


def lines(core: Core, visible: str = "", of: str | None = None) -> list[AlarmLine]:
    """Return the alarms that the prefix `visible` covers, by name. With `of`, only those about that layer or model.

    A key's layer belongs to its table. It has a line of its own only if someone uses that layer's own alarm.
    """
    heads = [head for head in list(core.cache.heads.values()) if head.layer and covers(visible, head.watched_as)]
    by_name = _by_alarm(head for head in heads if of is None or _may_concern(head, of))
    if not by_name:
        return []
    with core.database.reading() as session:
        feed_counts = alarms.feed_counts(session, min(by_name), max(by_name))
        open_counts = incidents.open_counts(session)
    for name, kind, state, count in feed_counts:
        if name in by_name and state != "retired":
            line = by_name[name]
            line.feeds[state] += count
            if kind == "whole":
                line.state = state
            if kind == "key":
                line.watches = "table"
    now, keys = core.clock.now(), _keys_of_tables(by_name)
    for line in by_name.values():
        line.open = open_counts.get(line.name, 0)
        if now < (line.settings.paused_until or 0):
            line.state = "paused"
    listed = (line for line in by_name.values() if line.name not in keys or _is_used(line))
    return sorted((line for line in listed if of in (None, line.name, *line.layers)), key=lambda line: line.name)


def _may_concern(head: Head, name: str) -> bool:
    """Whether the layer is the named one's sibling in a model, its table or its key."""
    return within(name, head.watched_as) or head.name.rpartition(".")[0] == name


def _by_alarm(heads: Iterable[Head]) -> dict[str, AlarmLine]:
    grouped: defaultdict[str, list[Head]] = defaultdict(list)
    for head in heads:
        grouped[head.watched_as].append(head)
    by_name = {}
    for name, own in grouped.items():
        placed = sorted((head.place.depth, head.name) for head in own if head.place)
        by_name[name] = AlarmLine(name, "model" if placed else "layer", own[0].alarm, [layer for _, layer in placed])
    for name in sorted(grouped):
        table = name.rpartition(".")[0]
        if table in grouped and _is_key(grouped[name][0], grouped[table][0]):
            by_name[table].watches = "table"
            by_name[table].layers.append(name)
    return by_name


def _is_key(head: Head, table: Head) -> bool:
    """Whether a keyed request on the table could use this layer."""
    if head.place or not is_key_of(table, head):
        return False
    label = head.name.rpartition(".")[2]
    return "_" not in label or _writes_back(table.name, label)


def _writes_back(table: str, label: str) -> bool:
    try:
        return key_layer(table, key_of(label)) == without_padding(f"{table}.{label}")
    except InvalidInput:
        return False


def _keys_of_tables(by_name: dict[str, AlarmLine]) -> set[str]:
    return {layer for line in by_name.values() if line.watches == "table" for layer in line.layers}


def _is_used(line: AlarmLine) -> bool:
    return bool(line.feeds or line.open or line.layers) or line.settings != DEFAULT_ALARM
