"""What a drift report says: the verdict on each pin and source, and the one that stands for the layer."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bn_engine.layers.baseline import Baseline
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.monitor.drift.comparison import Comparison, compare
from bn_engine.monitor.drift.dating import total
from bn_engine.monitor.drift.deviations import Deviations
from bn_engine.monitor.drift.model_verdict import LayerShift
from bn_engine.monitor.drift.versions import Versions
from bn_engine.monitor.record.series import OTHER_PINS
from bn_engine.monitor.score import spoilage
from bn_engine.tuning import TUNING


class PinComparison(NamedTuple):
    """The verdict on one pin's traffic."""

    pin: Pin
    version: Layer  # that it is compared with
    samples: int
    served_at: float
    channels: Comparison

    @classmethod
    def of(cls, pin: Pin, version: Layer, deviations: Deviations, channels: Comparison) -> "PinComparison":
        return cls(pin, version, deviations.rows, deviations.served_at, channels)

    @property
    def drifted(self) -> bool:
        return self.channels.any_drifted

    @np.errstate(all="ignore")
    def spoilage_by(self, other: Layer) -> float:
        """Return by how many σ another version would fit this traffic worse than its own does, or 0 unless clearly."""
        live = np.array([self.channels.mean, np.sqrt(self.channels.var)])
        worse = spoilage(live, other.yardstick, self.version.yardstick, self.samples)
        return min(float(worse.max()), sys.float_info.max)


class PinComparisons(NamedTuple):
    deciding: PinComparison
    each: list[PinComparison]  # the busiest first

    def as_one(self) -> PinComparison:
        """Return the deciding verdict with the rows of all the pins, which is how a source is reported."""
        return self.deciding._replace(samples=sum(verdict.samples for verdict in self.each))


@dataclass(frozen=True)
class Drift:
    """A layer's report. Its own fields are those of the deciding pin."""

    layer: Layer  # as it is now
    reference: Layer  # the version that the traffic is compared with
    pin: Pin
    samples: int
    channels: Comparison
    baseline: Baseline | None
    pins: list[PinComparison]
    sources: dict[str, PinComparison]
    since: int | None = None  # when the worst drifted channel most likely began to shift
    maybe_earlier: bool = False

    @property
    def drifted(self) -> bool:
        return self.channels.any_drifted

    @property
    def latest_misfit(self) -> float | None:
        """By how many σ the latest version fits the pinned traffic worse than its own does, if clearly worse.

        That is the incident which a promotion would open.
        """
        pinned = (x for x in self.pins if x.pin != CURRENT and x.version.version != self.layer.version)
        return max((each.spoilage_by(self.layer) for each in pinned), default=None) or None

    def reading(self, source: PinComparison | None = None) -> LayerShift:
        """Return what a model's verdict needs of all the traffic, or of one source's."""
        judged = source or self
        threshold = self.layer.config.drift_threshold
        return LayerShift.of(judged.samples, judged.channels, threshold, self.baseline)


def judge_pins(
    versions: Versions, by_pin: Mapping[Pin, Deviations], compared: Mapping[Deviations, Comparison]
) -> PinComparisons:
    """Return each pin's verdict, and the one that decides: the worst drifted pin with enough rows, or the busiest."""
    each = [PinComparison.of(pin, versions.resolve(pin)[0], own, compared[own]) for pin, own in by_pin.items()]
    if len(each) == 1:
        return PinComparisons(each[0], each)
    each.sort(key=lambda verdict: (verdict.samples, verdict.served_at), reverse=True)
    enough = TUNING.drift.deciding_share * sum(verdict.samples for verdict in each)
    named = [verdict for verdict in each if verdict.pin != OTHER_PINS] or each  # pooled pins meet the wrong version
    drifted = [verdict for verdict in named if verdict.drifted and verdict.samples >= enough]
    deciding = max(drifted, key=lambda verdict: verdict.channels.worst_score or 0, default=named[0])
    alike = [by_pin[verdict.pin] for verdict in each if verdict.version.version == deciding.version.version]
    if len(alike) == 1:
        return PinComparisons(deciding, each)
    # A tag and its version's number serve the same statistics, so they count together unless they disagree.
    together = total(alike)
    pooled = PinComparison.of(deciding.pin, deciding.version, together, compare(together))
    agrees = versions.asked != CURRENT or pooled.drifted == deciding.drifted
    return PinComparisons(pooled if agrees else deciding, each)
