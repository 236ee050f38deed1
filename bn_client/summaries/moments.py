"""Each column's count, mean and sum of squared deviations, as the three rows of a table. NaN is a missing value."""

import numpy as np

from bn_client.arrays import Array

COUNT, MEAN, SQUARES = range(3)

_VALUES_A_BLOCK = 1 << 16  # half a megabyte, which stays in the cache through all its passes
_FEWEST_ROWS_A_BLOCK = 64  # so that a wide table's blocks are much larger than their moments


@np.errstate(all="ignore")
def of_rows(values: Array) -> Array:
    """Return [3, C] for rows [n, C]."""
    rows, width = values.shape
    step = max(_VALUES_A_BLOCK // max(width, 1), _FEWEST_ROWS_A_BLOCK)
    blocks = np.array([_of_block(values[start : start + step]) for start in range(0, max(rows, 1), step)])
    return np.asarray(blocks[0] if len(blocks) == 1 else pooled(blocks, np.array([len(blocks)]))[0])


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
    gaps = np.array(rows.T, np.float64, order="C")
    count, total = np.full(len(gaps), float(len(rows))), gaps.sum(axis=1)
    missing = np.isnan(gaps) if np.isnan(total).any() else None
    if missing is not None:
        np.putmask(gaps, missing, 0)
        count -= np.count_nonzero(missing, axis=1)
        total = gaps.sum(axis=1)
    rough = total / np.maximum(count, 1)
    gaps -= rough[:, np.newaxis]
    if missing is not None:
        np.putmask(gaps, missing, 0)
    offset = gaps.sum(axis=1) / np.maximum(count, 1)
    return _corrected(count, rough, offset, np.einsum("cn,cn->c", gaps, gaps))


def _pooled_runs(count: Array, mean: Array, squares: Array | float, sizes: Array) -> Array:
    firsts = sizes.cumsum() - sizes
    total = np.add.reduceat(count, firsts)
    shares = count / np.repeat(np.maximum(total, 1), sizes, axis=0)
    rough = np.add.reduceat(shares * mean, firsts)
    gaps = mean - np.repeat(rough, sizes, axis=0)
    offset = np.add.reduceat(shares * gaps, firsts)
    return _corrected(total, rough, offset, np.add.reduceat(squares + count * gaps * gaps, firsts))


def _corrected(count: Array, rough: Array, offset: Array, squares: Array) -> Array:
    """Take the rounding of the first pass out again, given the mean gap to its mean, and the squares of the gaps."""
    return np.stack([count, rough + offset, np.maximum(squares - count * offset * offset, 0)], axis=-2)
