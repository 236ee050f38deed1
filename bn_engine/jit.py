"""How the engine compiles its inner loops."""

import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from bn_core.arrays import Floats
from bn_core.profile.moments import pooled

_Function = TypeVar("_Function", bound=Callable[..., Any])


def per_channel(function: _Function) -> _Function:
    """Compile a loop over channels. It keeps the GIL: handing that over costs more than the loop."""
    return _compiled(function)


def per_value(function: _Function) -> _Function:
    """Compile a loop over a batch's values.

    Reassociation lets sums vectorize. The rest of fast-math stays off: it would delete the NaN checks, and
    fused multiply-adds would make outputs differ between processors.
    """
    return _compiled(function, nogil=True, fastmath={"reassoc"})


def _compiled(function: _Function, **options: Any) -> _Function:
    kernel = numba.njit(error_model="numpy", **options)(function)
    try:
        kernel.enable_caching()
    except RuntimeError:
        warnings.warn("no folder is writable, so every start compiles; set NUMBA_CACHE_DIR to one", stacklevel=1)
    return cast(_Function, kernel)


pool = per_channel(pooled)  # for one channel's numbers, within a compiled loop


@per_channel
def pool_into(total: Floats, part: Floats) -> None:
    """Merge the moments in the first three rows of one table into those of another."""
    for c in range(total.shape[1]):
        total[0, c], total[1, c], total[2, c] = pool(
            (total[0, c], total[1, c], total[2, c]), (part[0, c], part[1, c], part[2, c])
        )


@per_channel
def all_finite(table: Floats) -> bool:
    finite = True
    for value in table.ravel():
        finite &= math.isfinite(value)
    return finite
