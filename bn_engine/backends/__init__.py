"""Where the two passes over a batch run: fused CPU kernels, or torch on any device."""

from typing import Protocol

from bn_core.arrays import Floats
from bn_core.profile.moments import Moments
from bn_engine.layers.transform import Transform

# Σd, Σd² and Σd⁴ of the deviations within the fence, how many lie below and above it, and how many of those
# lie beyond the far fence.
SURVEY = SUM, SUM_SQUARES, SUM_FOURTHS, BELOW, ABOVE, FAR = range(6)


class Operand(Protocol):
    """A non-empty [before, channels, after] array, placed where a backend computes on it."""

    def moments(self, skip_missing: bool) -> Moments:
        """Accurate to float64. Not finite if a value is infinite, or NaN and not skipped."""

    def survey(self, yardstick: Floats) -> Floats:
        """How the values lie around the yardstick's mean: a [6, C] table of the sums that `SURVEY` names.

        Values beyond the fence are only counted. The first two rows may be left out for a channel without such values.
        """

    def apply(self, transform: Transform, clip: float) -> bool:
        """Write the transformed values, bounded to ±`clip`, over the array. NaN stays NaN.

        Returns whether all fit the array's type.
        """


class Gradient(Protocol):
    """Such an array x, and the gradient g of its output. A missing x gives and gets no gradient."""

    def sums(self, statistics: Floats) -> Floats:
        """Σg·x̂ and Σg for each channel, given the mean and 1/σ. Not finite if a g that matters is not."""

    def write(self, coefficients: Floats) -> bool:
        """Write (g - offset - (x - mean)·slope)·scale over x, given the rows mean, slope, offset and scale.

        Returns whether all fit the array's type.
        """
