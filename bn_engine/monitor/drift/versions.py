"""Which version of a layer each pin's traffic is held against."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bn_core.errors import NotFound
from bn_engine.catalog.cache import Cache
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.layers.scaling import padding
from bn_engine.layers.state import State
from bn_engine.monitor.drift.deviations import Reference
from bn_engine.monitor.record.bucket_rows import Stretch
from bn_engine.monitor.record.series import OTHER_PINS


class Only(Pin):
    """Asks for the traffic that was served under this pin. A plain pin asks for all traffic against its version."""


class Versions:
    """One report's view of a layer's versions. It resolves each pin once, so a moving tag cannot tear the report."""

    def __init__(self, cache: Cache, layer: Layer, asked: Pin = CURRENT) -> None:
        """With an `asked` pin, all traffic is held against that version."""
        self.layer = layer
        self.only: Pin | None = asked if isinstance(asked, Only) else None
        self.asked = asked if self.only is None else CURRENT
        self.cache = cache
        self._resolved: dict[Pin, tuple[Layer, Pin]] = {}
        self._references: dict[int, Reference] = {}

    def resolve(self, served: Pin) -> tuple[Layer, Pin]:
        """Return the version that a pin's traffic is held against, and the pin that leads to it."""
        pin = served if self.asked == CURRENT else self.asked
        if pin not in self._resolved:
            version = self._look_up(pin)
            is_own = version is not None and version.first_version == self.layer.first_version
            self._resolved[pin] = (version, pin) if version and is_own else (self.layer, CURRENT)
        return self._resolved[pin]

    def recall(self, served: Sequence[Stretch]) -> None:
        """Let each pin lead to the version that served its last rows here, and not to the one that would serve now."""
        last = {each.series.pin: each for each in sorted(served, key=lambda each: each.served_at)}
        for pin, stretch in last.items() if self.asked == CURRENT else ():
            if pin != OTHER_PINS and stretch.serving_version is not None:
                kept = self._lasting(Pin(version=stretch.serving_version))
                if kept or stretch.serving_version == stretch.version:
                    self._resolved[pin] = kept or self._as_recorded(stretch), pin

    def reference(self, version: Layer) -> Reference:
        """Return what traffic is held against under this version."""
        if version.version not in self._references:
            baseline = self.cache.baseline_for(version)
            eps = padding(version.config, baseline.profile.moments if baseline else version.state)
            threshold = self.layer.config.drift_threshold
            self._references[version.version] = Reference(version.yardstick, eps, threshold, baseline)
        return self._references[version.version]

    def tagged_at(self, pin: Pin) -> float:
        """Return when the pin's tag last moved, or 0 if it has none."""
        held = self.cache.heads[self.layer.name].tags.get(pin.snapshot or "")
        return held.tagged_at if held else 0

    def _look_up(self, pin: Pin) -> Layer | None:
        """A pin that was asked for must exist. One that served traffic may have expired or been deleted since."""
        if self.asked != CURRENT:
            return self.cache.get(self.layer.name, pin)
        return None if pin in (CURRENT, OTHER_PINS) else self._lasting(pin)

    def _lasting(self, pin: Pin) -> Layer | None:
        with suppress(NotFound):
            return self.cache.get(self.layer.name, self.cache.lasting(self.layer.name, pin))
        return None

    def _as_recorded(self, stretch: Stretch) -> Layer:
        """Return a version that has expired, as far as a bucket has kept it."""
        table = np.vstack([stretch.statistics(), self.layer.state.table[2:]])
        return replace(self.layer, version=stretch.version, state=State(table))
