"""Finding a model's BatchNorm modules."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.optim.swa_utils import AveragedModel

from bn_client import InvalidInput
from bn_client.torch.entries import PARAMETERS, STATISTICS, uncompiled
from bn_client.torch.weights import own_weights
from bn_client.watch.watcher import WITHOUT_BATCHNORM
from bn_core.arrays import Floats

BatchNorm = Any  # torch's own, or a frozen one, which has the same tensors but no common base class


USUAL_EPS = 1e-5  # for a frozen module, which may name none


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every module, by the path that it has without any wrapper. One that has several paths comes under its first."""
    return {
        uncompiled(path): module
        for path, module in unwrapped(model).named_modules()
        if "parametrizations" not in path.split(".")  # their result counts as their owner's weight
    }


def batchnorm_modules(model: nn.Module) -> dict[str, BatchNorm]:
    """The modules that keep running statistics, by the paths that they have without any wrapper."""
    modules = {
        path: module
        for path, module in named_modules(model).items()
        if (isinstance(module, _BatchNorm) and module.running_mean is not None) or is_frozen(module)
    }
    if not modules:
        refuse_torchscript(model)
        raise InvalidInput(
            "invalid_value",
            f"{type(model).__name__} has no torch BatchNorm with running statistics; {WITHOUT_BATCHNORM}",
        )
    return modules


def refuse_torchscript(model: nn.Module) -> None:
    """Refuse a model of which some BatchNorm, or the whole, runs as TorchScript. No hook is called in there."""
    for path, module in named_modules(model).items():
        if isinstance(module, torch.jit.ScriptModule) and (not path or hasattr(module, "running_mean")):
            raise InvalidInput(
                "invalid_value",
                f"{repr(path) if path else 'this model'} is traced or scripted, so its layers' inputs cannot be seen; "
                "use the module that it was made from, or export that to ONNX and use bn_client.onnx",
            )


def other_paths(model: nn.Module, modules: Mapping[str, BatchNorm]) -> dict[str, str]:
    """Return the further paths of those modules that the model holds more than once, each with the first."""
    first = {module: path for path, module in modules.items()}
    every = unwrapped(model).named_modules(remove_duplicate=False)
    return {uncompiled(path): first[x] for path, x in every if x in first and uncompiled(path) != first[x]}


def entries_in_effect(module: BatchNorm) -> dict[str, Tensor]:
    """Return the state dict that a plain BatchNorm with this module's output would have."""
    entries = module.state_dict()
    weights = own_weights(module)
    for field in (field for field in PARAMETERS if field not in entries):
        if isinstance(getattr(module, field, None), Tensor):
            entries[field] = weights[field] if field in weights else getattr(module, field)
    return dict(entries)


def is_frozen(module: nn.Module) -> bool:
    """As in torchvision, timm, detectron2 and DETR."""
    if isinstance(module, _BatchNorm | _InstanceNorm) or "running_mean" not in {
        **module._buffers,
        **module._parameters,
    }:
        return False
    vectors = (getattr(module, field, None) for field in STATISTICS + PARAMETERS)
    return all(isinstance(vector, Tensor) and vector.ndim == 1 for vector in vectors)


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(part, "_orig_mod") or part._compiled_call_impl for part in model.modules())


def thaw_compiled_code() -> None:
    """Have code compiled again if Inductor's freezing may have folded old statistics into it.

    Freezing can be asked for in many ways, and leaves no mark on the model. But only it imports this module.
    """
    if "torch._inductor.freezing" in sys.modules:
        torch.compiler.reset()


def unwrapped(model: Any) -> nn.Module:
    """Return the model within the wrappers that replicate or average it."""
    while _is_wrapper(getattr(model, "_orig_mod", model)):
        model = model.module
    return model  # type: ignore[no-any-return]


def _is_wrapper(model: nn.Module) -> bool:
    is_timms_average = type(model).__module__ == "timm.utils.model_ema"
    return is_timms_average or isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel | AveragedModel)


def statistics_of(module: BatchNorm) -> Floats:
    """Return a copy of the mean and the variance, [2, C]. It is widened on the host, since MPS has no float64."""
    return torch.stack([module.running_mean, module.running_var]).detach().cpu().double().numpy()


def eps_of(module: BatchNorm) -> float:
    return float(getattr(module, "eps", USUAL_EPS))


def missing_from(model: nn.Module, modules: Mapping[str, BatchNorm]) -> list[str]:
    """Return those of these modules that the model no longer has, as after `fuse_modules`."""
    present = set(model.modules())
    return [path for path, module in modules.items() if module not in present]
