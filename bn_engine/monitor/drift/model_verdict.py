"""One verdict on a whole model. Among thousands of channels the worst always looks bad, so typical ones decide."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from bn_engine.layers.baseline import Baseline
from bn_engine.monitor.drift.comparison import REASONS, Comparison
from bn_engine.tuning import TUNING

Kind = Literal["input", "content", "statistics"]

_TUNED = TUNING.models
_LARGEST_SHIFT = 1e9  # so that a mean of shifts stays finite
_MISSING = REASONS.index("missing")


class LayerShift(NamedTuple):
    """What the verdict needs of one layer. Its shifts are in σ."""

    samples: int
    channels: int
    drifted: bool
    median: float  # its median channel's score
    leading_shift: float  # the shift of the mean that its leading few channels reach
    leading_score: float  # the score that they reach
    missing: bool  # values went missing
    spoilt: bool  # its statistics went wrong
    threshold: float
    has_baseline: bool
    chance: float  # the most that sampling alone gives its median; infinite where that is not known

    @classmethod
    def of(cls, samples: int, channels: Comparison, threshold: float, baseline: Baseline | None) -> "LayerShift":
        known = ~np.isnan(channels.score)
        scores, shifts = np.sort(channels.score[known]), np.sort(np.abs(channels.mean_shift[known]))
        median = leading_shift = leading_score = 0.0
        count = len(scores)
        if count:
            rank = min(max(round(_TUNED.leading_share * count), _TUNED.fewest_leading), (count + 1) // 2)
            median = float(scores[(count - 1) // 2] / 2 + scores[count // 2] / 2)
            leading_shift, leading_score = float(shifts[-rank]), float(scores[-rank])
        # Without a baseline a layer allows any share of gaps. But whole inputs are only lost by not being finite.
        lost_inputs = baseline is None and bool(channels.missing_rate.min() > TUNING.drift.missing_change)
        return cls(
            samples=samples,
            channels=count,
            drifted=channels.any_drifted,
            median=median,
            leading_shift=leading_shift,
            leading_score=leading_score,
            missing=lost_inputs or bool(channels.reasons[_MISSING].any()),
            spoilt=bool(channels.spoilt.any()),
            threshold=threshold,
            has_baseline=baseline is not None,
            chance=_chance(samples, channels, baseline),
        )


class ModelVerdict(NamedTuple):
    samples: int
    score: float | None  # the mean of the layers' median scores
    drifted: bool
    kind: Kind | None
    severe: bool = False  # the input has moved far enough for adapting to be worth a try


class _Depths(NamedTuple):
    """How far each part of a network has moved, in drift thresholds."""

    first: float  # the medians of the first fifth of the layers
    first_leading: float  # the scores of their leading channels
    early: float  # the medians of the first half
    middle_leading: float  # the leading channels' shifts, from 20% to 60% of the depth
    deep: float  # the medians of the last fifth
    first_chance: float
    deep_chance: float

    @classmethod
    def of(cls, readings: Sequence[LayerShift]) -> "_Depths":
        count = len(readings)
        first, early = readings[: max(count // 5, 1)], readings[: (count + 1) // 2]
        middle, deep = readings[count // 5 : max(3 * count // 5, 1)], readings[4 * count // 5 :]
        # A few channels move together, so that chance takes their median much farther.
        is_wide = sum(x.channels for x in deep) >= _TUNED.fewest_deep_channels and count >= _TUNED.fewest_layers
        return cls(
            first=_mean(x.median / x.threshold for x in first),
            first_leading=_mean(x.leading_score / x.threshold for x in first),
            early=_mean(x.median / x.threshold for x in early),
            middle_leading=_mean(x.leading_shift / x.threshold for x in middle),
            deep=_mean(x.median / x.threshold for x in deep),
            first_chance=fmean(x.chance / x.threshold for x in first) if is_wide else math.inf,
            deep_chance=fmean(x.chance / x.threshold for x in deep) if is_wide else math.inf,
        )


def judge(readings: Sequence[LayerShift], whole: bool) -> ModelVerdict:
    """Return a model's verdict from its layers' readings, which are in forward order if the model is `whole`."""
    readings = [reading for reading in readings if reading.samples]
    if not readings:
        return ModelVerdict(0, None, False, None)
    samples = max(reading.samples for reading in readings)
    score = sum(reading.median / len(readings) for reading in readings)
    if not whole:
        return ModelVerdict(samples, score, any(reading.drifted for reading in readings), None)
    if _begins_with_statistics(readings):
        return ModelVerdict(samples, score, True, "statistics")
    kind, severe = _kind(readings)
    drifted = kind is not None or any(reading.missing or reading.spoilt for reading in readings)
    return ModelVerdict(samples, score, drifted, kind, severe)


def _begins_with_statistics(readings: Sequence[LayerShift]) -> bool:
    """The earliest layer in trouble decides, since wrong statistics shift the input of every layer after them."""
    first = next((x for x in readings if x.spoilt or (x.drifted and x.median > x.threshold)), None)
    return first is not None and first.spoilt


def _kind(readings: Sequence[LayerShift]) -> tuple[Kind | None, bool]:
    """Tell a fault of the input from a change of subject by where the shift lies, and say whether it is severe.

    Light, haze and blur move most early channels. Compression moves a few middle ones, but far. A fault of colour
    moves a few of the first. Another subject, or a rotation, moves the deep layers most and the others in proportion.
    """
    moved = _Depths.of(readings)
    # Pretrained statistics come from augmented images, so against them only a broad shift means anything.
    precise = all(reading.has_baseline for reading in readings)
    beyond_chance = any(reading.drifted for reading in readings)  # by a layer's own rule
    is_narrow = precise and moved.middle_leading > _TUNED.narrow_shift + moved.deep / 2
    if beyond_chance and (moved.early > _TUNED.broad_shift or is_narrow):
        return "input", True
    least_colour_shift = math.hypot(_TUNED.colour_shift, _TUNED.leading_chance * moved.first_chance)
    is_off_colour = moved.first_leading > least_colour_shift
    has_moved = (
        is_off_colour
        or moved.deep > math.hypot(_TUNED.slight_shift, moved.deep_chance)
        or (beyond_chance and moved.deep > (_TUNED.deep_shift if precise else _TUNED.broad_shift))
        or moved.first > math.hypot(_TUNED.deep_shift, moved.first_chance)
    )
    if not has_moved:
        return None, False
    stands_out = moved.first_leading > min(_TUNED.colour_lead * moved.deep, _TUNED.colour_lead_within * moved.first)
    starts_early = moved.first > moved.deep or (is_off_colour and stands_out)
    return ("input" if starts_early else "content"), False


def _chance(samples: int, channels: Comparison, baseline: Baseline | None) -> float:
    """Return the median score that the baseline's own population hardly ever exceeds, in a sample of this size."""
    rows = samples * (1 - float(channels.missing_rate.max()))
    if baseline is None or not rows >= TUNING.drift.fewest_rows:
        return math.inf
    normal = baseline.profile
    values_a_row = max(float(normal.moments.count.max()) / normal.rows, 1)
    for_few_values = max(_TUNED.many_values_a_row / values_a_row, 1) ** _TUNED.few_values_power
    return float(_TUNED.median_chance * for_few_values * math.sqrt(1 / rows + 1 / normal.rows))


def _mean(shifts: Iterable[float]) -> float:
    return fmean(min(shift, _LARGEST_SHIFT) for shift in shifts)
