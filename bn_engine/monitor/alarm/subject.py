"""The two kinds of subject. A model differs from a layer in its checks, and in how its channels count together."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from bn_core.arrays import Array, Flags
from bn_core.profile.profile import Profile
from bn_engine.monitor.checks import LAYER_CHECKS, MODEL_CHECKS, topics_of
from bn_engine.monitor.judging.check import Fault
from bn_engine.monitor.judging.subject import Subject

_WATCHED_A_LAYER = 32  # channels. A network's typical channel decides, and a sample shows that
_LAYER_SHARE = 0.125  # of a layer's channels must be unusual. Among thousands, a few always are
_EARLY_LAYERS = 1 / 3  # a fault that shows in this first share of the layers is one of the input


class LayerSubject(Subject):
    range_checks: ClassVar = LAYER_CHECKS
    topics: ClassVar = topics_of(LAYER_CHECKS)


class ModelSubject(Subject):
    range_checks: ClassVar = MODEL_CHECKS
    topics: ClassVar = topics_of(MODEL_CHECKS)

    @cached_property
    def watched(self) -> Array:
        starts = np.cumsum([0, *self.widths])
        some = (np.arange(0, width, math.ceil(width / _WATCHED_A_LAYER)) for width in self.widths)
        return np.concatenate([start + indices for start, indices in zip(starts, some, strict=False)])

    def title(self, channel: int) -> str:
        return f"{super().title(channel)} of layer {self.locate(channel)[0]}"

    def watched_part(self, profile: Profile) -> Profile:
        return profile.of_channels(self.watched)

    def columns_of(self, channels: Flags) -> Flags:
        return np.array([channels.any()])

    def in_company(self, unusual: Flags) -> Flags:
        depths = self.depths[self.watched]
        return unusual & ((np.bincount(depths, unusual) / np.bincount(depths))[depths] >= _LAYER_SHARE)

    def downstream_of(self, channels: Flags) -> Flags:
        return np.asarray(self.depths[self.watched] > self.depths[channels].min())

    def kind_of(self, faults: Sequence[Fault]) -> str:
        """The earliest layer that shows a fault decides, since each layer passes its trouble on."""
        first = min(faults, key=lambda fault: self.depths[fault.channel])
        if "statistics" in first.reasons:
            return "statistics"
        is_early = self.depths[first.channel] < _EARLY_LAYERS * len(self.layers)
        return "input" if is_early or {"missing", "stuck"} & {*first.reasons} else "content"
