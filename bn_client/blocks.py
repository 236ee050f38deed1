"""Cutting rows [n, C] into blocks that NumPy passes over quickly.

A block stays in the cache through several passes. And NumPy pays for each run of neighbouring values, so the runs are
made long: a column's, if the rows are stored by column, and otherwise several rows side by side.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bn_client.arrays import Array

VALUES_A_BLOCK = 1 << 15  # a quarter of a megabyte in float64

_VALUES_A_RUN = 512
_FEWEST_ROWS = 32  # so that a wide table's blocks are much larger than their moments


class Block(NamedTuple):
    rows: slice
    columns: slice
    abreast: int  # the rows that lie side by side

    def of(self, values: Array) -> Array:
        """Return this block of the rows that it was cut for, or of an array that is laid out as they are."""
        part = values[self.rows, self.columns]
        return part.reshape(-1, self.abreast * part.shape[1]) if self.abreast > 1 else part


def blocks(values: Array) -> Iterator[Block]:
    rows, width = values.shape
    if width > 1 and values.strides[0] == values.itemsize:
        for first in range(0, rows, VALUES_A_BLOCK):
            length = min(rows - first, VALUES_A_BLOCK)
            step = VALUES_A_BLOCK // length
            for column in range(0, width, step):
                yield Block(slice(first, first + length), slice(column, column + step), 1)
        return
    abreast = max(_VALUES_A_RUN // max(width, 1), 1) if values.flags.c_contiguous else 1
    step = max(VALUES_A_BLOCK // max(abreast * width, 1), _FEWEST_ROWS) * abreast
    in_full_blocks = rows // step * step
    for first in range(0, in_full_blocks, step):
        yield Block(slice(first, first + step), slice(None), abreast)
    if in_full_blocks < rows:
        yield Block(slice(in_full_blocks, rows), slice(None), 1)
