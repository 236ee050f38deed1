"""One version of a named layer."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bn_core.arrays import Floats
from bn_engine.layers.baseline import Baseline
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.scaling import divisor
from bn_engine.layers.state import State
from bn_engine.layers.transform import Transform


@dataclass(frozen=True, eq=False)
class Layer:
    """One immutable version of a layer.

    Attributes:
        name, version, config: The layer's name, this version's number, and the settings.
        first_version: Tells a layer from an earlier, deleted layer of the same name.
        state, baseline: The statistics, parameters and counters, and the description of normal traffic.
        created_at, updated_at: When the layer was made, and when this version was, in seconds since 1970.
        batch_shift: The last batch's drift score against the statistics before it.
        kind, by: The operation that made this version (None before format 2), and the label of the caller's API key.
        fingerprint: Identifies the weights that the statistics were published with. Only clients read it.
        lineage: The version of the last fit that taught the alarm, or 0. Its traffic is held to what that fit taught.
        restored: The version that a rollback brings back. Only the list of versions reads it again.
    >>> engine.layer("sensors").kind
    'observe'
    """

    name: str
    version: int
    first_version: int
    config: LayerConfig
    state: State
    created_at: float
    updated_at: float
    batch_shift: float | None = None
    baseline: Baseline | None = None
    kind: str | None = None
    by: str | None = None
    fingerprint: str | None = None
    lineage: int = 0
    restored: int | None = None

    @classmethod
    def new(cls, name: str, config: LayerConfig, version: int = 0) -> Self:
        """Return a layer that has seen no data. It is not stored.

        Args:
            name, config, version: Its name, its settings, and the number of its first version.
        >>> Layer.new("features", LayerConfig(num_features=2)).state.running_var
        array([1., 1.])
        """
        now = time.time()
        return cls(name, version, version, config, State.initial(config.num_features), now, now)

    def next(self, state: State, *, config: LayerConfig | None = None, batch_shift: float | None = None) -> "Layer":
        """Return the version after this one. It is not stored.

        Args:
            state, config, batch_shift: The new values. The last two default to this version's.
        >>> layer = engine.layer("sensors")
        >>> layer.next(layer.state.reset()).version
        2
        """
        return Layer(
            self.name,
            self.version + 1,
            self.first_version,
            config or self.config,
            state,
            self.created_at,
            time.time(),
            self.batch_shift if batch_shift is None else batch_shift,
            self.baseline,
            fingerprint=self.fingerprint,
            lineage=self.lineage,
        )

    def signed(self, now: float, kind: str, by: str | None) -> "Layer":
        """Return a copy that says how this version was made.

        Args:
            now, kind, by: The time, the operation, and the label of the caller's API key.
        >>> engine.layer("sensors").signed(0.0, "import", "nightly").by
        'nightly'
        """
        created_at = now if self.version == self.first_version else self.created_at
        return Layer(
            self.name,
            self.version,
            self.first_version,
            self.config,
            self.state,
            created_at,
            now,
            self.batch_shift,
            self.baseline,
            kind,
            by,
            self.fingerprint,
            self.lineage,
            self.restored,
        )

    @cached_property
    def transform(self) -> Transform:
        return Transform.running(self.config, self.state)

    @cached_property
    def yardstick(self) -> Floats:
        """The mean and σ that it normalizes with, [2, C]."""
        return np.array([self.state.running_mean, divisor(self.config, self.state)])

    @cached_property
    def unfitted(self) -> int:
        return len(self.state.unfitted(self.config))


class Pin(NamedTuple):
    """Which version of a layer to read.

    Args:
        snapshot, version: A tag, or a version's number. With neither, the pin means the current version.
    >>> engine.layer("sensors", Pin(snapshot="prod")).version
    1
    """

    snapshot: str | None = None
    version: int | None = None


CURRENT = Pin()
