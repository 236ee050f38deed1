"""The weights that a model's statistics depend on, and a fingerprint by which to know them again."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from bn_client import LayerInfo

_FORMAT = "torch-1:"  # begins a fingerprint, so that one written by another program is not misread
_SPOT_CHECKS = 4  # values of each tensor. The signs show most retraining, and these show the lightest
_MOST_TENSORS = 200  # of one layer, which keeps its fingerprint within the service's limit
_RELATIVE_ROUNDING = 2**-7  # twice bfloat16's, since a weight may have been cast more than once
_ABSOLUTE_ROUNDING = 2**-24  # the least number that float16 holds


class _Mark(NamedTuple):
    """What survives a change of dtype: the signs exactly, and the sizes within rounding."""

    signs: int
    sizes: list[float]  # the root mean square, and then a few values

    @classmethod
    def of(cls, weight: Tensor) -> "_Mark":
        values = weight.detach().to_dense().flatten().cpu()
        values = torch.view_as_real(values).flatten() if values.is_complex() else values
        values = values.float()
        spots = values[:: math.ceil(len(values) / _SPOT_CHECKS)]
        sizes = [float(values.square().mean().sqrt()), *spots.tolist()]
        return cls(zlib.crc32(values.signbit().numpy().tobytes()), [float(f"{size:.5g}") for size in sizes])

    def matches(self, other: "_Mark") -> bool:
        return (self.signs, len(self.sizes)) == (other.signs, len(other.sizes)) and all(
            math.isclose(ours, theirs, rel_tol=_RELATIVE_ROUNDING, abs_tol=_ABSOLUTE_ROUNDING)
            for ours, theirs in zip(self.sizes, other.sizes, strict=True)
            if math.isfinite(ours) or math.isfinite(theirs)
        )


def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters as they take effect: pruned or parametrized, and under their plain names."""
    weights: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    for name in [name.removesuffix("_orig") for name in weights if name.endswith("_orig")]:
        mask = getattr(module, f"{name}_mask", None)
        if mask is not None:  # the attribute itself is stale between an optimizer's step and the next pass
            weights[name] = weights.pop(f"{name}_orig") * mask
    if parametrize.is_parametrized(module):
        was_training = module.parametrizations.training  # type: ignore[union-attr]
        module.parametrizations.eval()  # type: ignore[union-attr]  # spectral_norm changes as it is read in training
        weights |= {name: getattr(module, name) for name in module.parametrizations}  # type: ignore[union-attr]
        module.parametrizations.train(was_training)  # type: ignore[union-attr]
    return weights


@torch.no_grad()
def fingerprints(modules: Mapping[str, nn.Module], batchnorms: Iterable[str]) -> dict[str, str]:
    """Return for each BatchNorm the fingerprint of the weights between the one before it and itself.

    `modules` are all of the model's, by path, in the order in which they run. A BatchNorm's own γ and β are left
    out, since they travel with its statistics.
    """
    layers, found = set(batchnorms), {}
    waiting: list[tuple[str, Tensor]] = []
    for path, module in modules.items():
        if path not in layers:
            waiting += [(f"{path}.{name}", x) for name, x in own_weights(module).items() if _has_values(x)]
        elif waiting:
            some = waiting[:: math.ceil(len(waiting) / _MOST_TENSORS)]
            found[path] = _FORMAT + json.dumps({name: _Mark.of(x) for name, x in some}, separators=(",", ":"))
            waiting = []
    return found


@torch.no_grad()
def first_other_weight(modules: Mapping[str, nn.Module], layers: Iterable[LayerInfo]) -> str | None:
    """Return the name of a weight that the model lacks, or that differs from what the layers were published with."""
    for layer in layers:
        if not (layer.fingerprint and layer.fingerprint.startswith(_FORMAT)):
            continue
        for name, mark in json.loads(layer.fingerprint.removeprefix(_FORMAT)).items():
            path, _, field = name.rpartition(".")
            weight = own_weights(modules[path]).get(field) if path in modules else None
            if weight is None or not _has_values(weight) or not _Mark.of(weight).matches(_Mark(*mark)):
                return str(name.removeprefix("."))
    return None


def _has_values(weight: Tensor) -> bool:
    return not (nn.parameter.is_lazy(weight) or weight.is_meta or not weight.numel())
