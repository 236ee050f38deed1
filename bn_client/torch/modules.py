"""Finding a model's BatchNorm modules, and remembering which version of a layer each one holds."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from bn_client import InvalidInput, LayerInfo
from bn_client.torch.entries import PARAMETERS, STATISTICS, uncompiled

BatchNorm = Any  # torch's own, or a frozen one, which has the same tensors but no common base class


class _Held(NamedTuple):
    layer: str
    version: int
    statistics: Tensor


_held: "weakref.WeakKeyDictionary[nn.Module, _Held]" = weakref.WeakKeyDictionary()


def batchnorm_modules(model: nn.Module) -> dict[str, BatchNorm]:
    """The modules that keep running statistics, by the paths that they have without any wrapper."""
    modules = {
        uncompiled(path): module
        for path, module in without_replication(model).named_modules()
        if (isinstance(module, _BatchNorm) and module.running_mean is not None) or is_frozen(module)
    }
    if not modules:
        raise InvalidInput("invalid_value", f"{type(model).__name__} has no torch BatchNorm with running statistics")
    return modules


def is_frozen(module: nn.Module) -> bool:
    """As in torchvision, timm, detectron2 and DETR."""
    own = {**module._buffers, **module._parameters}
    return not isinstance(module, _BatchNorm | _InstanceNorm) and all(
        (tensor := own.get(field)) is not None and tensor.ndim == 1 for field in STATISTICS + PARAMETERS
    )


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(part, "_orig_mod") or part._compiled_call_impl for part in model.modules())


def without_replication(model: Any) -> nn.Module:
    while isinstance(
        inner := getattr(model, "_orig_mod", model), nn.DataParallel | nn.parallel.DistributedDataParallel
    ):
        model = inner.module
    return model  # type: ignore[no-any-return]


def statistics_of(module: BatchNorm) -> Tensor:
    """A copy of the mean and the variance, [2, C]."""
    return torch.stack([module.running_mean, module.running_var]).detach()


def note_held(module: BatchNorm, layer: LayerInfo) -> None:
    _held[module] = _Held(layer.name, layer.version, statistics_of(module))


def forget_if_changed(module: BatchNorm) -> None:
    if (held := _held.get(module)) and not torch.equal(now := statistics_of(module), held.statistics.to(now)):
        del _held[module]


def held_version(module: BatchNorm, name: str) -> int | None:
    held = _held.get(module)
    return held.version if held and held.layer == name else None
