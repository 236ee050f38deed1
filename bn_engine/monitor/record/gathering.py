"""One series' traffic, while it is still in memory."""

from typing import Any

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.backends.fused import FusedOperand
from bn_engine.baseline import Profile
from bn_engine.layer import Layer
from bn_engine.monitor.record.buckets import TIERS
from bn_engine.monitor.record.traffic import MISSING, Traffic
from bn_engine.sampling import CHANCE, Sample
from bn_engine.summary import Summary, stratified

_MOST_ROWS_SAMPLED, _FEWEST_ROWS_SAMPLED = 2048, 16
_VALUES_FOR_ALL_SERIES = 1 << 21
_NARROW = 128  # channels; a wider series samples half as many rows
_VALUES_DEFERRED = 1 << 13
_MOST_SUMMARIES = 12


def room_for_rows(channels: int, busy_series: int) -> int:
    """Return the size of a series' sample. The more series are busy, the smaller each new one's is."""
    share = _VALUES_FOR_ALL_SERIES // (busy_series * channels)
    return min(max(share, _FEWEST_ROWS_SAMPLED), _MOST_ROWS_SAMPLED // (1 if channels <= _NARROW else 2))


class Gathering:
    """Rows that this process served: the sums of all, and a uniform sample."""

    __slots__ = ("_deferred", "_dtype", "_most_deferred", "_yardstick", "layer", "sample", "traffic")

    def __init__(self, layer: Layer, room: int) -> None:
        channels = layer.config.num_features
        self.layer = layer  # the version that served last
        self.traffic = Traffic.empty(channels)
        self.sample = Sample(channels, room)
        self._deferred = bytearray()
        self._dtype: np.dtype[Any] | None = None  # of the deferred rows,
        self._yardstick: Floats | None = None  # and what they were served by
        self._most_deferred = 4 * min(room * channels, _VALUES_DEFERRED)  # the bytes of so many float32 values

    def defer(self, rows: bytes, dtype: np.dtype[Any], samples: int, yardstick: Floats, now: float) -> None:
        """Keep a few rows until there are more. Measuring them one by one would take a tenth of each request."""
        if yardstick is not self._yardstick or dtype is not self._dtype:
            self._catch_up()
            self._yardstick, self._dtype = yardstick, dtype
        self._deferred += rows
        self.traffic.samples += samples
        self.traffic.served_at = now
        if len(self._deferred) >= self._most_deferred:
            self._catch_up()

    def absorb(self, later: "Gathering") -> None:
        """Take in the rows of a later gathering, after its `finished`."""
        self.traffic.absorb(later.traffic)
        self.sample.absorb(later.sample)
        self.layer = later.layer

    def finished(self, points: int) -> Traffic:
        """Return the traffic with a summary of so many points, for a bucket."""
        self._catch_up()
        traffic = Traffic(self.traffic.table.copy(), self.traffic.samples, served_at=self.traffic.served_at)
        traffic.summary = self.sample.summary(traffic.moments.count, traffic.samples, points, CHANCE.random())
        return traffic

    def profile(self, with_points: bool) -> Profile:
        """Return the traffic for a step, with all the points that a summary can have."""
        traffic = self.traffic
        summary = self.sample.summary(traffic.moments.count, traffic.samples) if with_points else None
        return Profile(traffic.rows, traffic.moments, traffic.table[MISSING], summary)

    def _catch_up(self) -> None:
        if self._deferred and self._yardstick is not None:
            yardstick, traffic = self._yardstick, self.traffic
            grid = np.frombuffer(self._deferred, self._dtype).reshape(-1, yardstick.shape[1], 1)
            operand = FusedOperand(grid)
            traffic.add(operand.moments(True), operand.survey(yardstick), yardstick, len(grid), 0, traffic.served_at)
            self.sample.offer(grid)
            self._deferred = bytearray()


class Pile:
    """Traffic that is summarized already: shards, the series that share a bucket, or a flush that failed."""

    __slots__ = ("_summaries", "_traffic")

    def __init__(self, first: Traffic) -> None:
        """It takes over `first`."""
        self._traffic = first
        self._summaries = [first.summary] if first.summary else []

    def add(self, traffic: Traffic) -> None:
        self._traffic.absorb(traffic)
        if traffic.summary:
            self._summaries.append(traffic.summary)
        if len(self._summaries) > _MOST_SUMMARIES:
            self._summaries = stratified(self._summaries, 2 * TIERS[0].points)

    def finished(self, points: int) -> Traffic:
        self._traffic.summary = Summary.merged(self._summaries, points, CHANCE.random()) if self._summaries else None
        return self._traffic
