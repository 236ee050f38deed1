"""A check from outside the product, with its own part of the profile. `test_new_checks.py` adds it to an old store."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bn_core.profile.part import Part
from bn_engine.monitor.checks import LAYER_CHECKS
from bn_engine.monitor.judging.limits import RangeCheck
from bn_engine.monitor.judging.measures import Measure, angle, define
from bn_engine.monitor.judging.numbers import percent


@dataclass
class Ties(Part):
    """The share of the rows in which each channel has the sign of the next one."""

    name: ClassVar = "ties"

    share: np.ndarray

    @classmethod
    def of_sample(cls, sample, profile):
        return cls(((sample > 0) == (np.roll(sample, -1, axis=1) > 0)).mean(axis=0))

    @classmethod
    def merged(cls, profiles):
        own = [(each.get(cls).share, each.rows) for each in profiles if each.get(cls)]
        return cls(np.average([share for share, _ in own], axis=0, weights=[rows for _, rows in own])) if own else None


TIED = define(Measure("tied_share", "loose", rank=70, is_share=True))


class Loose(RangeCheck):
    name = "loose"
    rows = slice(TIED, TIED + 1)

    def measure(self, measures):
        if ties := measures.profile.get(Ties):
            measures.put(TIED, angle(ties.share), measures.share_error)

    def set_limits(self, limits, margins):
        limits.floor[TIED], _ = margins.of_share(TIED, 0.1)

    def sentence(self, subject, channel, fault):
        return f"{channel} follows its neighbour in {percent(fault.seen)} of the rows"


LAYER_CHECKS.insert(0, Loose())
