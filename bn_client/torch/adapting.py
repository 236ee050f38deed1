"""Moving a model's statistics towards traffic that has shifted, without labels or training."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor, nn

from bn_client import Client, InvalidInput, LayerInfo, ModelDrift
from bn_client.torch import variety
from bn_client.torch.batches import each_batch
from bn_client.torch.calibration.answers import compare_answers
from bn_client.torch.calibration.ranks import Ranks
from bn_client.torch.diagnosis.examination import FEWEST_INPUTS, Examination
from bn_client.torch.diagnosis.image_bugs import IMAGENET_MEAN, IMAGENET_STD, Numbers
from bn_client.torch.diagnosis.references import Baseline
from bn_client.torch.held import trying
from bn_client.torch.models import check_weights, fitting, publish_modules, statistics_for
from bn_client.torch.moments import moments_of
from bn_client.torch.passes import Forward, Runner, Trial, not_traffic, order_of_running
from bn_client.torch.recalibrating import scores
from bn_client.torch.sample import Sample
from bn_client.torch.state_dicts import fetch
from bn_client.watch.tally import Tallies
from bn_core.arrays import Floats
from bn_core.names import layer_name

# Replacing the statistics outright gains less on average, and costs a ResNet-18 up to 9 points where this costs 2.
_TRAFFIC_SHARE = 0.5
# Where adapting cost a ResNet-50 7 to 18 points, its deep layers had moved by at most 0.13 σ, and came no closer.
# In 17 other cases, on three ResNets, they came at least 16% closer.
_SLIGHT_SHIFT, _CLOSER = 0.25, 0.9
_MOST_DEAD_SHARE = 0.1  # of the frame. Plain backdrops give photos up to 0.05, and 4:3 within a square has 0.25
_LET_LABELS_DECIDE = "give validate= to decide by a score"


@dataclass(frozen=True)
class Adaptation:
    """The result of `adapt`.

    Attributes:
        adapted, reason: Whether the model was changed, and why or why not.
        drift: The verdict on the batches, under the published statistics.
        layers: The layers that were published as `save_as`.
    >>> adapt(model, [images], client, "cnn").reason
    'the input has not shifted, as far as 64 inputs can show'
    """

    adapted: bool
    reason: str
    drift: ModelDrift
    layers: list[LayerInfo] = field(default_factory=list)


class _Estimate(NamedTuple):
    statistics: dict[str, Floats]  # adapted
    as_trained: Tallies  # the layers' inputs under the source's statistics
    as_adapted: Tallies  # the layers' inputs under the adapted ones
    sample: Sample
    ran: dict[str, nn.Module]  # the modules, in the order in which they first ran


def adapt(
    model: nn.Module,
    batches: Iterable[Any],
    client: Client,
    prefix: str,
    *,
    snapshot: str | None = None,
    save_as: str | None = None,
    validate: Callable[[nn.Module], float] | None = None,
    forward: Forward | None = None,
    mean: Numbers = IMAGENET_MEAN,
    std: Numbers = IMAGENET_STD,
) -> Adaptation:
    """Move a model's statistics half way to those of unlabelled inputs that have shifted from its baseline.

    It declines, and says why, where adapting is known to do harm or where a bug can be fixed instead.
    Args:
        model, batches: The model to change, and 64 to 256 inputs in batches of any size.
        client, prefix: The service, and the model's name there.
        snapshot: The tag to start from. The default is the current versions.
        save_as: A name to publish the result under, with the same tag and with the batches as its baseline.
        validate: A function that scores a model, higher for better. If it is given, that score alone decides.
        forward: A function of the model and one batch, which calls the model and returns its output.
        mean, std: What the images should be normalized with, for pixels from 0 to 1. The default is ImageNet's.
    >>> hazy = images * 0.3 + 1
    >>> adapt(model, [hazy], client, "cnn", validate=lambda model: -model(hazy).mean((0, 2, 3)).norm()).adapted
    True
    """
    if save_as is not None:
        _check_target(prefix, save_as)
    runner = Runner(model, forward)
    source = fitting(runner.modules, prefix, snapshot, fetch(client, prefix, snapshot, partial=True))
    check_weights(model, prefix, source)
    trained = {path: statistics_for(module, source[path]) for path, module in runner.modules.items()}
    with not_traffic(model):
        estimate = _estimate(runner, trained, batches)
        drift = client.compare_model(prefix, estimate.as_trained.shards(), snapshot=snapshot)
        reason = f"the statistics moved half way to those of {drift.samples} inputs"
        if validate:
            before, after = scores(runner, estimate.statistics, validate)
            objection = None if after > before else f"it scored {after:g} adapted, and {before:g} as it was"
            reason += f", and its score from {before:g} to {after:g}"
        elif drift.against != "baseline" or not (baseline := Baseline.fetch(client, source, snapshot)):
            objection = f"{prefix!r} has no baseline to tell a shift by; publish it with baseline=, or give validate="
        else:
            examination = Examination(runner, baseline, estimate.sample, Trial(runner, trained))
            objection = (
                _objection_to_inputs(examination, mean, std)
                or _objection_to_verdict(drift)
                or _objection_if_borne(drift, estimate, client, snapshot)
                or _objection_to_answers(runner, trained, estimate)
            )
    if objection:
        return _declined(objection, drift, client, save_as)
    with trying(runner.modules, estimate.statistics, keep=True):
        baselines = estimate.as_adapted.shards()
        layers = publish_modules(model, client, save_as, snapshot, baselines, estimate.ran) if save_as else []
    return Adaptation(True, reason, drift, layers)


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


def _estimate(runner: Runner, trained: Mapping[str, Floats], batches: Iterable[Any]) -> _Estimate:
    """Work out the adapted statistics. It reads each batch once, and keeps only a sample."""
    adapted, as_trained, as_adapted, sample = dict(trained), Tallies(), Tallies(), Sample(runner.form)
    unchanged, adapting = Trial(runner, trained), Trial(runner, trained)

    def adapt_layer(path: str, x: Tensor) -> None:
        """Adapt a layer just before it runs. Later layers must be measured on adapted inputs, or they overcorrect."""
        as_adapted[path].add(moments_of(x))
        adapted[path] = trained[path] + _TRAFFIC_SHARE * (as_adapted[path].statistics - trained[path])
        adapting.set(path, adapted[path])

    with order_of_running(runner.model) as ran:
        for batch in each_batch(batches):
            sample.add(batch)
            runner.run(batch, lambda path, x: as_trained[path].add(moments_of(x)), unchanged)
            runner.run(batch, adapt_layer, adapting)
    return _Estimate(adapted, as_trained, as_adapted, sample, ran)


def _objection_to_inputs(examination: Examination, mean: Numbers, std: Numbers) -> str | None:
    """Say why these inputs are nothing to adapt to, whatever their verdict."""
    rows, inputs = examination.fit.rows, examination.inputs
    if rows < FEWEST_INPUTS:
        return f"{rows} inputs are too few to stand for a distribution; give 64 or more"
    found = examination.diagnosis(mean, std)
    if found.cause not in (None, "unknown"):
        return f"diagnose names the bug {found.cause!r}, and mending that is better than adapting. {found.explanation}"
    faults, scenes = [], variety.few_scenes(inputs, examination.fit.signatures)
    if scenes is not None:
        shown = "one scene" if scenes <= 1 else f"about {scenes} scenes"
        faults.append(f"the inputs are too alike to stand for a distribution: {rows} of them show {shown}")
    dead = variety.dead_share(inputs)
    if found.cause and dead > _MOST_DEAD_SHARE:
        faults.append(f"{dead:.0%} of the frame shows nothing new, as under bars or a cover")
    if found.cause and variety.is_grey(inputs):
        faults.append("the images are grey")
    return f"{', and '.join(faults)}. Adapting to that does harm; {_LET_LABELS_DECIDE}" if faults else None


def _objection_to_verdict(drift: ModelDrift) -> str | None:
    if drift.kind == "statistics":
        return f"the statistics of {drift.name!r} are at fault, and not the input; roll them back"
    if drift.kind == "content":
        return "mainly the deep layers moved, as they do for another subject, and adapting to that does harm"
    if drift.kind is None:
        return f"the input has not shifted, as far as {drift.samples} inputs can show"
    if not drift.severe:
        return f"the input has shifted only mildly, or only in some of the batches; {_LET_LABELS_DECIDE}"
    return None


def _objection_if_borne(drift: ModelDrift, estimate: _Estimate, client: Client, snapshot: str | None) -> str | None:
    """Object if the deep layers have hardly moved, and adapting would bring them no closer."""
    depth = _deep_shift(drift)
    if depth >= _SLIGHT_SHIFT:
        return None
    after = _deep_shift(client.compare_model(drift.name, estimate.as_adapted.shards(), snapshot=snapshot))
    if after <= _CLOSER * depth:
        return None
    return (
        f"the model bears this shift: its deep layers are {depth:.2f} σ from their baseline, and would be "
        f"{after:.2f} σ adapted; {_LET_LABELS_DECIDE}"
    )


def _objection_to_answers(runner: Runner, trained: Mapping[str, Floats], estimate: _Estimate) -> str | None:
    """Object if a classifier's answers would be less sure and varied than they are."""
    adapted = {path: estimate.statistics[path] for path in estimate.as_adapted}
    certainties = compare_answers(runner, estimate.sample, trained, adapted, Ranks()).certainties
    if certainties and certainties[1].information < certainties[0].information:
        return f"adapting would make the model's answers less sure and less varied; {_LET_LABELS_DECIDE}"
    return None


def _deep_shift(drift: ModelDrift) -> float:
    """Return the mean score of the last fifth of the layers, which decide the output."""
    scores = [layer.score for layer in drift.layers if layer.score is not None]
    return fmean(scores[4 * len(scores) // 5 :])
