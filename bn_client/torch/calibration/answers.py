"""How a model's answers change under other running statistics."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bn_client.torch.batches import tensors_in
from bn_client.torch.calibration.ranks import Ranks
from bn_client.torch.modules import eps_of
from bn_client.torch.passes import Runner, Trial
from bn_client.torch.sample import Sample
from bn_core.arrays import Floats

_ROWS_AN_INPUT = 256  # of an answer that has one for each pixel or time step
_DECISIVE = 0.35  # of the most information that is possible. Classifiers had 0.56 and more, and a regressor 0.14


class Certainty(NamedTuple):
    """Of class scores, in nats."""

    doubt: float  # the mean entropy of each answer
    variety: float  # the entropy of the mean answer

    @property
    def information(self) -> float:
        """How sure and how varied the answers are."""
        return self.variety - self.doubt


class Answers(NamedTuple):
    agreement: float  # the share of equal classes. Of other outputs, the share of their variance that stays
    certainties: tuple[Certainty, Certainty] | None  # before and after, if the outputs are class scores


def compare_answers(
    runner: Runner, sample: Sample, before: Mapping[str, Floats], after: Mapping[str, Floats], ranks: Ranks
) -> Answers:
    """Run each batch under both sets of statistics. `after` has the layers in the order in which they run.

    A detector's boxes cannot be paired, so the normalized inputs of its last layer stand in for them.
    """
    outputs, features, last = _Sums(), _Sums(), list(after)[-1]
    trials, eps = [Trial(runner, before), Trial(runner, after)], eps_of(runner.modules[last])
    for batch in sample.batches:
        most = _ROWS_AN_INPUT * sample.form.size(batch)
        (old, old_input), (new, new_input) = (_run(runner, batch, last, trial, most) for trial in trials)
        outputs.add(old, new)
        if old_input is not None and new_input is not None:
            pairs = (old_input, torch.from_numpy(before[last])), (new_input, torch.from_numpy(after[last]))
            features.add(*((x - mean) / (var + eps).sqrt() for x, (mean, var) in pairs))
    of_outputs, of_features = outputs.result(ranks), features.result(ranks)
    return of_outputs or Answers(of_features.agreement if of_features else 0, None)


def _run(runner: Runner, batch: Any, last: str, trial: Trial, most: int) -> tuple[Tensor | None, Tensor | None]:
    seen: dict[str, Tensor] = {}

    def keep(path: str, x: Tensor) -> None:
        if path == last:
            seen[path] = _as_rows(x, most)

    output = runner.run(batch, keep, trial)
    is_detections = isinstance(output, list | tuple) and any(isinstance(item, Mapping) for item in output)
    first = next((x for x in tensors_in(output) if x.is_floating_point() and x.ndim and x.numel()), None)
    return None if is_detections or first is None else _as_rows(first, most), seen.get(last)


def _as_rows(x: Tensor, most: int) -> Tensor:
    rows = x[:, None] if x.ndim == 1 else x.movedim(1, -1).flatten(0, -2)
    some = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")[:most]
    return rows[some.to(rows.device)].cpu().double()


class _Sums:
    """What the two kinds of agreement need, as sums over pairs of answers."""

    def __init__(self) -> None:
        self._scalars = np.zeros(6)
        self._columns: Floats = np.zeros((0, 3))

    def add(self, old: Tensor | None, new: Tensor | None) -> None:
        if old is None or new is None or old.shape != new.shape or len(self._columns) not in (0, new.shape[1]):
            return
        chances = [_as_chances(x) for x in (old, new)]
        same = (old.argmax(1) == new.argmax(1)) & old.isfinite().all(1)
        doubts = (torch.special.entr(x).sum() for x in chances)
        self._scalars += [len(new), *map(float, (same.sum(), (old - new).square().sum(), new.square().sum(), *doubts))]
        columns = torch.stack([x.sum(0) for x in (new, *chances)], 1).numpy()
        self._columns = self._columns + columns if len(self._columns) else columns

    def result(self, ranks: Ranks) -> Answers | None:
        rows, same, errors, squares, *doubts = ranks.sum(self._scalars).tolist()
        columns = ranks.sum(self._columns.ravel()).reshape(-1, 3).T
        if not rows:
            return None
        varieties = torch.special.entr(torch.from_numpy(columns[1:] / rows)).sum(1).tolist()
        before, after = (Certainty(doubt / rows, variety) for doubt, variety in zip(doubts, varieties, strict=True))
        if after.information > _DECISIVE * math.log(min(columns.shape[1], rows)) > 0:
            return Answers(same / rows, (before, after))
        variance = squares - float(columns[0] @ columns[0]) / rows
        return Answers(1.0 if not errors else 1 - errors / variance if errors < variance else 0.0, None)


def _as_chances(scores: Tensor) -> Tensor:
    are_chances = scores.min() >= 0 and torch.allclose(scores.sum(1), scores.new_ones(1), atol=0.01)
    return scores if are_chances else scores.nan_to_num().softmax(1)
