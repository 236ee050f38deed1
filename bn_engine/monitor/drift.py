"""How traffic compares with a reference, channel by channel, and since when it has differed."""

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bn_engine.arrays import Floats
from bn_engine.monitor.evidence import Evidence, Reference
from bn_engine.monitor.rules import WithBaseline, WithoutBaseline
from bn_engine.monitor.traffic import MISSING, Traffic

Flags = NDArray[np.bool_]

REASONS = ("missing", "shape", "mean", "spread", "statistics")

_LARGEST = sys.float_info.max


@dataclass(frozen=True)
class Comparison:
    """Per channel. NaN where a channel had no values."""

    mean: Floats
    var: Floats
    mean_shift: Floats  # in the reference's σ
    std_ratio: Floats
    score: Floats  # the Wasserstein-2 distance between the two Gaussians
    missing_rate: Floats
    distance: Floats
    reasons: Flags  # [REASONS, C]
    strength: Floats  # the largest of the changes, each as a multiple of the least that counts

    @property
    def drifted(self) -> Flags:
        return np.asarray(self.reasons.any(axis=0))

    @property
    def worst_score(self) -> float | None:
        worst = float(np.fmax.reduce(self.score))
        return None if math.isnan(worst) else worst

    @property
    def culprits(self) -> list[int]:
        """The channels that have drifted, worst first."""
        drifted = np.flatnonzero(self.drifted)
        return [*map(int, drifted[np.argsort(-self.strength[drifted], kind="stable")])]

    @property
    def culprit(self) -> int:
        """The worst of the channels that have drifted or, if none has, the one with the highest score."""
        return next(iter(self.culprits), int(np.nan_to_num(self.score).argmax()))

    def part(self, channels: slice | list[int]) -> "Comparison":
        return Comparison(*(values[..., channels] for values in vars(self).values()))

    def reasons_of(self, channel: int) -> list[str]:
        return [reason for reason, holds in zip(REASONS, self.reasons[:, channel], strict=True) if holds]


@np.errstate(all="ignore")
def compare(evidence: Evidence) -> Comparison:
    """The numbers describe all the values. The verdict leaves out the few wildest."""
    reference, traffic, baseline = evidence.reference, evidence.traffic, evidence.reference.baseline
    moments, missing = traffic.moments, traffic.table[MISSING]
    mean, var = np.where(moments.count > 0, [moments.mean, np.fmin(moments.var, _LARGEST)], np.nan)
    center, sigma = reference.statistics
    if baseline:
        normal = baseline.profile.moments
        center, sigma = np.where(normal.count > 0, [normal.mean, np.sqrt(normal.var + reference.eps)], np.nan)
    mean_shift = np.clip((mean - center) / sigma, -_LARGEST, _LARGEST)
    std_ratio = np.minimum(np.sqrt(var + reference.eps) / sigma, _LARGEST)
    score = np.minimum(np.hypot(mean_shift, std_ratio - 1), _LARGEST)
    missing_rate = missing / (moments.count + missing)
    rules = WithBaseline(evidence, baseline) if baseline else WithoutBaseline(evidence)
    changes, margins = np.zeros((2, len(REASONS), len(mean)))
    for reason, finding in rules.findings().items():
        changes[REASONS.index(reason)], margins[REASONS.index(reason)] = finding
    reasons = changes > margins
    reasons[REASONS.index("statistics")] &= reasons.sum(axis=0) == 1  # they are to blame only if nothing else changed
    strength, distance = np.fmax.reduce(changes, axis=0, initial=0), rules.distance
    return Comparison(mean, var, mean_shift, std_ratio, score, missing_rate, distance, reasons, strength)


def compare_all(evidence: Iterable[Evidence]) -> dict[Evidence, Comparison]:
    """`compare` for each. For a narrow layer that is all overhead, so alike ones go through it together."""
    alike: defaultdict[Hashable, list[Evidence]] = defaultdict(list)
    for each in evidence:
        alike[each.reference.layout].append(each)
    compared: dict[Evidence, Comparison] = {}
    for parts in alike.values():
        whole = compare(Evidence.side_by_side(parts) if len(parts) > 1 else parts[0])
        width = parts[0].reference.channels
        compared |= {part: whole.part(slice(i * width, (i + 1) * width)) for i, part in enumerate(parts)}
    return compared


def onset(steps: Sequence[Iterable[Traffic]], channel: int, reference: Reference) -> int:
    """The step at which `channel` most likely changed: the suffix that departs most significantly."""
    if len(steps) == 1:
        return 0
    suffixes: list[Evidence] = []
    narrow = reference.channel(channel)
    for step in reversed(steps):
        suffixes.append(Evidence(narrow, (traffic.channel(channel) for traffic in step)))
        if len(suffixes) > 1:
            suffixes[-1].absorb(suffixes[-2])
    joined = Evidence.side_by_side(suffixes)
    return len(steps) - 1 - int(np.argmax(compare(joined).strength * np.sqrt(joined.traffic.samples)))
