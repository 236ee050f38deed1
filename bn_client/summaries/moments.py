"""Each column's count, mean and sum of squared deviations, as the three rows of a table. NaN is a missing value."""

import numpy as np

from bn_client.arrays import Array
from bn_client.blocks import blocks

COUNT, MEAN, SQUARES = range(3)


@np.errstate(all="ignore")
def of_rows(values: Array) -> Array:
    """Return [3, C] for rows [n, C]."""
    by_first_row: dict[int, Array] = {}
    for block in blocks(values):
        table = _of_block(block.of(values)).reshape(3, block.abreast, -1).swapaxes(0, 1)
        if block.rows.start not in by_first_row:
            by_first_row[block.rows.start] = np.empty((block.abreast, 3, values.shape[1]))
        by_first_row[block.rows.start][:, :, block.columns] = table
    parts = np.concatenate([np.zeros((1, 3, values.shape[1])), *by_first_row.values()])
    return np.asarray(pooled(parts, np.array([len(parts)]))[0])


@np.errstate(all="ignore")
def of_runs(values: Array, sizes: Array) -> Array:
    """Return [G, 3, C] for rows that lie in G runs of these sizes."""
    missing = np.isnan(values)
    return _pooled_runs((~missing).astype(np.float64), np.where(missing, 0, values), 0.0, sizes)


@np.errstate(all="ignore")
def pooled(parts: Array, sizes: Array) -> Array:
    """Return [G, 3, C] for the moments of parts that lie in G runs of these sizes."""
    return _pooled_runs(parts[:, COUNT], parts[:, MEAN], parts[:, SQUARES], sizes)


def _of_block(rows: Array) -> Array:
    """Measure from each column's first value. Raw squares would cancel to noise where the mean dwarfs the spread."""
    origin = rows[0].astype(np.float64)
    unknown = np.flatnonzero(np.isnan(origin))
    if len(unknown):
        origin[unknown] = np.nan_to_num(np.fmax.reduce(rows[:, unknown], axis=0), posinf=np.inf, neginf=-np.inf)
    gaps = rows - origin
    count = np.full(len(origin), float(len(rows)))
    flat = gaps.ravel("K")  # the same memory, by row or by column
    missing = np.flatnonzero(np.isnan(flat))
    if len(missing):
        flat[missing] = 0
        columns = missing % len(origin) if gaps.flags.c_contiguous else missing // len(rows)
        count -= np.bincount(columns, minlength=len(origin))
    offset = np.einsum("nc->c", gaps) / np.maximum(count, 1)
    return _corrected(count, origin, offset, np.einsum("nc,nc->c", gaps, gaps))


def _pooled_runs(count: Array, mean: Array, squares: Array | float, sizes: Array) -> Array:
    firsts = sizes.cumsum() - sizes
    total = np.add.reduceat(count, firsts)
    shares = count / np.repeat(np.maximum(total, 1), sizes, axis=0)
    rough = np.add.reduceat(shares * mean, firsts)
    gaps = mean - np.repeat(rough, sizes, axis=0)
    offset = np.add.reduceat(shares * gaps, firsts)
    return _corrected(total, rough, offset, np.add.reduceat(squares + count * gaps * gaps, firsts))


def _corrected(count: Array, rough: Array, offset: Array, squares: Array) -> Array:
    """Return the moments, given a rough mean, the values' mean gap to it, and the sum of those gaps' squares."""
    return np.stack([count, rough + offset, np.maximum(squares - count * offset * offset, 0)], axis=-2)
