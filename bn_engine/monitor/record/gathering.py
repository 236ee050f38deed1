"""One sender's traffic, while it is still in memory."""

from typing import Any

import numpy as np

from bn_core.arrays import Array, Floats
from bn_core.profile.categories import NO_CATEGORIES, Carried, Categories, Tally, Watchlist
from bn_core.profile.profile import Merger, Profile
from bn_core.profile.quantiles import MOST_CHANNELS, MOST_POINTS, Quantiles
from bn_engine.backends.sampling import pick
from bn_engine.layers.layer import Layer
from bn_engine.monitor.record.tails import Totals

_MOST_ROWS_SAMPLED, _FEWEST_ROWS_SAMPLED = 2048, 16
_VALUES_FOR_ALL_SERIES = 1 << 21
_NARROW = 128  # channels; a wider series samples half as many rows
_VALUES_DEFERRED = 1 << 13
_SLACK = 1.25  # times its room, at which a sample is thinned. More costs memory in every series, and less costs time
_LOTS = np.random.default_rng(0)


def room_for_rows(channels: int, busy_series: int) -> int:
    """Return the size of a series' sample. The more series are busy, the smaller each new one's is."""
    share = _VALUES_FOR_ALL_SERIES // (busy_series * channels)
    room = min(max(share, _FEWEST_ROWS_SAMPLED), _MOST_ROWS_SAMPLED // (1 if channels <= _NARROW else 2))
    return room if channels <= MOST_CHANNELS else 0


class Gathering:
    """Takes the batches that this process serves, and the profiles of those that were served elsewhere."""

    __slots__ = (
        "_categories",
        "_deferred",
        "_dtype",
        "_most_deferred",
        "_shards",
        "_watchlist",
        "_yardstick",
        "layer",
        "sample",
        "served_at",
        "totals",
    )

    def __init__(self, layer: Layer, room: int) -> None:
        channels = layer.config.num_features
        self.layer = layer  # the version that served
        self.served_at = 0.0
        self.totals = Totals(channels)
        self.sample = Sample(room)
        self._shards: Merger | None = None
        self._categories: Tally | None = None
        self._watchlist: Watchlist = NO_CATEGORIES
        self._deferred = bytearray()
        self._dtype: np.dtype[Any] | None = None  # of the deferred rows,
        self._yardstick: Floats | None = None  # and what they were served by
        self._most_deferred = 4 * min(max(room, _FEWEST_ROWS_SAMPLED) * channels, _VALUES_DEFERRED)  # float32's bytes

    def defer(self, rows: bytes, dtype: np.dtype[Any], samples: int, yardstick: Floats) -> None:
        """Keep a few rows until there are more. Measuring them one by one would take a tenth of each request."""
        if yardstick is not self._yardstick or dtype is not self._dtype:
            self._catch_up()
            self._yardstick, self._dtype = yardstick, dtype
        self._deferred += rows
        self.totals.rows += samples
        if len(self._deferred) >= self._most_deferred:
            self._catch_up()

    def add_categories(self, carried: Carried, watchlist: Watchlist) -> None:
        self._categories, self._watchlist = self._categories or Tally(), watchlist
        self._categories.add(carried)

    def add_profile(self, profile: Profile) -> None:
        self._shards = self._shards or Merger()
        self._shards.add(profile)

    def absorb(self, other: "Gathering") -> None:
        other._catch_up()
        self.totals.absorb(other.totals)
        self.sample.absorb(other.sample)
        if other._categories:
            self.add_categories(other._categories, other._watchlist)
        if other._shards:
            self._shards = self._shards or Merger()
            self._shards.absorb(other._shards)

    def profile(self, points: int = MOST_POINTS, start: float = 0.5) -> Profile:
        """Return the profile of all the traffic. With fewer `points` it gets only quantiles from its sample."""
        self._catch_up()
        profiles = [self._shards.profile(points, start)] if self._shards else []
        if self.totals.rows or not profiles:
            own, sample = self.totals.profile(), self.sample.rows()
            if points == MOST_POINTS:
                own = own.with_sample(sample)
            elif points and len(sample):
                own = own.having(Quantiles.of(sample.T, own.moments.count, own.rows, points, start))
            profiles.append(own.having(Categories.of(self._categories, self._watchlist)) if self._categories else own)
        return Profile.merged(profiles)

    def _catch_up(self) -> None:
        if self._deferred and self._yardstick is not None:
            grid = np.frombuffer(self._deferred, self._dtype).reshape(-1, self._yardstick.shape[1], 1)
            self.totals.add_values(grid, self._yardstick)
            self.sample.add(pick(grid, share := self.sample.share_of(len(grid))), share, len(grid))
            self._deferred = bytearray()


class Sample:
    """A uniform sample of about `room` rows. It keeps every row until it is full, and then an ever smaller share.

    It lies in one array. Many small ones, among the requests' buffers, would keep those from being used again.
    """

    __slots__ = ("_rows", "_seen", "_shares", "_size", "room")

    def __init__(self, room: int) -> None:
        self.room = room
        self._rows: Array = np.empty((0, 0), np.float32)
        self._shares = np.empty(0)  # the chance with which each row was picked
        self._seen = self._size = 0

    def share_of(self, rows: int) -> float:
        """Return the share to pick of so many more rows."""
        return min(self.room / (self._seen + rows), 1.0)

    def add(self, picked: Array | None, share: float, rows: int) -> None:
        """Count so many rows, of which `picked` [n, C] are this share."""
        self._seen += rows
        if picked is None:
            return
        most = int(_SLACK * self.room)
        if self._size + len(picked) > most:
            self._thin(share)
        start, end = self._size, self._size + len(picked)
        if end > len(self._rows) or picked.itemsize > self._rows.itemsize:
            capacity = max(end, min(4 * start, most))
            grown = np.empty((capacity, picked.shape[1]), np.promote_types(self._rows.dtype, f"f{picked.itemsize}"))
            if start:
                grown[:start] = self._rows[:start]
            self._rows, self._shares = grown, np.resize(self._shares, capacity)
        self._rows[start:end], self._shares[start:end], self._size = picked, share, end

    def absorb(self, other: "Sample") -> None:
        """Take in another sample, as if its rows had passed by here."""
        shares = other._shares[: other._size]
        share = min(self.share_of(other._seen), shares.min(initial=1)) if other._seen else 1
        kept = np.flatnonzero(_LOTS.random(other._size) * shares < share)
        self.add(other._rows[kept] if len(kept) else None, share, other._seen)

    def rows(self) -> Array:
        if self._size < self._seen:
            self._thin(self._shares[: self._size].min(initial=1))
        return self._rows[: self._size]

    def _thin(self, share: float) -> None:
        """Give every row the same chance, since earlier ones were picked more readily."""
        shares = self._shares[: self._size]
        if shares.max(initial=0) > share:
            kept = np.flatnonzero(_LOTS.random(self._size) * shares < share)
            self._size = len(kept)
            self._rows[: self._size], self._shares[: self._size] = self._rows[kept], np.minimum(shares[kept], share)
