"""One verdict on a whole model. Among thousands of channels the worst always looks bad, so typical ones decide."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from bn_engine.monitor.drift import REASONS, Comparison

Kind = Literal["input", "content"]

# In drift thresholds. Set on six pretrained ImageNet models of three families, with some room on either side.
_BROAD_SHIFT = 1.45  # of the early layers' median channel; no subject gave more than 0.7
_NARROW_SHIFT = 1.7  # of the middle layers' leading channels, beyond half of the deep layers' median
_DEEP_SHIFT = 0.5
_LEADING_SHARE, _FEWEST_LEADING = 0.03, 3
_FAULTS = [REASONS.index("missing"), REASONS.index("statistics")]


class Reading(NamedTuple):
    """What the verdict needs of one layer."""

    samples: int
    drifted: bool
    median: float  # its median channel's score
    leading: float  # the shift of the mean that its leading few channels reach
    faulty: bool  # values went missing, or the statistics went wrong
    threshold: float
    has_baseline: bool

    @classmethod
    def of(cls, samples: int, channels: Comparison, threshold: float, has_baseline: bool) -> "Reading":
        known = ~np.isnan(channels.score)
        scores, shifts = np.sort(channels.score[known]), np.sort(np.abs(channels.mean_shift[known]))
        median = leading = 0.0
        if count := len(scores):
            rank = min(max(round(_LEADING_SHARE * count), _FEWEST_LEADING), (count + 1) // 2)
            median, leading = float(scores[(count - 1) // 2] / 2 + scores[count // 2] / 2), float(shifts[-rank])
        drifted = channels.any_drifted
        faulty = drifted and bool(channels.reasons[_FAULTS].any())
        return cls(samples, drifted, median, leading, faulty, threshold, has_baseline)


class ModelVerdict(NamedTuple):
    samples: int
    score: float | None  # the mean of the layers' median scores
    drifted: bool
    kind: Kind | None


def judge(readings: Sequence[Reading], whole: bool) -> ModelVerdict:
    """From the layers that had traffic, in forward order if the model is `whole`."""
    readings = [reading for reading in readings if reading.samples]
    if not readings:
        return ModelVerdict(0, None, False, None)
    drifted, kind = any(reading.drifted for reading in readings), None
    if whole and drifted:  # a layer's own rule has ruled out chance
        kind = _kind(readings)
        drifted = kind is not None or any(reading.faulty for reading in readings)
    score = sum(reading.median / len(readings) for reading in readings)
    return ModelVerdict(max(reading.samples for reading in readings), score, drifted, kind)


def _kind(readings: Sequence[Reading]) -> Kind | None:
    """Light, haze and blur move most early channels. Compression moves a few middle ones, but far.

    Another subject moves the deep layers most, and the others in proportion.
    """
    count = len(readings)
    early = fmean(min(x.median / x.threshold, 1e9) for x in readings[: (count + 1) // 2])
    middle = fmean(min(x.leading / x.threshold, 1e9) for x in readings[count // 5 : max(3 * count // 5, 1)])
    deep = fmean(min(x.median / x.threshold, 1e9) for x in readings[4 * count // 5 :])
    # Pretrained statistics come from augmented images, so against them only a broad shift means anything.
    precise = all(reading.has_baseline for reading in readings)
    if early > _BROAD_SHIFT or (precise and middle > _NARROW_SHIFT + deep / 2):
        return "input"
    return "content" if deep > (_DEEP_SHIFT if precise else _BROAD_SHIFT) else None
