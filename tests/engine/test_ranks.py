import numpy as np
import pytest

from bn_engine.monitor.drift.ranks import add_to_tally, empty_tally, kuiper_distance


def distance(marks, *parts):
    tally, ones = empty_tally(marks), np.ones(len(marks))
    for points in parts:
        add_to_tally(tally, marks, ones, points, ones * points.shape[1])
    return kuiper_distance(tally, ones * sum(points.shape[1] for points in parts))


@pytest.mark.parametrize("levels", [2, 5, 200])
@pytest.mark.parametrize("k", [1, 31, 256])
def test_tallies_add_up_to_the_gaps_between_two_distribution_functions(rng, k, levels):
    marks, *parts = (np.sort(rng.integers(-(n % 2), levels, (6, n))).astype(float) * 2 for n in (k, 1, 24, 49))
    grid = np.arange(-2, 2 * levels)
    normal, live = ((x[:, :, None] <= grid).mean(axis=1) for x in (marks, np.hstack(parts)))
    expected = np.maximum(live - normal, 0).max(axis=1) + np.maximum(normal - live, 0).max(axis=1)
    np.testing.assert_allclose(distance(marks, *parts), expected, atol=1e-12)


def test_a_value_rounded_to_float32_is_the_same_value():
    marks = np.repeat([[0.0, 0.1, 0.7]], 10, axis=1)
    assert distance(marks, marks.astype(np.float32).astype(float) + 1e-9) == pytest.approx([0])
