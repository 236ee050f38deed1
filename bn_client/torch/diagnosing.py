"""Saying which preprocessing bug some inputs have, and proving it by mending it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from bn_client import Client, LayerInfo, NotFound
from bn_client.torch import variety
from bn_client.torch.batches import each_batch
from bn_client.torch.calibration.staleness import FEWEST_INPUTS, assess
from bn_client.torch.diagnosis.examination import Diagnosis, Examination
from bn_client.torch.diagnosis.image_bugs import IMAGENET_MEAN, IMAGENET_STD, Numbers
from bn_client.torch.diagnosis.references import Baseline, Past
from bn_client.torch.held import are_alike
from bn_client.torch.models import check_weights, fitting, statistics_for
from bn_client.torch.modules import BatchNorm, statistics_of
from bn_client.torch.passes import Forward, Runner, not_traffic
from bn_client.torch.sample import Sample
from bn_client.torch.state_dicts import fetch


def diagnose(
    model: nn.Module,
    batches: Iterable[Any],
    client: Client,
    prefix: str,
    *,
    snapshot: str | None = None,
    source: str | None = None,
    forward: Forward | None = None,
    mean: Numbers = IMAGENET_MEAN,
    std: Numbers = IMAGENET_STD,
) -> Diagnosis:
    """Name the bug in some unlabelled inputs, or else tell whether the model is stale. Nothing is changed.

    A bug is named only if undoing it brings the layers' statistics back to normal.
    Args:
        model, batches: The model, and its inputs as it is being fed them. It needs 16 inputs, and 64 are best.
        client, prefix: The service, and the model's name there.
        snapshot: The tag whose baseline to use. The default is the current versions.
        source: The watched sender of the inputs. They are then held against its own past, if it has any.
        forward: A function of the model and one batch, which calls the model and returns its output.
        mean, std: What the images should be normalized with, for pixels from 0 to 1. The default is ImageNet's.
    >>> diagnose(model, [images * 255], client, "cnn").cause
    'scaling'
    """
    runner = Runner(model, forward)
    layers = fitting(runner.modules, prefix, snapshot, fetch(client, prefix, snapshot, partial=True))
    past = None if source is None else Past.fetch(client, prefix, layers, source)
    reference = past or Baseline.fetch(client, layers, snapshot)
    mismatch = check_weights(model, prefix, layers) or _other_statistics(runner.modules, layers)
    sample = Sample(runner.form)
    for batch in each_batch(batches):
        sample.add(batch)
    with not_traffic(model):
        found = Examination(runner, reference, sample).diagnosis(mean, std) if reference else None
        # A published model that is stale has a baseline that suits it. One that was spoilt later does not.
        if found is None or found.cause is None or (found.cause == "unknown" and mismatch):
            found = _staleness(runner, sample) or found
    if found is None:
        nor = "" if source is None else f", and no usual traffic of {source!r}"
        detail = (
            f"{prefix!r} has no baseline to tell a bug by{nor}; publish it with baseline=, some hundred normal inputs"
        )
        raise NotFound("baseline_not_found", detail, 404)
    notes = [found.explanation]
    if source is not None and not past:
        notes.append(f"The service has no usual traffic of {source}, so the baseline stood in for it.")
    if found.cause is None and sample.size < FEWEST_INPUTS:
        notes.append(f"It takes {FEWEST_INPUTS} inputs to tell whether the model's statistics are stale.")
    if mismatch and found.cause in ("unknown", "statistics"):
        notes.append(f"The fault may be the model's: {mismatch}.")
    return replace(found, explanation=" ".join(notes))


def _staleness(runner: Runner, sample: Sample) -> Diagnosis | None:
    can_tell = sample.size >= FEWEST_INPUTS and all(x.isfinite().all() for x in sample.inputs)
    if can_tell and not variety.shares_a_background(sample.inputs) and (found := assess(runner, sample)).is_stale:
        advice = "Run bn_client.torch.recalibrate(model, batches) on clean inputs, and publish the model again."
        return Diagnosis("statistics", f"In this model, {found.reason}. {advice}")
    return None


def _other_statistics(modules: Mapping[str, BatchNorm], layers: Mapping[str, LayerInfo]) -> str | None:
    for path, layer in layers.items():
        if not are_alike(statistics_of(modules[path]), statistics_for(modules[path], layer)):
            return f"its statistics are not those of {layer.name!r}; load those first"
    return None
