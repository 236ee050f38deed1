"""How traffic compares with a reference, channel by channel. Every reason for drift is given or taken back here."""

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_engine.monitor.drift.deviations import Deviations
from bn_engine.monitor.drift.rules import WithBaseline, WithoutBaseline
from bn_engine.monitor.score import score

REASONS = ("missing", "shape", "mean", "spread", "statistics")

_MOMENTS = [REASONS.index("mean"), REASONS.index("spread")]
_STATISTICS = REASONS.index("statistics")
_LARGEST = sys.float_info.max


@dataclass(frozen=True)
class Comparison:
    """The numbers and the verdict of each channel. The numbers are NaN where a channel had no values."""

    mean: Floats
    var: Floats
    mean_shift: Floats  # in the reference's σ
    std_ratio: Floats
    score: Floats
    missing_rate: Floats
    distance: Floats
    reasons: Flags  # [REASONS, C]
    strength: Floats  # the largest of the changes, each as a multiple of the least that counts

    @property
    def drifted(self) -> Flags:
        return np.asarray(self.reasons.any(axis=0))

    @property
    def drifted_strength(self) -> Floats:
        """The strength of the channels that have drifted, and 0 for the others."""
        return np.where(self.drifted, np.fmin(self.strength, _LARGEST), 0)

    @property
    def worst_score(self) -> float | None:
        worst = float(np.fmax.reduce(self.score))
        return None if math.isnan(worst) else worst

    @property
    def any_drifted(self) -> bool:
        return bool(np.count_nonzero(self.reasons))

    @property
    def spoilt(self) -> Flags:
        """The channels whose statistics are to blame."""
        return np.asarray(self.reasons[_STATISTICS])

    @property
    def culprits(self) -> list[int]:
        """The channels that have drifted, worst first."""
        drifted = self.drifted.nonzero()[0]
        return list(drifted[(-self.strength[drifted]).argsort(kind="stable")].tolist())

    @property
    def culprit(self) -> int:
        """The worst of the channels that have drifted or, if none has, the one with the highest score."""
        return int((np.where(self.drifted, self.strength, -1) if self.any_drifted else np.fmax(self.score, 0)).argmax())

    def part(self, channels: slice | list[int]) -> "Comparison":
        return Comparison(*(values[..., channels] for values in vars(self).values()))

    def reasons_of(self, channel: int) -> list[str]:
        return [reason for reason, holds in zip(REASONS, self.reasons[:, channel].tolist(), strict=True) if holds]

    def blaming_statistics(self, channels: Flags) -> "Comparison":
        """Return a copy in which these channels' changes of mean and spread are the statistics' fault."""
        blamed = channels & self.reasons[_MOMENTS].any(axis=0)
        reasons = self.reasons.copy()
        reasons[_MOMENTS] &= ~blamed
        reasons[_STATISTICS] |= blamed
        return replace(self, reasons=reasons)

    def excusing_statistics(self, channels: Flags) -> "Comparison":
        """Return a copy in which these channels do not have the reason `statistics`."""
        reasons = self.reasons.copy()
        reasons[_STATISTICS] &= ~channels
        return replace(self, reasons=reasons)


@np.errstate(all="ignore")
def compare(deviations: Deviations) -> Comparison:
    """Apply the rules to some deviations. The numbers describe all the values; the verdict leaves out the wildest."""
    reference, moments = deviations.reference, deviations.moments
    baseline = reference.baseline
    mean, var = np.where(moments.count > 0, [moments.mean, np.fmin(moments.var, _LARGEST)], np.nan)
    center, sigma = reference.statistics
    if baseline:
        normal = baseline.profile.moments
        center, sigma = np.where(normal.count > 0, [normal.mean, np.sqrt(normal.var + reference.eps)], np.nan)
    mean_shift = np.clip((mean - center) / sigma, -_LARGEST, _LARGEST)
    std_ratio = np.minimum(np.sqrt(var + reference.eps) / sigma, _LARGEST)
    rules = WithBaseline(deviations, baseline) if baseline else WithoutBaseline(deviations)
    changes, margins = np.zeros((2, len(REASONS), len(mean)))
    for reason, shift in rules.shifts().items():
        changes[REASONS.index(reason)], margins[REASONS.index(reason)] = shift
    reasons = changes > margins
    reasons[_STATISTICS] &= reasons.sum(axis=0) == 1  # they are to blame only if nothing else changed
    return Comparison(
        mean=mean,
        var=var,
        mean_shift=mean_shift,
        std_ratio=std_ratio,
        score=np.minimum(score(mean_shift, std_ratio), _LARGEST),
        missing_rate=deviations.missing / (moments.count + deviations.missing),
        distance=rules.distance,
        reasons=reasons,
        strength=np.fmax.reduce(changes, axis=0, initial=0),
    )


def compare_all(deviations: Iterable[Deviations]) -> dict[Deviations, Comparison]:
    """Return `compare` of each. A narrow layer's comparison is all overhead, so alike layers share one."""
    compared: dict[Deviations, Comparison] = {}
    for parts, joined in alike_groups(deviations):
        whole, width = compare(joined), parts[0].reference.channels
        compared |= {part: whole.part(slice(i * width, (i + 1) * width)) for i, part in enumerate(parts)}
    return compared


def alike_groups(deviations: Iterable[Deviations]) -> Iterator[tuple[list[Deviations], Deviations]]:
    """Yield each group of deviations that can stand side by side, and that group joined into one."""
    groups: defaultdict[Hashable, list[Deviations]] = defaultdict(list)
    for each in deviations:
        groups[each.reference.layout].append(each)
    for parts in groups.values():
        yield parts, Deviations.side_by_side(parts) if len(parts) > 1 else parts[0]
