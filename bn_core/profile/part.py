"""What each part of a profile has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from bn_core.arrays import Array

if TYPE_CHECKING:
    from bn_core.profile.profile import Profile

PARTS: dict[str, type["Part"]] = {}  # by name. A part enters it by being defined


class Part(ABC):
    """One aspect of some rows, such as their moments. A part is a dataclass of arrays and plain values.

    Its name and the names of its fields are part of the store's format.
    """

    __slots__ = ()

    name: ClassVar[str]
    channel_axis: ClassVar[int] = -1  # of each of its arrays

    def __init_subclass__(cls) -> None:
        PARTS[cls.name] = cls

    @classmethod
    def of_sample(cls, sample: Array, profile: "Profile") -> Self | None:
        """Return this part of a profile's rows, given a uniform sample [n, C] of them. By default there is none."""
        return None

    @classmethod
    @abstractmethod
    def merged(cls, profiles: Sequence["Profile"]) -> Self | None:
        """Return this part of several profiles' rows together, or None if none of them has it."""

    @classmethod
    def side_by_side(cls, parts: Sequence[Self]) -> Self:
        """Return the part that has all these parts' channels. Each of their fields must be an array."""
        fields = parts[0].packed()
        return cls(**{field: np.concatenate([getattr(x, field) for x in parts], cls.channel_axis) for field in fields})

    def of_channels(self, channels: slice | Array) -> Self | None:
        """Return this part of some of its channels, or None if it is about whole rows."""
        index = (channels,) if self.channel_axis == 0 else (..., channels)
        own = self.packed().items()
        return type(self)(**{field: x[index].copy() if isinstance(x, np.ndarray) else x for field, x in own})

    def packed(self) -> dict[str, Any]:
        """Return the fields from which the constructor makes this part again."""
        return {field: getattr(self, field) for field in self.__match_args__}  # type: ignore[attr-defined]
