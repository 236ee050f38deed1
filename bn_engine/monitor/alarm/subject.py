"""What an alarm watches, which is a layer or a whole model, and the names of its feeds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from bn_engine.alarm_settings import AlarmSettings, channel_indices
from bn_engine.arrays import Array, Flags
from bn_engine.config import LayerConfig
from bn_engine.monitor.sketch import Served, Sketch
from bn_engine.tuning import TUNING

Kind = Literal["whole", "source", "tag", "key"]


class FeedId(NamedTuple):
    kind: Kind
    label: str = ""  # for a key, the last part of its layer's name


WHOLE = FeedId("whole")
KINDS: tuple[Kind, ...] = ("whole", "tag", "source", "key")  # in the order in which feeds are listed


class Normal(NamedTuple):
    """A baseline, as the alarm uses it."""

    sketch: Sketch
    served: Served  # the statistics that it was taken under


@dataclass(frozen=True)
class Subject:
    """A model's channels are those of its layers, one layer after another."""

    name: str
    identity: str  # changes when what was learnt no longer applies
    settings: AlarmSettings
    layers: Sequence[tuple[str, LayerConfig]]  # each with its name, in forward order
    is_model: bool = False
    baseline: Callable[[FeedId], Normal | None] = lambda _: None

    @cached_property
    def widths(self) -> list[int]:
        return [config.num_features for _, config in self.layers]

    @cached_property
    def depths(self) -> Array:
        """For each channel, the place of its layer."""
        return np.repeat(np.arange(len(self.layers)), self.widths)

    @cached_property
    def watched(self) -> Array:
        """The channels whose values are measured. The statistics of all are checked."""
        if not self.is_model:
            return np.arange(self.widths[0])
        starts = np.cumsum([0, *self.widths])
        some = (np.arange(0, width, math.ceil(width / TUNING.measuring.watched_a_layer)) for width in self.widths)
        return np.concatenate([start + indices for start, indices in zip(starts, some, strict=False)])

    @cached_property
    def muted(self) -> Flags:
        """For each channel that is watched, whether it is muted."""
        flags = np.zeros(len(self.watched), bool)
        if not self.is_model:
            flags[channel_indices(self.layers[0][1], self.settings.muted)] = True
        return flags

    def locate(self, channel: int) -> tuple[str, int, str | None]:
        """Return a channel's layer, its index there, and its name if it has one."""
        depth = int(self.depths[channel])
        layer, config = self.layers[depth]
        index = channel - sum(self.widths[:depth])
        return layer, index, config.feature_name(index)

    def place_among_watched(self, channel: int) -> int | None:
        """Return where a channel stands in the tables of measures, or None if its values are not measured."""
        place = int(np.searchsorted(self.watched, channel))
        return place if place < len(self.watched) and self.watched[place] == channel else None

    def watched_part(self, sketch: Sketch) -> Sketch:
        return sketch.channels(self.watched) if self.is_model else sketch
