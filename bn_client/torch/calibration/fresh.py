"""The running statistics that one batch of all the inputs would give, worked out from batches of any size.

A layer's input depends on the statistics before it, so no single pass over small or sorted batches can give them.
The batches are mixed, and dealt into *rounds*. Just before a layer runs, it gets the statistics of all the rounds
together, with its present input among them. Each later pass replaces each round's share, until nothing moves.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from bn_client.torch.calibration.mixing import mixed_batches
from bn_client.torch.calibration.ranks import Ranks
from bn_client.torch.held import misfit
from bn_client.torch.modules import eps_of
from bn_client.torch.moments import moments_of
from bn_client.torch.passes import Runner, Trial
from bn_client.torch.sample import Sample
from bn_client.watch.tally import require_inputs
from bn_core.arrays import Floats

_MOST_PASSES = 8
_MOST_ROUNDS = 64  # each takes 48 bytes for each channel
_WARM_UP = (8, 8, 4, 4, 2)  # the first rounds have the worst start, so the first eighth, quarter and half go ahead
_SETTLED = 0.005  # in σ: no layer's median channel has moved farther in the last pass


def fresh_statistics(runner: Runner, sample: Sample, ranks: Ranks) -> dict[str, Floats]:
    """Return [2, C] for each layer that ran, in that order. The variance is unbiased, as torch's is."""
    batches, before = mixed_batches(runner, sample), dict[str, Floats]()
    of_all_ranks = int(ranks.sum([len(batches)])[0])
    rounds = min(-(-of_all_ranks // ranks.count), _MOST_ROUNDS)
    estimate = _Estimate(runner, ranks, rounds, weight=1 / sample.share)
    for early in (rounds // share for share in _WARM_UP):
        for turn in range(early):
            estimate.play(turn, batches[turn::rounds])
    for _ in range(_MOST_PASSES):
        for turn in range(rounds):
            estimate.play(turn, batches[turn::rounds])
        now = estimate.statistics()
        moves = (misfit(now[path], own, eps_of(runner.modules[path])) for path, own in before.items())
        if of_all_ranks == 1 or max(moves, default=np.inf) < _SETTLED:
            break
        before = now
    return now


class _Estimate:
    """Keeps each channel's count, sum and sum of squares. Unlike means and variances, ranks can add those up."""

    def __init__(self, runner: Runner, ranks: Ranks, rounds: int, weight: float) -> None:
        self._runner, self._ranks, self._trial = runner, ranks, Trial(runner)
        self._weight = weight  # of each input, since a rank may have kept only a share of its own
        ends = np.cumsum([0, *(len(module.running_mean) for module in runner.modules.values())])
        self._channels = {path: slice(*ends[depth : depth + 2]) for depth, path in enumerate(runner.modules)}
        self._own, self._of_all = np.zeros((2, rounds, 3, ends[-1]))  # each round's sums: this rank's, and all ranks'
        self._places: dict[str, int] = {}

    def play(self, turn: int, batches: Sequence[Callable[[], Any]]) -> None:
        """Replace one round's share, batch by batch."""
        total, former = self._of_all.sum(axis=0), self._own[turn] / max(len(batches), 1)
        self._own[turn] = 0
        for batch in batches:
            total -= former
            self._runner.run(batch(), partial(self._add, self._own[turn], total), self._trial)
        self._of_all[turn] = self._ranks.sum(self._own[turn])

    def statistics(self) -> dict[str, Floats]:
        paths, total = list(self._channels), self._of_all.sum(axis=0)
        places, ranks = self._ranks.sum(np.array([(self._places.get(x, 0), x in self._places) for x in paths]).T)
        ran = [paths[depth] for depth in np.argsort(places / np.maximum(ranks, 1), kind="stable") if ranks[depth]]
        require_inputs(ran)
        return {path: _mean_and_variance(total[:, self._channels[path]]) for path in ran}

    def _add(self, own: Floats, total: Floats, path: str, x: Tensor) -> None:
        values, _, mean, var = moments_of(x)
        if not np.isfinite(var).all():
            require_inputs([path], not_finite=[path])
        mean, channels = mean.astype(np.float64), self._channels[path]
        sums = self._weight * values * np.array([np.ones_like(mean), mean, var + mean * mean])
        own[:, channels] += sums
        total[:, channels] += sums
        self._places.setdefault(path, len(self._places))
        self._trial.set(path, _mean_and_variance(total[:, channels]))


def _mean_and_variance(sums: Floats) -> Floats:
    count, mean = sums[0], sums[1] / sums[0]
    return np.array([mean, np.maximum(sums[2] - mean * sums[1], 0) / np.maximum(count - 1, 1)])
