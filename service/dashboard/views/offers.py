"""Which commands are safe to offer beside a comparison: to promote its later side, or to go back to its earlier one."""

from typing import NamedTuple

import numpy as np

from bn_core.errors import NotFound
from bn_engine.core import Core
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.monitor.advice.remedies import Advice
from bn_engine.monitor.drift.reports import DEFAULT_WINDOW
from bn_engine.monitor.drift.verdicts import PinComparison
from bn_engine.monitor.judging.numbers import number
from bn_engine.monitor.score import misfit, spoilage
from bn_engine.operations import models
from bn_engine.tuning import TUNING

_CLEARLY = TUNING.blame.spoiling_misfit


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
        """A tag moves forward, or back to a side that fits its traffic clearly better. A rollback only goes back."""
        earlier, later = sorted([old, new], key=lambda side: side.made_at)
        is_forward = old.tag is not None and old.made_at < new.made_at
        harms = {side.title: self._harm(side, old if is_forward and side is new else None) for side in (later, earlier)}
        self.warnings += [f"Do not promote {title}. {harm}." for title, harm in harms.items() if harm]
        if old.tag and not harms[new.title] and (is_forward or self._mends(old, new)):
            source = f" --from {new.tag}" if new.tag else f" --version {new.pin}" if new.pin else ""
            text = f"To serve {new.title} to those who pin {old.tag}, move that tag:"
            self._offer(new, text, f"snapshot {self._name} {old.tag}{source} --replace")
        tables = ((x.state.table, self._current[x.name].state.table) for x in earlier.layers.values())
        is_current = all(np.array_equal(*pair) for pair in tables)
        is_frozen = any(layer.config.frozen for layer in self._current.values())
        if earlier.pin and not (harms[earlier.title] or is_current or is_frozen):
            text = f"To go back, make {earlier.title} the next version. Callers that pin a tag notice nothing:"
            self._offer(earlier, text, f"rollback {self._name} {earlier.pin}")

    def _offer(self, side: Side, text: str, command: str) -> None:
        try:
            if side.tag:
                models.holding(self._name, self._heads, side.tag)
        except NotFound as error:
            self.warnings.append(f"No command can use {side.tag}, since {error}.")
        else:
            self.advice.append(Advice(text, f"bnserve {command}{self._flag}"))

    def _mends(self, tagged: Side, other: Side) -> bool:
        return any(
            pin._replace(version=other.layers[name]).spoilage_by(tagged.layers[name])
            for name in tagged.layers.keys() & other.layers.keys()
            for pin in self._traffic_of(name, Pin(tagged.tag))
        )

    def _traffic_of(self, name: str, pin: Pin) -> list[PinComparison]:
        """Return a pin's own traffic, or else any traffic. Keys have none that drift records."""
        traffic = self._traffic.get(name, [])
        return [each for each in traffic if each.pin == pin] or traffic

    @np.errstate(all="ignore")
    def _harm(self, side: Side, tagged: Side | None) -> str | None:
        """Say why a side should not take the place of a tag's versions, or else of the current ones."""
        for name, layer in side.layers.items():
            replaced, baseline = tagged.layers.get(name) if tagged else self._current[name], layer.baseline
            if pins := self._traffic_of(name, Pin(tagged.tag) if tagged else CURRENT):
                rivals = [*pins, *(each._replace(version=replaced) for each in pins if replaced)]
                if worse := max(each.spoilage_by(layer) for each in rivals):
                    return (
                        f"In {name}, it would fit the traffic {number(worse)} σ worse than the version that it replaces"
                    )
            elif tagged and replaced and (gap := misfit(replaced.yardstick, layer.yardstick).max()) > _CLEARLY:
                return f"In {name}, it is {number(gap)} σ from {tagged.tag}, and no recent traffic shows that it fits"
            elif baseline:
                worse = spoilage(baseline.yardstick, layer.yardstick, baseline.statistics, baseline.profile.rows).max()
                if worse:
                    return f"In {name}, it would fit the baseline {number(worse)} σ worse than the version that took it"
        return None
