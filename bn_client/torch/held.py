"""The statistics that each module was last given by this library, so that a watcher can tell any other change."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from bn_client import LayerInfo
from bn_client.torch.entries import PARAMETERS
from bn_client.torch.modules import BatchNorm, statistics_of, thaw_compiled_code
from bn_core.arrays import Floats

_RELATIVE_ROUNDING = 0.01  # of statistics that are held in bfloat16
_ABSOLUTE_ROUNDING = 1e-6  # and of those that underflow float16


class Held(NamedTuple):
    statistics: Floats  # the mean and the variance, [2, C]
    layer: LayerInfo | None = None  # the version that they are, or were made from

    def version_of(self, name: str) -> int | None:
        return self.layer.version if self.layer and self.layer.name == name else None

    def has_parameters_of(self, other: "Held") -> bool:
        """Say whether γ and β are the same, as far as that is known."""
        if self.layer is None or other.layer is None:
            return self.layer is other.layer
        return all(np.array_equal(getattr(self.layer, x), getattr(other.layer, x)) for x in PARAMETERS)


held: "weakref.WeakKeyDictionary[nn.Module, Held]" = weakref.WeakKeyDictionary()


def are_alike(one: Floats, other: Floats) -> bool:
    """Say whether two sets of statistics differ by no more than a cast to another floating type."""
    return bool(np.allclose(one, other, _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING, equal_nan=True))


def misfit(statistics: Floats, other: Floats, eps: float) -> float:
    """Return how far some statistics lie from others, in their σ and in the median channel, as drift scores it."""
    sigma, other_sigma = np.sqrt(statistics[1] + eps), np.sqrt(other[1] + eps)
    scores = np.hypot((other[0] - statistics[0]) / sigma, other_sigma / sigma - 1)
    return float(np.median(np.nan_to_num(scores, nan=np.inf)))


def take_as_it_is(module: BatchNorm) -> None:
    """Note a module's present statistics. It keeps its version only if they are still the same."""
    if nn.parameter.is_lazy(module.running_mean) or module.running_mean.is_meta:
        return
    now = statistics_of(module)
    if module not in held or not are_alike(now, held[module].statistics):
        held[module] = Held(now)


@contextmanager
def changing(modules: Mapping[str, BatchNorm]) -> Iterator[dict[str, Held]]:
    """Let these modules be changed, all or none. The block puts what each then holds into the dict that it gets."""
    before = {path: held.pop(module, None) for path, module in modules.items()}  # a watcher judges none meanwhile
    tensors = [x for module in modules.values() for x in module.state_dict().values() if not nn.parameter.is_lazy(x)]
    copies, after = [x.clone() for x in tensors], dict[str, Held]()
    # Tensors that were made under `inference_mode` can be changed only within it.
    with torch.inference_mode(any(x.is_inference() for x in tensors)), torch.no_grad():
        try:
            yield after
        except BaseException:
            after.clear()
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.copy_(copy)
            raise
        finally:
            held.update({modules[path]: own for path, own in (before | after).items() if own})
            thaw_compiled_code()


def set_statistics(modules: Mapping[str, BatchNorm], statistics: Mapping[str, Floats]) -> None:
    """Give these modules another mean and variance, in place."""
    layers = {path: own.layer for path in statistics if (own := held.get(modules[path]))}
    with changing({path: modules[path] for path in statistics}) as after:
        for path, new in statistics.items():
            modules[path].running_mean.copy_(torch.from_numpy(new[0]))
            modules[path].running_var.copy_(torch.from_numpy(new[1]))
            after[path] = Held(new, layers.get(path))


@contextmanager
def trying(modules: Mapping[str, BatchNorm], statistics: Mapping[str, Floats], keep: bool = False) -> Iterator[None]:
    """Give these modules another mean and variance within the block. With `keep`, only an error undoes that."""
    kept = {path: statistics_of(modules[path]) for path in statistics}
    noted = {modules[path]: held.get(modules[path]) for path in statistics}
    set_statistics(modules, statistics)
    is_kept = False
    try:
        yield
        is_kept = keep
    finally:
        if not is_kept:
            set_statistics(modules, kept)
            held.update({module: own for module, own in noted.items() if own})
