from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bn_core.profile.moments import merged_tables
from bn_engine import LayerConfig, Moments
from bn_engine.backends.fused import FusedOperand
from bn_engine.backends.torch_ops import TorchBackend
from bn_engine.backends.transfer import InPlace, Staged
from bn_engine.layers.averaging import fold
from bn_engine.layers.state import State
from bn_engine.layers.transform import Transform

TORCH_BACKENDS = {
    "in place": TorchBackend(InPlace()),
    "staged in small blocks": TorchBackend(Staged(torch.device("cpu"), block_values=64)),
    **({"cuda": TorchBackend(Staged(torch.device("cuda", 0), block_values=64))} if torch.cuda.is_available() else {}),
}


@st.composite
def grids(draw, missing=True):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.tuples(st.integers(1, 40), st.integers(1, 19), st.sampled_from([1, 2, 37])))
    grid = rng.normal(draw(st.sampled_from([0, -3, 1e6])), draw(st.sampled_from([0, 1e-2, 1, 1e4])), shape)
    grid[rng.random(shape) < (draw(st.sampled_from([0, 0.2, 0.95])) if missing else 0)] = np.nan
    return grid.astype(draw(st.sampled_from([np.float32, np.float64])))


def assert_same_moments(actual, expected):
    np.testing.assert_array_equal(actual.count, expected.count)
    np.testing.assert_allclose(actual.mean, expected.mean, rtol=1e-12, atol=1e-10)
    np.testing.assert_allclose(actual.var, expected.var, rtol=1e-6, atol=1e-15)


@given(grids(), st.lists(st.integers(0, 40), max_size=6), st.randoms())
def test_any_split_in_any_order_merges_to_the_whole(grid, cuts, random):
    edges = sorted({0, len(grid), *(cut for cut in cuts if cut < len(grid))})
    parts = [FusedOperand(grid[start:end]).moments(True) for start, end in pairwise(edges)]
    random.shuffle(parts)
    whole = FusedOperand(grid).moments(True)
    assert_same_moments(Moments(merged_tables(part.table for part in parts)), whole)

    config = LayerConfig(num_features=whole.channels, averaging="exact", missing="skip")
    streamed = start = State.initial(whole.channels)
    for part in parts:
        streamed = fold(config, streamed, part)
    np.testing.assert_allclose(streamed.table[:5], fold(config, start, whole).table[:5], rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize("name", TORCH_BACKENDS)
@given(grid=grids(), clip=st.sampled_from([np.inf, 1.5]))
def test_the_backends_agree(name, grid, clip):
    twin = grid.copy()
    fused, other = FusedOperand(grid), TORCH_BACKENDS[name].load(twin)
    skip = bool(np.isnan(grid).any())
    moments = fused.moments(skip)
    assert_same_moments(other.moments(skip), moments)
    transform = Transform.of_batch(LayerConfig(num_features=moments.channels), State.initial(moments.channels), moments)
    yardstick = np.array([moments.mean, np.sqrt(moments.var) / 11])  # so that some values are wild
    survey, other_survey = fused.survey(yardstick), other.survey(yardstick)
    np.testing.assert_array_equal(survey[3:], other_survey[3:])
    exact = grid.dtype == np.float64  # the quick pass rounds the mean to the values' type
    np.testing.assert_allclose(survey[2] * exact, other_survey[2] * exact, rtol=1e-9)
    wild = survey[3:].any(axis=0)
    np.testing.assert_allclose(survey[1, wild], other_survey[1, wild], rtol=1e-9)
    assert fused.apply(transform, clip) and other.apply(transform, clip)
    np.testing.assert_array_equal(grid, twin)


@given(grids(missing=False), st.sampled_from([np.nan, np.inf, -np.inf]), st.integers(0), st.booleans())
def test_finite_moments_mean_finite_input(grid, bad, position, skip):
    grid.flat[position % grid.size] = bad
    for operand in (FusedOperand(grid), *(backend.load(grid) for backend in TORCH_BACKENDS.values())):
        assert np.isfinite(operand.moments(skip).table).all() == (skip and np.isnan(bad))
