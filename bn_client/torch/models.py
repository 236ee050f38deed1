"""Moving the BatchNorm layers of a model to the service and back."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bn_client import Client, Conflict, LayerInfo, NotFound, Shard
from bn_client.torch.entries import COUNTER, equivalent_entries, layer_name, own_eps, relative
from bn_client.torch.modules import BatchNorm, batchnorm_modules, is_frozen, note_held
from bn_client.torch.passes import Tallies, each_batch, not_traffic, run
from bn_client.torch.state_dicts import Upload, fetch, send

_USUAL_EPS, _USUAL_MOMENTUM = 1e-5, 0.1  # for a frozen module, which may name neither


def publish(
    model: nn.Module, client: Client, prefix: str, *, snapshot: str | None = None, baseline: Iterable[Any] | None = None
) -> list[LayerInfo]:
    """Store each BatchNorm of a model, with its eps and momentum, as the layer `PREFIX.module.path`: all, or none.

    `snapshot` sets or moves that tag. `baseline` is batches of normal inputs, which the model is run on.
    """
    modules, tallies = batchnorm_modules(model), Tallies()
    for path in modules:
        layer_name(prefix, path)
    if baseline is not None:
        with not_traffic(model):
            for batch in each_batch(baseline):
                run(model, modules, batch, tallies.add)
    return publish_modules(modules, client, prefix, snapshot, {} if baseline is None else tallies.shards())


def publish_modules(
    modules: Mapping[str, BatchNorm],
    client: Client,
    prefix: str,
    snapshot: str | None,
    baselines: Mapping[str, list[Shard]],
) -> list[LayerInfo]:
    """Those with a baseline come first, in its order, which is the one that they ran in."""
    uploads = []
    for path in dict.fromkeys([*baselines, *modules]):
        module = modules[path]
        entries = module.state_dict(prefix=f"{path}." if path else "")
        settings = getattr(module, "eps", _USUAL_EPS), getattr(module, "momentum", _USUAL_MOMENTUM)
        uploads.append(Upload.of(entries, prefix, path, *settings)._replace(baseline=baselines.get(path)))
    layers = {relative(prefix, layer.name): layer for layer in send(client, prefix, uploads, snapshot)}
    for path, module in modules.items():
        note_held(module, layers[path])
    return [layers[path] for path in modules]


def load(model: nn.Module, client: Client, prefix: str, *, snapshot: str | None = None) -> list[LayerInfo]:
    """Set each BatchNorm of a model, with its eps and momentum, from its layer at one moment: all of them, or none."""
    modules = batchnorm_modules(model)
    layers = fitting(modules, prefix, snapshot, fetch(client, prefix, snapshot, partial=True))
    assign(modules, layers)
    return [*layers.values()]


def fitting(
    modules: Mapping[str, BatchNorm], prefix: str, snapshot: str | None, stored: Sequence[LayerInfo]
) -> dict[str, LayerInfo]:
    """Each module's layer, once all are known to fit."""
    by_path = {relative(prefix, layer.name): layer for layer in stored}
    frozen = {path for path, module in modules.items() if is_frozen(module)}
    # The first release's `publish` left frozen modules out.
    left_out = frozen if len(frozen) < len(modules) and frozen.isdisjoint(by_path) else set()
    if left_out:
        warnings.warn(f"{prefix!r} has none of the model's frozen BatchNorm layers; publish it again", stacklevel=3)
    layers: dict[str, LayerInfo] = {}
    for path in (path for path in modules if path not in left_out):
        if path not in by_path:
            code, place = ("snapshot_not_found", f" in snapshot {snapshot!r}") if snapshot else ("layer_not_found", "")
            raise NotFound(code, f"there is no layer {layer_name(prefix, path)!r}{place}", 404)
        _require_fit(path, modules[path], layers.setdefault(path, by_path[path]))
    return layers


def assign(modules: Mapping[str, BatchNorm], layers: Mapping[str, LayerInfo]) -> None:
    for path, layer in layers.items():
        module = modules[path]
        module.load_state_dict(entries_for(module, layer), strict=False)
        for field, value in (("eps", own_eps(layer)), ("momentum", layer.config["momentum"])):
            if hasattr(module, field):
                setattr(module, field, value)
        if getattr(module, "num_features", None) == 0:  # it was lazy
            module.num_features = layer.config["num_features"]
        note_held(module, layer)


def entries_for(module: BatchNorm, layer: LayerInfo) -> dict[str, Tensor]:
    return equivalent_entries(layer, own_eps(layer) if hasattr(module, "eps") else _USUAL_EPS)


def _require_fit(path: str, module: BatchNorm, layer: LayerInfo) -> None:
    def refuse(reason: str) -> Conflict:
        return Conflict("config_conflict", f"layer {layer.name!r} does not fit the module {path!r}: {reason}")

    channels, affine = layer.config["num_features"], getattr(module, "affine", True)
    if not nn.parameter.is_lazy(module.running_mean) and channels != len(module.running_mean):
        raise refuse(f"it has {channels} channels, not {len(module.running_mean)}")
    if layer.config["affine"] != affine:
        raise refuse(f"affine is {layer.config['affine']}, not {affine}")
    if not hasattr(module, "eps") and layer.sigma is None and layer.config["eps"] != _USUAL_EPS:
        raise refuse(f"its eps is {layer.config['eps']}, and the module has none to set")
    for field, values in entries_for(module, layer).items():
        target = getattr(module, field, None)
        if target is None:
            if field != COUNTER and values.any():
                raise refuse(f"the module has no {field}, and the layer's is not 0")
        elif target.is_meta:
            raise refuse("the module is on the meta device, which holds no values")
        elif not torch.isfinite(held := values.to(target.dtype)).all():
            raise refuse(f"its {field} overflows {target.dtype}")
        elif field == "running_var" and layer.sigma is not None and held.min() < torch.finfo(target.dtype).tiny:
            raise refuse(f"its variance is too small for {target.dtype}")
