"""What inputs are held against: a baseline of varied inputs, or one source's own past."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from bn_client import Client, LayerInfo, NotFound
from bn_client.torch.diagnosis.fit import Fit, InputMoments, Normal

_LEAST_GAIN = 0.05  # in standard errors. A repair must also gain this much, where clean samples hardly differ
_GAIN_DEVIATIONS = 0.7  # of clean samples' misfit. The gain is measured on the same inputs, so it is less noisy
_GROSS_SHARE = 0.1  # a scaling that leaves less of the score is a bug, even if the inputs are too narrow to be usual

# For a source's own past. They were set on the clips that `benchmarks/models/clips.py` names for that.
_USUAL_SCORE = 0.1  # in σ
_SHARE_LEFT = 0.9  # of the gap, by a repair that names a bug. Without a bug, rearranging left 0.97 or more,
_SHARE_LEFT_BY_SCALING = 0.55  # and scaling 0.68 or more, since haze and darkness are much like one


class Reference(ABC):
    name: str
    depth = 1.0  # the share of the layers that it uses

    @abstractmethod
    def fit(self, moments: InputMoments) -> Fit:
        """Hold some inputs against it."""

    @abstractmethod
    def is_usual(self, fit: Fit) -> bool: ...

    @abstractmethod
    def distance(self, fit: Fit) -> tuple[float, ...]:
        """Return what ranks repairs, the best first."""

    @abstractmethod
    def mends(self, after: Fit, before: Fit, by_scaling: bool = False) -> bool:
        """Say whether a repair does enough to prove its bug."""


class Baseline(Reference):
    """Varied inputs are independent, so their own noise tells how near clean ones come."""

    name = "the baseline"

    def __init__(self, normals: Mapping[str, Normal]) -> None:
        self._normals = normals

    @classmethod
    def fetch(cls, client: Client, layers: Mapping[str, LayerInfo], snapshot: str | None) -> "Baseline | None":
        normals = {}
        for path, layer in layers.items():
            try:
                baseline = client.baseline(layer.name, snapshot=snapshot)
            except NotFound as error:
                if error.code != "baseline_not_found":
                    raise
                continue
            mean, var = zip(*((channel.mean or 0, channel.var or 0) for channel in baseline.channels), strict=True)
            normals[path] = _normal(layer, mean, var, baseline.samples)
        return cls(normals) if normals else None

    def fit(self, moments: InputMoments) -> Fit:
        return Fit.of(moments, self._normals)

    def is_usual(self, fit: Fit) -> bool:
        return fit.score < torch.inf and fit.misfit <= fit.chance.limit

    def distance(self, fit: Fit) -> tuple[float, ...]:
        return (0, fit.misfit, fit.score) if self.is_usual(fit) else (1, fit.score)

    def mends(self, after: Fit, before: Fit, by_scaling: bool = False) -> bool:
        gain = before.misfit - after.misfit
        if self.is_usual(after) and gain > max(_LEAST_GAIN, _GAIN_DEVIATIONS * after.chance.deviation):
            return True
        return by_scaling and after.score < _GROSS_SHARE * before.score


class Past(Reference):
    """Frames in a row are not independent, and never come as near as chance would. So the share that is left counts.

    Only the first half of the layers is used, since the rest follow whatever passes through the scene.
    """

    depth = 0.5

    def __init__(self, source: str, periods: Sequence[Mapping[str, Normal]]) -> None:
        self.name, self._periods = f"the past of {source}", periods

    @classmethod
    def fetch(cls, client: Client, prefix: str, layers: Mapping[str, LayerInfo], source: str) -> "Past | None":
        periods = [
            {
                path: _normal(layer, own.mean, own.var, own.samples or 1)
                for path, layer in layers.items()
                if (own := shards.get(layer.name))
            }
            for shards in client.source_moments(prefix, source)
        ]
        return cls(source, periods) if (periods := [*filter(None, periods)]) else None

    def fit(self, moments: InputMoments) -> Fit:
        return min((Fit.of(moments, normals) for normals in self._periods), key=self.distance)

    def is_usual(self, fit: Fit) -> bool:
        return fit.score <= _USUAL_SCORE

    def distance(self, fit: Fit) -> tuple[float, ...]:
        return (fit.gap,)

    def mends(self, after: Fit, before: Fit, by_scaling: bool = False) -> bool:
        return after.gap < (_SHARE_LEFT_BY_SCALING if by_scaling else _SHARE_LEFT) * before.gap


def _normal(layer: LayerInfo, mean: ArrayLike, var: ArrayLike, rows: int) -> Normal:
    eps, (centre, variance) = float(layer.config["eps"]), torch.from_numpy(np.array([mean, var], np.float64))
    return Normal(centre, (variance + eps).sqrt(), eps, rows)
