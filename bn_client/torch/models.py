"""Moving the BatchNorm layers of a model to the service and back."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from bn_client import Client, Conflict, InvalidInput, LayerInfo
from bn_client.torch.entries import dotted, layer_entries, layer_name
from bn_client.torch.state_dicts import Upload, send


def publish(model: nn.Module, client: Client, prefix: str) -> list[LayerInfo]:
    """Store each BatchNorm of a model, with its eps and momentum, as the layer `PREFIX.module.path`."""
    uploads = []
    for path, module in batchnorm_modules(model).items():
        entries = module.state_dict(prefix=f"{path}." if path else "")
        uploads.append(Upload.of(entries, prefix, path, module.eps, module.momentum))
    return send(client, uploads)


def load(model: nn.Module, client: Client, prefix: str, *, snapshot: str | None = None) -> list[LayerInfo]:
    """Set each BatchNorm of a model, with its eps and momentum, from its layer: all of them, or none."""
    modules = batchnorm_modules(model)
    layers = [client.get(layer_name(prefix, path), snapshot=snapshot) for path in modules]
    for (path, module), layer in zip(modules.items(), layers, strict=True):
        _require_fit(path, module, layer)
    for module, layer in zip(modules.values(), layers, strict=True):
        module.load_state_dict(layer_entries(layer), strict=False)
        module.eps, module.momentum = layer.config["eps"], layer.config["momentum"]
    return layers


def batchnorm_modules(model: nn.Module) -> dict[str, _BatchNorm]:
    """The modules that keep running statistics, by the paths that they have without any wrapper."""
    modules = {
        dotted(*(part for part in path.split(".") if part != "_orig_mod")): module  # torch.compile's wrapper
        for path, module in _without_replication(model).named_modules()
        if isinstance(module, _BatchNorm) and module.running_mean is not None
    }
    if not modules:
        raise InvalidInput("invalid_value", f"{type(model).__name__} has no torch BatchNorm with running statistics")
    return modules


def _without_replication(model: Any) -> nn.Module:
    while isinstance(
        inner := getattr(model, "_orig_mod", model), nn.DataParallel | nn.parallel.DistributedDataParallel
    ):
        model = inner.module
    return model  # type: ignore[no-any-return]


def _require_fit(path: str, module: _BatchNorm, layer: LayerInfo) -> None:
    def refuse(reason: str) -> Conflict:
        return Conflict("config_conflict", f"layer {layer.name!r} does not fit the module {path!r}: {reason}")

    if layer.config["num_features"] != module.num_features:
        raise refuse(f"it has {layer.config['num_features']} channels, not {module.num_features}")
    if layer.config["affine"] != module.affine:
        raise refuse(f"affine is {layer.config['affine']}, not {module.affine}")
    for field, values in layer_entries(layer).items():
        target = getattr(module, field)
        if target is None:
            if values.any():
                raise refuse(f"the module has no {field}, and the layer's is not 0")
        elif target.is_meta:
            raise refuse("the module is on the meta device, which holds no values")
        elif not torch.isfinite(values.to(target.dtype)).all():
            raise refuse(f"its {field} overflows {target.dtype}")
