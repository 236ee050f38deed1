"""One series' traffic between two flushes."""

from typing import Any

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.backends.fused import FusedOperand
from bn_engine.monitor.record.buckets import TIERS
from bn_engine.monitor.record.traffic import Series, Traffic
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
        "_dtype",
        "_most_deferred",
        "_not_sampled",
        "_summaries",
        "_yardstick",
        "sample",
        "traffic",
    )

    def __init__(self, channels: int, series: Series, room: int) -> None:
        self.traffic, self.sample = Traffic.empty(channels, series), Sample(channels, room)
        self._summaries: list[Summary] = []  # of shards, and of a flush that failed
        self._not_sampled: Floats | float = 0.0  # the values that came that way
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
            yardstick, traffic = self._yardstick, self.traffic
            grid = np.frombuffer(self._deferred, self._dtype).reshape(-1, yardstick.shape[1], 1)
            operand = FusedOperand(grid)
            traffic.add(operand.moments(True), operand.survey(yardstick), yardstick, len(grid), 0, traffic.served_at)
            self.sample.offer(grid)
            self._deferred = bytearray()
