"""A tensor, checked against a layer and laid out for the backends."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import xxhash

from bn_core.arrays import LARGEST, MAX_RANK, Array, result_dtype
from bn_core.errors import InvalidInput
from bn_engine.layers.config import LayerConfig

_VALUES_OF_FEW_ROWS = 1024  # up to here, a pass is mostly the overhead of its call


class Batch:
    """`values` in the caller's shape, and `grid`, the same memory as [before, channels, after].

    Backends write their result over the values, so a batch copies them unless told that it may `overwrite`.
    The rows of a `table` are samples whatever the layer's `axis`. Its columns share the widest of their types;
    `narrower` has, by channel, the types that the others return to, which their results must fit.
    """

    __slots__ = ("_axis", "config", "grid", "is_few_rows", "narrower", "samples", "values")

    def __init__(self, array: Array, config: LayerConfig, *, overwrite: bool = False, table: bool = False):
        layout = _layout(array.shape, array.dtype, config.num_features, -1 if table else config.axis)
        dtype, self._axis, grid_shape, self.samples, self.is_few_rows = layout
        self.config = config
        self.narrower: Mapping[int, np.dtype[Any]] = {}
        is_usable = overwrite and array.dtype == dtype and array.flags.carray  # in order, aligned and writeable
        self.values: Array = array if is_usable else np.array(array, dtype, order="C")
        self.grid = self.values.reshape(grid_shape)

    def copy(self) -> "Batch":
        return self.over(self.values.copy())

    def over(self, values: Array) -> "Batch":
        """Return a batch like this one, in the memory of other values of the same shape and type."""
        twin = Batch(values, self.config, overwrite=True, table=values.ndim == 2 and self._axis == 1)
        twin.narrower = self.narrower
        return twin

    def digest(self, purpose: str) -> xxhash.xxh3_128:
        """Of the decoded values, so that it is the same in every format. Stores hold these: never change it."""
        digest = xxhash.xxh3_128(f"{purpose} {self.values.dtype} {self.values.shape}".encode())
        digest.update(self.values.reshape(-1).view(np.uint8).data)
        return digest

    def require_values(self, fewest: int, purpose: str = "learn from") -> None:
        """Refuse a batch too small to learn from."""
        present, shape = self.grid.shape[0] * self.grid.shape[2], [*self.values.shape]
        if not present:
            raise InvalidInput("empty_batch", f"a batch of shape {shape} has no values to {purpose}")
        if present < fewest:
            raise InvalidInput(
                "batch_too_small",
                f"a batch's variance needs at least 2 values a channel, and shape {shape} has 1; "
                "send more rows, use infer, or observe single rows under averaging 'exact' or 'decay'",
            )

    def require_valid(self, name: str = "data") -> None:
        """Refuse the first value that is infinite, or missing where the layer does not skip those."""
        skip = self.config.missing == "skip"
        with np.errstate(invalid="ignore"):
            wrong = np.isinf(self.values) if skip else ~np.isfinite(self.values)
        if wrong.any():
            index = int(wrong.argmax())
            value = float(self.values.flat[index])
            what = "a missing value (NaN or null)" if math.isnan(value) else str(value)
            hint = "; a layer with missing: 'skip' accepts those" if math.isnan(value) else ""
            raise InvalidInput("non_finite_input", f"{name} must be finite, got {what} at {self.describe(index)}{hint}")

    def overflow(self, name: str = "the output") -> InvalidInput:
        """The error for a result, already written over the values, that does not fit their type."""
        with np.errstate(invalid="ignore"):
            wrong = np.isinf(self.values)
            index = int(wrong.argmax() if wrong.any() else np.isnan(self.values).argmax())
        return InvalidInput(
            "non_finite_result", f"{name} at {self.describe(index)} would overflow {self.values.dtype.name}"
        )

    def require_narrower_fit(self) -> None:
        """Refuse a result, already written over the values, that does not fit its column's own type."""
        for channel, dtype in self.narrower.items():
            beyond = np.abs(self.values[:, channel]) > LARGEST[dtype]
            if beyond.any():
                place = f"row {beyond.argmax()}, {self.config.describe_channel(channel)}"
                raise InvalidInput("non_finite_result", f"the output at {place} would overflow {dtype.name}")

    def describe(self, flat_index: int) -> str:
        index = [int(i) for i in np.unravel_index(flat_index, self.values.shape)]
        row = 0 if len(index) == 1 else index[0 if self._axis else 1]
        place = f"row {row}, {self.config.describe_channel(index[self._axis])}"
        return place if len(index) <= 2 else f"{place}, index {index}"


class _Layout(NamedTuple):
    dtype: np.dtype[Any]  # of the result
    axis: int  # of the channels
    grid_shape: tuple[int, int, int]
    samples: int
    is_few_rows: bool


@lru_cache(1024)  # callers repeat their shapes
def _layout(shape: tuple[int, ...], dtype: np.dtype[Any], channels: int, axis: int) -> _Layout:
    axis = _channel_axis(shape, channels, axis)
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    samples = 1 if len(shape) == 1 else shape[0 if axis else 1]
    is_few_rows = after == 1 and before * channels <= _VALUES_OF_FEW_ROWS
    return _Layout(result_dtype(dtype), axis, (before, channels, after), samples, is_few_rows)


def _channel_axis(shape: tuple[int, ...], channels: int, axis: int) -> int:
    rank = len(shape)
    if not 1 <= rank <= MAX_RANK:
        raise InvalidInput("shape_mismatch", f"expected one sample or a tensor of rank 2 to 8, got rank {rank}")
    axis = -1 if rank == 1 else axis
    if not -rank <= axis < rank:
        raise InvalidInput("shape_mismatch", f"the channel axis is {axis}, which shape {[*shape]} lacks")
    if shape[axis] != channels:
        where = "in a single sample" if rank == 1 else f"on axis {axis}"
        raise InvalidInput(
            "shape_mismatch", f"expected {channels} channels {where}, got {shape[axis]} (shape {[*shape]})"
        )
    return axis % rank
