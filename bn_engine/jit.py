"""How the engine compiles its inner loops."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def per_channel(function: _Function) -> _Function:
    """Compile a loop over channels. It keeps the GIL: handing that over costs more than the loop."""
    return cast(_Function, numba.njit(cache=True, error_model="numpy")(function))


def per_value(function: _Function) -> _Function:
    """Compile a loop over a batch's values.

    Reassociation lets sums vectorize. The rest of fast-math stays off: it would delete the NaN checks, and
    fused multiply-adds would make outputs differ between processors.
    """
    options = {"cache": True, "error_model": "numpy", "nogil": True, "fastmath": {"reassoc"}}
    return cast(_Function, numba.njit(**options)(function))
