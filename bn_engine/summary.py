"""A distribution for each channel, as a few equally weighted points. Like moments, summaries merge."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from bn_engine.arrays import Array, Floats
from bn_engine.jit import per_channel, per_value

MOST_POINTS = 256
MOST_CHANNELS = 1024  # wider layers are judged by their moments alone

ROUNDING = 0.6  # k points blur the ranks as much as a sample of (k / this)² rows would
_PARTS_AT_ONCE = 32
_POINTS_BY_SHARE = 1 / 3  # the power. Under a half, the errors of all the light strata add up to a bounded sum
_FEWEST_POINTS = 8
_LARGEST_STORED = 3e38


class Summary(NamedTuple):
    """Of k points, the i-th stands at the rank (i + start)/k. With a random start, thinning adds no bias."""

    points: Floats  # [C, k], ascending; 0 for a channel without values
    weight: Floats  # the values that each channel's points stand for
    noise: Floats  # 1 ÷ the independent rows behind them

    @classmethod
    def of(cls, values: Array, weight: Floats, rows: float, most: int = MOST_POINTS, start: float = 0.5) -> "Summary":
        """From a sample [C, n], with NaN for missing values, that came from so many independent rows."""
        ordered = np.array(values, np.float64, order="C")
        ordered.sort(axis=1)
        return cls(*_spaced(ordered, min(most, ordered.shape[1]), np.array(weight, float), float(rows), start))

    @classmethod
    def merged(cls, parts: Sequence["Summary"], most: int = MOST_POINTS, start: float = 0.5) -> "Summary":
        if len(parts) == 1 and parts[0].points.shape[1] <= most:
            return parts[0]
        if len(parts) > _PARTS_AT_ONCE:  # in rounds, to bound the memory
            groups = (parts[first : first + _PARTS_AT_ONCE] for first in range(0, len(parts), _PARTS_AT_ONCE))
            return cls.merged([cls.merged(group) for group in groups], most, start)
        sizes = np.array([part.points.shape[1] for part in parts])
        weights = np.array([part.weight for part in parts])
        values, total = np.concatenate([part.points for part in parts], axis=1), weights.sum(axis=0)
        shares = weights / np.where(total > 0, total, 1)
        points = np.zeros((len(values), min(most, values.shape[1])))
        _thin(values, np.repeat(shares.T / sizes, sizes, axis=1), values.argsort(axis=1), start, points)
        noise = (shares**2 * [part.noise for part in parts]).sum(axis=0)
        return cls(points, total, noise + (values.shape[1] > most) * (ROUNDING / most) ** 2)

    def channel(self, index: int) -> "Summary":
        return Summary(*(field[index : index + 1] for field in self))

    def to_bytes(self) -> bytes:
        """In float32, as offsets from the point nearest 0. So a 0 stays exact, and timestamps keep their seconds."""
        origin, rest = np.empty(len(self.points)), np.empty((len(self.points), 2 + self.points.shape[1]), np.float32)
        _pack(np.ascontiguousarray(self.points), self.weight.astype(float), self.noise.astype(float), origin, rest)
        return origin.astype("<f8", copy=False).tobytes() + rest.astype("<f4", copy=False).tobytes()

    @classmethod
    def from_bytes(cls, data: bytes, channels: int) -> "Summary":
        origin = np.frombuffer(data, "<f8", channels)
        rest = np.frombuffer(data, "<f4", offset=origin.nbytes).reshape(channels, -1).astype(np.float64)
        return cls(rest[:, 2:] + origin[:, None], rest[:, 0].copy(), rest[:, 1].copy())


def stratified(parts: Sequence[Summary], most: int = MOST_POINTS) -> list[Summary]:
    """Return a few summaries that stand for all these parts, and that more parts can join any number of times.

    Merging a small part straight into a large one would round it away. Here only parts of like weight are merged, as
    in the KLL sketch, and light ones get fewer points. So they come to about four times `most` points in all.
    """
    by_weight = sorted(parts, key=lambda part: part.weight.max())
    weights = [float(part.weight.max()) for part in by_weight]
    light = lightest_to_merge(weights)
    total, strata = sum(weights) or 1, []
    for group in [by_weight[:light], *([part] for part in by_weight[light:])] if parts else []:
        share = sum(part.weight.max() for part in group) / total
        points = max(math.ceil(most * share**_POINTS_BY_SHARE), _FEWEST_POINTS)
        has_room = len(group) == 1 and group[0].points.shape[1] <= 2 * points
        strata.append(group[0] if has_room else Summary.merged(group, points, _chance(group[0], total)))
    return strata


def lightest_to_merge(ascending: Sequence[float]) -> int:
    """Return how many of these weights to merge: up to the last that is not much more than all lighter ones together.

    This way a row takes part in few merges, and few parts remain.
    """
    lighter = np.cumsum(ascending, dtype=float)
    return max((i + 1 for i in range(1, len(ascending)) if ascending[i] <= 2 * lighter[i - 1]), default=1)


def _chance(part: Summary, total: float) -> float:
    """Return a number from 0 to 1 that is as good as random, but the same whenever a merge is repeated."""
    return xxhash.xxh3_64_intdigest(part.points.tobytes(), seed=int(total) % 2**64) / 2**64


@per_channel
def _spaced(ordered: Floats, k: int, weight: Floats, rows: float, start: float) -> tuple[Floats, Floats, Floats]:
    """k values at even ranks. Sorting has put the missing ones last."""
    points, noise = np.zeros((len(ordered), k)), np.empty(len(ordered))
    for c in range(len(ordered)):
        present = ordered.shape[1]
        while present and np.isnan(ordered[c, present - 1]):
            present -= 1
        for i in range(k if present else 0):
            points[c, i] = ordered[c, min(int(present * (i + start) / k), present - 1)]
        weight[c] *= present > 0
        noise[c] = 1 / max(min(present, rows), 1.0) + (present != k) * (ROUNDING / k) ** 2
    return points, weight, noise


@per_channel
def _pack(points: Floats, weight: Floats, noise: Floats, origin: Floats, rest: Array) -> None:
    for c in range(len(points)):
        origin[c], rest[c, 0], rest[c, 1] = points[c, 0], min(weight[c], _LARGEST_STORED), noise[c]
        for point in points[c]:
            origin[c] = point if abs(point) < abs(origin[c]) else origin[c]
        for i in range(points.shape[1]):
            rest[c, 2 + i] = min(max(points[c, i] - origin[c], -_LARGEST_STORED), _LARGEST_STORED)


@per_value
def _thin(values: Floats, shares: Floats, order: Array, start: float, points: Floats) -> None:
    k = points.shape[1]
    for c in range(len(values)):
        taken, reached = 0, 0.0
        for i in order[c]:
            if shares[c, i] > 0 and taken < k:
                reached += shares[c, i] * k
                points[c, k - 1] = values[c, i]  # in case rounding leaves the last rank unreached
                while taken < k and taken + start < reached:
                    points[c, taken] = values[c, i]
                    taken += 1
