"""Gathers traffic on the request path at the cost of one merge, and writes it to the store off that path."""

import threading
import time
from itertools import islice

from bn_engine.arrays import Floats
from bn_engine.catalog.cache import Cache
from bn_engine.errors import Unavailable
from bn_engine.layer import Layer, Pin
from bn_engine.moments import Moments
from bn_engine.monitor import bucket_rows
from bn_engine.monitor.buckets import TIERS, Bucket, coarsened, width_in_tier
from bn_engine.monitor.traffic import Traffic
from bn_engine.store.database import Database
from bn_engine.store.layers import Head

_LAYERS_A_TRANSACTION = 50  # writes wait for these transactions, so they stay short
_BUCKETS_A_SECOND = 300  # storing and thinning this many takes about a twentieth of a core


class Recorder:
    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache
        self._traffic: dict[tuple[str, int], Traffic] = {}  # by name and first version
        self._updated: set[tuple[str, int]] = set()
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._flushed_at = time.monotonic()

    def record(self, layer: Layer, pin: Pin, moments: Moments, tails: Floats, samples: int) -> None:
        identity = (layer.name, layer.first_version)
        with self._lock:
            traffic = self._traffic.get(identity)
            if traffic is None:
                traffic = self._traffic[identity] = Traffic.empty(layer.config.num_features)
            traffic.add(moments.table, tails, samples, pin, time.time())

    def note_commit(self, heads: list[Head], _seconds: float) -> None:
        with self._lock:
            self._updated.update((head.name, head.layer.first_version) for head in heads if head.layer)

    def flush_if_due(self, monotonic_now: float) -> None:
        """The more layers are busy, the longer their traffic gathers, so that the cost stays level."""
        busy = max(len(self._traffic), len(self._updated))
        if busy <= (monotonic_now - self._flushed_at) * _BUCKETS_A_SECOND:
            self._flushed_at = monotonic_now
            self.flush()

    def flush(self, only: Layer | None = None) -> None:
        """Store what has gathered. If the store is away, it goes on gathering, in constant memory."""
        with self._flushing:
            with self._lock:
                taken = {(only.name, only.first_version)} if only else self._updated | self._traffic.keys()
                traffic = {identity: self._traffic.pop(identity) for identity in taken & self._traffic.keys()}
                updated = taken & self._updated
                self._updated -= updated
            fresh = [
                bucket
                for identity in updated | traffic.keys()
                if (bucket := self._bucket(*identity, traffic.get(identity)))
            ]
            try:
                if fresh:
                    with self._database.writing() as session:
                        bucket_rows.insert(session, fresh)
            except Unavailable:
                with self._lock:
                    for identity in traffic.keys() & self._traffic.keys():
                        traffic[identity].absorb(self._traffic[identity])
                    self._traffic |= traffic
                    self._updated |= updated
                raise

    def thin(self, now: float) -> None:
        """Merge aged buckets into the next tier's, and drop those past the last."""
        for tier, (_, age) in enumerate(TIERS):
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

    def _bucket(self, name: str, first_version: int, traffic: Traffic | None) -> Bucket | None:
        layer = self._cache.peek(name)
        if layer is None or layer.first_version != first_version:
            return None
        second = int(traffic.served_at if traffic else layer.updated_at)
        statistics = layer.state.table[:2]
        return Bucket(name, first_version, 0, second, second + 1, layer.version, layer.batch_shift, statistics, traffic)


def _cutoff(tier: int, channels: int, moment: float) -> int:
    """`moment`, rounded down so that a bucket of the next tier is made once, whole."""
    width = width_in_tier(min(tier + 1, len(TIERS) - 1), channels)
    return int(moment) // width * width


def _promoted(aged: list[Bucket], tier: int) -> list[Bucket]:
    """A deleted layer's last flush can land beside its successor's buckets; only the successor's go on."""
    if not aged:
        return []
    newest = max(aged, key=lambda bucket: bucket.first_version)
    own = [bucket for bucket in aged if bucket.first_version == newest.first_version]
    return coarsened(own, tier, width_in_tier(tier, newest.statistics.shape[1]))
