"""Replacing stale running statistics with fresh ones."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from bn_client.torch.batches import each_batch, require_finite
from bn_client.torch.calibration.ranks import Ranks
from bn_client.torch.calibration.staleness import assess
from bn_client.torch.held import set_statistics, trying
from bn_client.torch.passes import Forward, Runner, not_traffic
from bn_client.torch.sample import Sample
from bn_core.arrays import Floats

_MOST_INPUTS = 8192  # on each rank. The mean of so many is within about 0.01 σ of that of all


class LayerMisfit(NamedTuple):
    path: str
    misfit: float  # how far its running statistics were from fresh ones: the median channel's score, in σ


@dataclass(frozen=True)
class Recalibration:
    """The result of `recalibrate`.

    Attributes:
        changed, reason: Whether the model got fresh statistics, and why or why not.
        agreement: From 0 to 1, how far the answers stay the same with fresh statistics.
        layers: The `path` and the `misfit` of each BatchNorm that ran, the worst first.
    >>> [layer.path for layer in recalibrate(model, [images]).layers]
    ['1']
    """

    changed: bool
    agreement: float
    reason: str
    layers: list[LayerMisfit]


def recalibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    validate: Callable[[nn.Module], float] | None = None,
    force: bool = False,
    forward: Forward | None = None,
    group: Any = None,
) -> Recalibration:
    """Give a model fresh running statistics, if its own are stale. It needs no service and no labels.

    The fresh statistics are close to those of one batch that holds all the inputs. After an error, nothing has changed.
    Args:
        model, batches: The model, and some hundred clean and varied inputs. They are read once, in any size and order.
        validate: A function that scores a model, higher for better. If it is given, that score alone decides.
        force: Set fresh statistics, whether or not the model's are stale.
        forward: A function of the model and one batch, which calls the model and returns its output.
        group: A `torch.distributed` group. All its ranks must call, and their batches count together.
    >>> _ = model[1].running_var.mul_(0.01)
    >>> recalibrate(model, [images]).changed
    True
    """
    runner = Runner(model, forward)
    with Ranks(group, runner.device) as ranks, not_traffic(model):
        sample = Sample(runner.form, _MOST_INPUTS)
        for batch in each_batch(batches):
            require_finite(runner.form, batch)
            sample.add(batch)
        found = assess(runner, sample, ranks)
        changed, reason = bool(found.is_stale), found.reason
        if force:
            changed, reason = True, f"force=True; {reason}"
        elif validate:
            before, after = ranks.sum(scores(runner, found.fresh, validate)) / ranks.count
            changed, reason = bool(after > before), f"it scored {before:g} as it was, and {after:g} recalibrated"
        elif found.is_stale is None:
            reason += ". Give validate= to decide by a score"
    if changed:
        set_statistics(runner.modules, found.fresh)
    return Recalibration(changed, found.agreement, reason, [LayerMisfit(*each) for each in found.misfits.items()])


def scores(runner: Runner, other: Mapping[str, Floats], validate: Callable[[nn.Module], float]) -> tuple[float, float]:
    """Return a model's score as it is, and with other statistics. NaN is the worst score."""

    def score() -> float:
        with not_traffic(runner.model):
            return float(np.nan_to_num(float(validate(runner.model)), nan=-np.inf, posinf=np.inf, neginf=-np.inf))

    before = score()
    with trying(runner.modules, other):
        return before, score()
