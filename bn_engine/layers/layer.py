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
    name: str
    version: int
    first_version: int  # tells a layer from an earlier, deleted one of the same name
    config: LayerConfig
    state: State
    created_at: float
    updated_at: float
    batch_shift: float | None = None  # the last batch's drift score against the statistics it met
    baseline: Baseline | None = None
    kind: str | None = None  # the operation that made it; None if that was before format 2
    by: str | None = None  # the label of the API key behind that
    fingerprint: str | None = None  # of the weights that the statistics were published with; only clients read it
    restored: int | None = None  # the version that a rollback brings back. Only the list of versions reads it again

    @classmethod
    def new(cls, name: str, config: LayerConfig, version: int = 0) -> Self:
        now = time.time()
        return cls(name, version, version, config, State.initial(config.num_features), now, now)

    def next(self, state: State, *, config: LayerConfig | None = None, batch_shift: float | None = None) -> "Layer":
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
        )

    def signed(self, now: float, kind: str, by: str | None) -> "Layer":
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
    """Which version to read: a snapshot's, a numbered one, or, with neither, the current one."""

    snapshot: str | None = None
    version: int | None = None


CURRENT = Pin()
