"""How traffic compares with a reference, channel by channel, and since when it has differed."""

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from bn_engine.arrays import Floats
from bn_engine.monitor.evidence import Evidence
from bn_engine.monitor.rules import WithBaseline, WithoutBaseline
from bn_engine.monitor.traffic import MISSING

Flags = NDArray[np.bool_]

REASONS = ("missing", "shape", "mean", "spread", "statistics")

_LARGEST = sys.float_info.max
_PRIOR_ROWS = 2  # of the reference's variance, or one row alone would look like a stuck channel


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
    def any_drifted(self) -> bool:
        return bool(np.count_nonzero(self.reasons))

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
    compared: dict[Evidence, Comparison] = {}
    for parts, joined in _alike(evidence):
        whole, width = compare(joined), parts[0].reference.channels
        compared |= {part: whole.part(slice(i * width, (i + 1) * width)) for i, part in enumerate(parts)}
    return compared


def _alike(evidence: Iterable[Evidence]) -> Iterator[tuple[list[Evidence], Evidence]]:
    """The groups that can stand side by side, and each of them as one."""
    groups: defaultdict[Hashable, list[Evidence]] = defaultdict(list)
    for each in evidence:
        groups[each.reference.layout].append(each)
    for parts in groups.values():
        yield parts, Evidence.side_by_side(parts) if len(parts) > 1 else parts[0]


def total(steps: Sequence[Evidence]) -> Evidence:
    together = Evidence(steps[0].reference)
    for step in steps:
        together.absorb(step)
    return together


def onset(steps: Sequence[Evidence]) -> int:
    """The step at which one channel most likely changed. Of the suffixes that are drifted, it is the least likely."""
    return onsets([steps])[0]


def onsets(channels: Iterable[Sequence[Evidence]]) -> list[int]:
    """`onset` for each, in one pass of the rules."""
    suffixes = [[*accumulate(reversed(steps), lambda later, step: total([step, later]))][::-1] for steps in channels]
    surprise: dict[Evidence, float] = {}
    for parts, joined in _alike(suffix for own in suffixes if len(own) > 1 for suffix in own):
        surprise.update(zip(parts, _surprise(joined).tolist(), strict=True))
    return [max(range(len(own)), key=lambda step: surprise.get(own[step], 0)) for own in suffixes]


@np.errstate(all="ignore")
def _surprise(evidence: Evidence) -> Floats:
    """The largest log-likelihood ratio among the reasons that hold. Unlike a score, it falls with every clean row."""
    compared, tamed, baseline = compare(evidence), evidence.tamed(), evidence.reference.baseline
    missing, shape, mean, spread, _ = compared.reasons
    samples, rate = evidence.traffic.samples, compared.missing_rate
    rows = np.minimum(tamed.count, samples)
    var = (rows * tamed.var + _PRIOR_ROWS) / (rows + _PRIOR_ROWS)
    usual = np.clip(baseline.profile.missing_rate if baseline else 0, 1e-3, 1 - 1e-3)
    gaps = np.nansum([rate * np.log(rate / usual), (1 - rate) * np.log((1 - rate) / (1 - usual))], axis=0)
    ratios = [
        missing * samples * gaps,
        shape * rows * compared.distance**2,
        mean * rows * tamed.shift**2 / 2,
        spread * rows * (tamed.shift**2 + tamed.var - 1 - np.log(var)) / 2,
    ]
    return np.asarray(np.fmax.reduce(ratios, axis=0, initial=0))
