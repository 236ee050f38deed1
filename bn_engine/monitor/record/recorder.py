"""Gathers traffic on the request path, and summarizes and stores it off that path."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from bn_engine.arrays import Floats
from bn_engine.baseline import Profile
from bn_engine.catalog.cache import Cache
from bn_engine.clock import Clock
from bn_engine.errors import Contended, Unavailable
from bn_engine.layer import Layer
from bn_engine.monitor.record import bucket_rows
from bn_engine.monitor.record.buckets import TIERS, Bucket, coarsened, span_in_tier, width_in_tier
from bn_engine.monitor.record.gathering import Gathering, room_for_rows
from bn_engine.monitor.record.series import SeriesLimit
from bn_engine.monitor.record.traffic import Series, Traffic
from bn_engine.normalizer import Measured
from bn_engine.sampling import CHANCE, pick
from bn_engine.store.database import PATIENCE_SECONDS, Database, Session
from bn_engine.store.layers import Head
from bn_engine.summary import Summary

_SMALL_BATCH = 1024  # values
_LAYERS_A_TRANSACTION = 100  # writes wait for these transactions, so they stay short
_LONGEST_WAIT_SECONDS = 60  # well within the default window
_BUCKETS_A_SECOND = 160  # storing and thinning this many takes under a tenth of a core

_Identity = tuple[str, int]  # a layer's name and first version


class Recorder:
    def __init__(self, database: Database, cache: Cache, clock: Clock) -> None:
        self.clock = clock
        self._database = database
        self._cache = cache
        self._gathering: dict[_Identity, tuple[SeriesLimit, dict[Series, Gathering]]] = {}
        self._series = 0
        self._due: dict[_Identity, float] = {}  # the layers with something to store, and from when that is worth it
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._paid_until = time.monotonic()

    def serve(self, layer: Layer, series: Series, measured: Measured, answer: Callable[[], None]) -> None:
        """Look at a batch before `answer` overwrites it, and count it unless that fails."""
        grid, samples, yardstick = measured.batch.grid, measured.batch.samples, self.yardstick(layer)
        identity, (before, channels, after) = (layer.name, layer.first_version), grid.shape
        if grid.size <= _SMALL_BATCH and after == 1:
            rows = grid.tobytes()
            answer()
            with self._lock:
                self._find(identity, series, channels).defer(rows, grid.dtype, samples, yardstick, self.clock.now())
            return
        with self._lock:
            share = self._find(identity, series, channels).sample.share_of(cells := before * after)
        survey, picked = measured.operand.survey(yardstick), pick(grid, share)
        answer()
        with self._lock:
            gathering = self._find(identity, series, channels)
            gathering.traffic.add(measured.moments, survey, yardstick, cells, samples, self.clock.now())
            gathering.sample.add(picked, share, cells)

    def record_shards(self, layer: Layer, series: Series, profile: Profile) -> None:
        traffic = Traffic.of_shards(profile, self.yardstick(layer))
        traffic.served_at = self.clock.now()
        if traffic.summary:  # here, so that there is little left to merge under the lock
            traffic.summary = Summary.merged([traffic.summary], TIERS[0].points, CHANCE.random())
        with self._lock:
            self._find((layer.name, layer.first_version), series, layer.config.num_features).absorb(traffic)

    def yardstick(self, layer: Layer) -> Floats:
        return (self._cache.baseline_for(layer) or layer).yardstick

    def note_commit(self, heads: list[Head], _seconds: float) -> None:
        with self._lock:
            for layer in (head.layer for head in heads if head.layer):
                self._note((layer.name, layer.first_version), layer.config.num_features)

    def flush_if_due(self, monotonic_now: float) -> None:
        """The more series are busy, the longer their traffic gathers, so that the cost stays level."""
        if self._cost() <= monotonic_now - self._paid_until:
            self._paid_until = monotonic_now
            with self._lock:
                ripe = [identity for identity, due in self._due.items() if due <= monotonic_now]
            self._store(ripe, PATIENCE_SECONDS)

    def flush_if_affordable(self, patience: float) -> None:
        """Ahead of time, for a report on all layers. The next flush then comes that much later."""
        cost, now = self._cost(), time.monotonic()
        if cost > 1:
            if now < self._paid_until:
                return
            self._paid_until = max(now, self._paid_until + cost)
        self.flush(patience=patience)

    def flush(self, only: Collection[Layer] | None = None, patience: float = PATIENCE_SECONDS) -> None:
        """Store what has gathered. If the store is away, it goes on gathering, in constant memory."""
        with self._lock:
            identities = [*self._due] if only is None else [(layer.name, layer.first_version) for layer in only]
        self._store(identities, patience)

    def thin(self, now: float) -> None:
        """Merge aged buckets into the next tier's, and drop those past the last."""
        for tier, (_, age, _, _) in enumerate(TIERS):
            with self._database.reading() as session:
                names = bucket_rows.names_older_than(session, tier, _cutoff(tier, 1, now - age))
            while names:
                with self._database.writing() as session:
                    load = 0.0
                    while names and load < 1:
                        load += 1 / _LAYERS_A_TRANSACTION + (share := self._thin(session, names[-1], tier, now - age))
                        if share < 1:
                            names.pop()

    def _thin(self, session: Session, name: str, tier: int, moment: float) -> float:
        """Returns how much it took of the most that fits in memory."""
        channels = layer.config.num_features if (layer := self._cache.peek(name)) else 1
        most = bucket_rows.rows_at_once(channels)
        aged = bucket_rows.take(session, name, tier, _cutoff(tier, channels, moment), most)
        if tier + 1 < len(TIERS):
            bucket_rows.insert(session, _promoted(aged, tier + 1))
        return len(aged) / most

    def _cost(self) -> float:
        """The seconds that must pass to pay for a flush."""
        return min(max(self._series, len(self._due)) / _BUCKETS_A_SECOND, _LONGEST_WAIT_SECONDS)

    def _store(self, identities: list[_Identity], patience: float) -> None:
        # Flushes that are as far apart as the second tier's buckets go straight there, and save a thinning.
        tier = int(len(identities) > _BUCKETS_A_SECOND * TIERS[1].width)
        for start in range(0, max(len(identities), 1), _LAYERS_A_TRANSACTION):
            # With nothing left to store, this still waits for a flush that is on its way.
            if not self._flushing.acquire(timeout=patience):
                raise Contended("store_unavailable", "the store failed: an earlier flush still waits for it")
            try:
                self._store_together(identities[start : start + _LAYERS_A_TRANSACTION], tier, patience)
            finally:
                self._flushing.release()

    def _store_together(self, identities: list[_Identity], tier: int, patience: float) -> None:
        with self._lock:
            due = {each: self._due.pop(each) for each in identities if each in self._due}
            gathered = {each: self._gathering.pop(each)[1] for each in due if each in self._gathering}
            self._series -= sum(map(len, gathered.values()))
        traffic = {
            identity: [each.finished(TIERS[tier].points) for each in series.values() if each.traffic.served_at]
            for identity, series in gathered.items()
        }
        del gathered  # the samples, before the wait for the store
        committing = False
        try:
            if fresh := [bucket for each in due for bucket in self._buckets(each, tier, traffic.get(each, []))]:
                with self._database.writing(patience) as session:
                    bucket_rows.insert(session, fresh)
                    committing = True
        except Unavailable as error:
            if committing and error.code == "store_unavailable" and not isinstance(error, Contended):
                raise  # it may have landed, and counting traffic twice is worse than missing a second of it
            with self._lock:
                for identity, stretches in traffic.items():
                    for stretch in stretches:
                        self._find(identity, stretch.series, stretch.table.shape[1]).absorb(stretch)
                self._due |= due
            raise

    def _note(self, identity: _Identity, channels: int) -> None:
        if identity not in self._due:  # a wide layer's buckets are wide too, and it needs only one row for each
            self._due[identity] = (time.monotonic() + width - 1) if (width := width_in_tier(0, channels)) > 1 else 0

    def _find(self, identity: _Identity, series: Series, channels: int) -> Gathering:
        if (entry := self._gathering.get(identity)) is None:
            entry = self._gathering[identity] = SeriesLimit(), {}
            self._note(identity, channels)
        limit, by_series = entry
        if found := by_series.get(series) or by_series.get(series := limit.admit(series)):
            return found
        self._series += 1
        return by_series.setdefault(series, Gathering(channels, series, room_for_rows(channels, self._series)))

    def _buckets(self, identity: _Identity, tier: int, traffic: Sequence[Traffic]) -> Iterator[Bucket]:
        layer = self._cache.peek(identity[0])
        if layer and layer.first_version == identity[1]:
            stretches: Sequence[Traffic | None] = traffic or (None,)
            for stretch in stretches:
                second, statistics = int(stretch.served_at if stretch else layer.updated_at), layer.state.table[:2]
                yield Bucket(*identity, tier, second, second + 1, layer.version, layer.batch_shift, statistics, stretch)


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
