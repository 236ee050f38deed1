"""What some rows look like, and the rows that a layer takes for normal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.moments import Moments
from bn_engine.shelf import SHELF
from bn_engine.summary import MOST_POINTS, Summary, stratified
from bn_engine.tuning import TUNING

FEWEST_ROWS = TUNING.drift.fewest_rows
FENCE = TUNING.values.fence
FAR_FENCE = TUNING.values.far_fence

_PARTS_WAITING = 8
_CACHED = ("has_outliers", "yardstick")  # they take a pass over all points, so derived baselines inherit them


class Profile(NamedTuple):
    samples: int  # rows, not values: an image's pixels are not independent
    moments: Moments
    missing: Floats
    summary: Summary | None

    @classmethod
    def merged(cls, parts: Sequence["Profile"], channels: int) -> "Profile":
        summaries = [part.summary for part in parts if part.summary]
        return cls(
            sum(part.samples for part in parts),
            Moments.merged((part.moments for part in parts), channels),
            sum((part.missing for part in parts), np.zeros(channels)),
            Summary.merged(summaries) if summaries else None,
        )

    @property
    def missing_rate(self) -> Floats:
        return self.missing / np.maximum(self.moments.count + self.missing, 1)

    @property
    def resolution(self) -> int:
        """The points that a merge with this profile can have. Many coarse summaries all round alike."""
        points = self.summary.points.shape[1] if self.summary else MOST_POINTS
        return points if points < self.moments.count.max() else MOST_POINTS

    @property
    def summarized(self) -> np.typing.NDArray[np.bool_]:
        """The channels whose summary stands for most of their values."""
        return 2 * (self.summary.weight if self.summary else 0) > self.moments.count


class Accumulation:
    """Merges any number of profiles, one by one, in bounded memory and without bias."""

    def __init__(self, channels: int) -> None:
        self._sums = Profile.merged([], channels)
        self._strata: list[Summary] = []
        self._waiting = 0

    def add(self, part: Profile, strata: Sequence[Summary] = ()) -> None:
        """Add a profile. If it came from an accumulation, `strata` are that one's."""
        self._sums = Profile.merged([self._sums, part._replace(summary=None)], part.moments.channels)
        self._strata += strata or filter(None, [part.summary])
        self._waiting += 1
        if self._waiting >= _PARTS_WAITING:
            self._strata, self._waiting = stratified(self._strata), 0

    def profile(self, most: int = MOST_POINTS) -> Profile:
        return self._sums._replace(summary=Summary.merged(self._strata, most) if self._strata else None)

    def strata(self) -> list[Summary]:
        return stratified(self._strata)


@dataclass(frozen=True, eq=False)
class Baseline:
    taken_at: int  # the version that took it; later ones share this value
    profile: Profile
    statistics: Floats  # the running mean and √(variance + ε) that it was taken under, [2, C]
    eps: float
    strata: Sequence[Summary] = ()  # behind its summary, if it has been extended; the next extension starts from them

    def shelved(self) -> "Baseline":
        """Return this baseline, with its points in a temporary file if many are in memory already."""
        summary = self.profile.summary and _shelved(self.profile.summary)
        return replace(self, profile=self.profile._replace(summary=summary), strata=[*map(_shelved, self.strata)])

    @classmethod
    def side_by_side(cls, parts: Sequence["Baseline"]) -> "Baseline":
        """Of equally wide layers, as one with a number of rows for each channel."""
        samples, moments, missing, summaries = zip(*(part.profile for part in parts), strict=True)
        profile = Profile(
            np.repeat(np.array(samples, float), moments[0].channels),  # type: ignore[arg-type]
            Moments(np.concatenate([each.table for each in moments], axis=1)),
            np.concatenate(missing),
            summaries[0] and Summary(*map(np.concatenate, zip(*summaries, strict=True))),
        )
        joined = cls(0, profile, np.concatenate([part.statistics for part in parts], axis=1), parts[0].eps)
        for cached in _CACHED:
            vars(joined)[cached] = np.concatenate([getattr(part, cached) for part in parts], axis=-1)
        return joined

    @property
    def nbytes(self) -> int:
        summaries = filter(None, [self.profile.summary, *self.strata])
        return 6 * self.profile.missing.nbytes + sum(field.nbytes for summary in summaries for field in summary)

    def channel(self, index: int) -> "Baseline":
        (samples, moments, missing, summary), one = self.profile, slice(index, index + 1)
        profile = Profile(samples, Moments(moments.table[:, one]), missing[one], summary and summary.channel(index))
        narrow = Baseline(self.taken_at, profile, self.statistics[:, one], self.eps)
        for cached in _CACHED:
            vars(narrow)[cached] = getattr(self, cached)[..., one].copy()
        return narrow

    @cached_property
    @np.errstate(over="ignore")
    def has_outliers(self) -> np.typing.NDArray[np.bool_]:
        """Where σ exceeds the whole range of the points. It then says nothing about the channel's usual values."""
        summary, moments = self.profile.summary, self.profile.moments
        if summary is None or summary.points.shape[1] < TUNING.values.points_that_show_tails:
            return np.zeros(moments.channels, bool)
        extent = np.ptp(summary.points, axis=1)
        return np.asarray(self.profile.summarized & (extent > 0) & (np.sqrt(moments.var) > extent))

    @cached_property
    def yardstick(self) -> Floats:
        """The mean and σ that traffic is measured in, [2, C]. ε would hide a channel of small numbers."""
        mean, sigma = self.profile.moments.mean, np.sqrt(self.profile.moments.var)
        if summary := self.profile.summary:
            mean = np.where(self.has_outliers, summary.points.mean(axis=1), mean)
            sigma = np.where(self.has_outliers, np.ptp(summary.points, axis=1), sigma)
        if_constant = np.maximum(np.sqrt(self.eps), 1e-6 * np.abs(mean))  # with room for float32's rounding
        return np.array([mean, np.where(sigma > 1e-12 * np.abs(mean), sigma, if_constant)])


def _shelved(summary: Summary) -> Summary:
    return summary._replace(points=SHELF.keep(summary.points))
