"""Single-pass CPU kernels for float32 and float64, which compute in float64."""

import numpy as np

from bn_engine.arrays import LARGEST, Array, Floats
from bn_engine.backends import ABOVE, BELOW, SUM, SUM_FOURTHS, SUM_SQUARES
from bn_engine.baseline import FENCE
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

    def survey(self, yardstick: Floats) -> Floats:
        sums = np.zeros((5, self._grid.shape[1]))
        _survey(self._grid, yardstick, sums)
        return sums

    def apply(self, transform: Transform, clip: float) -> bool:
        return _apply(self._grid, transform.table, clip, LARGEST[self._grid.dtype])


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
def _survey(x: Array, yardstick: Floats, sums: Floats) -> None:
    """Most channels have no wild value, so a quick pass that only looks for them comes first."""
    before, channels, after = x.shape
    centers, fences, fourths, wild = yardstick[0], yardstick[1] * FENCE, sums[SUM_FOURTHS], sums[ABOVE]
    if after == 1:
        rows = x.reshape(before, channels)
        for i in range(before):
            for c in range(channels):
                fourth, beyond = _glance(rows[i, c] - centers[c], fences[c])
                fourths[c] += fourth
                wild[c] += beyond
    else:
        for i in range(before):
            for c in range(channels):
                run, center, fence, total, count = x[i, c], centers[c], fences[c], 0.0, 0.0
                for k in range(after):
                    fourth, beyond = _glance(run[k] - center, fence)
                    total += fourth
                    count += beyond
                fourths[c] += total
                wild[c] += count
    suspects = np.flatnonzero(wild)
    for i in range(before if len(suspects) else 0):
        for index in suspects:
            c = int(index)
            center, fence, total, squares, below = centers[c], fences[c], 0.0, 0.0, 0.0
            for k in range(after):
                deviation = x[i, c, k] - center
                below += 1.0 if deviation < -fence else 0.0
                deviation = deviation if abs(deviation) <= fence else 0.0
                total += deviation
                squares += deviation * deviation
            sums[SUM, c] += total
            sums[SUM_SQUARES, c] += squares
            sums[BELOW, c] += below
            sums[ABOVE, c] -= below


@per_value
def _glance(deviation: float, fence: float) -> tuple[float, float]:
    square = deviation * deviation
    return square * square if abs(deviation) <= fence else 0.0, 1.0 if abs(deviation) > fence else 0.0


@per_value
def _apply(x: Array, transform: Floats, clip: float, largest: float) -> bool:
    before, channels, after = x.shape
    centers, scales, shifts = transform[CENTER], transform[SCALE], transform[SHIFT]
    overflows = 0
    if after == 1:
        rows = x.reshape(before, channels)
        for i in range(before):
            for c in range(channels):
                rows[i, c], overflow = _map(rows[i, c], centers[c], scales[c], shifts[c], clip, largest)
                overflows += overflow
        return overflows == 0
    for i in range(before):
        for c in range(channels):
            run, center, scale, shift = x[i, c], centers[c], scales[c], shifts[c]
            for k in range(after):
                run[k], overflow = _map(run[k], center, scale, shift, clip, largest)
                overflows += overflow
    return overflows == 0


@per_value
def _map(value: float, center: float, scale: float, shift: float, clip: float, largest: float) -> tuple[float, bool]:
    deviation = value - center
    result = deviation * scale + shift
    result = clip if result > clip else result
    result = -clip if result < -clip else result
    return result, (deviation == deviation) & (not abs(result) <= largest)
