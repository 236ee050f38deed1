"""How a table's columns move together, and how many of its rows are copies. Both need whole rows, and keep none."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from bn_core.arrays import Array, Floats
from bn_core.profile.part import Part

if TYPE_CHECKING:
    from bn_core.profile.profile import Profile

MOST_RELATED = 64  # channels
POINTS = 16

_MIDDLES = (np.arange(POINTS) + 0.5) / POINTS  # the ranks of the points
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
    pairs: Array  # in the order of `pairs_of`
    points: Floats  # [C, 16], each channel's quantiles

    @classmethod
    @np.errstate(all="ignore")
    def of_sample(cls, sample: Array, profile: "Profile") -> "Relations | None":
        if not 2 <= sample.shape[1] <= MOST_RELATED:
            return None
        values = np.ascontiguousarray(sample[:: -(-len(sample) // _MOST_ROWS)].T, np.float64)
        order, is_present = values.argsort(axis=1), ~np.isnan(values)
        channels, counts = np.arange(len(values))[:, np.newaxis], is_present.sum(axis=1, keepdims=True)
        ordered, ranks = values[channels, order], np.empty(values.shape)
        ranks[channels, order] = _ranks(ordered) - (counts - 1) / 2
        ranks *= is_present
        squares = _products(ranks**2, np.ones_like(ranks[:1]) if is_present.all() else is_present.astype(np.float64))
        points = ordered[channels, (_MIDDLES * counts).astype(np.intp)]
        correlations = _products(ranks, ranks) / np.sqrt(squares * squares.T)
        return cls(profile.rows, values.shape[1], _packed(correlations), points)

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
        covariances = np.einsum("p,pcd->cd", shares, within) + _products(middles.T * shares, middles.T)
        sigmas = np.sqrt(shares @ (spreads**2 + middles**2))
        correlations = covariances / np.outer(sigmas, sigmas)
        return cls(sum(x.rows for x in parts), sum(x.sampled for x in parts), _packed(correlations), np.array(pooled))

    @property
    def medians(self) -> Floats:
        return np.asarray(self.points[:, POINTS // 2])

    @property
    def has_a_pair(self) -> bool:
        """Whether any two channels varied."""
        return bool((self.pairs != _UNKNOWN).any())

    def correlations(self) -> Floats:
        """Return [C, C], with NaN for a channel that does not vary."""
        table = np.full((len(self.points),) * 2, np.nan)
        upper = pairs_of(len(table))
        table[upper] = table.T[upper] = np.where(self.pairs == _UNKNOWN, np.nan, self.pairs / _SCALE)
        return table

    def of_channels(self, channels: slice | Array) -> None:
        return None


@cache
def pairs_of(channels: int) -> tuple[Array, ...]:
    """Return the lower and the higher channel of every pair."""
    return np.triu_indices(channels, 1)


def _products(rows: Floats, others: Floats) -> Floats:
    """Return `rows @ others.T`. That would wake BLAS's threads, which then spin for far longer than it takes."""
    return np.asarray(np.vecdot(rows[:, np.newaxis], others))


def _packed(correlations: Floats) -> Array:
    upper = correlations[pairs_of(len(correlations))]
    return np.where(np.isfinite(upper), np.rint(upper.clip(-1, 1) * _SCALE), _UNKNOWN).astype(np.int8)


def _ranks(ordered: Floats) -> Floats:
    """Return each value's place within its sorted row. Equal values share their mean place."""
    is_new = np.ones(ordered.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=is_new[:, 1:])
    firsts = np.flatnonzero(is_new)
    lengths = np.diff(firsts, append=ordered.size)
    return np.repeat(firsts % ordered.shape[1] + (lengths - 1) / 2, lengths).reshape(ordered.shape)


def _pooled(points: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """Return one channel's quantiles over all the parts, and the rank of each part's points there, from -½ to ½."""
    flat = points.ravel()
    order = flat.argsort()[: np.count_nonzero(~np.isnan(flat))]
    if not len(order):
        return points[0], points
    below = np.concatenate([[0], np.repeat(shares, POINTS)[order].cumsum()])
    below /= below[-1]
    ranks = sum(below[np.searchsorted(flat[order], points, side)] for side in ("left", "right")) / 2 - 0.5
    pooled = flat[order][np.searchsorted(below[1:], _MIDDLES)]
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
