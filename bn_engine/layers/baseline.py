"""The rows that a layer takes for normal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bn_core.arrays import Floats
from bn_core.profile.moments import Missing, Moments
from bn_core.profile.profile import Profile
from bn_core.profile.quantiles import Quantiles
from bn_engine.layers.shelf import SHELF
from bn_engine.tuning import TUNING

FEWEST_ROWS = TUNING.drift.fewest_rows
FENCE = TUNING.values.fence
FAR_FENCE = TUNING.values.far_fence

_CACHED = ("has_outliers", "yardstick")  # they take a pass over all points, so derived baselines inherit them


@dataclass(frozen=True, eq=False)
class Baseline:
    taken_at: int  # the version that took it; later ones share this value
    profile: Profile
    statistics: Floats  # the running mean and √(variance + ε) that it was taken under, [2, C]
    eps: float
    strata: Sequence[
        Quantiles
    ] = ()  # behind its quantiles, if it has been extended; the next extension starts from them

    def shelved(self) -> "Baseline":
        """Return this baseline, with its points in a temporary file if many are in memory already."""
        quantiles = self.profile.quantiles and _shelved(self.profile.quantiles)
        return replace(self, profile=self.profile.having(quantiles), strata=[*map(_shelved, self.strata)])

    @classmethod
    def side_by_side(cls, parts: Sequence["Baseline"]) -> "Baseline":
        """Return the baselines of equally wide layers as one, with a number of `rows` for each channel."""
        first = parts[0].profile
        rows = np.repeat([float(part.profile.rows) for part in parts], first.moments.channels)
        joined = (type(own).side_by_side([x.profile.parts[name] for x in parts]) for name, own in first.parts.items())
        statistics = np.concatenate([part.statistics for part in parts], axis=1)
        baseline = cls(0, Profile.of(rows, *joined), statistics, parts[0].eps)  # type: ignore[arg-type]
        for cached in _CACHED:
            vars(baseline)[cached] = np.concatenate([getattr(part, cached) for part in parts], axis=-1)
        return baseline

    def __post_init__(self) -> None:
        """Only these parts are stored, so a baseline is the same before and after a restart."""
        parts = (self.profile.get(kind) for kind in (Moments, Missing, Quantiles))
        object.__setattr__(self, "profile", Profile.of(self.profile.rows, *parts))

    @property
    def nbytes(self) -> int:
        points = sum(each.size + 2 for each in filter(None, [self.profile.quantiles, *self.strata]))
        return (6 + points) * self.profile.missing.nbytes

    def channel(self, index: int) -> "Baseline":
        one = slice(index, index + 1)
        narrow = Baseline(self.taken_at, self.profile.of_channels(one), self.statistics[:, one], self.eps)
        for cached in _CACHED:
            vars(narrow)[cached] = getattr(self, cached)[..., one].copy()
        return narrow

    @cached_property
    @np.errstate(over="ignore")
    def has_outliers(self) -> np.typing.NDArray[np.bool_]:
        """Where σ exceeds the whole range of the points. It then says nothing about the channel's usual values."""
        quantiles, moments = self.profile.quantiles, self.profile.moments
        if quantiles is None or quantiles.points.shape[1] < TUNING.values.points_that_show_tails:
            return np.zeros(moments.channels, bool)
        extent = np.ptp(quantiles.points, axis=1)
        return np.asarray(self.profile.has_quantiles & (extent > 0) & (np.sqrt(moments.var) > extent))

    @cached_property
    def yardstick(self) -> Floats:
        """The mean and σ that traffic is measured in, [2, C]. ε would hide a channel of small numbers."""
        mean, sigma = self.profile.moments.mean, np.sqrt(self.profile.moments.var)
        if quantiles := self.profile.quantiles:
            mean = np.where(self.has_outliers, quantiles.points.mean(axis=1), mean)
            sigma = np.where(self.has_outliers, np.ptp(quantiles.points, axis=1), sigma)
        if_constant = np.maximum(np.sqrt(self.eps), 1e-6 * np.abs(mean))  # with room for float32's rounding
        return np.array([mean, np.where(sigma > 1e-12 * np.abs(mean), sigma, if_constant)])


def _shelved(quantiles: Quantiles) -> Quantiles:
    return replace(quantiles, points=SHELF.keep(quantiles.points))
