"""The profile of some rows, and the merging of many profiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from bn_core.arrays import Array, Flags, Floats
from bn_core.profile.moments import Missing, Moments
from bn_core.profile.part import PARTS, Part
from bn_core.profile.quantiles import MOST_POINTS, Quantiles, stratified

_Kind = TypeVar("_Kind", bound=Part)

_WAITING = 8  # profiles, before a merger folds them in


@dataclass(slots=True, eq=False)
class Profile:
    """What some rows look like, as parts by name. Every profile has `Moments` and `Missing`. It never changes."""

    rows: int  # not values: an image's pixels are not independent
    parts: dict[str, Any]

    @classmethod
    def of(cls, rows: int, *parts: Part | None) -> "Profile":
        return cls(rows, {part.name: part for part in parts if part})

    @classmethod
    def empty(cls, channels: int) -> "Profile":
        return cls.of(0, Moments(np.zeros((3, channels))), Missing(np.zeros(channels)))

    @classmethod
    def merged(cls, profiles: Sequence["Profile"]) -> "Profile":
        """Return the profile of all these profiles' rows. To merge any number, one by one, use a `Merger`."""
        if len(profiles) == 1:
            return profiles[0]
        return cls.of(sum(each.rows for each in profiles), *(kind.merged(profiles) for kind in PARTS.values()))

    @classmethod
    def unpacked(cls, rows: int, parts: Mapping[str, Mapping[str, Any]]) -> "Profile":
        """Undo `packed`."""
        return cls(rows, {name: PARTS[name](**fields) for name, fields in parts.items()})

    def packed(self) -> dict[str, dict[str, Any]]:
        """Return each part's arrays and plain values, by name."""
        return {name: part.packed() for name, part in self.parts.items()}

    def get(self, kind: type[_Kind]) -> _Kind | None:
        return self.parts.get(kind.name)

    def having(self, *parts: Part | None) -> "Profile":
        """Return this profile with these parts too."""
        return Profile(self.rows, self.parts | {part.name: part for part in parts if part})

    def without(self, *kinds: type[Part]) -> "Profile":
        return Profile(self.rows, {name: part for name, part in self.parts.items() if type(part) not in kinds})

    def with_sample(self, sample: Array, *kinds: type[Part]) -> "Profile":
        """Return this profile with these parts, or with every part, that a uniform sample [n, C] of its rows gives."""
        return self.having(*(kind.of_sample(sample, self) for kind in kinds or PARTS.values())) if len(sample) else self

    def of_channels(self, channels: slice | Array) -> "Profile":
        return Profile.of(self.rows, *(part.of_channels(channels) for part in self.parts.values()))

    @property
    def moments(self) -> Moments:
        return self.parts[Moments.name]  # type: ignore[no-any-return]

    @property
    def missing(self) -> Floats:
        return self.parts[Missing.name].count  # type: ignore[no-any-return]

    @property
    def quantiles(self) -> Quantiles | None:
        return self.parts.get(Quantiles.name)

    @property
    def missing_rate(self) -> Floats:
        return self.missing / np.maximum(self.moments.count + self.missing, 1)

    @property
    def has_quantiles(self) -> Flags:
        """The channels whose quantiles stand for most of their values."""
        return 2 * (self.quantiles.weight if self.quantiles else 0) > self.moments.count

    @property
    def resolution(self) -> int:
        """The points that a merge with this profile can have. Many coarse quantiles all round alike."""
        points = self.quantiles.size if self.quantiles else MOST_POINTS
        return points if points < self.moments.count.max() else MOST_POINTS


class Merger:
    """Merges any number of profiles, one by one, in bounded memory and without bias."""

    __slots__ = ("_profiles", "_strata")

    def __init__(self) -> None:
        self._profiles: list[Profile] = []  # without their quantiles, which are in the strata
        self._strata: list[Quantiles] = []

    def add(self, profile: Profile, strata: Sequence[Quantiles] = ()) -> None:
        """Add a profile. If it came from a merger, `strata` are that merger's."""
        self._profiles.append(profile.without(Quantiles))
        self._strata += strata or filter(None, [profile.quantiles])
        if len(self._profiles) > _WAITING:
            self._profiles, self._strata = [Profile.merged(self._profiles)], stratified(self._strata)

    def absorb(self, other: "Merger") -> None:
        self.add(Profile.merged(other._profiles), other._strata)

    def profile(self, most: int = MOST_POINTS, start: float = 0.5) -> Profile:
        """Return the profile of all that has been added, with `most` points at most."""
        return Profile.merged(self._profiles).having(Quantiles.joined(self._strata, most, start) if most else None)

    def strata(self) -> list[Quantiles]:
        return stratified(self._strata)
