"""What some rows looked like, as one value that merges. Incidents are judged from sketches alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.baseline import Profile
from bn_engine.moments import COUNT, MEAN, Moments
from bn_engine.monitor.packing import Packed
from bn_engine.summary import Summary, lightest_to_merge

# The rows of a sketch's table, after the moments' three.
MISSING = 3
BETWEEN = 4  # the part of the squared deviations that lies between the batches' means
WEIGHT = 5  # the values that the points stand for
NOISE = 6  # 1 ÷ the independent rows behind the points
_ROWS = 7

_UNKNOWN_VERSION = -1


@dataclass(frozen=True)
class Served:
    """The statistics that served some rows."""

    versions: list[int]  # one for each layer
    statistics: Packed  # the mean and the divisor, [2, C]
    tag: str | None = None  # that the requests named


@dataclass(frozen=True)
class Sketch:
    """The points are values that really came, never averages. So a stuck or leaked value stays one value."""

    rows: int
    table: Packed  # [7, C]
    points: Packed | None = None  # [C, k], as a `Summary` has them
    batches: int = 1
    served: Served | None = None
    unmeasured: int = 0  # further rows, which their sender's sample left out

    @classmethod
    def of(cls, profile: Profile, served: Served | None = None) -> "Sketch":
        table = np.zeros((_ROWS, profile.moments.channels))
        table[:MISSING] = profile.moments.table
        table[MISSING] = profile.missing
        if profile.summary is None:
            return cls(profile.samples, table, served=served)
        table[WEIGHT] = profile.summary.weight
        table[NOISE] = profile.summary.noise
        return cls(profile.samples, table, profile.summary.points, served=served)

    @classmethod
    def merged(cls, parts: Sequence["Sketch"]) -> "Sketch":
        """Return the sketch of all the parts' rows. It keeps the statistics of the latest version that served."""
        if len(parts) == 1:
            return parts[0]
        channels = parts[0].table.shape[1]
        profile = Profile.merged([part.profile for part in parts], channels)
        served = max((part.served for part in parts if part.served), key=lambda each: each.versions, default=None)
        whole = cls.of(profile, served)
        of_means = (Moments(part.table[[COUNT, MEAN, BETWEEN]]) for part in parts)
        whole.table[BETWEEN] = Moments.merged(of_means, channels).table[-1]
        batches = sum(part.batches for part in parts)
        return replace(whole, batches=batches, unmeasured=sum(part.unmeasured for part in parts))

    @classmethod
    def side_by_side(cls, layers: Sequence["Sketch | None"], widths: Sequence[int]) -> "Sketch":
        """Return a model's sketch from those of its layers, of which some may have had no traffic."""
        table = np.zeros((_ROWS, sum(widths)))
        statistics = np.full((2, sum(widths)), np.nan)
        versions = [_UNKNOWN_VERSION] * len(layers)
        tag, start = None, 0
        for depth, (layer, width) in enumerate(zip(layers, widths, strict=True)):
            if layer:
                table[:WEIGHT, start : start + width] = layer.table[:WEIGHT]
            if layer and layer.served:
                statistics[:, start : start + width] = layer.served.statistics
                versions[depth], tag = layer.served.versions[0], layer.served.tag
            start += width
        present = [layer for layer in layers if layer]
        rows = max(layer.rows for layer in present)
        batches = min(layer.batches for layer in present)
        unmeasured = max(layer.unmeasured for layer in present)
        return cls(rows, table, None, batches, Served(versions, statistics, tag), unmeasured)

    @property
    def moments(self) -> Moments:
        return Moments(self.table[:MISSING])

    @property
    def profile(self) -> Profile:
        summary = None if self.points is None else Summary(self.points, self.table[WEIGHT], self.table[NOISE])
        return Profile(self.rows, self.moments, self.table[MISSING], summary)

    def channels(self, indices: np.typing.NDArray[np.intp]) -> "Sketch":
        """Return the sketch of these channels alone."""
        points = None if self.points is None else self.points[indices]
        return Sketch(self.rows, np.ascontiguousarray(self.table[:, indices]), points, self.batches)

    @np.errstate(all="ignore")
    def mean_and_sigma(self) -> Floats:
        """Return [2, C], with NaN where there are no values. Points stand in where a few wild values swamp σ."""
        moments = self.moments
        mean, sigma = moments.mean, np.sqrt(moments.var)
        if self.points is not None and self.points.shape[1] > 2:
            inner = self.points[:, 1:-1]
            swamped = (self.table[WEIGHT] > 0) & ~(sigma <= np.ptp(inner, axis=1)) & (inner[:, 0] < inner[:, -1])
            if swamped.any():
                mean, sigma = np.where(swamped, [inner.mean(axis=1), inner.std(axis=1)], [mean, sigma])
        return np.where(moments.count > 0, [mean, sigma], np.nan)


class Part(NamedTuple):
    """The sketch of one sender's rows within a step. A key's part repeats rows that another part holds too."""

    sketch: Sketch
    source: str | None = None
    tag: str | None = None
    key: str | None = None


def compacted(sketches: Sequence[Sketch]) -> list[Sketch]:
    """Merge the small sketches, and leave those that are much larger than all the smaller ones together."""
    by_size = sorted(sketches, key=lambda sketch: sketch.rows)
    small = lightest_to_merge([sketch.rows for sketch in by_size])
    return [Sketch.merged(by_size[:small]), *by_size[small:]]
