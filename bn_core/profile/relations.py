"""How a table's columns move together, and how many of its rows are copies. Both need whole rows, and keep none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from bn_core.arrays import Array, Floats
from bn_core.profile.part import Part

if TYPE_CHECKING:
    from bn_core.profile.profile import Profile

MOST_RELATED = 64  # channels
POINTS = 16

_MOST_ROWS = 256  # of a sample are ranked. A correlation is then within 0.06
_SCALE, _UNKNOWN = 127, -128  # a correlation takes one byte
_HASH_FACTORS = np.random.default_rng(0).integers(1 << 62, size=1 << 10, dtype=np.uint64) * 2 + 1


@dataclass(slots=True, eq=False)
class Relations(Part):
    """Each pair's rank correlation.

    Much of a day's correlation lies between its hours. So a merge also needs to know where each part's values lie.
    """

    name: ClassVar = "relations"

    rows: int  # that it stands for,
    sampled: int  # and that it was measured on
    pairs: Array  # in the order of `np.triu_indices`
    points: Floats  # [C, 16], each channel's quantiles

    @classmethod
    @np.errstate(all="ignore")
    def of_sample(cls, sample: Array, profile: "Profile") -> "Relations | None":
        if not 2 <= sample.shape[1] <= MOST_RELATED:
            return None
        values = np.ascontiguousarray(sample[:: -(-len(sample) // _MOST_ROWS)].T, np.float64)
        is_present, ordered = ~np.isnan(values), np.sort(values, axis=1)
        counts = is_present.sum(axis=1, keepdims=True)
        ranks = np.where(is_present, _ranks(values) - (counts - 1) / 2, 0)
        squares = ranks**2 @ is_present.T
        places = ((np.arange(POINTS) + 0.5) / POINTS * counts).astype(np.intp)
        points = np.take_along_axis(ordered, places, axis=1)
        return cls(profile.rows, values.shape[1], _packed(ranks @ ranks.T / np.sqrt(squares * squares.T)), points)

    @classmethod
    @np.errstate(all="ignore")
    def merged(cls, profiles: Sequence["Profile"]) -> "Relations | None":
        parts = [own for each in profiles if (own := each.get(cls))]
        if len(parts) < 2:
            return next(iter(parts), None)
        shares = np.array([x.rows for x in parts]) / sum(x.rows for x in parts)
        points = np.stack([x.points for x in parts], axis=1)  # [C, parts, 16]
        pooled, ranks = zip(*(_pooled(own, shares) for own in points), strict=True)
        middles, spreads = (np.nan_to_num(x(ranks, axis=2).T) for x in (np.mean, np.std))
        within = np.nan_to_num([x.correlations() for x in parts]) * spreads[:, :, None] * spreads[:, None]
        covariances = np.tensordot(shares, within, 1) + middles.T * shares @ middles
        sigmas = np.sqrt(shares @ (spreads**2 + middles**2))
        correlations = covariances / np.outer(sigmas, sigmas)
        return cls(sum(x.rows for x in parts), sum(x.sampled for x in parts), _packed(correlations), np.array(pooled))

    @property
    def medians(self) -> Floats:
        return np.asarray(self.points[:, POINTS // 2])

    def correlations(self) -> Floats:
        """Return [C, C], with NaN for a channel that does not vary."""
        table = np.full((len(self.points),) * 2, np.nan)
        upper = np.triu_indices(len(table), 1)
        table[upper] = table.T[upper] = np.where(self.pairs == _UNKNOWN, np.nan, self.pairs / _SCALE)
        return table

    def of_channels(self, channels: slice | Array) -> None:
        return None


def _packed(correlations: Floats) -> Array:
    upper = correlations[np.triu_indices(len(correlations), 1)]
    return np.where(np.isfinite(upper), np.rint(upper.clip(-1, 1) * _SCALE), _UNKNOWN).astype(np.int8)


def _ranks(values: Floats) -> Floats:
    """Return each value's place within its row. Equal values share their mean place, and missing ones come last."""
    order, places = values.argsort(axis=1), np.arange(values.shape[1])
    is_new = np.diff(np.take_along_axis(values, order, axis=1), axis=1, prepend=np.nan) != 0
    firsts = np.maximum.accumulate(np.where(is_new, places, 0), axis=1)
    lasts = np.minimum.accumulate(np.where(np.roll(is_new, -1, axis=1), places, len(places))[:, ::-1], axis=1)[:, ::-1]
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, (firsts + lasts) / 2, axis=1)
    return ranks


def _pooled(points: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """Return one channel's quantiles over all the parts, and the rank of each part's points there, from -½ to ½."""
    flat = points.ravel()
    order = flat.argsort()[: np.count_nonzero(~np.isnan(flat))]
    if not len(order):
        return points[0], points
    below = np.concatenate([[0], np.repeat(shares, POINTS)[order].cumsum()])
    below /= below[-1]
    ranks = sum(below[np.searchsorted(flat[order], points, side)] for side in ("left", "right")) / 2 - 0.5
    pooled = flat[order][np.searchsorted(below[1:], (np.arange(POINTS) + 0.5) / POINTS)]
    return pooled, np.where(np.isnan(points), np.nan, ranks)


@dataclass(slots=True, eq=False)
class Copies(Part):
    """The rows that are the same as an earlier one."""

    name: ClassVar = "copies"

    rows: int
    seen: int  # in the sample
    estimate: float  # among all the rows. A sampled row's twin is in the sample only by chance

    @property
    def share(self) -> float:
        return self.estimate / self.rows

    @property
    def weight(self) -> float:
        """The rows that would give this share as exactly, if none were left out of the sample."""
        return self.seen / self.share if self.seen else self.rows

    @classmethod
    def of_sample(cls, sample: Array, profile: "Profile") -> "Copies":
        some = np.ascontiguousarray(sample[:, : len(_HASH_FACTORS)], np.float64).view(np.uint64)
        hashes = np.sort((some ^ some >> 32) @ _HASH_FACTORS[: some.shape[1]])
        seen = int(np.count_nonzero(hashes[1:] == hashes[:-1]))
        return cls(profile.rows, seen, min(seen * (profile.rows / len(sample)) ** 2, profile.rows))

    @classmethod
    def merged(cls, profiles: Sequence["Profile"]) -> "Copies | None":
        parts = [own for each in profiles if (own := each.get(cls))]
        rows, seen, estimate = sum(x.rows for x in parts), sum(x.seen for x in parts), sum(x.estimate for x in parts)
        return cls(rows, seen, estimate) if parts else None

    def of_channels(self, channels: slice | Array) -> None:
        return None
