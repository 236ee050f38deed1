"""The moments of one layer's inputs, over any number of batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bn_core.arrays import Floats
from bn_core.errors import InvalidInput
from bn_core.profile.moments import pooled
from bn_core.profile.shard import Shard

_MOST_WAITING = 32  # batches. Merging many takes hardly more calls to NumPy than merging one


class BatchMoments(NamedTuple):
    values: int  # how many each channel had
    rows: int
    mean: NDArray[Any]  # [C]
    var: NDArray[Any]  # biased


class Tally:
    """Merges batches in float64. A batch that is not finite counts as missing."""

    def __init__(self) -> None:
        self._moments: tuple[int, Any, Any] = (0, 0.0, 0.0)
        self._rows = self._rows_not_finite = self._missing = 0
        self._waiting: list[BatchMoments] = []

    def add(self, batch: BatchMoments) -> None:
        self._waiting.append(batch)
        if len(self._waiting) == _MOST_WAITING:
            self._merge()

    @property
    def rows_not_finite(self) -> int:
        self._merge()
        return self._rows_not_finite

    @property
    def statistics(self) -> Floats:
        """The mean and the biased variance, [2, C]."""
        self._merge()
        values, mean, squares = self._moments
        return np.array([mean, squares / max(values, 1)])

    def shard(self) -> Shard:
        mean, var = self.statistics
        return Shard(self._moments[0], mean, var, self._rows, self._missing or None)

    def _merge(self) -> None:
        if not self._waiting:
            return
        values, rows, means, variances = (np.array(field, np.float64) for field in zip(*self._waiting, strict=True))
        self._waiting, is_finite = [], np.isfinite(variances).all(axis=1)
        self._rows += int(rows.sum())
        self._rows_not_finite += int(rows[~is_finite].sum())
        self._missing += int(values[~is_finite].sum())
        values, means, variances = values[is_finite], means[is_finite], variances[is_finite]
        mean = values / max(values.sum(), 1) @ means
        self._moments = pooled(self._moments, (int(values.sum()), mean, values @ (variances + (means - mean) ** 2)))


class Tallies(dict[str, Tally]):
    """Each layer's tally, in the order in which the layers first ran."""

    def __missing__(self, path: str) -> Tally:
        return self.setdefault(path, Tally())

    def shards(self) -> dict[str, list[Shard]]:
        """Return each layer's moments, and refuse inputs that are absent or not finite."""
        require_inputs([*self], [path for path, tally in self.items() if tally.rows_not_finite])
        return {path: [tally.shard()] for path, tally in self.items()}


def require_inputs(reached: Sequence[str], not_finite: Sequence[str] = ()) -> None:
    if not reached:
        raise InvalidInput("empty_batch", "no batch reached a BatchNorm layer; an iterator may be used up")
    if not_finite:
        raise InvalidInput(
            "non_finite_input", f"a batch gave the layer {not_finite[0]!r} an input that is not finite: NaN or infinity"
        )
