"""Single-pass CPU kernels for float32 and float64, which compute in float64."""

import numpy as np

from bn_engine.arrays import LARGEST, Array, Floats
from bn_engine.jit import per_value
from bn_engine.moments import COUNT, MEAN, SQUARES, Moments
from bn_engine.transform import CENTER, SCALE, SHIFT, Transform

DTYPES = frozenset({np.dtype(np.float32), np.dtype(np.float64)})

# Sums about a pivot k·σ from the mean lose about k² in relative precision.
_MOST_CANCELLATION = 64.0


class FusedOperand:
    __slots__ = ("_grid",)

    def __init__(self, grid: Array) -> None:
        self._grid = grid

    def moments(self, skip_missing: bool) -> Moments:
        table = np.empty((3, self._grid.shape[1]))
        _measure(self._grid, skip_missing, table)
        return Moments(table)

    def apply(self, transform: Transform, clip: float) -> tuple[bool, Floats]:
        grid = self._grid
        tails = np.zeros(grid.shape[1])
        return _apply(grid, transform.table, clip, LARGEST[grid.dtype], tails), tails


@per_value
def _measure(x: Array, skip_missing: bool, table: Floats) -> None:
    """Sums about the first sample, and again about the mean if that sample was an outlier."""
    pivot, sums = table[MEAN], np.empty(x.shape[1])
    for c in range(x.shape[1]):
        pivot[c] = 0.0 if np.isnan(x[0, c, 0]) else x[0, c, 0]
    for _ in range(2):
        table[COUNT], table[SQUARES], sums[:] = x.shape[0] * x.shape[2], 0.0, 0.0
        if skip_missing:
            _add_present(x, pivot, table[COUNT], sums, table[SQUARES])
        else:
            _add_all(x, pivot, sums, table[SQUARES])
        accurate = True
        for c in range(x.shape[1]):
            offset = sums[c] / max(table[COUNT, c], 1.0)
            about_mean = table[SQUARES, c] - sums[c] * offset
            accurate &= table[SQUARES, c] <= _MOST_CANCELLATION * about_mean
            pivot[c] += offset
            table[SQUARES, c] = 0.0 if about_mean < 0 else about_mean
        if accurate:
            return


# Each loop below comes in two orders, so that the innermost one always runs along memory and vectorizes.


@per_value
def _add_all(x: Array, pivot: Floats, sums: Floats, squares: Floats) -> None:
    before, channels, after = x.shape
    if after == 1:
        rows = x.reshape(before, channels)
        for i in range(before):
            for c in range(channels):
                deviation = rows[i, c] - pivot[c]
                sums[c] += deviation
                squares[c] += deviation * deviation
        return
    for i in range(before):
        for c in range(channels):
            run, center, total, total_squares = x[i, c], pivot[c], 0.0, 0.0
            for k in range(after):
                deviation = run[k] - center
                total += deviation
                total_squares += deviation * deviation
            sums[c] += total
            squares[c] += total_squares


@per_value
def _add_present(x: Array, pivot: Floats, counts: Floats, sums: Floats, squares: Floats) -> None:
    for i in range(x.shape[0]):
        for c in range(x.shape[1]):
            for k in range(x.shape[2]):
                if np.isnan(x[i, c, k]):
                    counts[c] -= 1
                else:
                    deviation = x[i, c, k] - pivot[c]
                    sums[c] += deviation
                    squares[c] += deviation * deviation


@per_value
def _apply(x: Array, transform: Floats, clip: float, largest: float, tails: Floats) -> bool:
    before, channels, after = x.shape
    centers, scales, shifts = transform[CENTER], transform[SCALE], transform[SHIFT]
    overflows = 0
    if after == 1:
        rows = x.reshape(before, channels)
        for i in range(before):
            for c in range(channels):
                rows[i, c], tail, overflow = _map(rows[i, c], centers[c], scales[c], shifts[c], clip, largest)
                tails[c] += tail
                overflows += overflow
        return overflows == 0
    for i in range(before):
        for c in range(channels):
            run, center, scale, shift, total = x[i, c], centers[c], scales[c], shifts[c], 0.0
            for k in range(after):
                run[k], tail, overflow = _map(run[k], center, scale, shift, clip, largest)
                total += tail
                overflows += overflow
            tails[c] += total
    return overflows == 0


@per_value
def _map(
    value: float, center: float, scale: float, shift: float, clip: float, largest: float
) -> tuple[float, float, bool]:
    deviation = value - center
    result = deviation * scale + shift
    result = clip if result > clip else result
    result = -clip if result < -clip else result
    present, square = deviation == deviation, deviation * deviation
    return result, square * square if present else 0.0, present & (not abs(result) <= largest)
