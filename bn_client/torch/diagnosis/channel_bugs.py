"""Swapped and rescaled channels, in rows [N, C] or signals [N, C, T].

There are too many such bugs to try each on the model. But where the first BatchNorm reads the input, or one linear
layer's output, its moments under any of them follow from the input's covariance. So only the likeliest are tried.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn import functional

from bn_client.torch.diagnosis.fit import LayerFit, Normal
from bn_client.torch.diagnosis.repair import Repair, affine

_TRIED = 3  # of each kind, on the model
_MOST_WORK = 1e10  # multiplications for ranking all swaps, which take about a second
_MOST_BLIND_SWAPS = 6  # that are tried without a ranking: all those of four channels
_FACTORS = torch.logspace(-6, 6, 1201, dtype=torch.float64, device="cpu")  # 2% apart
_LEAST_FACTOR = 1.5  # a smaller one is more likely the world's doing than a unit's
_ROUND_WITHIN = 1.3  # of a power of ten. 64 rows cannot tell a factor more finely, and units mostly differ by those
_ROUND_COST = 2.0  # the power of ten may leave this many times the distance that the best factor leaves
_REPRODUCED = 0.02  # in σ: the rounding of a model in half precision


def channel_repairs(inputs: Sequence[Tensor], before: Sequence[nn.Module], first: LayerFit) -> list[Repair]:
    """Return the repairs worth trying. `before` are the modules with weights that run before the first BatchNorm."""
    channels = inputs[0].shape[1]
    stem = _Stem.of(inputs, before, first.normal, first)
    if stem is None:
        if math.comb(channels, 2) > _MOST_BLIND_SWAPS:
            return []
        return [_swap(channels, *pair) for pair in combinations(range(channels), 2)]
    swaps = sorted(combinations(range(channels), 2), key=lambda pair: stem.after_swap(*pair))
    groups = [[channel] for channel in range(channels)]
    if channels > 1:
        groups.append(list(range(channels)))
    fitted = sorted((*stem.best_factor(group), group) for group in groups)
    rescalings = [_rescale(channels, group, factor) for _, factor, group in fitted[:_TRIED] if _is_a_unit(factor)]
    return [*(_swap(channels, *pair) for pair in swaps[:_TRIED]), *rescalings]


class _Stem:
    """The first BatchNorm's input, as a linear map of patches of the model's input."""

    def __init__(self, patches: Tensor, weight: Tensor, bias: Tensor, normal: Normal) -> None:
        """The patches are [P, C, K], and the weight is [H, C, K]."""
        self._weight, self._bias, self._normal = weight, bias, normal
        flat = patches.flatten(1)
        self._mean = flat.mean(0)
        self._covariance = (flat - self._mean).T @ (flat - self._mean) / len(flat)

    @classmethod
    def of(
        cls, inputs: Sequence[Tensor], before: Sequence[nn.Module], normal: Normal, first: LayerFit
    ) -> "_Stem | None":
        """Return None unless the map gives what the model gave, and is small enough to search."""
        channels, outputs = inputs[0].shape[1], len(normal.mean)
        layer = before[0] if len(before) == 1 else None
        is_convolution = isinstance(layer, nn.Conv1d) and inputs[0].ndim == 3 and layer.groups == 1
        taps = layer.kernel_size[0] if isinstance(layer, nn.Conv1d) else 1
        if math.comb(channels, 2) * outputs * (channels * taps) ** 2 > _MOST_WORK:
            return None
        if not before:
            weight, bias = torch.eye(channels, device="cpu"), None
        elif isinstance(layer, nn.Conv1d | nn.Linear) and (is_convolution or isinstance(layer, nn.Linear)):
            weight, bias = layer.weight.detach(), layer.bias
        else:
            return None
        if weight.shape[:2] != (outputs, channels):
            return None
        patches = torch.cat([_patches(x.double(), layer) for x in inputs])
        shift = torch.zeros_like(normal.mean) if bias is None else bias.detach().cpu().double()
        stem = cls(patches, weight.cpu().double().reshape(outputs, channels, taps), shift, normal)
        mean, var = stem._moments(stem._weight)
        score = torch.hypot((mean - normal.mean) / normal.sigma, (var + normal.eps).sqrt() / normal.sigma - 1)
        return stem if torch.allclose(score, first.score, rtol=_REPRODUCED, atol=_REPRODUCED) else None

    def after_swap(self, one: int, other: int) -> float:
        """Return the distance from the baseline once these channels are swapped."""
        return float(self._distance(*self._moments(self._weight[:, _order(self._weight.shape[1], one, other)])))

    def best_factor(self, channels: list[int]) -> tuple[float, float]:
        """Return the least distance from the baseline that multiplying these channels gives, and that factor."""
        chosen = torch.zeros_like(self._weight)
        chosen[:, channels] = self._weight[:, channels]
        own, rest = chosen.flatten(1), (self._weight - chosen).flatten(1)
        factors = _FACTORS[:, None]
        mean = factors * (own @ self._mean) + rest @ self._mean + self._bias
        var = factors**2 * self._between(own, own) + 2 * factors * self._between(own, rest) + self._between(rest, rest)
        distances = self._distance(mean, var)
        distance, place = distances.min(0)
        factor = float(_FACTORS[place])
        round_factor = 10.0 ** round(math.log10(factor))
        round_distance = distances[(_FACTORS / round_factor).log().abs().argmin()]
        is_near = max(factor / round_factor, round_factor / factor) < _ROUND_WITHIN
        is_round = is_near and round_distance < _ROUND_COST * distance
        return float(distance), round_factor if is_round else factor

    def _moments(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        flat = weight.flatten(1)
        return flat @ self._mean + self._bias, self._between(flat, flat)

    def _between(self, one: Tensor, other: Tensor) -> Tensor:
        return (one @ self._covariance * other).sum(1)

    def _distance(self, mean: Tensor, var: Tensor) -> Tensor:
        ratio = (var.clamp(min=0) + self._normal.eps).sqrt() / self._normal.sigma
        return (((mean - self._normal.mean) / self._normal.sigma) ** 2 + ratio.log() ** 2).mean(-1)


def _patches(x: Tensor, layer: nn.Module | None) -> Tensor:
    if not isinstance(layer, nn.Conv1d):
        return x.movedim(1, -1).reshape(-1, x.shape[1], 1)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = functional.pad(x, layer._reversed_padding_repeated_twice, mode)
    reach = layer.dilation[0] * (layer.kernel_size[0] - 1) + 1
    return padded.unfold(2, reach, layer.stride[0])[..., :: layer.dilation[0]].transpose(1, 2).flatten(0, 1)


def _is_a_unit(factor: float) -> bool:
    """A factor at the end of the range only wipes a channel out, or blows up one that is empty."""
    return max(factor, 1 / factor) >= _LEAST_FACTOR and float(_FACTORS[1]) < factor < float(_FACTORS[-2])


def _order(channels: int, one: int, other: int) -> list[int]:
    order = list(range(channels))
    order[one], order[other] = other, one
    return order


def _reorder(order: list[int], x: Tensor) -> Tensor:
    return x[:, order]


def _swap(channels: int, one: int, other: int) -> Repair:
    bug = f"the channels {one} and {other} are swapped"
    return Repair("channel_order", bug, (partial(_reorder, _order(channels, one, other)),))


def _rescale(channels: int, group: list[int], factor: float) -> Repair:
    gain = _FACTORS.new_ones(channels)
    gain[group] = factor
    which = f"channel {group[0]} is" if len(group) == 1 else "all channels are"
    size = f"{1 / factor:.3g} times too large" if factor < 1 else f"{factor:.3g} times too small"
    return Repair("scaling", f"{which} about {size}", (partial(affine, gain, 0 * gain),))
