"""Each channel's distribution, as a few equally weighted points."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from bn_core.arrays import Array, Floats
from bn_core.profile.part import Part

if TYPE_CHECKING:
    from bn_core.profile.profile import Profile

MOST_POINTS = 256
MOST_CHANNELS = 1024  # a wider layer is not sampled, and is judged by its moments alone
ROUNDING = 0.6  # k points blur the ranks as much as a sample of (k / this)² rows would

_MERGED_AT_ONCE = 32  # which bounds the memory
_POINTS_BY_SHARE = 1 / 3  # the power. Under a half, the errors of all the light strata add up to a bounded sum
_FEWEST_POINTS = 8


@dataclass(slots=True, eq=False)
class Quantiles(Part):
    """Of k points, the i-th stands at the rank (i + start)/k. With a random start, thinning adds no bias.

    The points are values that really came, never averages. So a stuck or leaked value stays one value.
    """

    name: ClassVar = "quantiles"
    channel_axis: ClassVar = 0

    points: Floats  # [C, k], ascending; 0 for a channel without values
    weight: Floats  # [C], the values that the points stand for
    noise: Floats  # [C], 1 ÷ the independent rows behind them

    @classmethod
    def of(cls, values: Array, weight: Floats, rows: float, most: int = MOST_POINTS, start: float = 0.5) -> "Quantiles":
        """Return the quantiles of a sample [C, n], with NaN for missing values, from so many independent rows."""
        ordered = np.array(values, np.float64, order="C")
        ordered.sort(axis=1)  # missing values come last
        channels, size = ordered.shape
        k = min(most, size)
        if not math.isnan(ordered[:, -1].max()):
            points = (
                ordered
                if k == size
                else ordered.take((size * (np.arange(k) + start) / k).astype(np.intp), 1, mode="clip")
            )
            noise = np.full(channels, 1 / max(min(size, rows), 1) + (size != k) * (ROUNDING / k) ** 2)
            return cls(points, np.array(weight, np.float64), noise)
        present = size - np.isnan(ordered).sum(axis=1, keepdims=True)
        ranks = np.minimum((present * (np.arange(k) + start) / k).astype(np.intp), present - 1)
        points, present = np.where(present, np.take_along_axis(ordered, ranks, axis=1), 0), present[:, 0]
        noise = 1 / np.clip(present, 1, max(float(rows), 1)) + (present != k) * (ROUNDING / k) ** 2
        return cls(points, weight * (present > 0), noise)

    @classmethod
    def of_sample(cls, sample: Array, profile: "Profile") -> "Quantiles":
        return cls.of(sample.T, profile.moments.count, profile.rows)

    @classmethod
    def merged(cls, profiles: Sequence["Profile"]) -> "Quantiles | None":
        return cls.joined([each.quantiles for each in profiles if each.quantiles])

    @classmethod
    def joined(cls, parts: Sequence["Quantiles"], most: int = MOST_POINTS, start: float = 0.5) -> "Quantiles | None":
        """Return the quantiles of all the parts' values, with `most` points at most. None if there are no parts."""
        if not parts or (len(parts) == 1 and parts[0].size <= most):
            return parts[0] if parts else None
        if len(parts) > _MERGED_AT_ONCE:
            rounds = (cls.joined(parts[i : i + _MERGED_AT_ONCE]) for i in range(0, len(parts), _MERGED_AT_ONCE))
            return cls.joined([*filter(None, rounds)], most, start)
        sizes, weights = np.array([part.size for part in parts]), np.array([part.weight for part in parts])
        values, total = np.concatenate([part.points for part in parts], axis=1), weights.sum(axis=0)
        shares, k = weights / np.where(total > 0, total, 1), min(most, values.shape[1])
        points = _at_even_ranks(values, np.repeat(shares.T * k / sizes, sizes, axis=1), k, start)
        noise = (shares**2 * [part.noise for part in parts]).sum(axis=0)
        return cls(points, total, noise + (values.shape[1] > most) * (ROUNDING / most) ** 2)

    @property
    def size(self) -> int:
        return int(self.points.shape[1])


def stratified(parts: Sequence[Quantiles], most: int = MOST_POINTS) -> list[Quantiles]:
    """Return a few quantiles that stand for all these parts, and that more parts can join any number of times.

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
        has_room = len(group) == 1 and group[0].size <= 2 * points
        strata.append(group[0] if has_room else Quantiles.joined(group, points, _chance(group[0], total)))
    return [*filter(None, strata)]


def lightest_to_merge(ascending: Sequence[float]) -> int:
    """Return how many of these weights to merge: up to the last that is not much more than all lighter ones together.

    This way a row takes part in few merges, and few parts remain.
    """
    lighter = np.cumsum(ascending, dtype=float)
    return max((i + 1 for i in range(1, len(ascending)) if ascending[i] <= 2 * lighter[i - 1]), default=1)


def _chance(part: Quantiles, total: float) -> float:
    """Return a number from 0 to 1 that is as good as random, but the same whenever a merge is repeated."""
    return zlib.crc32(f"{total}".encode(), zlib.crc32(part.points.tobytes())) / 2**32


def _at_even_ranks(values: Floats, weights: Floats, k: int, start: float) -> Floats:
    """Return k values of each row, given weights that add up to k."""
    order = values.argsort(axis=1)
    order += np.arange(0, values.size, values.shape[1])[:, np.newaxis]
    reached = weights.take(order).cumsum(axis=1)
    taken = np.ceil(reached - start).astype(np.intp).clip(0, k)
    taken[reached == reached[:, -1:]] = k  # in case rounding leaves the last rank unreached
    taken[:, 1:] -= taken[:, :-1].copy()
    return values.take(order.repeat(taken.ravel())).reshape(-1, k)
