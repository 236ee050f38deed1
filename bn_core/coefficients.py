"""The map y = (x − center)·scale + shift, which normalizes and denormalizes, as a table of coefficients.

The center stays apart. Folded into the shift, it would cancel against x·scale at a large mean.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bn_core.arrays import Array, Floats
from bn_core.columns import describe_channel
from bn_core.errors import InvalidInput

CENTER, SCALE, SHIFT = range(3)

DEFAULT_MIN_COUNT = 30  # values, before a key's own statistics serve it


@np.errstate(over="ignore")
def coefficients(mean: Floats, sigma: Floats, weight: Floats, bias: Floats, inverse: bool = False) -> Floats:
    """Return [3, ..., C] for statistics [..., C]. The caller has checked `require_invertible` for an `inverse`."""
    bias = bias if bias.shape == mean.shape else np.broadcast_to(bias, mean.shape)
    return np.array([bias, sigma / weight, mean] if inverse else [mean, weight / sigma, bias])


def serving_keys(of_keys: Floats, counts: Array, of_table: Floats, min_count: int) -> tuple[Floats, Floats]:
    """Return the mean and σ that serve each key, each [K, C], given the keys' own [K, 2, C] and their table's [2, C].

    A channel in which a key has seen fewer than `min_count` values takes the table's.
    """
    has_enough = counts.reshape(-1, 1, of_table.shape[1]) >= max(min_count, 1)
    mean, sigma = np.where(has_enough, of_keys.reshape(-1, *of_table.shape), of_table).transpose(1, 0, 2)
    return mean, sigma


def require_invertible(weight: Floats, names: Sequence[str] | None) -> None:
    if not weight.all():
        channel = describe_channel(names, int((weight == 0).argmax()))
        raise InvalidInput("not_invertible", f"the weight of {channel} is 0, so its input is lost")


def scaled(rows: Array, table: Iterable[Any], out: Array | None = None) -> Array:
    """Return rows after the map. A shift of None is skipped."""
    center, scale, shift = table
    result: Array = np.subtract(rows, center, out)
    result *= scale
    if shift is not None:
        result += shift
    return result
