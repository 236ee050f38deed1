"""Single-pass CPU kernels for every floating type, which compute in float64."""

from typing import Any

import numpy as np

from bn_core.arrays import LARGEST, Array, Floats
from bn_core.coefficients import CENTER, SCALE, SHIFT
from bn_core.profile.moments import COUNT, MEAN, SQUARES, Moments
from bn_engine.backends import ABOVE, BELOW, FAR, SUM, SUM_FOURTHS, SUM_SQUARES, SURVEY
from bn_engine.backends.halves import for_kernels, narrowed, widened
from bn_engine.jit import per_channel, per_value
from bn_engine.layers.baseline import FAR_FENCE, FENCE
from bn_engine.layers.transform import Transform

# Sums about a pivot k·σ from the mean lose about k² in relative precision.
_MOST_CANCELLATION = 64.0
# In float32, so that they widen nothing.
_ZERO, _NEARLY_WILD, _INFINITE = np.array([0, (FENCE - 1) ** 2, np.inf], np.float32)


class FusedOperand:
    __slots__ = ("_grid", "_largest")

    def __init__(self, grid: Array) -> None:
        self._grid, self._largest = for_kernels(grid), LARGEST[grid.dtype]

    def moments(self, skip_missing: bool) -> Moments:
        table = np.empty((3, self._grid.shape[1]))
        _measure(self._grid, skip_missing, table)
        return Moments(table)

    def survey(self, yardstick: Floats) -> Floats:
        sums = np.zeros((len(SURVEY), self._grid.shape[1]))
        _survey(self._grid, yardstick, sums)
        return sums

    def apply(self, transform: Transform, clip: float) -> bool:
        return _apply(self._grid, transform.table, clip, self._largest)


def apply_if_sound(grid: Array, transform: Transform, clip: float, skip_missing: bool) -> bool:
    """Check and transform a few rows in one call. If a value is invalid or would overflow, they stay as they are."""
    return _apply_if_sound(for_kernels(grid), transform.table, clip, LARGEST[grid.dtype], skip_missing)


@per_channel
def _apply_if_sound(x: Array, transform: Floats, clip: float, largest: float, skip_missing: bool) -> bool:
    """It is for a few rows, so it keeps the GIL as a loop over channels does."""
    rows = x.reshape(x.shape[0], x.shape[1])
    centers, scales, shifts = transform[CENTER], transform[SCALE], transform[SHIFT]
    faults = 0
    for i in range(rows.shape[0]):
        for c in range(rows.shape[1]):
            value = widened(rows[i, c])
            _, overflow = _map(rows[i, c], centers[c], scales[c], shifts[c], clip, largest)
            faults += overflow | (abs(value) == _INFINITE) | ((value != value) & (not skip_missing))
    return faults == 0 and _apply(x, transform, clip, largest)


@per_value
def _measure(x: Array, skip_missing: bool, table: Floats) -> None:
    """Sums about the first sample, and again about the mean if that sample was an outlier."""
    pivot, sums = table[MEAN], np.empty(x.shape[1])
    for c in range(x.shape[1]):
        first = widened(x[0, c, 0])
        pivot[c] = 0.0 if np.isnan(first) else first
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
                deviation = widened(rows[i, c]) - pivot[c]
                sums[c] += deviation
                squares[c] += deviation * deviation
        return
    for i in range(before):
        for c in range(channels):
            run, center, total, total_squares = x[i, c], pivot[c], 0.0, 0.0
            for k in range(after):
                deviation = widened(run[k]) - center
                total += deviation
                total_squares += deviation * deviation
            sums[c] += total
            squares[c] += total_squares


@per_value
def _add_present(x: Array, pivot: Floats, counts: Floats, sums: Floats, squares: Floats) -> None:
    before, channels, after = x.shape
    if after == 1:
        rows = x.reshape(before, channels)
        for i in range(before):
            for c in range(channels):
                deviation, missing = _unless_missing(widened(rows[i, c]), pivot[c])
                counts[c] -= missing
                sums[c] += deviation
                squares[c] += deviation * deviation
        return
    for i in range(before):
        for c in range(channels):
            run, center, total_missing, total, total_squares = x[i, c], pivot[c], 0.0, 0.0, 0.0
            for k in range(after):
                deviation, missing = _unless_missing(widened(run[k]), center)
                total_missing += missing
                total += deviation
                total_squares += deviation * deviation
            counts[c] -= total_missing
            sums[c] += total
            squares[c] += total_squares


@per_value
def _unless_missing(value: float, center: float) -> tuple[float, float]:
    return value - center if value == value else 0.0, 0.0 if value == value else 1.0


@per_value
def _survey(x: Array, yardstick: Floats, sums: Floats) -> None:
    """Most channels have no wild value. So a quick pass in the values' precision comes first, and is exact enough."""
    before, channels, after = x.shape
    fourths = np.full(channels, widened(x[0, 0, 0]))
    centers, scales = np.empty_like(fourths), np.empty_like(fourths)
    for c in range(channels):
        fourths[c], centers[c], scales[c] = 0, yardstick[0, c], 1 / yardstick[1, c]
    if after == 1:
        rows = x.reshape(before, channels)
        for i in range(before):
            for c in range(channels):
                fourths[c] += _tame_fourth((widened(rows[i, c]) - centers[c]) * scales[c])
    else:
        for i in range(before):
            for c in range(channels):
                run, center, scale, total = x[i, c], centers[c], scales[c], fourths[c]
                for k in range(after):
                    total += _tame_fourth((widened(run[k]) - center) * scale)
                fourths[c] = total
    for c in range(channels):
        sums[SUM_FOURTHS, c] = 0.0 if np.isinf(fourths[c]) else fourths[c] * yardstick[1, c] ** 4
    _survey_exactly(x, yardstick, np.flatnonzero(np.isinf(fourths)), sums)


@per_value
def _tame_fourth(z: Any) -> Any:
    """Infinite for a value near the fence or beyond it, and 0 for a missing one."""
    square = z * z
    fourth = square * square if square < _NEARLY_WILD else _ZERO
    return _INFINITE if square >= _NEARLY_WILD else fourth


@per_value
def _survey_exactly(x: Array, yardstick: Floats, channels: Array, sums: Floats) -> None:
    for i in range(x.shape[0] if len(channels) else 0):
        for c in channels:
            center, fence, far_fence = yardstick[0, c], yardstick[1, c] * FENCE, yardstick[1, c] * FAR_FENCE
            total = squares = fourths = below = above = far = 0.0
            for k in range(x.shape[2]):
                deviation = widened(x[i, c, k]) - center
                below += 1.0 if deviation < -fence else 0.0
                above += 1.0 if deviation > fence else 0.0
                far += 1.0 if abs(deviation) > far_fence else 0.0
                deviation = deviation if abs(deviation) <= fence else 0.0
                total += deviation
                squares += deviation**2
                fourths += deviation**4
            sums[SUM, c] += total
            sums[SUM_SQUARES, c] += squares
            sums[SUM_FOURTHS, c] += fourths
            sums[BELOW, c] += below
            sums[ABOVE, c] += above
            sums[FAR, c] += far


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
def _map(stored: Any, center: float, scale: float, shift: float, clip: float, largest: float) -> tuple[Any, bool]:
    deviation = widened(stored) - center
    result = deviation * scale + shift
    result = clip if result > clip else result
    result = -clip if result < -clip else result
    return narrowed(result, stored), (deviation == deviation) & (not abs(result) <= largest)
