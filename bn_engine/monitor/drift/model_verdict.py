"""One verdict on a whole model. Among thousands of channels the worst always looks bad, so typical ones decide."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from bn_engine.monitor.drift.comparison import REASONS, Comparison
from bn_engine.tuning import TUNING

Kind = Literal["input", "content"]

_TUNED = TUNING.models
_LARGEST_SHIFT = 1e9  # so that a mean of shifts stays finite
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
        count = len(scores)
        if count:
            rank = min(max(round(_TUNED.leading_share * count), _TUNED.fewest_leading), (count + 1) // 2)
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
    """Return a model's verdict from its layers' readings, which are in forward order if the model is `whole`."""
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
    """Tell a fault of the input from a change of subject, by where in the network the shift lies.

    Light, haze and blur move most early channels. Compression moves a few middle ones, but far.
    Another subject moves the deep layers most, and the others in proportion.
    """
    count = len(readings)
    early = fmean(min(x.median / x.threshold, _LARGEST_SHIFT) for x in readings[: (count + 1) // 2])
    middle = fmean(min(x.leading / x.threshold, _LARGEST_SHIFT) for x in readings[count // 5 : max(3 * count // 5, 1)])
    deep = fmean(min(x.median / x.threshold, _LARGEST_SHIFT) for x in readings[4 * count // 5 :])
    # Pretrained statistics come from augmented images, so against them only a broad shift means anything.
    precise = all(reading.has_baseline for reading in readings)
    if early > _TUNED.broad_shift or (precise and middle > _TUNED.narrow_shift + deep / 2):
        return "input"
    return "content" if deep > (_TUNED.deep_shift if precise else _TUNED.broad_shift) else None
