"""Telling stale running statistics from inputs that are merely narrow, few or of another size.

Both leave the statistics far from the layers' inputs. But under fresh statistics each layer hands on standardized
values. So the next layer's mean follows from the weights, and hardly from the inputs. Other inputs move the first
layer, which reads them, and the deep layers, which tell their content. Only the model itself moves the *early inner*
layers between them. The numbers were set on the networks that `benchmarks/models/stale.py` names for that.
"""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np

from bn_client.torch import variety
from bn_client.torch.calibration.answers import Answers, compare_answers
from bn_client.torch.calibration.fresh import fresh_statistics
from bn_client.torch.calibration.ranks import Ranks
from bn_client.torch.held import misfit
from bn_client.torch.modules import eps_of, is_frozen, statistics_of
from bn_client.torch.passes import Runner
from bn_client.torch.sample import Sample
from bn_core.arrays import Floats

FEWEST_INPUTS = 32  # fresh statistics from 8 inputs cost healthy models up to 31 points

_SAME_ANSWERS = 0.98  # with more agreement, fresh statistics cannot gain much
_INNER_SHIFT = 0.06  # in σ. A healthy model's early inner layers reached 0.073, but its deep layers were then far off,
_FLAT = 1.45  # by 1.8 times as much or more
_GROSS_INNER_SHIFT = 0.12
_LEAST_INNER_SHIFT = 0.018  # inputs on another scale left 0.015 or less, although the answers got surer
_FLAT_WITH_BETTER_ANSWERS = 2.2  # a healthy model's answers improved at a lower resolution, at a ratio of 2.7
_FIRST_LAYER_FACTOR = 1.5  # a narrow part of a signal or a table moved the first layer 1.8 times as far as the rest
_FIRST_LAYER_FACTOR_WITH_BETTER_ANSWERS = 4.0
_TOO_NARROW = 0.06  # log(fresh σ ÷ running σ) after the first layer. Healthy models had from -0.35 to 0.04,
_TOO_WIDE = -0.6  # unless their first layer had moved far
_TOO_NARROW_ALONE = 0.25  # the same for a model with one layer. A part of the data is seldom wider than the whole
_MORE_INFORMATION, _LESS_INFORMATION = 0.05, -0.04  # as a share of the fresh answers'
_LESS_DOUBT = 0.03  # in nats. On narrow inputs, fresh statistics add information too, but they also add doubt


class Assessment(NamedTuple):
    is_stale: bool | None  # None if the inputs cannot tell
    reason: str
    agreement: float
    misfits: dict[str, float]  # by path, the worst first
    fresh: dict[str, Floats]


class Signs(NamedTuple):
    """How fresh statistics differ from the running ones. A shift is that of the median channel's mean, in σ."""

    first_shift: float
    inner_shift: float
    deep_shift: float
    widening: float  # the logarithm of the median channel's σ, in the mean over the layers after the first
    layers: int

    @classmethod
    def of(cls, running: Mapping[str, Floats], fresh: Mapping[str, Floats], eps: Mapping[str, float]) -> "Signs":
        shifts, widenings, third = [], [], max(len(fresh) // 3, 1)
        for path, (mean, var) in fresh.items():
            shifts.append(float(np.median(np.abs(mean - running[path][0]) / np.sqrt(var + eps[path]))))
            widenings.append(float(np.median(np.log((var + eps[path]) / (running[path][1] + eps[path])))) / 2)
        inner, deep = shifts[1 : max(third, 2)] or [0], shifts[-third:]
        return cls(shifts[0], fmean(inner), fmean(deep), fmean(widenings[1:] or widenings), len(fresh))


@np.errstate(all="ignore")
def assess(runner: Runner, sample: Sample, ranks: Ranks | None = None) -> Assessment:
    """Work out fresh statistics, and whether they would serve the model better. Every rank gets the same result."""
    ranks = ranks or Ranks()
    fresh = fresh_statistics(runner, sample, ranks)
    modules = {path: runner.modules[path] for path in fresh}
    running = {path: ranks.sum(statistics_of(module)) / ranks.count for path, module in modules.items()}
    eps = {path: eps_of(module) for path, module in modules.items()}
    misfits = {path: misfit(running[path], fresh[path], eps[path]) for path in fresh}
    answers = compare_answers(runner, sample, running, fresh, ranks)
    inputs, fixed_cameras = ranks.sum([sample.distinct, variety.shares_a_background(sample.inputs)])
    if inputs < FEWEST_INPUTS:
        is_stale, reason = None, f"{inputs:.0f} distinct inputs cannot tell whether the statistics are stale"
    elif fixed_cameras == ranks.count:
        is_stale, reason = None, "inputs of one scene cannot tell whether the statistics are stale; give varied ones"
    else:
        is_stale, reason = judge(Signs.of(running, fresh, eps), answers, any(map(is_frozen, modules.values())))
    worst_first = dict(sorted(misfits.items(), key=lambda item: -item[1]))
    return Assessment(is_stale, reason, answers.agreement, worst_first, fresh)


def judge(signs: Signs, answers: Answers, has_frozen_layers: bool) -> tuple[bool | None, str]:
    """Say whether the statistics are stale, and why."""
    if answers.agreement >= _SAME_ANSWERS:
        return False, "the statistics are not stale: fresh ones give nearly the same answers"
    if fault := _fault(signs, answers, has_frozen_layers):
        return True, f"the statistics are stale: {fault}"
    return None, (
        "these inputs cannot tell that the statistics are stale. Fresh ones would change some answers, but they also "
        "do that to a healthy model, on inputs that are few, narrow or of another size"
    )


def _fault(signs: Signs, answers: Answers, has_frozen_layers: bool) -> str | None:
    if not np.isfinite(signs).all():
        return "they are not finite"
    inner, gain, sureness = signs.inner_shift, 0.0, 0.0
    if answers.certainties:
        before, after = answers.certainties
        gain, sureness = 1 - before.information / after.information, before.doubt - after.doubt
    is_even = inner >= _INNER_SHIFT or signs.deep_shift <= _FLAT_WITH_BETTER_ANSWERS * inner
    is_even &= inner >= _LEAST_INNER_SHIFT and signs.first_shift <= _FIRST_LAYER_FACTOR_WITH_BETTER_ANSWERS * inner
    if gain >= _MORE_INFORMATION and sureness >= _LESS_DOUBT and is_even:
        return "fresh ones make the answers surer and more varied"
    if has_frozen_layers:  # the weights were trained to suit these numbers, whatever the inputs were
        return None
    if signs.first_shift > _FIRST_LAYER_FACTOR * max(inner, signs.widening):
        return None
    least, most = (_TOO_WIDE, _TOO_NARROW) if signs.layers > 1 else (-np.inf, _TOO_NARROW_ALONE)
    if not least < signs.widening < most:
        return f"the layers' inputs have {np.exp(signs.widening):.2f} times the running σ"
    has_moved = inner >= _GROSS_INNER_SHIFT or (inner >= _INNER_SHIFT and signs.deep_shift <= _FLAT * inner)
    if has_moved and not (gain < _LESS_INFORMATION and sureness < 0):
        return f"the early layers' means are {inner:.2f} σ from what their weights give"
    return None
