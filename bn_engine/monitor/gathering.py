"""One series' traffic between two flushes."""

import numpy as np

from bn_engine.arrays import Array, Floats
from bn_engine.backends.fused import FusedOperand
from bn_engine.monitor.buckets import TIERS
from bn_engine.monitor.traffic import Series, Traffic
from bn_engine.sampling import CHANCE, Sample
from bn_engine.summary import Summary

_MOST_ROWS_SAMPLED, _FEWEST_ROWS_SAMPLED = 2048, 16
_VALUES_FOR_ALL_SERIES = 1 << 21
_NARROW = 128  # channels; a wider series samples half as many rows
_VALUES_DEFERRED = 1 << 13
_MOST_SUMMARIES = 8


def room_for_rows(channels: int, busy_series: int) -> int:
    share = _VALUES_FOR_ALL_SERIES // (busy_series * channels)
    return min(max(share, _FEWEST_ROWS_SAMPLED), _MOST_ROWS_SAMPLED // (1 if channels <= _NARROW else 2))


class Gathering:
    __slots__ = (
        "_deferred",
        "_deferred_rows",
        "_not_sampled",
        "_room",
        "_summaries",
        "_yardstick",
        "sample",
        "traffic",
    )

    def __init__(self, channels: int, series: Series, room: int) -> None:
        self.traffic, self.sample, self._room = Traffic.empty(channels, series), Sample(channels, room), room
        self._summaries: list[Summary] = []  # of shards, and of a flush that failed
        self._not_sampled: Floats | float = 0.0  # the values that came that way
        self._deferred: list[Array] = []
        self._deferred_rows = 0
        self._yardstick: Floats | None = None

    def defer(self, rows: Array, samples: int, yardstick: Floats, now: float) -> None:
        """Keep a few rows until there are more. Measuring them one by one would take a tenth of each request."""
        if yardstick is not self._yardstick:
            self._catch_up()
            self._yardstick = yardstick
        self._deferred.append(rows)
        self._deferred_rows += len(rows)
        self.traffic.samples += samples
        self.traffic.served_at = now
        if self._deferred_rows >= self._room or self._deferred_rows * rows.shape[1] >= _VALUES_DEFERRED:
            self._catch_up()

    def absorb(self, traffic: Traffic) -> None:
        self.traffic.absorb(traffic)
        self._not_sampled = self._not_sampled + traffic.moments.count
        if traffic.summary:
            self._summaries.append(traffic.summary)
            if len(self._summaries) > _MOST_SUMMARIES:
                self._summaries = [Summary.merged(self._summaries, 2 * TIERS[0].points, CHANCE.random())]

    def finished(self, points: int) -> Traffic:
        self._catch_up()
        traffic = self.traffic
        sampled = np.maximum(traffic.moments.count - self._not_sampled, 0)
        own = self.sample.summary(sampled, traffic.samples, points, CHANCE.random())
        if parts := [*self._summaries, own] if own else self._summaries:
            traffic.summary = Summary.merged(parts, points, CHANCE.random())
        return traffic

    def _catch_up(self) -> None:
        if self._deferred and self._yardstick is not None:
            grid, yardstick, traffic = np.concatenate(self._deferred), self._yardstick, self.traffic
            operand = FusedOperand(grid)
            traffic.add(operand.moments(True), operand.survey(yardstick), yardstick, len(grid), 0, traffic.served_at)
            self.sample.offer(grid)
            self._deferred, self._deferred_rows = [], 0
