"""Cutting rows [n, C] into tiles that NumPy passes over quickly.

A tile stays in the cache through several passes. And NumPy pays for each run of neighbouring values, so the runs are
made long: a column's, if the rows are stored by column, and otherwise several rows side by side.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bn_core.arrays import Array

VALUES_A_TILE = 1 << 15  # a quarter of a megabyte in float64

_VALUES_A_RUN = 512
_FEWEST_ROWS = 32  # so that a wide table's tiles are much larger than their moments


class Tile(NamedTuple):
    rows: slice
    columns: slice
    abreast: int  # the rows that lie side by side

    def of(self, values: Array) -> Array:
        """Return this tile of the rows that it was cut for, or of an array that is laid out as they are."""
        part = values[self.rows, self.columns]
        return part.reshape(-1, self.abreast * part.shape[1]) if self.abreast > 1 else part


def tiles(values: Array) -> Iterator[Tile]:
    rows, width = values.shape
    if width > 1 and values.strides[0] == values.itemsize:
        for first in range(0, rows, VALUES_A_TILE):
            length = min(rows - first, VALUES_A_TILE)
            step = VALUES_A_TILE // length
            for column in range(0, width, step):
                yield Tile(slice(first, first + length), slice(column, column + step), 1)
        return
    abreast = max(_VALUES_A_RUN // max(width, 1), 1) if values.flags.c_contiguous else 1
    step = max(VALUES_A_TILE // max(abreast * width, 1), _FEWEST_ROWS) * abreast
    in_full_tiles = rows // step * step
    for first in range(0, in_full_tiles, step):
        yield Tile(slice(first, first + step), slice(None), abreast)
    if in_full_tiles < rows:
        yield Tile(slice(in_full_tiles, rows), slice(None), 1)
