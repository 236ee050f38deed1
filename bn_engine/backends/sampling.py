"""Picking some cells of a batch, evenly and at random."""

import random

import numpy as np

from bn_core.arrays import Array
from bn_engine.jit import per_channel

CHANCE = random.Random(0)
_BITS = {size: np.dtype(f"u{size}") for size in (2, 4, 8)}  # Numba has no half-precision type
_GOLDEN = (5**0.5 - 1) / 2


def pick(grid: Array, share: float) -> Array | None:
    """Return a copy of about that share of the cells of [before, channels, after], as [cells, channels].

    A cell is one value of each channel: a row of a table, or a pixel of an image.
    """
    before, channels, after = grid.shape
    if after == 1 and share == 1:
        return grid[:, :, 0].copy()
    if not (wanted := int(before * after * share + CHANCE.random())):
        return None
    picked, bits = np.empty((wanted, channels), grid.dtype), _BITS[grid.itemsize]
    _pick_spread_out(grid.view(bits), CHANCE.random(), picked.view(bits))
    return picked


@per_channel
def _pick_spread_out(grid: Array, chance: float, picked: Array) -> None:
    """One cell from each of so many equal stretches. Stepping by the golden ratio follows no period in the data."""
    before, channels, after = grid.shape
    for i in range(len(picked)):
        chance = (chance + _GOLDEN) % 1
        row, place = divmod(min(int((i + chance) * (before * after / len(picked))), before * after - 1), after)
        for c in range(channels):
            picked[i, c] = grid[row, c, place]
