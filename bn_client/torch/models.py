"""Moving the BatchNorm layers of a model to the service and back."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bn_client import Client, Conflict, InvalidInput, LayerInfo, NotFound, Shard
from bn_client.torch.batches import each_batch
from bn_client.torch.calibration.staleness import FEWEST_INPUTS, assess
from bn_client.torch.entries import COUNTER, PARAMETERS, equivalent_entries, own_eps
from bn_client.torch.held import Held, changing, held
from bn_client.torch.modules import (
    USUAL_EPS,
    BatchNorm,
    batchnorm_modules,
    entries_in_effect,
    eps_of,
    named_modules,
    other_paths,
    statistics_of,
)
from bn_client.torch.moments import moments_of
from bn_client.torch.passes import Forward, Runner, not_traffic, order_of_running
from bn_client.torch.sample import Sample
from bn_client.torch.state_dicts import Upload, fetch, send
from bn_client.torch.weights import fingerprints, first_other_weight
from bn_client.watch.tally import Tallies
from bn_core.arrays import Floats
from bn_core.names import dotted, layer_name, relative

_USUAL_MOMENTUM = 0.1  # for a frozen module, which may name none


def publish(
    model: nn.Module,
    client: Client,
    prefix: str,
    *,
    snapshot: str | None = None,
    baseline: Iterable[Any] | None = None,
    forward: Forward | None = None,
) -> list[LayerInfo]:
    """Store each BatchNorm of a model, with its eps and momentum, as the layer `PREFIX.module.path`: all, or none.

    Args:
        model: The model to read.
        client, prefix: The service, and the model's name there.
        snapshot: A tag to set or move.
        baseline: Batches of normal inputs, a few hundred in all. The model is run on them, and stale statistics warn.
        forward: A function of the model and one batch, which calls the model and returns its output.
    >>> [layer.name for layer in publish(model, client, "cnn", snapshot="prod", baseline=[images])]
    ['cnn.1']
    """
    runner = Runner(model, forward)
    for path in runner.modules:
        layer_name(prefix, path)
    if baseline is None:
        return publish_modules(model, client, prefix, snapshot, {}, named_modules(model))
    tallies, sample = Tallies(), Sample(runner.form)
    with not_traffic(model):
        with order_of_running(model) as ran:
            for batch in each_batch(baseline):
                runner.run(batch, lambda path, x: tallies[path].add(moments_of(x)))
                sample.add(batch)
        shards = tallies.shards()
        if sample.size >= FEWEST_INPUTS and (warning := _of_staleness(runner, sample)):
            warnings.warn(f"In {prefix!r}, {warning}", stacklevel=2)
    return publish_modules(model, client, prefix, snapshot, shards, ran)


def _of_staleness(runner: Runner, sample: Sample) -> str | None:
    """Return a warning, if one is due. A model that takes only one size can refuse the sample's cut batches."""
    try:
        found = assess(runner, sample)
    except InvalidInput as error:
        return f"the statistics could not be checked for staleness: {error.detail}"
    advice = "Run bn_client.torch.recalibrate(model, batches) on these inputs, and publish again"
    return f"{found.reason}. {advice}" if found.is_stale else None


def publish_modules(
    model: nn.Module,
    client: Client,
    prefix: str,
    snapshot: str | None,
    baselines: Mapping[str, list[Shard]],
    in_order: Mapping[str, nn.Module],
) -> list[LayerInfo]:
    """Store the model's BatchNorm layers. `in_order` has its modules of any kind, as far as known as they run."""
    modules, uploads = batchnorm_modules(model), []
    marks = fingerprints(in_order, modules)
    for path in dict.fromkeys([*baselines, *modules]):
        module = modules[path]
        entries = {dotted(path, field): value for field, value in entries_in_effect(module).items()}
        settings = eps_of(module), getattr(module, "momentum", _USUAL_MOMENTUM)
        upload = Upload.of(entries, prefix, path, *settings)
        uploads.append(upload._replace(baseline=baselines.get(path), fingerprint=marks.get(path)))
    stored = send(client, prefix, uploads, snapshot, repeats=other_paths(model, modules))
    layers = {relative(prefix, layer.name): layer for layer in stored}
    for path, module in modules.items():
        held[module] = Held(statistics_of(module), layers[path])
    return [layers[path] for path in modules]


def load(
    model: nn.Module, client: Client, prefix: str, *, snapshot: str | None = None, strict: bool = False
) -> list[LayerInfo]:
    """Set each BatchNorm of a model, with its eps and momentum, from its layer at one moment: all, or none.

    Args:
        model: The model to change. Load its other weights first.
        client, prefix: The service, and the model's name there.
        snapshot: The tag to load. The default is the current versions.
        strict: Refuse statistics that were published with other weights. By default they only warn.
    >>> [layer.name for layer in load(model, client, "cnn", snapshot="prod")]
    ['cnn.1']
    """
    modules = batchnorm_modules(model)
    layers = fitting(modules, prefix, snapshot, fetch(client, prefix, snapshot, partial=True))
    check_weights(model, prefix, layers, strict)
    assign(modules, layers)
    return [*layers.values()]


def check_weights(model: nn.Module, prefix: str, layers: Mapping[str, LayerInfo], strict: bool = False) -> str | None:
    """Warn, or if `strict` raise, where the layers were published with other weights. Returns the warning."""
    weight = first_other_weight(named_modules(model), layers.values())
    if weight is None:
        return None
    mismatch = (
        f"the statistics of {prefix!r} were published with other weights than this model's, such as {weight!r}; "
        "load the checkpoint that they belong to, or publish this model"
    )
    if strict:
        raise Conflict("config_conflict", mismatch)
    warnings.warn(mismatch, stacklevel=3)
    return mismatch


def fitting(
    modules: Mapping[str, BatchNorm], prefix: str, snapshot: str | None, stored: Sequence[LayerInfo]
) -> dict[str, LayerInfo]:
    """Return each module's layer, by path. Raise unless all of them fit."""
    by_path = {relative(prefix, layer.name): layer for layer in stored}
    layers: dict[str, LayerInfo] = {}
    for path in modules:
        if path not in by_path:
            code, place = ("snapshot_not_found", f" in snapshot {snapshot!r}") if snapshot else ("layer_not_found", "")
            detail = f"there is no layer {layer_name(prefix, path)!r}{place}"
            if by_path and by_path.keys().isdisjoint(modules):
                detail += (
                    f". The layers of {prefix!r} are another model's, or a folded ONNX graph's; "
                    "publish this model under a name of its own, with a baseline, and give that name"
                )
            raise NotFound(code, detail, 404)
        _require_fit(path, modules[path], layers.setdefault(path, by_path[path]))
    return layers


def assign(modules: Mapping[str, BatchNorm], layers: Mapping[str, LayerInfo]) -> None:
    """Give each module its layer's numbers, in place: all, or none."""
    with changing(modules) as after:
        for path, layer in layers.items():
            module = modules[path]
            entries = entries_for(module, layer)
            for field in (field for field in PARAMETERS if field in entries and _is_pruned(module, field)):
                is_kept = getattr(module, f"{field}_mask").cpu() != 0
                whole = getattr(module, f"{field}_orig").detach().cpu()
                entries[f"{field}_orig"] = entries[field].where(is_kept, whole)
            module.load_state_dict(entries, strict=False)
            after[path] = Held(statistics_for(module, layer), layer)
    for path, layer in layers.items():
        for field, value in (("eps", own_eps(layer)), ("momentum", layer.config["momentum"])):
            if hasattr(modules[path], field):
                setattr(modules[path], field, value)
        if getattr(modules[path], "num_features", None) == 0:  # it was lazy
            modules[path].num_features = layer.config["num_features"]


def entries_for(module: BatchNorm, layer: LayerInfo) -> dict[str, Tensor]:
    return equivalent_entries(layer, own_eps(layer) if hasattr(module, "eps") else USUAL_EPS)


def statistics_for(module: BatchNorm, layer: LayerInfo) -> Floats:
    """Return the mean and the variance that the module would get from the layer, [2, C]."""
    entries = entries_for(module, layer)
    return torch.stack([entries["running_mean"], entries["running_var"]]).cpu().numpy()


def _require_fit(path: str, module: BatchNorm, layer: LayerInfo) -> None:
    def refuse(reason: str) -> Conflict:
        return Conflict("config_conflict", f"layer {layer.name!r} does not fit the module {path!r}: {reason}")

    channels, affine = layer.config["num_features"], getattr(module, "affine", True)
    if not nn.parameter.is_lazy(module.running_mean) and channels != len(module.running_mean):
        raise refuse(f"it has {channels} channels, not {len(module.running_mean)}")
    if layer.config["affine"] != affine:
        raise refuse(f"affine is {layer.config['affine']}, not {affine}")
    if not hasattr(module, "eps") and layer.sigma is None and layer.config["eps"] != USUAL_EPS:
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
        elif field in PARAMETERS and not _can_take(module, field, held):
            raise refuse(f"the module's {field} is pruned or parametrized, and cannot take the layer's values")


def _can_take(module: BatchNorm, field: str, values: Tensor) -> bool:
    """A γ or β that the module computes cannot be set, so it must be the layer's already."""
    if field in module._parameters or field in module._buffers:
        return True
    if _is_pruned(module, field):
        return not values[getattr(module, f"{field}_mask").cpu() == 0].any()
    return torch.allclose(entries_in_effect(module)[field].detach().cpu(), values)


def _is_pruned(module: BatchNorm, field: str) -> bool:
    return hasattr(module, f"{field}_orig") and hasattr(module, f"{field}_mask")
