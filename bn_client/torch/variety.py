"""Whether some inputs vary enough to stand for a distribution."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_FROZEN_SHARE = 0.01  # inputs that differ by less than this share of their own contrast are one and the same
_BLANK_CONTRAST = 0.02  # in normalized units, which is one grey level. A photo at 12% of its light has 0.1
_COARSE, _FINE = 8, 32  # the sides of thumbnails, for telling scenes apart and for finding bars
_SAME_SCENE_COSINE = 0.7  # between signatures. The nearest of 64 photos typically has 0.3 to 0.6, and of frames 0.8 up
_SAME_SCENE_CORRELATION = 0.6  # between thumbnails. It parts inputs whose signatures only share a large shift
_SAME_BACKGROUND = 0.5  # the mean correlation of two thumbnails. Photos of one subject have under 0.2
_SAME_SMALL_IMAGE = 0.97  # two digits of one class correlate by 0.8
_SCENES_AN_INPUT = 0.6  # varied photos gave at least 0.85, however spoiled, and 16 scenes in 64 frames at most 0.4
_ENOUGH_SCENES = 48  # however often each one comes
_SAME_ROW_SIGMAS = 0.05  # between the signatures of two rows of a table
_DEAD_SHARE = 0.15  # a part of the frame shows nothing if it varies by less than this share of what the rest does
_BAR_SHARE = _DEAD_SHARE / 4  # of an image's contrast, within a bar. A clear sky is nearly plain, and a bar wholly
_GREY_CORRELATION = 0.999  # between the colour channels. Photos have about 0.9


def is_frozen(inputs: Sequence[Tensor]) -> bool:
    """Say whether there are several inputs, and they are one and the same."""
    if len({x.shape[1:] for x in inputs}) != 1 or sum(map(len, inputs)) < 2:
        return False
    first = inputs[0][0].double()
    change = max(float((x.double() - first).square().flatten(1).mean(1).max()) for x in inputs) ** 0.5
    contrast = float(first.flatten(1).std(1, correction=0).mean()) if first.ndim > 1 else 0
    return bool(change <= _FROZEN_SHARE * contrast)


def is_blank(inputs: Sequence[Tensor]) -> bool:
    """Say whether nearly all the images show nothing but a sensor's noise, which their thumbnails average out."""
    if not inputs or inputs[0].ndim != 4 or min(inputs[0].shape[2:]) < 2:
        return False
    contrasts = _thumbnails(inputs, _COARSE).flatten(2).std(2).mean(1)
    return bool(contrasts.quantile(0.9) < _BLANK_CONTRAST)


def shares_a_background(inputs: Sequence[Tensor]) -> bool:
    """Say whether images are mostly one picture, as a fixed camera's are."""
    if not inputs or inputs[0].ndim != 4 or min(min(x.shape[2:]) for x in inputs) <= _FINE:  # digits all look alike
        return False
    thumbnails = _thumbnails(inputs, _COARSE).flatten(2)
    pictures = functional.normalize((thumbnails - thumbnails.mean(2, keepdim=True)).flatten(1), dim=1)
    return bool(pictures.mean(0).square().sum() > _SAME_BACKGROUND)


def few_scenes(inputs: Sequence[Tensor], signatures: Tensor) -> int | None:
    """Return how many scenes the inputs show, if those are too few to stand for a distribution."""
    scenes = _count_scenes(inputs, signatures)
    return round(scenes) if scenes < min(_SCENES_AN_INPUT * len(signatures), _ENOUGH_SCENES) else None


def _count_scenes(inputs: Sequence[Tensor], signatures: Tensor) -> float:
    """Return how many different things the inputs show. Each counts as 1 ÷ the number that are like it."""
    if inputs and inputs[0].ndim == 2:
        alike = torch.cdist(signatures, signatures) < _SAME_ROW_SIGMAS * signatures.shape[1] ** 0.5
    else:
        alike = _cosines(signatures) > _SAME_SCENE_COSINE
    if inputs and inputs[0].ndim > 2 and sum(map(len, inputs)) == len(signatures):
        thumbnails = _thumbnails(inputs, _COARSE).flatten(2)
        least = (
            _SAME_SMALL_IMAGE if inputs[0].ndim == 4 and max(inputs[0].shape[2:]) <= _FINE else _SAME_SCENE_CORRELATION
        )
        alike &= _cosines((thumbnails - thumbnails.mean(2, keepdim=True)).flatten(1)) > least
    return float((1 / alike.sum(1).clamp(min=1)).sum())


def dead_share(inputs: Sequence[Tensor]) -> float:
    """Return the share of the images that shows nothing: what is the same in all of them, and plain bars in any."""
    if not inputs or inputs[0].ndim != 4 or min(inputs[0].shape[2:]) < _COARSE:
        return 0
    grey = _thumbnails(inputs, _FINE).mean(1)
    change = grey.std(0)
    is_fixed = change < _DEAD_SHARE * change.quantile(0.9)
    least = _BAR_SHARE * grey.std((1, 2), keepdim=True)
    is_bar = (grey.std(1, keepdim=True) < least) | (grey.std(2, keepdim=True) < least)
    return float((is_fixed | is_bar).double().mean())


def is_grey(inputs: Sequence[Tensor]) -> bool:
    """Say whether images of three channels have lost their colour."""
    if not inputs or inputs[0].ndim != 4 or inputs[0].shape[1] != 3:
        return False
    channels = _thumbnails(inputs, _COARSE).transpose(0, 1).flatten(1)
    return bool(torch.corrcoef(channels).min() > _GREY_CORRELATION)


def _thumbnails(inputs: Sequence[Tensor], side: int) -> Tensor:
    """Return images as [N, C, side, side], and signals of any other shape as [N, C, side²]. None is enlarged."""
    if inputs[0].ndim == 4:
        side = min(side, *(min(x.shape[2:]) for x in inputs))
        return torch.cat([functional.adaptive_avg_pool2d(x.float(), side) for x in inputs]).double()
    length = min(side**2, *(x[0, 0].numel() for x in inputs))
    return torch.cat([functional.adaptive_avg_pool1d(x.flatten(2).float(), length) for x in inputs]).double()


def _cosines(rows: Tensor) -> Tensor:
    directions = functional.normalize(rows, dim=1)
    return directions @ directions.T
