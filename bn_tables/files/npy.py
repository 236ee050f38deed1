"""An .npy file of any rank, in pieces that follow its order on disk. It is never unpickled."""

import math
from collections.abc import Iterator, Sequence
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from bn_core.arrays import MAX_RANK, Array, Floats, result_dtype
from bn_core.errors import InvalidInput
from bn_tables.options import malformed, mark_missing

_VALUES_AT_ONCE = 1 << 19


class Piece(NamedTuple):
    grid: Floats  # [before, channels, after]
    channels: slice
    start: int  # the values that precede it in the file


class NpyFile:
    def __init__(self, file: BinaryIO, na_numbers: Sequence[float] = ()) -> None:
        self._file, self._na_numbers = file, na_numbers
        self.one_sample = False  # whether a vector is one row, or one column
        try:
            major, _ = npy_format.read_magic(file)
            read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
            shape, fortran_order, self._dtype = read(file)
        except Exception as error:  # the header is a Python literal, and can fail in all the ways of one
            raise malformed(f"the .npy header is damaged: {str(error)[:200]}") from None
        self.shape: tuple[int, ...] = shape
        self._fortran_order: bool = fortran_order
        self.result_dtype = result_dtype(self._dtype)
        if not 1 <= len(shape) <= MAX_RANK or min(shape) < 0:
            raise InvalidInput("shape_mismatch", f"expected an array of rank 1 to 8, got shape {[*shape]}")

    def channels(self, axis: int) -> int:
        return self._grid_shape(axis)[1]

    def samples(self, axis: int) -> int:
        return 1 if self.one_sample else self.shape[1 if len(self.shape) > 1 and axis % len(self.shape) == 0 else 0]

    def write_header(self, output: BinaryIO) -> None:
        header = {"descr": self.result_dtype.str, "fortran_order": self._fortran_order, "shape": self.shape}
        npy_format.write_array_header_1_0(output, header)

    def pieces(self, axis: int) -> Iterator[Piece]:
        start = 0
        for shape, channels in _cut(*self._grid_shape(axis)):
            size = math.prod(shape) * self._dtype.itemsize
            data = self._file.read(size)
            if len(data) < size:
                raise malformed(f"the file ends before the {math.prod(self.shape)} values of shape {[*self.shape]}")
            with np.errstate(invalid="ignore"):
                grid = np.frombuffer(data, self._dtype).astype(np.float64).reshape(shape)
            mark_missing(grid, self._na_numbers, self._dtype if self._dtype.kind == "f" else grid.dtype)
            yield Piece(grid, channels, start)
            start += math.prod(shape)
        if self._file.read(1):
            raise malformed("more bytes follow the array; were several saved to one file?")

    def index_of(self, piece: Piece, flags: Array) -> list[int]:
        """Where the first flagged value of a piece is in the whole array."""
        order: Literal["C", "F"] = "F" if self._fortran_order else "C"
        return [int(i) for i in np.unravel_index(piece.start + int(flags.argmax()), self.shape, order)]

    def _grid_shape(self, axis: int) -> tuple[int, int, int]:
        shape = self.shape
        if len(shape) == 1:
            return (1, shape[0], 1) if self.one_sample else (shape[0], 1, 1)
        if not -len(shape) <= axis < len(shape):
            raise InvalidInput("shape_mismatch", f"the channel axis is {axis}, which shape {[*shape]} lacks")
        axis %= len(shape)
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        return (after, shape[axis], before) if self._fortran_order else (before, shape[axis], after)


def _cut(before: int, channels: int, after: int) -> Iterator[tuple[tuple[int, int, int], slice]]:
    if not before * channels * after:
        return
    if step := _VALUES_AT_ONCE // (channels * after):
        for start in range(0, before, step):
            yield (min(step, before - start), channels, after), slice(None)
        return
    for run in range(before * channels):
        for start in range(0, after, _VALUES_AT_ONCE):
            yield (1, 1, min(_VALUES_AT_ONCE, after - start)), slice(run % channels, run % channels + 1)
