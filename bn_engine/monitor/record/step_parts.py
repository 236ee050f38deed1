"""This process's part of each step. It gathers in memory, and is then stored for whoever judges the step."""

import math
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from bn_engine.alarm_settings import DEFAULT_ALARM
from bn_engine.arrays import Array
from bn_engine.baseline import FEWEST_ROWS, Profile
from bn_engine.catalog.cache import Cache
from bn_engine.clock import Clock
from bn_engine.layer import Layer
from bn_engine.monitor.packing import Packing
from bn_engine.monitor.record.crowds import Crowds
from bn_engine.monitor.record.gathering import Gathering
from bn_engine.monitor.record.grouped_rows import GroupedRows, Groups
from bn_engine.monitor.record.series import OTHER_PINS, OTHER_SOURCES
from bn_engine.monitor.record.traffic import Series
from bn_engine.monitor.sketch import Part, Served, Sketch, compacted
from bn_engine.store import alarms
from bn_engine.store.alarms import PartRow
from bn_engine.store.database import Session
from bn_engine.summary import MOST_CHANNELS

Identity = tuple[str, int]  # a layer's name and first version

SKETCHES = Packing(Sketch)

_GATHERING_SECONDS = DEFAULT_ALARM.step  # so a default step is stored once, and a crash loses little of a long one
_FEWEST_ROWS_SAMPLED = 32  # of a step, however many series are busy
_MOST_SKETCHES = 16  # of one sender, before they are merged
_KEY_VALUES = 1 << 20  # in the samples of one table's keys
_KEY_VALUES_DEFERRED = 1 << 14
_MOST_KEYS = 20_000  # beyond these, only keys that have a layer are told apart
_MOST_KEY_CHANNELS = 1 << 19  # likewise, for a wide table: their moments take 12 MiB
_MOST_UNSENT = 20_000  # parts of one layer, while the store is away
_NO_KEY = ""


class Span(NamedTuple):
    """One step."""

    start: int
    end: int


class Outgoing(NamedTuple):
    """A part that is ready for the store."""

    identity: Identity
    span: Span
    part: Part


class _Keys:
    """The rows of a keyed table, by key."""

    def __init__(self, channels: int) -> None:
        self._grouped = GroupedRows[str](channels, _KEY_VALUES)
        self._most_keys = min(_MOST_KEYS, _MOST_KEY_CHANNELS // channels)
        self._served: dict[str, tuple[Layer, str | None]] = {}
        self._deferred: list[tuple[Sequence[str], Array, Array]] = []
        self._deferred_values = 0

    def add(
        self, names: Sequence[str], layers: Sequence[Layer | None], tag: str | None, codes: Array, rows: Array
    ) -> None:
        self._served.update((layer.name, (layer, tag)) for layer in layers if layer)
        self._deferred.append((names, codes, rows))
        self._deferred_values += rows.size
        if self._deferred_values >= _KEY_VALUES_DEFERRED:
            self._catch_up()

    def add_groups(self, names: Sequence[str], layers: Sequence[Layer | None], tag: str | None, groups: Groups) -> None:
        self._served.update((layer.name, (layer, tag)) for layer in layers if layer)
        self._grouped.absorb(self._admitted(names), groups)

    def parts(self) -> Iterator[Part]:
        self._catch_up()
        groups = self._grouped.finished()
        for name, place in self._grouped.places.items():
            if name != _NO_KEY:
                layer, tag = self._served.get(name, (None, None))
                has_served = layer and layer.state.count.min() >= FEWEST_ROWS  # or the table's layer stood in
                served = _served(layer, tag) if layer and has_served else None
                yield Part(Sketch.of(groups.profile(place), served), key=name.rpartition(".")[2])

    def _catch_up(self) -> None:
        if not self._deferred:
            return
        each_names, each_codes, each_rows = zip(*self._deferred, strict=True)
        offsets = accumulate(map(len, each_names), initial=0)
        codes = np.concatenate([own + offset for own, offset in zip(each_codes, offsets, strict=False)])
        self._grouped.add(self._admitted(list(chain.from_iterable(each_names))), codes, np.concatenate(each_rows))
        self._deferred, self._deferred_values = [], 0

    def _admitted(self, names: Sequence[str]) -> Sequence[str]:
        known = self._grouped.places
        if len(known) + len(names) <= self._most_keys:
            return names
        strangers = [name for name in dict.fromkeys(names) if name not in known and name not in self._served]
        left_out = set(strangers[max(self._most_keys - len(known), 0) :])
        return [_NO_KEY if name in left_out else name for name in names]


class _LayerStep:
    """One layer's traffic within one step, by source and tag."""

    def __init__(self, due_at: float) -> None:
        self.due_at = due_at  # for the store
        self.rows: dict[tuple[str | None, str | None], Gathering] = {}
        self.sketches: dict[tuple[str | None, str | None], list[Sketch]] = {}
        self.keys: _Keys | None = None

    def add_sketch(self, sender: tuple[str | None, str | None], sketch: Sketch) -> None:
        own = self.sketches.setdefault(sender, [])
        own.append(sketch)
        if len(own) > _MOST_SKETCHES:
            own[:] = compacted(own)

    def parts(self) -> Iterator[Part]:
        for (source, tag), gathering in self.rows.items():
            yield Part(Sketch.of(gathering.profile(with_points=True), _served(gathering.layer, tag)), source, tag)
        for (source, tag), sketches in self.sketches.items():
            yield Part(Sketch.merged(sketches), source, tag)
        if self.keys:
            yield from self.keys.parts()


class StepParts:
    def __init__(self, cache: Cache, clock: Clock, crowds: Crowds) -> None:
        self._cache = cache
        self._clock = clock
        self._crowds = crowds
        self._steps: dict[Identity, dict[Span, _LayerStep]] = {}
        self._first_due = math.inf  # none of those steps is due before then
        self._unsent: dict[Identity, list[Outgoing]] = {}
        self._lock = threading.Lock()

    def span_of(self, name: str, now: float) -> Span:
        settings = self._cache.heads[name].alarm
        start = settings.step_start(now)
        return Span(start, start + settings.step)

    def add_rows(self, span: Span, gatherings: Mapping[Series, Gathering]) -> None:
        """Take over what a layer has served since the last flush."""
        with self._lock:
            for series, gathering in gatherings.items():
                layer = gathering.layer
                step = self._step(layer, span)
                sender = self._sender(layer, series, step)
                if not self._takes_points(layer):
                    step.add_sketch(sender, Sketch.of(gathering.profile(with_points=False), _served(layer, sender[1])))
                elif sender in step.rows:
                    step.rows[sender].absorb(gathering)
                else:
                    gathering.sample.make_room(_FEWEST_ROWS_SAMPLED)
                    step.rows[sender] = gathering

    def add_shards(self, layer: Layer, series: Series, profile: Profile, unmeasured: int) -> None:
        profile = profile if self._takes_points(layer) else profile._replace(summary=None)
        with self._lock:
            step = self._step(layer, self.span_of(layer.name, self._clock.now()))
            sender = self._sender(layer, series, step)
            step.add_sketch(sender, replace(Sketch.of(profile, _served(layer, sender[1])), unmeasured=unmeasured))

    def add_keys(
        self,
        table: Layer,
        tag: str | None,
        names: Sequence[str],
        layers: Sequence[Layer | None],
        codes: Array,
        rows: Array,
    ) -> None:
        """Take over a keyed table's rows. Each row's code is the place of its key's layer in `names` and `layers`."""
        with self._lock:
            self._keys_of(table).add(names, layers, tag, codes, rows)

    def add_key_groups(
        self, table: Layer, tag: str | None, names: Sequence[str], layers: Sequence[Layer | None], groups: Groups
    ) -> None:
        """Take over a keyed table's rows that were measured elsewhere, one group for each key."""
        with self._lock:
            self._keys_of(table).add_groups(names, layers, tag, groups)

    def due(self, now: float) -> list[Identity]:
        """Return the layers with a part whose step has ended by `now`, or that has gathered for long enough."""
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
        """Remove and return these layers' parts that are due by `now`."""
        outgoing: list[Outgoing] = []
        taken = []
        with self._lock:
            for identity in identities:
                outgoing += self._unsent.pop(identity, [])
                steps = self._steps.pop(identity, {})
                taken += [(identity, span, steps.pop(span)) for span, x in list(steps.items()) if x.due_at <= now]
                if steps:
                    self._steps[identity] = steps
        return outgoing + [Outgoing(identity, span, part) for identity, span, step in taken for part in step.parts()]

    def put_back(self, outgoing: Sequence[Outgoing]) -> None:
        """Keep parts that the store did not take. A sender's parts merge, and count in the latest of their steps."""
        by_sender: defaultdict[tuple[Identity, tuple[str | None, ...]], list[Outgoing]] = defaultdict(list)
        for each in outgoing:
            by_sender[each.identity, each.part[1:]].append(each)
        with self._lock:
            for (identity, sender), parts in sorted(by_sender.items(), key=lambda item: item[0][1][2] is not None):
                own = self._unsent.setdefault(identity, [])
                if len(own) < _MOST_UNSENT:  # keys come last, and so are the first to be left out
                    span, sketches = max(each.span for each in parts), compacted([each.part.sketch for each in parts])
                    own += [Outgoing(identity, span, Part(sketch, *sender)) for sketch in sketches]

    def rows_of(self, outgoing: Sequence[Outgoing]) -> tuple[list[PartRow], dict[str, Span]]:
        """Return the parts as rows, and each alarm's first step among them.

        Those of a layer that has been deleted, or given another length of step, are left out.
        """
        rows: list[PartRow] = []
        firsts: dict[str, Span] = {}
        for (name, first_version), span, part in outgoing:
            head = self._cache.heads.get(name)
            if (
                head
                and head.layer
                and (head.layer.first_version, head.alarm.step) == (first_version, span.end - span.start)
            ):
                sketch = SKETCHES.pack([part.sketch])
                rows.append(
                    PartRow(head.watched_as, alarms.new_id(), name, first_version, span.start, *part[1:], sketch)
                )
                firsts[head.watched_as] = min(span, firsts.get(head.watched_as, span))
        return rows, firsts

    def _step(self, layer: Layer, span: Span) -> _LayerStep:
        steps = self._steps.setdefault((layer.name, layer.first_version), {})
        if span not in steps:
            steps[span] = _LayerStep(min(span.end, self._clock.now() + _GATHERING_SECONDS))
            self._first_due = min(self._first_due, steps[span].due_at)
        return steps[span]

    def _keys_of(self, table: Layer) -> _Keys:
        step = self._step(table, self.span_of(table.name, self._clock.now()))
        step.keys = step.keys or _Keys(table.config.num_features)
        return step.keys

    def _sender(self, layer: Layer, series: Series, step: _LayerStep) -> tuple[str | None, str | None]:
        """Return the source and the tag that some traffic counts under."""
        tag = None if series.pin == OTHER_PINS else series.pin.snapshot
        sender = (None if series.source == OTHER_SOURCES else series.source, tag)
        if sender in step.rows or sender in step.sketches:
            return sender
        return (
            sender if self._crowds.admits(layer.name, sender[0], len(step.rows) + len(step.sketches)) else (None, tag)
        )

    def _takes_points(self, layer: Layer) -> bool:
        """A whole model is judged by its layers' moments, and so is a layer that is too wide for a sample."""
        head = self._cache.heads.get(layer.name)
        return layer.config.num_features <= MOST_CHANNELS and not (head and head.place)


def store(session: Session, rows: Collection[PartRow], firsts: Mapping[str, Span]) -> None:
    if rows:
        alarms.start(session, ((name, *span) for name, span in firsts.items()))
        alarms.insert_parts(session, rows)


def _served(layer: Layer, tag: str | None) -> Served:
    return Served([layer.version], layer.yardstick, tag)
