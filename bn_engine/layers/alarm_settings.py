"""How a layer's or a whole model's traffic is watched for incidents. These settings belong to no version."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import NamedTuple

from bn_core.columns import Features
from bn_core.errors import InvalidInput, excerpt
from bn_core.profile.categories import MOST_CATEGORIES, MOST_VALUES, Watchlist
from bn_core.steps import DAY, WEEK
from bn_engine.layers.config import LayerConfig

LONGEST_LEARNING = 366 * DAY


class Category(NamedTuple):
    name: str
    known: tuple[str, ...] | None = ()  # the values that are common in its history. None if no value may be told
    is_watched: bool = True  # one that was removed keeps its place, since incidents know it by that


@dataclass(frozen=True)
class AlarmSettings:
    step: int = 300
    learning: int = WEEK
    muted: tuple[str | int, ...] = ()  # channel names or indices, as they were given
    paused_until: float | None = None
    step_is_set: bool = False  # by someone, even if to the default
    categories: tuple[Category, ...] = ()
    has_deliveries: bool = False

    @cached_property
    def watchlist(self) -> Watchlist:
        return {x.name: None if x.known is None else frozenset(x.known) for x in self.categories if x.is_watched}

    def watching(self, config: LayerConfig, wanted: Watchlist, alone: bool = False) -> "AlarmSettings":
        """Return the settings with these categories too, or with these `alone`. Values that are known stay known."""
        features, names = Features(config.feature_names), Features(list(wanted))
        for name in wanted:
            features.refuse_role(name, "name of a category")
        names.match(list(wanted))
        own = {x.name: x._replace(is_watched=x.is_watched and not alone) for x in self.categories}
        for name, values in wanted.items():
            earlier = own[name].known or () if name in own else ()
            known = None if values is None else tuple(dict.fromkeys([*sorted(values), *earlier]))[: 2 * MOST_VALUES]
            own[name] = Category(name, known)
        kept = tuple(x for x in own.values() if x.is_watched or len(own) <= MOST_CATEGORIES)
        if len(kept) > MOST_CATEGORIES:
            raise InvalidInput("invalid_value", f"a layer can have {MOST_CATEGORIES} categories, and not {len(kept)}")
        return replace(self, categories=kept)

    @classmethod
    def from_json(cls, text: str | None) -> "AlarmSettings":
        if text is None:
            return DEFAULT_ALARM
        fields = json.loads(text)
        stored = fields.get("categories", ())
        categories = tuple(Category(name, None if known is None else tuple(known), on) for name, known, on in stored)
        return cls(**fields | {"muted": tuple(fields["muted"]), "categories": categories})

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def step_start(self, moment: float) -> int:
        """Return the start of the step that holds this moment."""
        return int(moment // self.step) * self.step


DEFAULT_ALARM = AlarmSettings()


def muted_channels(config: LayerConfig, settings: AlarmSettings) -> list[int]:
    """Return the index of each muted channel, which is given by its name or by its index."""
    channels = [x for x in settings.muted if all(x != category.name for category in settings.categories)]
    places: dict[str | int, int] = {name: index for index, name in enumerate(config.feature_names or ())}
    indices = []
    for channel in channels:
        index = channel if isinstance(channel, int) else places.get(channel, -1)
        if not 0 <= index < config.num_features:
            known = f"the names {excerpt(config.feature_names, 200)}" if config.feature_names else "no names"
            raise InvalidInput(
                "invalid_value",
                f"there is no channel {excerpt(channel)}; "
                f"the layer has the indices 0 to {config.num_features - 1}, and {known}",
            )
        indices.append(index)
    return indices
