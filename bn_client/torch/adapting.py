"""Moving a model's statistics towards traffic that has shifted, without labels or training."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from bn_client import Client, InvalidInput, LayerInfo, ModelDrift
from bn_client.torch.entries import layer_name
from bn_client.torch.models import entries_for, fitting, publish_modules
from bn_client.torch.modules import BatchNorm, batchnorm_modules, statistics_of
from bn_client.torch.passes import Tallies, each_batch, not_traffic, run
from bn_client.torch.state_dicts import fetch

# Replacing the statistics outright gains less on average, and costs a ResNet-18 up to 9 points where this costs 2.
_TRAFFIC_SHARE = 0.5
# Where adapting cost a ResNet-50 7 to 18 points, its deep layers had moved by at most 0.13 σ, and came no closer.
# In 17 other cases, on three ResNets, they came at least 16% closer.
_SLIGHT_SHIFT, _CLOSER = 0.25, 0.9


@dataclass(frozen=True)
class Adaptation:
    adapted: bool
    reason: str
    drift: ModelDrift  # the verdict on the batches, under the source's statistics
    layers: list[LayerInfo] = field(default_factory=list)  # those published


def adapt(
    model: nn.Module,
    batches: Iterable[Any],
    client: Client,
    prefix: str,
    *,
    snapshot: str | None = None,
    save_as: str | None = None,
    validate: Callable[[nn.Module], float] | None = None,
) -> Adaptation:
    """If the batches' input has shifted from the baseline of the model `prefix`, adapt `model` to them.

    With `save_as`, publish the result under that name, with the batches as its baseline and with the same tag.
    `validate` scores a model, higher for better, and then the adaptation is kept only if it scores higher.
    """
    if save_as is not None:
        _check_target(prefix, save_as)
    every_module = batchnorm_modules(model)
    source = fitting(every_module, prefix, snapshot, fetch(client, prefix, snapshot, partial=True))
    modules = {path: every_module[path] for path in source}
    kept = {path: statistics_of(module) for path, module in modules.items()}
    try:
        adapted, as_trained, as_adapted = _estimate(model, modules, source, batches)
        drift = client.compare_model(prefix, as_trained.shards(), snapshot=snapshot)
        if objection := _objection(drift, has_validation=validate is not None):
            return _declined(objection, drift, client, save_as)
        if not validate and (depth := _deep_shift(drift)) < _SLIGHT_SHIFT:
            after = _deep_shift(client.compare_model(prefix, as_adapted.shards(), snapshot=snapshot))
            if after > _CLOSER * depth:
                objection = (
                    f"the model bears this shift: its deep layers are {depth:.2f} σ from their baseline, and would be "
                    f"{after:.2f} σ adapted; give validate= to decide by a score"
                )
                return _declined(objection, drift, client, save_as)
        reason = f"the statistics moved half way to those of {drift.samples} inputs"
        if validate:
            before, after = (_score(model, modules, each, validate) for each in (kept, adapted))
            if not after > before:
                return _declined(f"it scored {after:g} adapted, and {before:g} as it was", drift, client, save_as)
            reason += f", and its score from {before:g} to {after:g}"
        _set(modules, adapted)
        baselines = as_adapted.shards()
        layers = publish_modules(every_module, client, save_as, snapshot, baselines) if save_as else []
        kept = adapted
        return Adaptation(True, reason, drift, layers)
    finally:
        _set(modules, kept)


def _declined(reason: str, drift: ModelDrift, client: Client, save_as: str | None) -> Adaptation:
    if save_as and any(model.name == save_as for model in client.models(save_as)):
        reason += (
            f". What was published as {save_as!r} earlier stays in place, and its followers keep serving it; "
            "to undo that, publish the source model under that name and tag"
        )
    return Adaptation(False, reason, drift)


def _check_target(prefix: str, save_as: str) -> None:
    layer_name(save_as, "")
    if f"{save_as}.".startswith(f"{prefix}.") or prefix.startswith(f"{save_as}."):
        raise InvalidInput(
            "invalid_name", f"save_as {save_as!r} would overlap the source {prefix!r}; try {prefix + '-adapted'!r}"
        )


def _estimate(
    model: nn.Module, modules: Mapping[str, BatchNorm], source: Mapping[str, LayerInfo], batches: Iterable[Any]
) -> tuple[dict[str, Tensor], Tallies, Tallies]:
    """The adapted statistics, and the layers' inputs without and with them. It reads each batch once and keeps none."""
    trained = {}
    for path, module in modules.items():
        entries = entries_for(module, source[path])
        trained[path] = torch.stack([entries["running_mean"], entries["running_var"]]).to(module.running_mean.device)
    adapted, as_trained, as_adapted = dict(trained), Tallies(), Tallies()

    def adapt_layer(path: str, x: Tensor) -> None:
        """Just before the layer runs, so that those after it see adapted inputs. All at once, they would ruin it."""
        as_adapted.add(path, x)
        if tally := as_adapted.get(path):
            seen = torch.stack([tally.mean, tally.squares / tally.values.clamp(min=1)])
            adapted[path] = trained[path].lerp(seen, _TRAFFIC_SHARE)
            _set(modules, {path: adapted[path]})

    with not_traffic(model):
        for batch in each_batch(batches):
            _set(modules, trained)
            run(model, modules, batch, as_trained.add)
            run(model, modules, batch, adapt_layer)
    return adapted, as_trained, as_adapted


def _objection(drift: ModelDrift, has_validation: bool) -> str | None:
    if drift.against != "baseline":
        advice = "publish it with baseline=, or give validate="
        return None if has_validation else f"{drift.name!r} has no baseline to tell a shift by; {advice}"
    if drift.kind == "content":
        return "only the deep layers moved, as they do for another subject, and adapting to that does harm"
    if drift.kind is None:
        return f"the input has not shifted, as far as {drift.samples} inputs can show"
    return None


def _deep_shift(drift: ModelDrift) -> float:
    """Of the median channels in the last fifth of the layers, which decide the output."""
    scores = [layer.score for layer in drift.layers if layer.score is not None]
    return fmean(scores[4 * len(scores) // 5 :])


def _score(
    model: nn.Module,
    modules: Mapping[str, BatchNorm],
    statistics: Mapping[str, Tensor],
    validate: Callable[[nn.Module], float],
) -> float:
    _set(modules, statistics)
    with not_traffic(model):
        return float(validate(model))


@torch.no_grad()
def _set(modules: Mapping[str, BatchNorm], statistics: Mapping[str, Tensor]) -> None:
    for path, (mean, var) in statistics.items():
        modules[path].running_mean.copy_(mean)
        modules[path].running_var.copy_(var)
