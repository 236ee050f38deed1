"""Gathers traffic on the request path, and summarizes and stores it off that path."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from bn_engine.arrays import Floats
from bn_engine.backends import fused
from bn_engine.baseline import Profile
from bn_engine.catalog.cache import Cache
from bn_engine.errors import Unavailable
from bn_engine.layer import Layer
from bn_engine.monitor import bucket_rows
from bn_engine.monitor.buckets import TIERS, Bucket, coarsened, span_in_tier
from bn_engine.monitor.gathering import Gathering, room_for_rows
from bn_engine.monitor.series import SeriesLimit
from bn_engine.monitor.traffic import Series, Traffic
from bn_engine.normalizer import Measured
from bn_engine.sampling import CHANCE, pick
from bn_engine.store.database import Database
from bn_engine.store.layers import Head
from bn_engine.summary import Summary

_SMALL_BATCH = 1024  # values
_LAYERS_A_TRANSACTION = 50  # writes wait for these transactions, so they stay short
_BUCKETS_A_SECOND = 300  # storing and thinning this many takes about a tenth of a core

_Identity = tuple[str, int]  # a layer's name and first version


class Recorder:
    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache
        self._gathering: dict[_Identity, tuple[SeriesLimit, dict[Series, Gathering]]] = {}
        self._series = 0
        self._updated: set[_Identity] = set()
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._flushed_at = time.monotonic()

    def serve(self, layer: Layer, series: Series, measured: Measured, answer: Callable[[], None]) -> None:
        """Look at a batch before `answer` overwrites it, and count it unless that fails."""
        grid, samples, yardstick = measured.batch.grid, measured.batch.samples, self.yardstick(layer)
        identity, (before, channels, after) = (layer.name, layer.first_version), grid.shape
        if grid.size <= _SMALL_BATCH and after == 1 and grid.dtype in fused.DTYPES:
            rows = grid.copy()
            answer()
            with self._lock:
                self._find(identity, series, channels).defer(rows, samples, yardstick)
            return
        with self._lock:
            share = self._find(identity, series, channels).sample.share_of(cells := before * after)
        survey, picked = measured.operand.survey(yardstick), pick(grid, share)
        answer()
        with self._lock:
            gathering = self._find(identity, series, channels)
            gathering.traffic.add(measured.moments, survey, yardstick, cells, samples, time.time())
            gathering.sample.add(picked, share, cells)

    def record_shards(self, layer: Layer, series: Series, profile: Profile) -> None:
        traffic = Traffic.of_shards(profile, self.yardstick(layer))
        traffic.served_at = time.time()
        if traffic.summary:  # here, so that there is little left to merge under the lock
            traffic.summary = Summary.merged([traffic.summary], TIERS[0].points, CHANCE.random())
        with self._lock:
            self._find((layer.name, layer.first_version), series, layer.config.num_features).absorb(traffic)

    def yardstick(self, layer: Layer) -> Floats:
        return (self._cache.baseline_for(layer) or layer).yardstick

    def note_commit(self, heads: list[Head], _seconds: float) -> None:
        with self._lock:
            self._updated.update((head.name, head.layer.first_version) for head in heads if head.layer)

    def flush_if_due(self, monotonic_now: float) -> None:
        """The more series are busy, the longer their traffic gathers, so that the cost stays level."""
        busy = max(self._series, len(self._updated))
        if busy <= (monotonic_now - self._flushed_at) * _BUCKETS_A_SECOND:
            self._flushed_at = monotonic_now
            self.flush()

    def flush(self, only: Layer | None = None) -> None:
        """Store what has gathered. If the store is away, it goes on gathering, in constant memory."""
        with self._flushing:
            with self._lock:
                taken = {(only.name, only.first_version)} if only else self._updated | self._gathering.keys()
                gathered = {each: self._gathering.pop(each)[1] for each in taken & self._gathering.keys()}
                self._series -= sum(map(len, gathered.values()))
                updated = taken & self._updated
                self._updated -= updated
            traffic = {
                identity: [each.finished() for each in series.values() if each.traffic.served_at]
                for identity, series in gathered.items()
            }
            del gathered  # the samples, before the wait for the store
            fresh = [
                bucket for each in updated | traffic.keys() for bucket in self._buckets(each, traffic.get(each, []))
            ]
            try:
                if fresh:
                    with self._database.writing() as session:
                        bucket_rows.insert(session, fresh)
            except Unavailable:
                with self._lock:
                    for identity, stretches in traffic.items():
                        for stretch in stretches:
                            self._find(identity, stretch.series, stretch.table.shape[1]).absorb(stretch)
                    self._updated |= updated
                raise

    def thin(self, now: float) -> None:
        """Merge aged buckets into the next tier's, and drop those past the last."""
        for tier, (_, age, _, _) in enumerate(TIERS):
            with self._database.reading() as session:
                names = iter(bucket_rows.names_older_than(session, tier, _cutoff(tier, 1, now - age)))
            while some := list(islice(names, _LAYERS_A_TRANSACTION)):
                with self._database.writing() as session:
                    for name in some:
                        layer = self._cache.peek(name)
                        channels = layer.config.num_features if layer else 1
                        aged = bucket_rows.take(session, name, tier, _cutoff(tier, channels, now - age))
                        if tier + 1 < len(TIERS):
                            bucket_rows.insert(session, _promoted(aged, tier + 1))

    def _find(self, identity: _Identity, series: Series, channels: int) -> Gathering:
        if (entry := self._gathering.get(identity)) is None:
            entry = self._gathering[identity] = SeriesLimit(), {}
        limit, by_series = entry
        if found := by_series.get(series) or by_series.get(series := limit.admit(series)):
            return found
        self._series += 1
        return by_series.setdefault(series, Gathering(channels, series, room_for_rows(channels, self._series)))

    def _buckets(self, identity: _Identity, traffic: Sequence[Traffic]) -> Iterator[Bucket]:
        layer = self._cache.peek(identity[0])
        if layer and layer.first_version == identity[1]:
            stretches: Sequence[Traffic | None] = traffic or (None,)
            for stretch in stretches:
                second, statistics = int(stretch.served_at if stretch else layer.updated_at), layer.state.table[:2]
                yield Bucket(*identity, 0, second, second + 1, layer.version, layer.batch_shift, statistics, stretch)


def _cutoff(tier: int, channels: int, moment: float) -> int:
    """`moment`, rounded down so that a span of the next tier is made once, whole."""
    width = span_in_tier(min(tier + 1, len(TIERS) - 1), channels)
    return int(moment) // width * width


def _promoted(aged: list[Bucket], tier: int) -> list[Bucket]:
    """A deleted layer's last flush can land beside its successor's buckets; only the successor's go on."""
    if not aged:
        return []
    newest = max(aged, key=lambda bucket: bucket.first_version)
    own = [bucket for bucket in aged if bucket.first_version == newest.first_version]
    return coarsened(own, tier)
