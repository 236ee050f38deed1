"""Gathers traffic on the request path. Off that path, it stores it as buckets for drift and as parts of steps."""

import math
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bn_engine.arrays import Array, Floats
from bn_engine.baseline import Profile
from bn_engine.batch import Batch
from bn_engine.catalog.cache import Cache
from bn_engine.clock import Clock
from bn_engine.errors import Contended, InDoubt, Unavailable
from bn_engine.layer import Layer
from bn_engine.moments import Moments
from bn_engine.monitor.blindness import Blindness
from bn_engine.monitor.record import bucket_rows, step_parts, thinning
from bn_engine.monitor.record.buckets import TIERS, Bucket, width_in_tier
from bn_engine.monitor.record.crowds import Crowds
from bn_engine.monitor.record.gathering import Gathering, room_for_rows
from bn_engine.monitor.record.piles import Piles
from bn_engine.monitor.record.series import OTHER_SOURCES
from bn_engine.monitor.record.step_parts import Identity, Span, StepParts
from bn_engine.monitor.record.traffic import Series, Traffic
from bn_engine.normalizer import Measured
from bn_engine.sampling import CHANCE, pick
from bn_engine.store.database import PATIENCE_SECONDS, Database
from bn_engine.store.layers import Head
from bn_engine.summary import Summary

_LAYERS_A_TRANSACTION = 100  # writes wait for these transactions, so they stay short
_LONGEST_WAIT_SECONDS = 60  # well within the default window
_BUCKETS_A_SECOND = 160  # storing and thinning this many takes under a tenth of a core


@dataclass(slots=True)
class _Served:
    """The rows that a layer has served since the last flush, within one step."""

    span: Span
    by_series: dict[Series, Gathering] = field(default_factory=dict)


class _Surveyed(NamedTuple):
    moments: Moments
    survey: Floats
    yardstick: Floats
    picked: Array | None  # the cells for the sample
    share: float  # the chance with which each was picked


Seen = bytes | _Surveyed  # a few rows are kept as they are


class Recorder:
    def __init__(self, database: Database, cache: Cache, clock: Clock, blindness: Blindness) -> None:
        self.clock = clock
        self._blindness = blindness
        self._refused: set[Identity] = set()  # the layers whose traffic the store did not take
        self.flushed_until = clock.now()  # every step that had ended by then is in the store
        self._database = database
        self._cache = cache
        self._crowds = Crowds(database, cache)
        self.steps = StepParts(cache, clock, self._crowds)
        self._served: dict[Identity, list[_Served]] = {}  # the present step's last
        self._piles: dict[Identity, Piles] = {}
        self._series = 0
        self._due: dict[Identity, float] = {}  # the layers with something to store, and from when that is worth it
        self._first_step_end = math.inf  # among those in `_served`
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._paid_until = time.monotonic()

    def look_at(self, layer: Layer, series: Series, measured: Measured) -> Seen:
        """Take what `count` will need of a batch, before its output overwrites it. Nothing counts yet."""
        grid = measured.batch.grid
        if measured.batch.is_few_rows:
            return grid.tobytes()
        with self._lock:
            share = self._gathering(layer, series, self.clock.now()).sample.share_of(grid.size // grid.shape[1])
        yardstick = self.yardstick(layer)
        return _Surveyed(measured.moments, measured.operand.survey(yardstick), yardstick, pick(grid, share), share)

    def count(self, layer: Layer, series: Series, batch: Batch, seen: Seen) -> None:
        """Count a batch that has been answered."""
        with self._lock:
            now = self.clock.now()
            gathering = self._gathering(layer, series, now)
            if isinstance(seen, bytes):
                gathering.defer(seen, batch.grid.dtype, batch.samples, self.yardstick(layer), now)
                return
            cells = batch.grid.size // batch.grid.shape[1]
            gathering.traffic.add(seen.moments, seen.survey, seen.yardstick, cells, batch.samples, now)
            gathering.sample.add(seen.picked, seen.share, cells)

    def record_shards(self, layer: Layer, series: Series, profile: Profile, unmeasured: int = 0) -> None:
        """Count traffic that was served elsewhere. Its pin may name both a tag and the version that served."""
        traffic = Traffic.of_shards(profile, self.yardstick(layer))
        traffic.served_at = self.clock.now()
        if traffic.summary:  # here, so that there is little left to merge under the lock
            traffic.summary = Summary.merged([traffic.summary], TIERS[0].points, CHANCE.random())
        with self._lock:
            self._pile_up((layer.name, layer.first_version), series, traffic)
        self.steps.add_shards(layer, series, profile, unmeasured)

    def yardstick(self, layer: Layer) -> Floats:
        """Return the mean and σ by which a value is wild."""
        return (self._cache.baseline_for(layer) or layer).yardstick

    def note_commit(self, heads: list[Head], _seconds: float) -> None:
        """A bucket also keeps the statistics of its time, so a write makes one due."""
        with self._lock:
            for layer in (head.layer for head in heads if head.layer):
                self._note((layer.name, layer.first_version), layer.config.num_features)

    def flush_if_due(self, monotonic_now: float) -> None:
        """Store the buckets that are due. The more series are busy, the less often, so that the cost stays level."""
        if self._cost() <= monotonic_now - self._paid_until:
            self._paid_until = monotonic_now
            with self._lock:
                ripe = [identity for identity, due in self._due.items() if due <= monotonic_now]
            self._store(ripe, PATIENCE_SECONDS, self.clock.now())

    def flush_ended_steps(self) -> None:
        """Store all the traffic of the steps that have ended, however many series are busy."""
        now, ended = self.clock.now(), []
        self._store(list(self._refused), PATIENCE_SECONDS, now)
        with self._lock:
            if self._first_step_end <= now:
                ended = [identity for identity, served in self._served.items() if served[0].span.end <= now]
                ends = (each.span.end for served in self._served.values() for each in served)
                self._first_step_end = min((end for end in ends if end > now), default=math.inf)
        if len(ended) > _BUCKETS_A_SECOND:  # this stands in for the next flush
            self._paid_until = time.monotonic()
        try:
            self._store(ended, PATIENCE_SECONDS, now)
        except Unavailable:
            self._first_step_end = -math.inf
            raise
        self._store(self.steps.due(now), PATIENCE_SECONDS, now)
        self.flushed_until = now
        self._crowds.refresh()

    def flush_if_affordable(self, layers: Sequence[Layer], patience: float) -> None:
        """Flush ahead of time, for a report on many layers. The next flush then comes that much later."""
        due = [layer for layer in layers if (layer.name, layer.first_version) in self._due]
        cost = self._cost() * len(due) / max(len(self._due), 1)
        now = time.monotonic()
        if cost > 1:
            if now < self._paid_until:
                return
            self._paid_until = max(now, self._paid_until + cost)
        self.flush(due, patience)

    def flush(
        self, only: Collection[Layer] | None = None, patience: float = PATIENCE_SECONDS, *, open_steps: bool = False
    ) -> None:
        """Store what has gathered, and with `open_steps` also the parts of steps that are still going on.

        If the store is away, the traffic goes on gathering, in constant memory.
        """
        if only is None:
            with self._lock:
                identities = list(dict.fromkeys([*self._due, *(self.steps.layers() if open_steps else ())]))
        else:
            identities = [(layer.name, layer.first_version) for layer in only]
        self._store(identities, patience, math.inf if open_steps else self.clock.now())

    def thin(self, now: float) -> None:
        thinning.thin(self._database, self._cache, now)

    def _cost(self) -> float:
        """Return the seconds that must pass to pay for a flush."""
        return min(max(self._series, len(self._due)) / _BUCKETS_A_SECOND, _LONGEST_WAIT_SECONDS)

    def _store(self, identities: list[Identity], patience: float, steps_until: float) -> None:
        # Flushes that are as far apart as the second tier's buckets go straight there, and save a thinning.
        tier = int(len(identities) > _BUCKETS_A_SECOND * TIERS[1].width)
        for start in range(0, max(len(identities), 1), _LAYERS_A_TRANSACTION):
            # With nothing left to store, this still waits for a flush that is on its way.
            if not self._flushing.acquire(timeout=patience):
                raise Contended("store_unavailable", "the store failed: an earlier flush still waits for it")
            some = identities[start : start + _LAYERS_A_TRANSACTION]
            try:
                self._store_together(some, tier, patience, steps_until)
                self._refused = self._refused - {*some}
                if not self._refused:
                    self._blindness.clear("recorder")
            except Unavailable as error:
                if patience >= PATIENCE_SECONDS or not isinstance(error, Contended):  # a report hardly waits
                    self._refused = self._refused | {*some}
                    self._blindness.note("recorder", "storing", error)
                raise
            finally:
                self._flushing.release()

    def _store_together(self, identities: list[Identity], tier: int, patience: float, steps_until: float) -> None:
        due, traffic = self._take(identities, TIERS[tier].points)
        buckets = [bucket for identity in due for bucket in self._buckets(identity, tier, traffic[identity])]
        outgoing = self.steps.take(identities, steps_until)
        parts, first_steps = self.steps.rows_of(outgoing)
        try:
            if buckets or parts:
                with self._database.writing(patience) as session:
                    step_parts.store(session, parts, first_steps)
                    bucket_rows.insert(session, buckets)
        except InDoubt:
            raise  # counting traffic twice is worse than missing a second of it
        except Unavailable:
            self.steps.put_back(outgoing)
            with self._lock:
                for identity, stretches in traffic.items():
                    for stretch in stretches:
                        self._pile_up(identity, stretch.series, stretch)
                self._due |= due
            raise

    def _take(
        self, identities: list[Identity], points: int
    ) -> tuple[dict[Identity, float], dict[Identity, list[Traffic]]]:
        """Remove these layers' traffic, and pass it on to their steps. Returns when each was due, and its traffic."""
        with self._lock:
            due = {identity: self._due.pop(identity) for identity in identities if identity in self._due}
            piles = {identity: self._piles.pop(identity, Piles()) for identity in due}
            served = [(identity, each) for identity in due for each in self._served.pop(identity, ())]
            self._series -= sum(map(len, piles.values())) + sum(len(each.by_series) for _, each in served)
        for identity, each in served:
            busy = {series: gathering for series, gathering in each.by_series.items() if gathering.traffic.served_at}
            for series, gathering in busy.items():
                piles[identity].add(series, gathering.finished(points))
            self.steps.add_rows(each.span, busy)
        return due, {identity: own.finished(points) for identity, own in piles.items()}

    def _note(self, identity: Identity, channels: int) -> None:
        if identity not in self._due:  # a wide layer's buckets are wide too, and it needs only one row for each
            width = width_in_tier(0, channels)
            self._due[identity] = time.monotonic() + width - 1 if width > 1 else 0

    def _gathering(self, layer: Layer, series: Series, now: float) -> Gathering:
        served = self._served.get((layer.name, layer.first_version))
        present = served[-1] if served and now < served[-1].span.end else self._begin_step(layer, now)
        gathering = present.by_series.get(series) or self._begin_series(layer, series, present.by_series)
        gathering.layer = layer
        return gathering

    def _begin_step(self, layer: Layer, now: float) -> _Served:
        identity, served = (layer.name, layer.first_version), _Served(self.steps.span_of(layer.name, now))
        self._served.setdefault(identity, []).append(served)
        self._first_step_end = min(self._first_step_end, served.span.end)
        self._note(identity, layer.config.num_features)
        return served

    def _begin_series(self, layer: Layer, series: Series, by_series: dict[Series, Gathering]) -> Gathering:
        if not self._crowds.admits(layer.name, series.source, len(by_series)):
            series = Series(series.pin, series.source and OTHER_SOURCES)
        if series not in by_series:
            self._series += 1
            by_series[series] = Gathering(layer, room_for_rows(layer.config.num_features, self._series))
        return by_series[series]

    def _pile_up(self, identity: Identity, series: Series, traffic: Traffic) -> None:
        piles = self._piles.setdefault(identity, Piles())
        self._series -= len(piles)
        piles.add(series, traffic)
        self._series += len(piles)
        self._note(identity, traffic.table.shape[1])

    def _buckets(self, identity: Identity, tier: int, traffic: Sequence[Traffic]) -> Iterator[Bucket]:
        layer = self._cache.peek(identity[0])
        if layer and layer.first_version == identity[1]:
            stretches: Sequence[Traffic | None] = traffic or (None,)
            for stretch in stretches:
                second, statistics = int(stretch.served_at if stretch else layer.updated_at), layer.state.table[:2]
                yield Bucket(*identity, tier, second, second + 1, layer.version, layer.batch_shift, statistics, stretch)
