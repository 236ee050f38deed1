"""This process's share of each step. It gathers in memory, and is then stored for whoever judges the step."""

import math
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from bn_core.arrays import Array
from bn_core.names import label_of
from bn_core.profile.accumulator import Accumulator, Keys
from bn_core.profile.groups import Groups, Room
from bn_engine.catalog.cache import Cache
from bn_engine.clock import Clock
from bn_engine.layers.alarm_settings import DEFAULT_ALARM
from bn_engine.layers.baseline import FEWEST_ROWS
from bn_engine.layers.layer import Layer
from bn_engine.monitor.packing import PROFILES
from bn_engine.monitor.parts import Arrival, LastRows, Served, compacted
from bn_engine.monitor.record.gathering import Gathering
from bn_engine.monitor.record.series import OTHER_PINS, OTHER_SOURCES, Series
from bn_engine.monitor.record.source_limit import SourceLimit
from bn_engine.monitor.record.tails import Tails
from bn_engine.store import alarms
from bn_engine.store.alarms import ArrivalRow
from bn_engine.store.database import Session

_Sender = tuple[str | None, str | None, int]  # a source, a tag and a lineage
Identity = tuple[str, int]  # a layer's name and first version

_GATHERING_SECONDS = DEFAULT_ALARM.step  # so a default step is stored once, and a crash loses little of a long one
_FEWEST_ROWS_SAMPLED = 32  # of a step, however many series are busy
_KEY_ROOM = Room(2048, values=1 << 21, fewest_rows=1)  # for the samples of one table's keys
_KEY_VALUES_DEFERRED = 1 << 14
_MOST_KEYS = 20_000  # beyond these, only keys that have a layer are told apart
_MOST_KEY_CHANNELS = 1 << 19  # likewise, for a wide table: their moments take 12 MiB
_MOST_UNSENT = 20_000  # arrivals of one layer, while the store is away


class Span(NamedTuple):
    """One step."""

    start: int
    end: int


class Outgoing(NamedTuple):
    """An arrival that is ready for the store."""

    identity: Identity
    span: Span
    arrival: Arrival


class _KeyedRows:
    """The rows of a keyed table, by the names of their keys' layers."""

    def __init__(self, channels: int) -> None:
        self._accumulator = Accumulator(None, _KEY_ROOM)
        self._most_keys = min(_MOST_KEYS, _MOST_KEY_CHANNELS // channels)
        self._served: dict[str, Served | None] = {}  # for each key that is told apart
        self._deferred: list[tuple[Keys, Array]] = []
        self._deferred_values = 0

    def add(self, keys: Keys, rows: Array) -> None:
        self._deferred.append((keys, rows))
        self._deferred_values += rows.size
        if self._deferred_values >= _KEY_VALUES_DEFERRED:
            self._catch_up()

    def add_groups(self, groups: Groups) -> None:
        told_apart = np.array([name in self._served for name in groups.labels])[groups.keys]
        room = _KEY_ROOM._replace(rows=min(groups.room.rows, _KEY_ROOM.rows))
        self._accumulator.absorb({"keys": replace(groups.only(told_apart), room=room)})

    def admit(self, names: Sequence[str], layers: Sequence[Layer | None], tag: str | None) -> None:
        """Tell these keys apart, as far as there is room for those without a layer."""
        for name, layer in zip(names, layers, strict=True):
            known = self._served.get(name)
            if layer and not (known and known.versions[0] == layer.version and known.tag == tag):
                has_served = layer.state.count.min() >= FEWEST_ROWS  # or the table's layer stood in
                self._served[name] = _served(layer, tag) if has_served else None
            elif len(self._served) < self._most_keys:
                self._served.setdefault(name, None)

    def arrivals(self, lineage: int) -> Iterator[Arrival]:
        self._catch_up()
        for groups in self._accumulator.finished().values():
            for name, group in groups.by_label().items():
                yield Arrival(groups.profile(group).having(self._served[name]), key=label_of(name), lineage=lineage)

    def _catch_up(self) -> None:
        if self._deferred:
            each_keys, each_rows = zip(*self._deferred, strict=True)
            offsets = accumulate((len(keys.labels) for keys in each_keys), initial=0)
            codes = np.concatenate([keys.codes + offset for keys, offset in zip(each_keys, offsets, strict=False)])
            names = (name if name in self._served else None for keys in each_keys for name in keys.labels)
            rows = each_rows[0] if len(each_rows) == 1 else np.concatenate(each_rows)
            self._deferred, self._deferred_values = [], 0
            self._accumulator.add(rows, keys=Keys.of(names, codes))


@dataclass(slots=True)
class _LayerStep:
    """One layer's traffic within one step."""

    due_at: float  # for the store
    senders: dict[_Sender, Gathering] = field(default_factory=dict)
    keys: dict[int, _KeyedRows] = field(default_factory=dict)  # by lineage

    def arrivals(self) -> Iterator[Arrival]:
        for (source, tag, lineage), gathering in self.senders.items():
            profile = (
                gathering.profile().without(Tails).having(_served(gathering.layer, tag), LastRows(gathering.served_at))
            )
            yield Arrival(profile, source, tag, None, lineage)
        for lineage, keys in self.keys.items():
            yield from keys.arrivals(lineage)


class StepSink:
    def __init__(self, cache: Cache, clock: Clock, sources: SourceLimit) -> None:
        self._cache = cache
        self._clock = clock
        self._sources = sources
        self._steps: dict[Identity, dict[Span, _LayerStep]] = {}
        self._first_due = math.inf  # none of those steps is due before then
        self._unsent: dict[Identity, list[Outgoing]] = {}
        self._lock = threading.Lock()

    def span_of(self, name: str, now: float) -> Span:
        settings = self._cache.heads[name].alarm
        start = settings.step_start(now)
        return Span(start, start + settings.step)

    def add(self, gathered: Iterable[tuple[Span, Series, Gathering]]) -> None:
        """Take in what a layer has served since the last flush."""
        with self._lock:
            for span, series, gathering in gathered:
                layer, head = gathering.layer, self._cache.heads.get(gathering.layer.name)
                step = self._step(layer, span)
                sender = self._sender(layer, series, step)
                if sender not in step.senders:
                    room = gathering.sample.room and max(gathering.sample.room, _FEWEST_ROWS_SAMPLED)
                    step.senders[sender] = Gathering(layer, room)
                own = step.senders[sender]
                own.served_at = max(own.served_at, gathering.served_at)
                own.layer = max(layer, own.layer, key=lambda each: each.version)
                if (head and head.place) or not own.sample.room:  # these are judged by their batches' moments
                    own.add_profile(gathering.profile(points=0).without(Tails))
                else:
                    own.absorb(gathering)

    def add_keys(self, table: Layer, tag: str | None, keys: Keys, layers: Sequence[Layer | None], rows: Array) -> None:
        """Take over a keyed table's rows. The keys' labels are the names of these layers."""
        with self._lock:
            self._keys_of(table, tag, keys.labels, layers).add(keys, rows)

    def add_key_groups(self, table: Layer, tag: str | None, groups: Groups, layers: Sequence[Layer | None]) -> None:
        """Take over a keyed table's rows that were measured elsewhere, one group for each key."""
        with self._lock:
            self._keys_of(table, tag, groups.labels, layers).add_groups(groups)

    def due(self, now: float) -> list[Identity]:
        """Return the layers with an arrival whose step has ended by `now`, or that has gathered for long enough."""
        with self._lock:
            if now < self._first_due:
                return [*self._unsent]
            due_at = {layer: min(step.due_at for step in steps.values()) for layer, steps in self._steps.items()}
            self._first_due = min(due_at.values(), default=math.inf)
            return [*(layer for layer, moment in due_at.items() if moment <= now), *self._unsent]

    def layers(self) -> list[Identity]:
        with self._lock:
            return [*self._steps, *self._unsent]

    def take(self, identities: Iterable[Identity], now: float) -> list[Outgoing]:
        """Remove and return these layers' arrivals that are due by `now`."""
        outgoing: list[Outgoing] = []
        taken = []
        with self._lock:
            for identity in identities:
                outgoing += self._unsent.pop(identity, [])
                steps = self._steps.pop(identity, {})
                taken += [(identity, span, steps.pop(span)) for span, x in list(steps.items()) if x.due_at <= now]
                if steps:
                    self._steps[identity] = steps
        return outgoing + [Outgoing(identity, span, x) for identity, span, step in taken for x in step.arrivals()]

    def put_back(self, outgoing: Sequence[Outgoing]) -> None:
        """Keep what the store did not take. A sender's arrivals merge, and count in the latest of their steps."""
        by_sender: defaultdict[tuple[Identity, tuple[Any, ...]], list[Outgoing]] = defaultdict(list)
        for each in outgoing:
            by_sender[each.identity, each.arrival[1:]].append(each)
        with self._lock:
            for (identity, sender), own in sorted(by_sender.items(), key=lambda item: item[0][1][2] is not None):
                unsent = self._unsent.setdefault(identity, [])
                if len(unsent) < _MOST_UNSENT:  # keys come last, and so are the first to be left out
                    span, profiles = max(each.span for each in own), compacted([x.arrival.profile for x in own])
                    unsent += [Outgoing(identity, span, Arrival(profile, *sender)) for profile in profiles]

    def rows_of(self, outgoing: Sequence[Outgoing]) -> tuple[list[ArrivalRow], dict[str, Span]]:
        """Return the arrivals as rows, and each alarm's first step among them.

        Those of a layer that has been deleted, or given another length of step, are left out.
        """
        rows: list[ArrivalRow] = []
        firsts: dict[str, Span] = {}
        for (name, first_version), span, (profile, source, tag, key, lineage) in outgoing:
            head = self._cache.heads.get(name)
            is_same_layer = head and head.layer and head.layer.first_version == first_version
            if head and is_same_layer and head.alarm.step == span.end - span.start:
                packed = PROFILES.pack([profile])
                rows.append(
                    ArrivalRow(
                        head.watched_as,
                        alarms.new_id(),
                        name,
                        first_version,
                        span.start,
                        source,
                        tag,
                        key,
                        packed,
                        lineage,
                    )
                )
                firsts[head.watched_as] = min(span, firsts.get(head.watched_as, span))
        return rows, firsts

    def _step(self, layer: Layer, span: Span) -> _LayerStep:
        steps = self._steps.setdefault((layer.name, layer.first_version), {})
        if span not in steps:
            steps[span] = _LayerStep(min(span.end, self._clock.now() + _GATHERING_SECONDS))
            self._first_due = min(self._first_due, steps[span].due_at)
        return steps[span]

    def _keys_of(
        self, table: Layer, tag: str | None, names: Sequence[str], layers: Sequence[Layer | None]
    ) -> _KeyedRows:
        step = self._step(table, self.span_of(table.name, self._clock.now()))
        if table.lineage not in step.keys:
            step.keys[table.lineage] = _KeyedRows(table.config.num_features)
        step.keys[table.lineage].admit(names, layers, tag)
        return step.keys[table.lineage]

    def _sender(self, layer: Layer, series: Series, step: _LayerStep) -> _Sender:
        """Return the sender that some traffic counts under."""
        tag = None if series.pin == OTHER_PINS else series.pin.snapshot
        sender = (None if series.source == OTHER_SOURCES else series.source, tag, layer.lineage)
        is_told_apart = sender in step.senders or self._sources.admits(layer.name, sender[0], len(step.senders))
        return sender if is_told_apart else (None, tag, layer.lineage)


def store_arrivals(session: Session, rows: Collection[ArrivalRow], firsts: Mapping[str, Span]) -> None:
    if rows:
        alarms.start(session, ((name, *span) for name, span in firsts.items()))
        alarms.insert_arrivals(session, rows)


def _served(layer: Layer, tag: str | None) -> Served:
    return Served([layer.version], layer.yardstick, tag)
