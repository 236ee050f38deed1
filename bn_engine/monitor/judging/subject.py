"""What an alarm watches, and the names of its feeds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np

from bn_core.arrays import Array, Flags
from bn_core.names import deliveries_of, key_of
from bn_core.profile.profile import Profile
from bn_engine.layers.alarm_settings import AlarmSettings, Category, muted_channels
from bn_engine.layers.config import LayerConfig

if TYPE_CHECKING:
    from bn_engine.monitor.judging.check import Fault, Topic
    from bn_engine.monitor.judging.limits import RangeCheck

FeedKind = Literal["whole", "source", "tag", "key"]


class FeedId(NamedTuple):
    kind: FeedKind
    label: str = ""  # for a key, the last part of its layer's name

    @property
    def title(self) -> str:
        return f"{self.kind} {key_of(self.label) if self.kind == 'key' else self.label}"


WHOLE = FeedId("whole")
KINDS: tuple[FeedKind, ...] = ("whole", "tag", "source", "key")  # in the order in which feeds are listed


@dataclass(frozen=True)
class Subject:
    """A layer or a whole model. Its channels are those of its layers, one layer after another.

    A trouble is about a *column*. That is one channel, or many channels that are judged together.
    Categories are numbered as further channels, after the layer's own.
    """

    name: str
    identity: str  # changes when what was learnt no longer applies
    settings: AlarmSettings
    layers: Sequence[tuple[str, LayerConfig]]  # each with its name, in forward order
    baseline: Callable[[FeedId], Profile | None] = lambda _: None  # with the statistics that it was taken under
    is_known: Callable[[FeedId], bool] = lambda _: True  # as a key with a layer is. Other names may be junk
    is_delivered: bool = False  # its steps are a job's deliveries, and not live traffic

    range_checks: ClassVar[Sequence["RangeCheck"]]
    topics: ClassVar[Mapping[str, "Topic"]]
    has_sound_inputs: ClassVar = False  # so some faults need no history, and no baseline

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
        return np.arange(sum(self.widths))

    @cached_property
    def muted(self) -> Flags:
        """For each channel, whether it is muted."""
        flags = np.zeros(len(self.depths), bool)
        flags[muted_channels(self.layers[0][1], self.settings)] = True
        return flags

    @property
    def stored_as(self) -> str:
        return deliveries_of(self.name) if self.is_delivered else self.name

    def is_muted(self, channel: int) -> bool:
        if channel < len(self.depths):
            return bool(self.muted[channel])
        return self.title(channel) in self.settings.muted or self.title(channel) not in self.settings.watchlist

    def locate(self, channel: int) -> tuple[str, int, str | None]:
        """Return a channel's layer, its index there, and its name if it has one."""
        if channel >= len(self.depths):
            [category] = self.settings.categories[channel - len(self.depths) :][:1] or [Category("a category")]
            return self.layers[0][0], channel, category.name
        depth = int(self.depths[channel])
        layer, config = self.layers[depth]
        index = channel - sum(self.widths[:depth])
        return layer, index, config.feature_name(index)

    def place_among_watched(self, channel: int) -> int | None:
        """Return where a channel stands in the tables of measures, or None if its values are not measured."""
        place = int(np.searchsorted(self.watched, channel))
        return place if place < len(self.watched) and self.watched[place] == channel else None

    def title(self, channel: int) -> str:
        """Return what a sentence calls a channel."""
        _, index, name = self.locate(channel)
        return f"channel {index}" if name is None else name

    def watched_part(self, profile: Profile) -> Profile:
        return profile

    def columns_of(self, channels: Flags) -> Flags:
        """Return the columns that are in trouble when these channels are."""
        return channels

    def column_of(self, channel: int, columns: Flags) -> int:
        """Return which of these columns a channel's fault belongs to."""
        return channel

    def channels_of(self, columns: Flags) -> Flags:
        """Return the channels of these columns, or one flag for all."""
        return columns

    @property
    def columns(self) -> int:
        """The number of columns."""
        return len(self.depths)

    @property
    def common_column(self) -> int | None:
        """The column for a trouble of many channels, if they also have columns of their own."""
        return None

    def in_company(self, unusual: Flags, stands_out: Flags) -> Flags:
        """Return the watched channels that count, of those whose values are unusual."""
        return unusual

    def downstream_of(self, channels: Flags) -> Flags | None:
        """Return the watched channels whose input depends on these channels' output, if any can."""
        return None

    def kind_of(self, faults: Sequence["Fault"]) -> str | None:
        """Return the `kind` of an incident with these faults."""
        return None
