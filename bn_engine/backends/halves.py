"""Numba has no half precision, so the kernels see its bits: float16 as uint16, bfloat16 as int16."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from bn_core.arrays import BFLOAT16, Array
from bn_engine.jit import per_value

_BITS = {np.dtype(np.float16): np.uint16, BFLOAT16: np.int16}
_REBIAS = np.float32(2.0 ** (127 - 15))
_HALF, _BEYOND = np.float32(0.5), np.float32(1 << 16)


def for_kernels(grid: Array) -> Array:
    return grid.view(_BITS[grid.dtype]) if grid.itemsize == 2 else grid


def widened(stored: Any) -> Any:
    """In a kernel: an element as float32 or float64."""
    raise NotImplementedError


def narrowed(value: float, like: Any) -> Any:
    """In a kernel: a result as an element of that kind, rounded to the nearest, and ties to even."""
    raise NotImplementedError


@overload(widened)  # type: ignore[untyped-decorator]
def _widened(stored: Any) -> Any:
    return {types.uint16: _from_float16, types.int16: _from_bfloat16}.get(stored, _as_it_is)


@overload(narrowed)  # type: ignore[untyped-decorator]
def _narrowed(value: Any, like: Any) -> Any:
    return {types.uint16: _to_float16, types.int16: _to_bfloat16}.get(like, _by_assignment)


# Integer arithmetic vectorizes on every processor, and a conversion instruction is not on every one.


def _as_it_is(stored: Any) -> Any:
    return stored


def _by_assignment(value: Any, like: Any) -> Any:
    return value


def _from_bfloat16(stored: Any) -> Any:
    return _float_of(stored << 16)


def _to_bfloat16(value: Any, like: Any) -> Any:
    bits = _bits_of(value)
    return np.int16(np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0)


def _from_float16(stored: Any) -> Any:
    value = _float_of(np.int16(stored) << 13 & 0x8FFF_E000) * _REBIAS  # right for subnormal values too
    return value if abs(value) < _BEYOND else _float_of(_bits_of(value) | 0x7F80_0000)


def _to_float16(value: Any, like: Any) -> Any:
    bits = _bits_of(value)
    magnitude = np.uint32(bits & 0x7FFF_FFFF)
    subnormal = np.uint32(_bits_of(_float_of(magnitude) + _HALF) - 0x3F00_0000)  # the addition does the rounding
    normal = np.uint32(np.uint32(magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13)
    rounded = subnormal if magnitude < np.uint32((127 - 14) << 23) else min(normal, np.uint32(0x7C00))
    return np.uint16((np.uint32(0x7E00) if magnitude > np.uint32(0x7F80_0000) else rounded) | bits >> 16 & 0x8000)


@per_value
def _bits_of(value: Any) -> Any:
    return np.float32(value).view(np.uint32)


@per_value
def _float_of(bits: Any) -> Any:
    return np.uint32(bits).view(np.float32)
