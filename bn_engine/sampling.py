"""A uniform sample of batches that pass by. Picking only copies; the sorting waits for `summary`."""

import random

import numpy as np

from bn_engine.arrays import Array, Floats
from bn_engine.jit import per_channel
from bn_engine.summary import MOST_CHANNELS, MOST_POINTS, Summary

MOST_VALUES_AT_ONCE = 1 << 22
CHANCE = random.Random(0)
_BITS = {size: np.dtype(f"u{size}") for size in (2, 4, 8)}  # Numba has no half-precision type
_CHANCES = np.random.default_rng(0)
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
    """It keeps every cell until its room is full, and then an ever smaller share. It holds at most thrice its room."""

    __slots__ = ("_cells", "_room", "_seen", "_shares", "_size")

    def __init__(self, channels: int, room: int | None = None) -> None:
        """By default, with the room for a batch or a file that is judged as a whole."""
        room = min(MOST_VALUES_AT_ONCE // channels, 1 << 16) if room is None else room
        self._room = room if channels <= MOST_CHANNELS else 0
        self._cells: Array = np.empty((0, 0), np.float32)
        self._shares = np.empty(0)  # the chance with which each cell was picked
        self._seen = self._size = 0

    def make_room(self, cells: int) -> None:
        """Keep at least this many cells from now on."""
        self._room = max(self._room, cells)

    def share_of(self, cells: int) -> float:
        return min(self._room / (self._seen + cells), 1.0)

    def offer(self, grid: Array) -> None:
        if cells := grid.shape[0] * grid.shape[2]:
            self.add(pick(grid, share := self.share_of(cells)), share, cells)

    def add(self, picked: Array | None, share: float, cells: int) -> None:
        """Into one array: many small ones, among the requests' buffers, would keep those from being used again."""
        self._seen += cells
        if picked is None:
            return
        if self._size + len(picked) > 2 * self._room:
            self._thin(share)
        start, end = self._size, self._size + len(picked)
        if end > len(self._cells) or picked.itemsize > self._cells.itemsize:
            capacity = max(end, min(4 * start, 2 * self._room))
            grown = np.empty((capacity, picked.shape[1]), np.promote_types(self._cells.dtype, f"f{picked.itemsize}"))
            if start:
                grown[:start] = self._cells[:start]
            self._cells, self._shares = grown, np.resize(self._shares, capacity)
        self._cells[start:end], self._shares[start:end], self._size = picked[:, :, 0], share, end

    def absorb(self, other: "Sample") -> None:
        """Take in another sample, as if its cells had passed by here."""
        share = min(self.share_of(other._seen), other._shares[: other._size].min(initial=1)) if other._seen else 1
        kept = np.flatnonzero(_CHANCES.random(other._size) * other._shares[: other._size] < share)
        self.add(other._cells[kept, :, np.newaxis] if len(kept) else None, share, other._seen)

    def summary(self, weight: Floats, rows: float, most: int = MOST_POINTS, start: float = 0.5) -> Summary | None:
        if self._size < self._seen:
            self._thin(self._shares[: self._size].min(initial=1))
        return Summary.of(self._cells[: self._size].T, weight, rows, most, start) if self._size else None

    def _thin(self, share: float) -> None:
        """Earlier cells were picked more readily. Afterwards all have had the same chance."""
        shares = self._shares[: self._size]
        if shares.max(initial=0) > share:
            kept = np.flatnonzero(_CHANCES.random(self._size) * shares < share)
            self._size = len(kept)
            self._cells[: self._size], self._shares[: self._size] = self._cells[kept], np.minimum(shares[kept], share)
