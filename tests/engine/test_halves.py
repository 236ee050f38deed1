"""The kernels' own half-precision conversions, against NumPy's, on every value."""

import numba
import numpy as np
import pytest

from bn_core.arrays import BFLOAT16
from bn_engine.backends.halves import for_kernels, narrowed, widened


@numba.njit(fastmath={"reassoc"})
def convert(stored, wide, values, narrow):
    for i in range(len(stored)):
        wide[i] = widened(stored[i])
    for i in range(len(values)):
        narrow[i] = narrowed(values[i], narrow[i])


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
@np.errstate(all="ignore")
def test_every_value_widens_exactly_and_every_tie_rounds_to_even(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    exact = every.astype(np.float32)
    ties = exact[:-1] + (exact[1:] - exact[:-1]) / 2
    values = np.concatenate([exact, ties, *(np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf))])
    values = np.append(values, np.float32([65519.9, 65520, 1e30, -3.4e38]))
    wide, narrow = np.empty_like(exact), np.empty(len(values), dtype)
    convert(for_kernels(every), wide, values.astype(np.float64), for_kernels(narrow))
    np.testing.assert_array_equal(wide, exact)
    np.testing.assert_array_equal(narrow.astype(np.float32), values.astype(dtype).astype(np.float32))
