"""A uniform sample of batches that pass by. Picking only copies; the sorting waits for `summary`."""

import random

import numpy as np

from bn_engine.arrays import Array, Floats
from bn_engine.jit import per_channel
from bn_engine.summary import MOST_CHANNELS, MOST_POINTS, Summary

MOST_VALUES_OFFERED = 1 << 22
CHANCE = random.Random(0)
_BITS = {size: np.dtype(f"u{size}") for size in (2, 4, 8)}  # Numba has no half-precision type
_GOLDEN = (5**0.5 - 1) / 2


def pick(grid: Array, share: float) -> Array | None:
    """A copy of about that share of the cells of [before, channels, after], as [cells, channels, 1].

    A cell is one value of each channel: a row of a table, or a pixel of an image.
    """
    before, channels, after = grid.shape
    if after == 1 and share == 1:
        return grid.copy()
    if not (wanted := int(before * after * share + CHANCE.random())):
        return None
    picked, bits = np.empty((wanted, channels, 1), grid.dtype), _BITS[grid.itemsize]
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
            picked[i, c, 0] = grid[row, c, place]


class Sample:
    """It keeps every cell until its room is full, and then an ever smaller share: room·(1 + ln(seen/room)) in all."""

    __slots__ = ("_picked", "_seen")

    def __init__(self) -> None:
        self._picked: list[tuple[Array, float]] = []
        self._seen = 0

    def share_of(self, cells: int, room: int) -> float:
        return min(room / (self._seen + cells), 1.0)

    def add(self, picked: Array | None, share: float, cells: int) -> None:
        self._seen += cells
        if picked is not None:
            self._picked.append((picked, share))

    def offer(self, grid: Array, of_channels: int = 0) -> None:
        """For a batch or a file that is judged as a whole, and so gets far more room than passing traffic."""
        cells, channels = grid.shape[0] * grid.shape[2], of_channels or grid.shape[1]
        if cells and channels <= MOST_CHANNELS:
            share = self.share_of(cells, min(MOST_VALUES_OFFERED // channels, 1 << 16))
            self.add(pick(grid, share), share, cells)

    def summary(self, weight: Floats, rows: float, most: int = MOST_POINTS, start: float = 0.5) -> Summary | None:
        """Earlier cells were picked more readily, so they are thinned to the share of the latest."""
        least = min((share for _, share in self._picked), default=1)
        thinned = [cells if share == least else pick(cells, least / share) for cells, share in self._picked]
        if not (kept := [cells for cells in thinned if cells is not None]):
            return None
        return Summary.of(
            np.concatenate(kept, dtype=np.float64, casting="unsafe")[:, :, 0].T, weight, rows, most, start
        )
