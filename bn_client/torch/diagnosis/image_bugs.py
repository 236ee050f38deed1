"""The preprocessing bugs that images can have."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from bn_client import InvalidInput
from bn_client.torch.diagnosis.repair import Repair, affine

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Numbers = float | Sequence[float] | Tensor

_EXACT = 0.01  # among some dozen photos, the darkest and the brightest pixel come this close to 0 and to 1
_OVERSHOOT = 0.1  # beyond 0 and 1, which resampling can give
_PHOTO_MEAN, _PHOTO_STD = 0.45, 0.25  # of the pixels of everyday photos


class Scaling(NamedTuple):
    """A way to make inputs from pixels between 0 and 1: pixel · gain + offset, for each channel."""

    gain: Tensor
    offset: Tensor
    bug: str = ""

    def pixels(self, values: Tensor) -> Tensor:
        return (values - self.offset) / self.gain


class ImageBugs:
    """Proposes repairs for some images [N, C, H, W], which should have been normalized with `mean` and `std`."""

    def __init__(self, inputs: Sequence[Tensor], mean: Numbers, std: Numbers) -> None:
        self._channels = inputs[0].shape[1]
        self._are_floats = inputs[0].is_floating_point()
        self._mean = _for_each_channel("mean", mean, self._channels)
        self._std = _for_each_channel("std", std, self._channels)
        self._right = Scaling(1 / self._std, -self._mean / self._std)
        by_channel = [x.transpose(0, 1).flatten(1).float() for x in inputs]
        lowest = torch.stack([x.amin(1) for x in by_channel]).amin(0)
        highest = torch.stack([x.amax(1) for x in by_channel]).amax(0)
        self._ends = torch.stack([lowest, highest]).double()
        centre = torch.stack([x.mean(1) for x in by_channel]).mean(0)
        spread = torch.stack([(x - centre[:, None]).square().mean(1) for x in by_channel]).mean(0).sqrt()
        self._band = torch.stack([centre - spread, centre + spread]).double()

    def scalings(self) -> list[Repair]:
        """Return at most three repairs: of the many wrong scalings, those that the values themselves suggest."""
        right_ends = (self._right.pixels(ends) for ends in (self._ends, self._ends.flip(1)))
        if not self._are_floats or min(_distance(ends, 0, 1) for ends in right_ends) < _EXACT:
            return []
        wrong = self._other_scalings()
        band = _PHOTO_MEAN - _PHOTO_STD, _PHOTO_MEAN + _PHOTO_STD
        likeliest = [min(wrong, key=lambda scaling: _distance(scaling.pixels(self._ends), 0, 1))]
        if _distance(likeliest[0].pixels(self._ends), 0, 1) >= _EXACT:
            likeliest.append(min(wrong, key=lambda scaling: _distance(scaling.pixels(self._band), *band)))
            # Haze and darkness narrow the range too, so only a range that no camera gives is stretched to fit.
            if self.impossible_range() and (self._ends[1] > self._ends[0]).all():
                likeliest.append(Scaling(self._ends[1] - self._ends[0], self._ends[0], self.impossible_range()))
        return [self._undoing(scaling) for scaling in {each.bug: each for each in likeliest}.values()]

    def possible_scalings(self) -> list[Repair]:
        """Return the repair for each wrong scaling that could give these values, for a scene of any brightness."""
        others = self._other_scalings() if self._are_floats else []
        return [self._undoing(each) for each in others if _are_pixels(each.pixels(self._ends))]

    def rearrangements(self) -> list[Repair]:
        """Return the repairs for another order of the colours, and for each rotation."""
        repairs = []
        if self._channels == 3:
            flip = partial(torch.flip, dims=[1])
            repairs.append(Repair("channel_order", "red and blue are swapped after normalizing", (flip,)))
            gain, offset = self._std.flip(0) / self._std, (self._mean.flip(0) - self._mean) / self._std
            if self._are_floats and ((gain != 1).any() or offset.any()):
                bug = "red and blue are swapped, as when OpenCV's BGR is taken for RGB"
                repairs.append(Repair("channel_order", bug, (flip, partial(affine, gain, offset))))
            else:
                repairs = [Repair("channel_order", "red and blue are swapped", (flip,))]
        for turns, how in ((1, "rotated by 90° clockwise"), (2, "upside down"), (3, "rotated by 90° anticlockwise")):
            repairs.append(Repair("rotation", f"the images are {how}", (partial(torch.rot90, k=turns, dims=[-2, -1]),)))
        return repairs

    def impossible_range(self) -> str:
        """Return a clause on values that no pixel can give, or an empty string if there are none."""
        if not self._are_floats or _are_pixels(self._right.pixels(self._ends)):
            return ""
        black, white = self._right.offset.min(), (self._right.offset + self._right.gain).max()
        return (
            f"the values run from {self._ends.min():.3g} to {self._ends.max():.3g}, "
            f"where this mean and σ give {black:.3g} to {white:.3g}"
        )

    def _other_scalings(self) -> list[Scaling]:
        return [x for x in self._wrong_scalings() if not torch.allclose(torch.cat(x[:2]), torch.cat(self._right[:2]))]

    def _wrong_scalings(self) -> Iterator[Scaling]:
        """Yield each mix of the mistakes that are made, the plainest first."""
        mean, std, ones = self._mean, self._std, torch.ones_like(self._mean)
        ranges = {"": 1, "are not divided by 255": 255, "are divided by 255 twice": 1 / 255}
        means = {"": mean, "have no mean subtracted": 0 * ones, "have a mean of 0.5 subtracted": ones / 2}
        stds = {"": std, "are not divided by σ": ones, "are divided by a σ of 0.5": ones / 2}
        if self._channels == 3:
            means["have ImageNet's mean subtracted"] = ones.new_tensor(IMAGENET_MEAN)
            stds["are divided by ImageNet's σ"] = ones.new_tensor(IMAGENET_STD)
        for mistakes in product(ranges, means, stds):
            top, centre, divisor = ranges[mistakes[0]], means[mistakes[1]], stds[mistakes[2]]
            yield Scaling(top / divisor, -centre / divisor, f"the pixels {' and '.join(filter(None, mistakes))}")
        gain, offset, _ = self._right
        yield Scaling(gain / std, (offset - mean) / std, "the pixels are normalized twice")
        yield Scaling(gain / 255, offset / 255, "the pixels are divided by 255 again, after normalizing")
        yield Scaling(gain * 255, offset * 255, "the pixels and their mean run to 255, but their σ does not")
        yield Scaling(255 * ones, -255 * mean, "the pixels run to 255, and only have their mean subtracted")
        yield Scaling(1 / mean.where(mean > 0, 1), -std / mean.where(mean > 0, 1), "the mean and σ are swapped")

    def _undoing(self, wrong: Scaling) -> Repair:
        gain = self._right.gain / wrong.gain
        return Repair("scaling", wrong.bug, (partial(affine, gain, self._right.offset - gain * wrong.offset),))


def _are_pixels(values: Tensor) -> bool:
    return bool(values.min() >= -_OVERSHOOT and values.max() <= 1 + _OVERSHOOT)


def _distance(ends: Tensor, low: float, high: float) -> float:
    return float((ends - ends.new_tensor([[low], [high]])).abs().mean())


def _for_each_channel(name: str, given: Numbers, channels: int) -> Tensor:
    try:
        values = torch.as_tensor(given, dtype=torch.float64, device="cpu").flatten()
    except (TypeError, ValueError):
        raise InvalidInput("invalid_value", f"{name} must be numbers, got {str(given)[:100]!r}") from None
    if given is IMAGENET_MEAN or given is IMAGENET_STD:
        values = values if channels == len(values) else values.mean(0, keepdim=True)
    if len(values) not in (1, channels):
        raise InvalidInput("shape_mismatch", f"{name} has {len(values)} numbers, and the images {channels} channels")
    if not values.isfinite().all() or (name == "std" and values.min() <= 0):
        raise InvalidInput("invalid_value", f"mean must be finite, and std above 0; got the {name} {values.tolist()}")
    return values.expand(channels)
