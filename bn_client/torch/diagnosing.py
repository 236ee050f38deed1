"""Saying which preprocessing bug some inputs have, and proving it by mending it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from bn_client import Client, LayerInfo, NotFound
from bn_client.torch.diagnosis.examination import Diagnosis, Examination
from bn_client.torch.diagnosis.fit import fetch_normals
from bn_client.torch.diagnosis.image_bugs import IMAGENET_MEAN, IMAGENET_STD, Numbers
from bn_client.torch.diagnosis.sample import Sample
from bn_client.torch.models import check_weights, fitting, statistics_for
from bn_client.torch.modules import BatchNorm, batchnorm_modules, statistics_of
from bn_client.torch.passes import each_batch, not_traffic
from bn_client.torch.state_dicts import fetch

_ROUNDING = 0.01  # relative, of statistics that are held in bfloat16


def diagnose(
    model: nn.Module,
    batches: Iterable[Any],
    client: Client,
    prefix: str,
    *,
    snapshot: str | None = None,
    mean: Numbers = IMAGENET_MEAN,
    std: Numbers = IMAGENET_STD,
) -> Diagnosis:
    """Find out why unlabelled inputs differ from a model's baseline. Nothing is written.

    A bug is named only if undoing it brings the layers' statistics back to normal.
    Args:
        model, batches: The model, and its inputs as it is being fed them. It needs 16 inputs, and 64 are best.
        client, prefix: The service, and the model's name there.
        snapshot: The tag whose baseline to use. The default is the current versions.
        mean, std: What the images should be normalized with, for pixels from 0 to 1. The default is ImageNet's.
    >>> diagnose(model, [images * 255], client, "cnn").cause
    'scaling'
    """
    modules = batchnorm_modules(model)
    layers = fitting(modules, prefix, snapshot, fetch(client, prefix, snapshot, partial=True))
    normals = fetch_normals(client, layers, snapshot)
    if not normals:
        detail = f"{prefix!r} has no baseline to tell a bug by; publish it with baseline=, some hundred normal inputs"
        raise NotFound("baseline_not_found", detail, 404)
    mismatch = check_weights(model, prefix, layers) or _other_statistics(modules, layers)
    sample = Sample()
    for batch in each_batch(batches):
        sample.add(batch)
    with not_traffic(model):
        found = Examination(model, modules, normals, sample).diagnosis(mean, std)
    if mismatch and found.cause == "unknown":
        return replace(found, explanation=f"{found.explanation} The fault may be the model's: {mismatch}.")
    return found


def _other_statistics(modules: Mapping[str, BatchNorm], layers: Mapping[str, LayerInfo]) -> str | None:
    for path, layer in layers.items():
        held, published = statistics_of(modules[path]), statistics_for(modules[path], layer)
        if not torch.allclose(held, published.to(held), rtol=_ROUNDING):
            return f"its statistics are not those of {layer.name!r}; load those first"
    return None
