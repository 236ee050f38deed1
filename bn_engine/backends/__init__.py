"""Where the two passes over a batch run: fused CPU kernels, or torch on any device."""

from typing import Protocol

from bn_engine.arrays import Floats
from bn_engine.moments import Moments
from bn_engine.transform import Transform


class Operand(Protocol):
    """A non-empty [before, channels, after] array, placed where a backend computes on it."""

    def moments(self, skip_missing: bool) -> Moments:
        """Accurate to float64. Not finite if a value is infinite, or NaN and not skipped."""

    def apply(self, transform: Transform, clip: float) -> tuple[bool, Floats]:
        """Write the transformed values, bounded to ±`clip`, over the array. NaN stays NaN.

        Returns whether all fit the array's type, and each channel's Σ(x - center)⁴, by which drift
        detection tells a wider spread from a few outliers.
        """
