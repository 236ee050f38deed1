"""The backward pass as two CPU kernels, which compute in float64."""

from typing import Any

import numpy as np

from bn_core.arrays import LARGEST, Array, Floats
from bn_engine.backends.halves import for_kernels, narrowed, widened
from bn_engine.jit import per_value


class FusedGradient:
    def __init__(self, x: Array, grad: Array) -> None:
        self._x, self._grad, self._largest = for_kernels(x), for_kernels(grad), LARGEST[x.dtype]

    def sums(self, statistics: Floats) -> Floats:
        sums = np.zeros_like(statistics)
        _add(self._x, self._grad, statistics[0], sums[0], sums[1])
        with np.errstate(over="ignore", invalid="ignore"):
            sums[0] *= statistics[1]
        return sums

    def write(self, coefficients: Floats) -> bool:
        return _write(self._x, self._grad, coefficients, self._largest)


@per_value
def _add(x: Array, grad: Array, means: Floats, products: Floats, totals: Floats) -> None:
    before, channels, after = x.shape
    if after == 1:
        rows, grad_rows = x.reshape(before, channels), grad.reshape(before, channels)
        for i in range(before):
            for c in range(channels):
                deviation, upstream = _present(rows[i, c], grad_rows[i, c], means[c])
                products[c] += deviation * upstream
                totals[c] += upstream
        return
    for i in range(before):
        for c in range(channels):
            run, grad_run, mean, product, total = x[i, c], grad[i, c], means[c], 0.0, 0.0
            for k in range(after):
                deviation, upstream = _present(run[k], grad_run[k], mean)
                product += deviation * upstream
                total += upstream
            products[c] += product
            totals[c] += total


@per_value
def _present(stored: Any, stored_grad: Any, mean: float) -> tuple[float, float]:
    """Zeros where x is missing, except that an infinite gradient must still show in the sums."""
    deviation, upstream = widened(stored) - mean, np.float64(widened(stored_grad))
    counts = (deviation == deviation) | (abs(upstream) == np.inf)
    return deviation if counts else 0.0, upstream if counts else 0.0


@per_value
def _write(x: Array, grad: Array, coefficients: Floats, largest: float) -> bool:
    before, channels, after = x.shape
    means, slopes, offsets, scales = coefficients[0], coefficients[1], coefficients[2], coefficients[3]
    overflows = 0
    if after == 1:
        rows, grad_rows = x.reshape(before, channels), grad.reshape(before, channels)
        for i in range(before):
            for c in range(channels):
                own = means[c], slopes[c], offsets[c], scales[c]
                rows[i, c], overflow = _gradient(rows[i, c], grad_rows[i, c], own, largest)
                overflows += overflow
        return overflows == 0
    for i in range(before):
        for c in range(channels):
            run, grad_run, own = x[i, c], grad[i, c], (means[c], slopes[c], offsets[c], scales[c])
            for k in range(after):
                run[k], overflow = _gradient(run[k], grad_run[k], own, largest)
                overflows += overflow
    return overflows == 0


@per_value
def _gradient(stored: Any, stored_grad: Any, own: tuple[float, ...], largest: float) -> tuple[Any, bool]:
    mean, slope, offset, scale = own
    deviation = widened(stored) - mean
    result = (widened(stored_grad) - offset - deviation * slope) * scale if deviation == deviation else 0.0
    return narrowed(result, stored), not abs(result) <= largest
