"""A feed's latest steps, kept so that an incident can show what came before it. No verdict rests on them."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bn_core.profile.categories import Categories
from bn_core.profile.moments import Missing
from bn_core.profile.profile import Profile
from bn_core.profile.relations import Relations
from bn_engine.monitor.judging.measures import ByMeasure
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.judging.values import Values
from bn_engine.monitor.packing import Packed, PackedProfile
from bn_engine.monitor.parts import Served

LONGEST = 24  # steps: a day of hourly ones
_LONGEST_OF_A_KEY = 12  # a table can have ten thousand keys
_SHORTEST = 4
_CHANNEL_STEPS = 8192  # a wide layer's trail is shorter, so that it takes 2.5 MB at most up to 2,048 channels
_POINTS = 16  # of each step. Those of all the steps together make a histogram
_GOLDEN_RATIO = 0.6180339887498949  # its multiples spread evenly, so the steps' points cover all ranks between them


@dataclass(frozen=True)
class Footprint:
    """What is kept of one step in which some channel was usual."""

    number: int  # counts the feed's footprints
    start: int
    end: int
    measures: ByMeasure  # of the watched channels
    profile: PackedProfile  # of the same, with few points
    served: Packed | None  # the mean and the divisor that served it, [2, C]
    unusual: Packed | None = None  # the watched channels that were, if any

    @classmethod
    def of(cls, number: int, values: Values, end: int) -> "Footprint":
        own, served = values.measures.profile, values.profile.get(Served)
        quantiles = own.quantiles
        if quantiles:
            ranks = (np.arange(_POINTS) + number * _GOLDEN_RATIO % 1) / _POINTS
            quantiles = replace(quantiles, points=quantiles.points[:, (ranks * quantiles.size).astype(np.intp)])
        profile = Profile.of(
            own.rows, own.moments, own.get(Missing), quantiles, own.get(Categories), own.get(Relations)
        )
        unusual = values.unusual if values.unusual.any() else None
        return cls(
            number, values.start, end, values.measures.value, profile, served.statistics if served else None, unusual
        )


class Trail:
    """A feed's footprints. The stored ones are read only when an incident opens."""

    def __init__(self, read: Callable[[], list[Footprint]] = list) -> None:
        self._read = read
        self.added: deque[Footprint] = deque(maxlen=LONGEST + 1)  # with the present step

    def latest(self, steps: int, before: float = math.inf) -> list[Footprint]:
        """Return so many footprints at most of the steps that began before a time, the oldest first."""
        earlier = (footprint for footprint in [*self._read(), *self.added] if footprint.start < before)
        return sorted(earlier, key=lambda footprint: footprint.number)[-steps:]


def trail_length(subject: Subject, feed: FeedId) -> int:
    """Return how many footprints a feed keeps."""
    longest = _LONGEST_OF_A_KEY if feed.kind == "key" else LONGEST
    return max(min(_CHANNEL_STEPS // len(subject.watched), longest), _SHORTEST)
