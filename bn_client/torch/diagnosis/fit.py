"""How well some inputs fit each layer's normal moments, against what chance gives that number of clean ones."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bn_client.torch.passes import Enough, Runner, Trial
from bn_client.watch.tally import require_inputs

InputMoments = Mapping[str, Tensor]  # for each layer in the order of running, each input's mean and variance: [N, 2, C]

_MOST_ERRORS = 6.0  # that one channel counts for, so that a few wild ones cannot outweigh the rest
_LEAST_NOISE = 1e-3  # in σ. A channel that never varies must not make rounding look like a shift
_MOST_ROWS = 1024  # of a layer. One that takes each token or point as a row has far more than there are inputs
_DRAWS = 256  # of imagined clean samples
_USUAL_DEVIATIONS = 3.0  # of those samples' misfit. Clean photos went beyond in 1 trial of 100


class Normal(NamedTuple):
    """What a layer's inputs are normally like."""

    mean: Tensor
    sigma: Tensor  # with ε
    eps: float
    rows: int


class Chance(NamedTuple):
    """The misfit that clean inputs have."""

    limit: float  # that they seldom pass
    deviation: float


def measure(runner: Runner, batches: Iterable[Any], trial: Trial | None, last: str | None = None) -> InputMoments:
    """Run the model once on each batch, up to its `last` layer."""
    moments: defaultdict[str, list[Tensor]] = defaultdict(list)

    def add(path: str, x: Tensor) -> None:
        moments[path].append(_moments_of_each(_thinned(x, _MOST_ROWS)))
        if path == last:
            raise Enough

    for batch in batches:
        runner.run(batch, add, trial)
    require_inputs([*moments])
    return {path: _thinned(torch.cat(parts), _MOST_ROWS).cpu().double() for path, parts in moments.items()}


class LayerFit:
    """One layer's inputs, in their normal σ. The noise comes from how much the inputs differ among themselves."""

    def __init__(self, normal: Normal, means: Tensor, variances: Tensor) -> None:
        """The moments are those of each input, [N, C]."""
        self.normal = normal
        self.means = (means - normal.mean) / normal.sigma
        shift = self.means.mean(0)
        squares = (variances + normal.eps) / normal.sigma**2 + (self.means - shift) ** 2
        ratio = squares.mean(0).sqrt()
        self.score = torch.hypot(shift, ratio - 1).nan_to_num(torch.inf)  # as the service scores drift
        # The same in both directions, so that a dim scene is as far from a bright one as that is from it.
        self.gap = float(torch.hypot(shift / ratio.sqrt(), ratio.log()).nan_to_num(torch.inf, torch.inf).mean())
        # What each input adds to the shift and to the ratio, scaled so that their sum has the noise of both samples.
        count = len(means)
        scale = ((1 / count + 1 / normal.rows) / max(count - 1, 1)) ** 0.5
        self._influence = scale * torch.stack([self.means - shift, (squares - ratio**2) / (2 * ratio)])
        self._noise = self._influence.square().sum((0, 1)).sqrt().clamp(min=_LEAST_NOISE)

    @property
    def misfit(self) -> float:
        return float(self._in_errors(self.score))

    def imagined_misfits(self, weights: Tensor) -> Tensor:
        """Return the misfit of one clean sample for each row of Gaussian weights: a multiplier bootstrap."""
        return self._in_errors(torch.hypot(*(weights[:, : len(self.means)] @ self._influence)))

    def _in_errors(self, scores: Tensor) -> Tensor:
        return scores.div(self._noise).nan_to_num(_MOST_ERRORS).clamp(max=_MOST_ERRORS).mean(-1)


class Fit:
    """The layers' fits, in the order in which they ran."""

    def __init__(self, layers: dict[str, LayerFit]) -> None:
        self.layers = layers
        self.rows = len(next(iter(layers.values())).means)
        self.misfit = fmean(layer.misfit for layer in layers.values())  # in standard errors; about 0.9 when clean
        self.score = fmean(float(layer.score.median()) for layer in layers.values())  # in σ
        self.gap = fmean(layer.gap for layer in layers.values())

    @classmethod
    def of(cls, moments: InputMoments, normals: Mapping[str, Normal]) -> "Fit":
        known = [path for path in moments if path in normals]
        require_inputs(known)
        return cls({path: LayerFit(normals[path], *moments[path].unbind(1)) for path in known})

    @cached_property
    def chance(self) -> Chance:
        most_rows = max(len(layer.means) for layer in self.layers.values())
        seeded = torch.Generator().manual_seed(0)  # the same inputs always get the same answer
        weights = torch.randn(_DRAWS, most_rows, generator=seeded, dtype=torch.float64, device="cpu")
        misfits = torch.stack([layer.imagined_misfits(weights) for layer in self.layers.values()]).mean(0)
        deviation = float(misfits.std())
        return Chance(float(misfits.mean()) + _USUAL_DEVIATIONS * deviation, deviation)

    @property
    def signatures(self) -> Tensor:
        """For each input, the channels' means in the last layer that has one row for each."""
        return next(layer.means for layer in reversed(self.layers.values()) if len(layer.means) == self.rows)


def _thinned(rows: Tensor, most: int) -> Tensor:
    return rows[:: math.ceil(len(rows) / most)]


def _moments_of_each(x: Tensor) -> Tensor:
    """Return each input's mean and variance for each channel, [N, 2, C]."""
    x = x.detach().reshape(len(x), x.shape[1], -1)
    x = x if x.dtype == torch.float64 else x.float()
    mean = x.mean(2, keepdim=True)
    return torch.stack([mean[:, :, 0], (x - mean).square_().mean(2)], 1)
