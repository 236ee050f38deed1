"""Gathers traffic on the request path. Off that path, it hands it to two sinks: buckets for drift, and steps."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from bn_core.arrays import Array, Floats
from bn_core.errors import Unavailable
from bn_core.profile.categories import Carried
from bn_core.profile.moments import Moments
from bn_core.profile.profile import Merger, Profile
from bn_engine.backends.normalizer import MeasuredBatch
from bn_engine.backends.sampling import CHANCE, pick
from bn_engine.catalog.cache import Cache
from bn_engine.clock import Clock
from bn_engine.errors import Contended, InDoubt
from bn_engine.layers.batch import Batch
from bn_engine.layers.layer import Layer, Pin
from bn_engine.monitor.blindness import Blindness
from bn_engine.monitor.parts import BatchMeans
from bn_engine.monitor.record import bucket_rows, thinning
from bn_engine.monitor.record.buckets import TIERS, Bucket, width_in_tier
from bn_engine.monitor.record.gathering import Gathering, room_for_rows
from bn_engine.monitor.record.series import OTHER_SOURCES, PLAIN, Series, within_limits
from bn_engine.monitor.record.source_limit import SourceLimit
from bn_engine.monitor.record.step_sink import Identity, Span, StepSink, store_arrivals
from bn_engine.monitor.record.tails import with_tails
from bn_engine.store.database import PATIENCE_SECONDS, Database
from bn_engine.store.layers import Head

_LAYERS_A_TRANSACTION = 100  # writes wait for these transactions, so they stay short
_LONGEST_WAIT_SECONDS = 120  # well within the default window
_BUCKETS_A_SECOND = 80  # storing and thinning this many takes under a twentieth of a core


@dataclass(slots=True)
class _Gathered:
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
        self.layers_stored = 0  # it grows while a long flush gets on
        self._database = database
        self._cache = cache
        self._sources = SourceLimit(database, cache)
        self.steps = StepSink(cache, clock, self._sources)
        self._gathered: dict[Identity, list[_Gathered]] = {}  # the present step's last
        self._unsent: dict[Identity, list[Bucket]] = {}  # that the store did not take
        self._series = 0
        self._due: dict[Identity, float] = {}  # the layers with something to store, and from when that is worth it
        self._first_step_end = math.inf  # among those in `_gathered`
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._paid_until = time.monotonic()

    @property
    def interval(self) -> float:
        """The seconds between two flushes, for the series that are busy now."""
        return min(max(self._series, len(self._due)) / _BUCKETS_A_SECOND, _LONGEST_WAIT_SECONDS)

    def look_at(self, layer: Layer, series: Series, measured: MeasuredBatch) -> Seen:
        """Take what `count` will need of a batch, before its output overwrites it. Nothing counts yet."""
        grid = measured.batch.grid
        if measured.batch.is_few_rows:
            return grid.tobytes()
        with self._lock:
            share = self._gathering(layer, series, self.clock.now()).sample.share_of(grid.size // grid.shape[1])
        yardstick = self.yardstick(layer)
        return _Surveyed(measured.moments, measured.operand.survey(yardstick), yardstick, pick(grid, share), share)

    def count(self, layer: Layer, series: Series, batch: Batch, seen: Seen, categories: Carried | None = None) -> None:
        """Count a batch that has been answered."""
        with self._lock:
            now = self.clock.now()
            gathering = self._gathering(layer, series, now)
            gathering.served_at = now
            if categories:
                gathering.add_categories(categories, self._cache.heads[layer.name].alarm.watchlist)
            if isinstance(seen, bytes):
                gathering.defer(seen, batch.grid.dtype, batch.samples, self.yardstick(layer))
                return
            cells = batch.grid.size // batch.grid.shape[1]
            gathering.totals.add(seen.moments, seen.survey, seen.yardstick, cells, batch.samples)
            gathering.sample.add(seen.picked, seen.share, cells)

    def record_shards(self, layer: Layer, series: Series, profile: Profile) -> None:
        """Count traffic that was served elsewhere. Its pin may name both a tag and the version that served."""
        profile = with_tails(profile.without(BatchMeans), self.yardstick(layer))
        with self._lock:
            gathering = self._gathering(layer, series, now := self.clock.now())
            gathering.served_at = now
            gathering.add_profile(profile)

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
        interval = self.interval
        if is_paid := interval <= monotonic_now - self._paid_until:
            self._paid_until = monotonic_now
        # Reports can put a flush off again and again, although they store only their own layers.
        latest = monotonic_now if is_paid else monotonic_now - min(2 * interval, _LONGEST_WAIT_SECONDS)
        with self._lock:
            ripe = [identity for identity, due in self._due.items() if due <= latest]
        if not is_paid:
            self._paid_until = min(self._paid_until + self._cost(len(ripe)), monotonic_now + interval)
        if is_paid or ripe:
            self._store(ripe, PATIENCE_SECONDS, self.clock.now())

    def flush_ended_steps(self) -> None:
        """Store all the traffic of the steps that have ended, however many series are busy."""
        now, ended = self.clock.now(), []
        self._store(list(self._refused), PATIENCE_SECONDS, now)
        with self._lock:
            if self._first_step_end <= now:
                ended = [identity for identity, served in self._gathered.items() if served[0].span.end <= now]
                ends = (each.span.end for served in self._gathered.values() for each in served)
                self._first_step_end = min((end for end in ends if end > now), default=math.inf)
        if len(ended) > _BUCKETS_A_SECOND:  # this stands in for the next flush
            self._paid_until = time.monotonic()
        try:
            self._store(ended, PATIENCE_SECONDS, now, ended_only=True)
        except Unavailable:
            self._first_step_end = -math.inf
            raise
        self._store(self.steps.due(now), PATIENCE_SECONDS, now)
        self.flushed_until = now
        self._sources.refresh()

    def flush_if_affordable(self, layers: Sequence[Layer], patience: float) -> None:
        """Flush ahead of time, for a report on many layers. The next flush then comes that much later."""
        due = [layer for layer in layers if (layer.name, layer.first_version) in self._due]
        cost, now = self._cost(len(due)), time.monotonic()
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

    def _cost(self, layers: int) -> float:
        """Return the seconds that must pass to pay for storing so many of the layers that are due."""
        return self.interval * layers / max(len(self._due), 1)

    def _store(self, identities: list[Identity], patience: float, steps_until: float, ended_only: bool = False) -> None:
        """With `ended_only`, the rows of the present step stay, which saves merging them into the same bucket."""
        # Flushes that are as far apart as the second tier's buckets go straight there, and save a thinning.
        tier = int(len(identities) > _BUCKETS_A_SECOND * TIERS[1].width)
        for start in range(0, max(len(identities), 1), _LAYERS_A_TRANSACTION):
            # With nothing left to store, this still waits for a flush that is on its way.
            if not self._flushing.acquire(timeout=patience):
                raise Contended("store_unavailable", "the store failed: an earlier flush still waits for it")
            some = identities[start : start + _LAYERS_A_TRANSACTION]
            try:
                self._store_together(some, tier, patience, steps_until, ended_only)
                self.layers_stored += len(some)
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

    def _store_together(
        self, identities: list[Identity], tier: int, patience: float, steps_until: float, ended_only: bool
    ) -> None:
        due, buckets = self._take(identities, tier, steps_until if ended_only else math.inf)
        outgoing = self.steps.take(identities, steps_until)
        arrivals, first_steps = self.steps.rows_of(outgoing)
        try:
            if buckets or arrivals:
                with self._database.writing(patience) as session:
                    store_arrivals(session, arrivals, first_steps)
                    bucket_rows.insert(session, chain.from_iterable(buckets.values()))
        except InDoubt:
            raise  # counting traffic twice is worse than missing a second of it
        except Unavailable:
            self.steps.put_back(outgoing)
            self._unsent |= {identity: _by_series(own) for identity, own in buckets.items()}
            with self._lock:
                self._due |= due
            raise

    def _take(
        self, identities: list[Identity], tier: int, until: float
    ) -> tuple[dict[Identity, float], dict[Identity, list[Bucket]]]:
        """Pass on the traffic of the steps that end by `until`. Return when each layer was due, and its buckets."""
        with self._lock:
            due = {identity: self._due.pop(identity) for identity in identities if identity in self._due}
            gathered = {identity: self._gathered.pop(identity, []) for identity in due}
            for identity, own in gathered.items():
                if own and own[-1].span.end > until:
                    self._gathered[identity], self._due[identity] = [own.pop()], time.monotonic()
            self._series -= sum(len(each.by_series) for own in gathered.values() for each in own)
        buckets = {}
        for identity, own in gathered.items():
            busy = [(each.span, series, x) for each in own for series, x in each.by_series.items() if x.served_at]
            layer, unsent = self._cache.peek(identity[0]), self._unsent.pop(identity, [])
            if layer and layer.first_version == identity[1]:
                fresh = [_bucket(layer, tier, series, gathering) for _, series, gathering in busy]
                buckets[identity] = _by_series([*unsent, *fresh] or [_bucket(layer, tier)])
            self.steps.add(busy)
        return due, buckets

    def _note(self, identity: Identity, channels: int) -> None:
        if identity not in self._due:  # a wide layer's buckets are wide too, and it needs only one row for each
            width = width_in_tier(0, channels)
            self._due[identity] = time.monotonic() + width - 1

    def _gathering(self, layer: Layer, series: Series, now: float) -> Gathering:
        served = self._gathered.get((layer.name, layer.first_version))
        present = served[-1] if served and now < served[-1].span.end else self._begin_step(layer, now)
        gathering = present.by_series.get(series) or self._begin_series(layer, series, present.by_series)
        if gathering.layer.lineage != layer.lineage:  # rows of two lineages are judged apart
            gathering = self._begin_series(layer, series, self._begin_step(layer, now).by_series)
        gathering.layer = layer
        return gathering

    def _begin_step(self, layer: Layer, now: float) -> _Gathered:
        identity, served = (layer.name, layer.first_version), _Gathered(self.steps.span_of(layer.name, now))
        self._gathered.setdefault(identity, []).append(served)
        self._first_step_end = min(self._first_step_end, served.span.end)
        self._note(identity, layer.config.num_features)
        return served

    def _begin_series(self, layer: Layer, series: Series, by_series: dict[Series, Gathering]) -> Gathering:
        if not self._sources.admits(layer.name, series.source, len(by_series)):
            series = Series(series.pin, series.source and OTHER_SOURCES)
        if series not in by_series:
            self._series += 1
            by_series[series] = Gathering(layer, room_for_rows(layer.config.num_features, self._series))
        return by_series[series]


def _bucket(layer: Layer, tier: int, series: Series = PLAIN, gathering: Gathering | None = None) -> Bucket:
    """Return a gathering as a bucket. Without one, the bucket holds only the layer's statistics."""
    if series.pin.snapshot is not None and series.pin.version is not None:  # drift holds it against the version
        series = Series(Pin(version=series.pin.version), series.source)
    traffic = gathering.profile(TIERS[tier].points, CHANCE.random()) if gathering else None
    served_at = gathering.served_at if gathering else layer.updated_at
    facts = layer.name, layer.first_version, tier, int(served_at), int(served_at) + 1, layer.version, layer.batch_shift
    return Bucket(
        *facts, layer.state.table[:2], traffic, series, served_at, gathering.layer.version if gathering else None
    )


def _by_series(buckets: list[Bucket]) -> list[Bucket]:
    """Return one bucket for each series that is told apart, dated by its latest traffic."""
    if len(buckets) == 1:
        return buckets
    names, by_series = within_limits(x for x in buckets if x.traffic), defaultdict[Series, list[Bucket]](list)
    for bucket in buckets:
        if bucket.traffic:
            by_series[names[bucket.series]].append(bucket)
    merged = []
    for series, own in by_series.items():
        latest, merger = max(own, key=lambda bucket: bucket.served_at), Merger()
        for traffic in filter(None, (bucket.traffic for bucket in own)):
            merger.add(traffic)
        merged.append(
            replace(latest, series=series, traffic=merger.profile(TIERS[latest.tier].points, CHANCE.random()))
        )
    return merged or buckets[-1:]
