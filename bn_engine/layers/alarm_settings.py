"""How a layer's or a whole model's traffic is watched for incidents. These settings belong to no version."""

import json
from dataclasses import asdict, dataclass

from bn_core.errors import InvalidInput, excerpt
from bn_core.steps import DAY, WEEK
from bn_engine.layers.config import LayerConfig

LONGEST_LEARNING = 366 * DAY


@dataclass(frozen=True)
class AlarmSettings:
    step: int = 300
    learning: int = WEEK
    muted: tuple[str | int, ...] = ()  # channel names or indices, as they were given
    paused_until: float | None = None
    step_is_set: bool = False  # by someone, even if to the default

    @classmethod
    def from_json(cls, text: str | None) -> "AlarmSettings":
        if text is None:
            return DEFAULT_ALARM
        fields = json.loads(text)
        return cls(**fields | {"muted": tuple(fields["muted"])})

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def step_start(self, moment: float) -> int:
        """Return the start of the step that holds this moment."""
        return int(moment // self.step) * self.step


DEFAULT_ALARM = AlarmSettings()


def channel_indices(config: LayerConfig, channels: tuple[str | int, ...]) -> list[int]:
    """Return the index of each channel that is given by its name or by its index."""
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
