"""The parts of a profile that only the alarm reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, get_args

import numpy as np

from bn_core.arrays import Floats
from bn_core.profile.moments import SQUARES, Missing, Moments, merged_tables
from bn_core.profile.part import Part
from bn_core.profile.profile import Profile
from bn_core.profile.quantiles import lightest_to_merge
from bn_core.profile.shard import Alteration
from bn_engine.monitor.packing import Packed

_UNKNOWN_VERSION = -1


@dataclass(slots=True, eq=False)
class Served(Part):
    """The statistics that served the rows. Of several, the latest version's are kept."""

    name: ClassVar = "served"

    versions: list[int]  # one for each layer
    statistics: Packed  # the mean and the divisor, [2, C]
    tag: str | None = None  # that the requests named

    @classmethod
    def merged(cls, profiles: Sequence[Profile]) -> "Served | None":
        return max(filter(None, (each.get(cls) for each in profiles)), key=lambda own: own.versions, default=None)


@dataclass(slots=True, eq=False)
class BatchMeans(Part):
    """How much the batches' means differ, which shows a frozen input. A profile without this part is one batch."""

    name: ClassVar = "batch_means"

    batches: int
    squares: Floats  # [C], the part of the squared deviations that lies between the batches' means

    @classmethod
    def of(cls, profile: Profile) -> "BatchMeans":
        return profile.get(cls) or cls(1, np.zeros(profile.moments.channels))

    @classmethod
    def merged(cls, profiles: Sequence[Profile]) -> "BatchMeans":
        own = [cls.of(each) for each in profiles]
        tables = ((x.moments.count, x.moments.mean, y.squares) for x, y in zip(profiles, own, strict=True))
        with_values = (y.batches for x, y in zip(profiles, own, strict=True) if x.moments.count.any())
        return cls(sum(with_values), merged_tables(tables)[SQUARES])


@dataclass(slots=True, eq=False)
class Unmeasured(Part):
    """Further rows, which their sender's sample left out. They count for its volume alone."""

    name: ClassVar = "unmeasured"

    rows: int

    @classmethod
    def merged(cls, profiles: Sequence[Profile]) -> "Unmeasured | None":
        rows = sum(all_rows(each) - each.rows for each in profiles)
        return cls(rows) if rows else None


@dataclass(slots=True, eq=False)
class Blank(Part):
    """The rows in which their sender saw nothing."""

    name: ClassVar = "blank"

    rows: int

    @classmethod
    def merged(cls, profiles: Sequence[Profile]) -> "Blank | None":
        rows = sum(own.rows for each in profiles if (own := each.get(cls)))
        return cls(rows) if rows else None


@dataclass(slots=True, eq=False)
class LastRows(Part):
    name: ClassVar = "last_rows"

    at: float  # when the latest of the rows came

    @classmethod
    def merged(cls, profiles: Sequence[Profile]) -> "LastRows | None":
        return max(filter(None, (each.get(cls) for each in profiles)), key=lambda own: own.at, default=None)


@dataclass(slots=True, eq=False)
class Altered(Part):
    """A sender has served with other statistics than its version's. Of several, the worst and earliest is kept."""

    name: ClassVar = "altered"

    how: Alteration
    depth: int = 0  # of the first such layer

    @classmethod
    def merged(cls, profiles: Sequence[Profile]) -> "Altered | None":
        return cls.worst(each.get(cls) for each in profiles)

    @staticmethod
    def worst(parts: Iterable["Altered | None"]) -> "Altered | None":
        return min(filter(None, parts), key=lambda own: (get_args(Alteration).index(own.how), own.depth), default=None)


class Arrival(NamedTuple):
    """What one sender sent within a step. A key's arrival repeats rows that another arrival holds too."""

    profile: Profile
    source: str | None = None
    tag: str | None = None
    key: str | None = None
    lineage: int = 0  # of the version that served


def all_rows(profile: Profile) -> int:
    """Return a profile's rows, with those that were not measured."""
    unmeasured = profile.get(Unmeasured)
    return profile.rows + (unmeasured.rows if unmeasured else 0)


def of_model(layers: Sequence[Profile | None], widths: Sequence[int]) -> Profile:
    """Return a model's profile from those of its layers, of which some may have had no traffic."""
    present = [layer for layer in layers if layer]
    filled = [layer or Profile.empty(width) for layer, width in zip(layers, widths, strict=True)]
    unknown = (Served([_UNKNOWN_VERSION], np.full((2, width), np.nan)) for width in widths)
    served = [layer.get(Served) or blank for layer, blank in zip(filled, unknown, strict=True)]
    statistics, tags = np.concatenate([x.statistics for x in served], axis=1), [x.tag for x in served if x.tag]
    between = np.concatenate([BatchMeans.of(layer).squares for layer in filled])
    return Profile.of(
        max(layer.rows for layer in present),
        *(kind.side_by_side([layer.parts[kind.name] for layer in filled]) for kind in (Moments, Missing)),
        BatchMeans(min(BatchMeans.of(layer).batches for layer in present), between),
        Served([each.versions[0] for each in served], statistics, tags[-1] if tags else None),
        Unmeasured(max(all_rows(layer) - layer.rows for layer in present)),
        LastRows.merged(present),
        present[0].get(Blank),
        Altered.worst(Altered(own.how, depth) for depth, x in enumerate(filled) if (own := x.get(Altered))),
    )


def compacted(profiles: Sequence[Profile]) -> list[Profile]:
    """Merge the small profiles, and leave those that are much larger than all the smaller ones together."""
    by_size = sorted(profiles, key=lambda profile: profile.rows)
    small = lightest_to_merge([profile.rows for profile in by_size])
    return [Profile.merged(by_size[:small]), *by_size[small:]]
