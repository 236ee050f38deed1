"""The kinds of subject. A model differs from a layer in its checks, and in how its channels count together."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from bn_core.arrays import Array, Flags
from bn_core.profile.profile import Profile
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.layers.config import LayerConfig
from bn_engine.monitor.checks import LAYER_CHECKS, MODEL_CHECKS, topics_of
from bn_engine.monitor.judging.check import Fault
from bn_engine.monitor.judging.subject import Subject

_WATCHED_A_LAYER = 32  # channels. A network's typical channel decides, and a sample shows that
_LAYER_SHARE = 0.125  # of a layer's channels must be unusual. Among thousands, a few always are
_WIDE = 100  # a layer with more channels is judged as a whole, as an embedding must be
_MOST_ALONE = 64  # of a wide layer's channels can each have a trouble of their own
_EARLY_LAYERS = 1 / 3  # a fault that shows in this first share of the layers is one of the input


class LayerSubject(Subject):
    range_checks: ClassVar = LAYER_CHECKS
    topics: ClassVar = topics_of(LAYER_CHECKS)


class WideSubject(LayerSubject):
    """A wide layer has one more column, for a trouble of many channels. A lone channel counts if it stands out."""

    @property
    def columns(self) -> int:
        return len(self.depths) + 1

    @property
    def common_column(self) -> int | None:
        return len(self.depths)

    def columns_of(self, channels: Flags) -> Flags:
        are_many = self._are_many(channels)
        return np.append(channels & (not are_many), are_many)

    def column_of(self, channel: int, columns: Flags) -> int:
        return len(self.depths) if columns[-1] else channel

    def channels_of(self, columns: Flags) -> Flags:
        return columns[-1:] if columns[-1] or len(columns) == 1 else columns[: len(self.depths)]

    def in_company(self, unusual: Flags, stands_out: Flags) -> Flags:
        return unusual if np.mean(unusual) >= _LAYER_SHARE else unusual & stands_out

    def _are_many(self, channels: Flags) -> bool:
        return bool(channels.sum() >= min(_LAYER_SHARE * len(channels), _MOST_ALONE))


class ModelSubject(Subject):
    range_checks: ClassVar = MODEL_CHECKS
    topics: ClassVar = topics_of(MODEL_CHECKS)
    has_sound_inputs: ClassVar = True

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

    def column_of(self, channel: int, columns: Flags) -> int:
        return 0

    @property
    def columns(self) -> int:
        return 1

    def in_company(self, unusual: Flags, stands_out: Flags) -> Flags:
        depths = self.depths[self.watched]
        return unusual & ((np.bincount(depths, unusual) / np.bincount(depths))[depths] >= _LAYER_SHARE)

    def downstream_of(self, channels: Flags) -> Flags:
        return np.asarray(self.depths[self.watched] > self.depths[channels].min())

    def kind_of(self, faults: Sequence[Fault]) -> str | None:
        """The earliest layer that shows a fault decides, since each layer passes its trouble on."""
        of_kind = (fault for fault in faults if fault.channel is not None or "statistics" in fault.reasons)
        first = min(
            of_kind, key=lambda fault: -1 if fault.channel is None else self.depths[fault.channel], default=None
        )
        if first is None or "statistics" in first.reasons:
            return None if first is None else "statistics"
        is_early = self.depths[first.channel] < _EARLY_LAYERS * len(self.layers)
        return "input" if is_early or {"missing", "stuck"} & {*first.reasons} else "content"


def layer_subject(name: str, identity: str, settings: AlarmSettings, config: LayerConfig, **more: Any) -> Subject:
    kind = WideSubject if config.num_features > _WIDE else LayerSubject
    return kind(name, identity, settings, [(name, config)], **more)
