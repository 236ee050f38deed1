"""The alarm with a baseline: what it catches, what it lets pass, and what it does not depend on."""

import itertools

import numpy as np
import pytest
from pytest import approx

from bn_core.arrays import BFLOAT16
from bn_engine import Engine, Pin, Shard, writes
from bn_engine.operations.learning import shards_change

NAMES = map("layer-{}".format, itertools.count())


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("verdicts") / "store.db", device="cpu") as opened:
        yield opened


def fitted(engine, normal, *, baseline=True, **config):
    name, channels = next(NAMES), normal.shape[config.get("axis", 1)]
    engine.create(name, num_features=channels, averaging="exact", missing="skip", **config)
    engine.observe(name, normal)
    if baseline:
        engine.put_baseline(name, normal)
    return name


def served(engine, normal, rows, **options):
    name = fitted(engine, normal, **options)
    engine.infer(name, rows)
    return engine.reports.drift(name).channels


def mixed(rng, x, share, value):
    return np.where(rng.random(x.shape) < share, value, x)


def gaussian(rng, rows):
    return rng.normal(50, 5, (rows, 1))


def flag(share):
    return lambda rng, rows: (rng.random((rows, 1)) < share) * 1.0


# The normal values, what becomes of them, the reason, and whether it shows without a baseline too.
FAULTS = {
    "all null": (gaussian, lambda rng, x: x * np.nan, "missing", True),
    "30% null": (gaussian, lambda rng, x: mixed(rng, x, 0.3, np.nan), "missing", False),
    "a leaked default": (gaussian, lambda rng, x: mixed(rng, x, 0.25, 50), "shape", False),
    "the same moments": (gaussian, lambda rng, x: 50 + 5 * np.sign(x - 50), "shape", False),
    "a shift": (gaussian, lambda rng, x: x + 4, "mean", True),
    "wider": (gaussian, lambda rng, x: 2 * x - 50, "spread", True),
    "a far sentinel": (gaussian, lambda rng, x: mixed(rng, x, 0.04, -9999), "spread", True),
    "a rare flag grows": (flag(0.001), lambda rng, x: mixed(rng, x, 0.04, 1), "spread", True),
    "a flag sticks": (flag(0.1), lambda rng, x: x * 0, "spread", False),
    "a constant moves": (lambda rng, rows: np.full((rows, 1), 0.1), lambda rng, x: x + 0.1, "mean", True),
    "tiny numbers shift": (lambda rng, rows: gaussian(rng, rows) * 1e-9, lambda rng, x: x + 4e-9, "mean", False),
    "timestamps": (
        lambda rng, rows: gaussian(rng, rows) + 1.7e9,
        lambda rng, x: mixed(rng, x, 0.25, 1.7e9 + 50),
        "shape",
        False,
    ),
}


@pytest.mark.parametrize("wild", [None, -9999, 1e100])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_for_its_reason_also_beside_a_wild_value(shared, rng, fault, wild):
    draw, spoil, reason, shows_without = FAULTS[fault]
    rows = spoil(rng, draw(rng, 1000))
    rows[0] = rows[0] if wild is None else wild
    assert reason in served(shared, draw(rng, 5000), rows).reasons_of(0)
    if shows_without:
        assert served(shared, draw(rng, 5000), rows, baseline=False).drifted[0]


@pytest.mark.parametrize("baseline", [True, False])
@pytest.mark.parametrize("rows", [100, 1000, 50_000])
def test_one_value_of_any_size_neither_sets_nor_clears_an_alarm(shared, rng, rows, baseline):
    sizes = [sign * size for sign in (1, -1) for size in (5, 10, 15, 17, 30, 100, 1e4, 1e30, 1e100, 1e300)]
    normal = rng.normal(size=(5000, len(sizes)))
    for change, drifted in ((lambda x: x, False), (lambda x: x + 1.2, True), (lambda x: x * 3, True)):
        traffic = change(rng.normal(size=(rows, len(sizes))))
        traffic[0] = sizes
        assert served(shared, normal, traffic, baseline=baseline).drifted.tolist() == [drifted] * len(sizes)


HARMLESS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "lognormal": lambda rng, shape: rng.lognormal(0, 2, shape),
    "pareto": lambda rng, shape: rng.pareto(1.5, shape),
    "flags": lambda rng, shape: (rng.random(shape) < np.geomspace(1e-4, 0.5, shape[1])) * 1.0,
    "gaps": lambda rng, shape: mixed(rng, rng.poisson(2, shape), np.linspace(0, 1, shape[1]), np.nan),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", HARMLESS)
def test_unchanged_traffic_of_500_channels_is_quiet(shared, rng, kind):
    name = fitted(shared, HARMLESS[kind](rng, (5000, 500)))
    sizes = [10] * 40 + [30] * 30 + [100] * 20 + [1000] * 9 + [8000]
    assert sum(shared.compare(name, HARMLESS[kind](rng, (rows, 500))).drifted for rows in sizes) <= 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16], ids=str)
def test_values_are_the_same_values_in_a_narrower_type(shared, rng, dtype):
    def draw(rows):
        return np.column_stack([rng.choice([0.1, 0.7, 1.3], rows), np.full(rows, 0.3), rng.random(rows) < 0.5])

    assert served(shared, draw(5000), draw(1000).astype(dtype)).distance.max() < 0.1


def test_single_rows_of_changing_types_count_as_one_batch_of_them(shared, rng):
    normal, rows = rng.integers(-8, 8, (2, 400, 3)).astype(float)
    name, types = fitted(shared, normal), [np.float16, BFLOAT16, BFLOAT16, np.float32, np.float64, np.float64]
    for row, dtype in zip(rows, itertools.cycle(types)):
        shared.infer(name, row.astype(dtype))
    report = shared.reports.drift(name)
    assert (report.samples, report.drifted) == (400, False)
    assert (report.channels.mean, report.channels.var) == (approx(rows.mean(axis=0)), approx(rows.var(axis=0)))


def test_every_backend_sees_the_same(engine, rng):
    normal, rows = rng.normal(size=(2000, 3, 40)), rng.normal([[0], [1], [0]], 1, (1000, 3, 40))
    rows[0, :, 0], rows[1, 0, 0], rows[2, 2, :5] = 1e100, np.nan, -1e6
    channels = served(engine, normal, rows)
    assert [channels.reasons_of(c) for c in range(3)] == [[], ["shape", "mean"], []]
    assert channels.strength[1] == approx(4, abs=0.5)


def test_batching_and_replicas_change_nothing(store, rng):
    normal, rows = rng.lognormal(size=(5000, 6)), rng.lognormal(size=(1000, 6))
    rows[:, 1] *= 1.8
    rows[:, 2], rows[:300, 3], rows[0, 4] = mixed(rng, rows[:, 2], 0.25, 0), np.nan, 1e100
    with Engine(store, device="cpu") as first, Engine(store, device="cpu") as second:
        whole, singly, shared_out = (fitted(first, normal) for _ in range(3))
        first.infer(whole, rows)
        for row in rows:
            first.infer(singly, row)
        for number, batch in enumerate(np.array_split(rows, 14)):
            (first, second)[number % 2].infer(shared_out, batch)
            second.recorder.flush()
        expected = first.compare(whole, rows).channels
        assert expected.drifted.tolist() == [False, True, True, True, False, False]
        for name in (whole, singly, shared_out):
            channels = first.reports.drift(name).channels
            assert channels.drifted.tolist() == expected.drifted.tolist()
            assert channels.mean == approx(expected.mean)
            assert channels.distance == approx(expected.distance, abs=0.03)


@pytest.mark.parametrize("axis", [1, -1])
def test_an_images_pixels_count_as_one_row(shared, rng, axis):
    def images(count, brightness=0.0):
        """Nearly all the variance is between images."""
        return np.moveaxis(
            rng.normal(brightness, 1, (count, 8, 1, 1)) + rng.normal(0, 0.1, (count, 8, 12, 12)), 1, axis
        )

    name = fitted(shared, images(500), axis=axis)
    assert not any(shared.compare(name, images(count)).drifted for count in [1, 4, 16, 64, 256] * 10)
    for _ in range(50):
        shared.infer(name, images(4, brightness=1.2))
    drift = shared.reports.drift(name)
    assert (drift.samples, drift.channels.drifted.all()) == (200, True)


def test_a_sample_of_heavy_traffic_covers_early_and_late_rows_alike(shared, rng):
    name = fitted(shared, rng.random((5000, 1)))
    for batch in np.array_split(np.sort(rng.random((400_000, 1)), axis=0), 400):
        shared.infer(name, batch)
    assert shared.reports.drift(name).channels.distance[0] < 0.07


def test_traffic_from_before_the_fit_is_judged_by_the_later_baseline(shared, rng):
    name = next(NAMES)
    shared.create(name, num_features=1, averaging="exact")
    shared.infer(name, rng.normal(1000, 100, (1000, 1)))
    shared.observe(name, normal := rng.normal(1000, 100, (5000, 1)))
    shared.put_baseline(name, normal)
    assert not shared.reports.drift(name).drifted


def test_a_wide_layer_is_judged_by_its_moments(shared, rng):
    rows = rng.normal(size=(500, 1100))
    rows[:, 7], rows[:, 8], rows[0, 9] = rows[:, 7] + 1, 0, 1e100
    channels = served(shared, rng.normal(size=(1000, 1100)), rows)
    assert (sorted(channels.culprits), np.isnan(channels.distance).all()) == ([7, 8], True)


@pytest.mark.parametrize(("rows", "wild"), [(1000, 250), (10_000, 999), (200_000, -9999)])
@pytest.mark.parametrize("baseline", [True, False])
def test_a_stuck_channel_stays_stuck_beside_a_value_that_restores_its_variance(shared, rng, rows, wild, baseline):
    traffic = np.full((rows, 1), 50.0)
    traffic[0] = wild
    assert "spread" in served(shared, gaussian(rng, 5000), traffic, baseline=baseline).reasons_of(0)


@pytest.mark.parametrize("baseline", [True, False])
def test_a_rare_flag_does_not_cry_wolf(shared, rng, baseline):
    name = fitted(shared, (np.arange(5000) < 5)[:, None] * 1.0, baseline=baseline)
    assert sum(shared.compare(name, flag(0.001)(rng, 1000)).drifted for _ in range(200)) <= 2


def shard_of(rows, k):
    points = np.quantile(rows, (np.arange(k) + 0.5) / k, axis=0).T if k else None
    return Shard(len(rows), rows.mean(0), rows.var(0), points=points)


@pytest.mark.parametrize("k", [0, 2, 5, 16, 64, 256])
def test_many_shards_of_few_points_are_judged_rightly(shared, rng, k):
    for scale, expected in ((1, False), (1.6, True)):
        name = fitted(shared, rng.normal(size=(5000, 2)))
        shared.watch({shared.layer(name): [shard_of(rng.normal(0, scale, (300, 2)), k) for _ in range(100)]})
        shared.infer(name, [[0, 0]])
        channels = shared.reports.drift(name).channels
        assert ("spread" in channels.reasons_of(0), channels.drifted.any()) == (expected, expected)
        assert np.isnan(channels.distance).all() == (k < 16)


def test_pins_beyond_the_limit_do_not_decide(shared, rng):
    name = next(NAMES)
    shared.create(name, num_features=1)
    for number in range(20):
        version = shared.put_baseline(name, rng.normal(10 * number, 1, (500, 1)))
        shared.infer(name, rng.normal(10 * number, 1, (200 - number, 1)), Pin(version=version))
    assert not shared.reports.drift(name).drifted


def test_good_rows_after_a_bad_batch_do_not_excuse_the_statistics(shared, rng):
    name = fitted(shared, gaussian(rng, 5000))
    shared.infer(name, gaussian(rng, 1000))
    shared.observe(name, gaussian(rng, 5000) + 100)
    change, _ = shards_change(shared.layer(name), [shard_of(gaussian(rng, 50), 50)], True)
    shared.commit(writes.update(name, change))
    assert shared.reports.drift(name).channels.reasons_of(0) == ["statistics"]


@pytest.mark.parametrize("wild", [50, 1e100])
def test_a_sentinel_in_three_rows_of_a_thousand_shows_in_a_large_window(shared, rng, wild):
    rows = mixed(rng, gaussian(rng, 20_000), 0.003, -999)
    rows[0] = wild
    assert served(shared, gaussian(rng, 20_000), rows).reasons_of(0) == ["spread"]


def test_a_wild_value_in_the_baseline_does_not_blind_its_channel(shared, rng):
    normal = gaussian(rng, 10_000)
    normal[0] = 1e9
    name = fitted(shared, normal)
    assert not shared.compare(name, gaussian(rng, 2000)).drifted
    assert not shared.compare(name, np.tile(normal, (20, 1))).drifted
    assert "spread" in shared.compare(name, mixed(rng, gaussian(rng, 2000), 0.03, -999)).channels.reasons_of(0)


def test_a_zero_that_has_been_through_arithmetic_is_still_zero(shared, rng):
    assert not served(shared, flag(0.2)(rng, 5000), flag(0.2)(rng, 1000) + 1e-7).drifted[0]
