"""Which commands are safe to offer beside a comparison: to promote its later side, or to go back to its earlier one."""

from typing import NamedTuple

import numpy as np

from bn_core.errors import NotFound
from bn_engine.core import Core
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.monitor.advice.remedies import Advice
from bn_engine.monitor.drift.reports import DEFAULT_WINDOW
from bn_engine.monitor.judging.numbers import number
from bn_engine.monitor.score import misfit, spoilage
from bn_engine.operations import models
from bn_engine.tuning import TUNING


class Side(NamedTuple):
    """What one end of a comparison names: a tag, a version's number, or with None the current versions."""

    pin: str | None
    layers: dict[str, Layer]

    @property
    def tag(self) -> str | None:
        return self.pin if self.pin and not self.pin.isdigit() else None

    @property
    def title(self) -> str:
        return self.tag or (f"version {self.pin}" if self.pin else "the current versions")

    @property
    def made_at(self) -> float:
        return max((layer.updated_at for layer in self.layers.values()), default=0)


class Offers:
    """The warnings and the commands for one layer, or for all the layers under a name."""

    def __init__(self, core: Core, name: str, window: int, as_model: bool) -> None:
        self._name, self._flag = name, " --model" * as_model
        self._heads = core.cache.members(name) if as_model else core.cache.heads_of([name])
        self._current = {head.name: head.layer for head in self._heads if head.layer}
        core.reports.flush(layers := [*self._current.values()])
        drifts = core.reports.drifts(layers, max(window, DEFAULT_WINDOW))  # a state looks that far back
        self._traffic = {drift.layer.name: drift.pins for drift in drifts}
        self.warnings: list[str] = []
        self.advice: list[Advice] = []

    def weigh(self, old: Side, new: Side) -> None:
        """A tag moves only forward, and a rollback goes only to the earlier side."""
        earlier, later = sorted([old, new], key=lambda side: side.made_at)
        is_promotion = old.tag is not None and old.made_at < new.made_at
        if later is not earlier and self._fits(later, old if is_promotion else None) and is_promotion:
            source = f" --from {new.tag}" if new.tag else f" --version {new.pin}" if new.pin else ""
            text = f"To promote {new.title}, move the tag {old.tag} to it:"
            self._offer(new, text, f"snapshot {self._name} {old.tag}{source} --replace")
        is_current = all(
            np.array_equal(x.state.table, self._current[x.name].state.table) for x in earlier.layers.values()
        )
        is_frozen = any(layer.config.frozen for layer in self._current.values())
        if self._fits(earlier, None) and earlier.pin and not (is_current or is_frozen):
            text = f"To go back, make {earlier.title} the next version. No tag moves:"
            self._offer(earlier, text, f"rollback {self._name} {earlier.pin}")

    def _offer(self, side: Side, text: str, command: str) -> None:
        try:
            if side.tag:
                models.holding(self._name, self._heads, side.tag)
        except NotFound as error:
            self.warnings.append(f"No command can use {side.tag}, since {error}.")
        else:
            self.advice.append(Advice(text, f"bnserve {command}{self._flag}"))

    def _fits(self, side: Side, replaced: Side | None) -> bool:
        """Say whether a side may serve in place of a tag, or else of the current versions. If not, warn of it."""
        for name, layer in side.layers.items():
            pin, serving = (Pin(replaced.tag), replaced.layers.get(name)) if replaced else (CURRENT, None)
            if harm := self._harm(layer, pin, serving):
                self.warnings.append(f"Do not promote {side.title}. In {name}, {harm}.")
                return False
        return True

    @np.errstate(all="ignore")
    def _harm(self, layer: Layer, pin: Pin, serving: Layer | None) -> str | None:
        """Go by the pin's own traffic, or else by any traffic. Keys have none that drift records."""
        traffic = self._traffic.get(layer.name, [])
        if pins := [each for each in traffic if each.pin == pin] or traffic:
            worse = max(each._replace(version=serving or each.version).spoilage_by(layer) for each in pins)
            return (
                f"it would fit the traffic {number(worse)} σ worse than the version that serves it" if worse else None
            )
        if serving and (gap := float(misfit(serving.yardstick, layer.yardstick).max())) > TUNING.blame.spoiling_misfit:
            return f"it differs from what the tag holds by {number(gap)} σ, and no recent traffic shows that it fits"
        if own := layer.baseline:
            worse = float(spoilage(own.yardstick, layer.yardstick, own.statistics, own.profile.rows).max())
            return f"it would fit the baseline {number(worse)} σ worse than the version that took it" if worse else None
        return None
