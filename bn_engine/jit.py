"""How the engine compiles its inner loops."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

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
