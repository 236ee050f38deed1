"""Many small parts give the quantiles that their rows would give at once."""

import dataclasses

import numpy as np
import pytest
from pytest import approx

from bn_core.profile.moments import Missing, Moments
from bn_core.profile.profile import Merger, Profile
from bn_engine import Engine, Policy, Shard, writes
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.layer import Layer
from bn_engine.layers.shards import merge_shards
from bn_engine.monitor.record.gathering import Gathering
from bn_engine.monitor.record.tails import Totals
from bn_engine.operations.learning import shards_change

PARTS = 10_000


def in_every_order(rng, parts, rows):
    """Returns [parts, channels, rows]. Each channel has its values in another order."""
    values, place = rng.normal(size=(parts, rows)), np.arange(parts)[:, np.newaxis]
    ascending = np.sort(values, axis=None).reshape(parts, rows)
    orders = [
        values,
        values + 4 * (place >= parts / 2),
        values + 3 * np.sin(place / 200),
        values / (1 + place) ** 2,
        np.exp(values).round(),
        ascending,
        ascending[::-1],
        rng.permutation(ascending),
        ascending[np.argsort(-np.abs(ascending[:, 0]))],
        np.tile(values[0], (parts, 1)),
    ]
    return np.sort(np.stack(orders, axis=1))


def profile_of(part):
    count = np.full(len(part), float(part.shape[1]))
    moments = Moments.of(count, part.mean(axis=1), part.var(axis=1))
    return Profile.of(part.shape[1], moments, Missing(0 * count)).with_sample(part.T)


def shard_of(part):
    return Shard(part.shape[1], part.mean(axis=1), part.var(axis=1), points=part)


def worst_rank_error(points, parts):
    worst, ranks = 0, (np.arange(points.shape[1]) + 0.5) / points.shape[1]
    for own, values in zip(points, np.sort(np.hstack(parts)), strict=True):
        below, up_to = (np.searchsorted(values, own, side) / len(values) for side in ("left", "right"))
        worst = max(worst, (below - ranks).max(), (ranks - up_to).max())
    return worst


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("grouping", ["one by one", "in pairs", "at random"])
def test_any_order_and_grouping_is_within_2_percent_in_rank(rng, grouping, rows):
    parts = in_every_order(rng, PARTS, rows)
    waiting = [(profile_of(part), ()) for part in parts]
    while len(waiting) > 1:
        first = rng.integers(len(waiting) - 1) if grouping == "at random" else 0
        merger = Merger()
        for each in waiting[first : first + 2]:
            merger.add(*each)
        merged = (merger.profile(), merger.strata())
        waiting[first : first + 2] = [] if grouping == "in pairs" else [merged]
        waiting += [merged] * (grouping == "in pairs")
        assert sum(stratum.points.shape[1] for stratum in merged[1]) <= 6 * 256
    [(whole, _)] = waiting
    assert worst_rank_error(whole.quantiles.points, parts) <= 0.02
    assert 1 / whole.quantiles.noise.max() > 5000


def test_so_are_the_shards_of_one_call_and_traffic_that_waits_for_the_store(rng):
    parts = in_every_order(rng, 3000, 20)
    merged = merge_shards(LayerConfig.of(num_features=10), [*map(shard_of, parts)])
    assert worst_rank_error(merged.quantiles.points, parts) <= 0.02
    gathering = Gathering(Layer.new("a", LayerConfig.of(num_features=10)), room=0)
    for part in parts:
        gathering.add_profile(profile_of(part))
    assert worst_rank_error(gathering.profile().quantiles.points, parts) <= 0.02


def extend(engine, part):
    change, _ = shards_change(engine.layer("a"), [shard_of(part)], into_baseline=True)
    engine.commit(writes.update("a", change))


def test_a_baseline_that_is_extended_by_two_replicas_goes_on_learning(store, rng):
    parts = np.sort(rng.normal(size=(400, 1, 100)) + 4 * (np.arange(400) >= 200).reshape(-1, 1, 1))
    with Engine(store) as one, Engine(store) as other:
        one.create("a", num_features=1, averaging="exact")
        for turn, part in enumerate(parts):
            extend(other if turn % 3 else one, part)
        baseline = one.layer("a").baseline
        assert worst_rank_error(baseline.profile.quantiles.points, parts) <= 0.02
        assert np.median(baseline.profile.quantiles.points) == approx(2, abs=0.3)
        assert not one.compare("a", parts.reshape(-1, 1)).drifted


def test_extending_by_coarse_shards_is_as_coarse_as_taking_them_at_once(tmp_path, rng):
    with Engine(tmp_path / "store.db") as engine:
        engine.create("a", num_features=1, averaging="exact")
        for rows in rng.normal(size=(100, 1, 1000)):
            shard = dataclasses.replace(shard_of(rows), points=np.quantile(rows, (np.arange(16) + 0.5) / 16, axis=1).T)
            engine.commit(writes.update("a", shards_change(engine.layer("a"), [shard], into_baseline=True)[0]))
        assert engine.layer("a").baseline.profile.quantiles.points.shape == (1, 16)
        assert not engine.compare("a", rng.normal(size=(50_000, 1))).drifted


@pytest.mark.slow
def test_the_cost_of_an_extension_to_the_store_does_not_grow_with_those_before(tmp_path, rng):
    """The cost is counted in the instructions of SQLite's virtual machine."""
    parts, steps = np.sort(rng.normal(size=(PARTS, 1, 40))), []
    with Engine(tmp_path / "store.db", policy=Policy(retain_seconds=3600, retain_bytes=32 << 20)) as engine:
        engine.create("a", num_features=1, averaging="exact")
        turn = 0
        engine.database._writer.set_progress_handler(lambda: steps.append(turn), 100)
        for turn, part in enumerate(parts):  # noqa: B007
            extend(engine, part)
        assert worst_rank_error(engine.layer("a").baseline.profile.quantiles.points, parts) <= 0.02
        with engine.database.reading() as session:
            [(size,)] = session.run("SELECT SUM(LENGTH(data) + COALESCE(LENGTH(strata), 0)) FROM bn_baselines")
    by_thousand = np.bincount(np.array(steps) // 1000)
    assert by_thousand.max() <= 8 * by_thousand[0]
    assert size <= 1.1 * (32 << 20)


def test_the_compiled_merge_of_requests_is_the_plain_merge_of_their_profiles(rng):
    yardstick, together, profiles = np.repeat([[0.0], [1.0]], 3, axis=1), Totals(3), []
    for rows in (1, 7, 300):
        values = rng.standard_cauchy((rows, 3, 1)) * np.where(rng.random((rows, 3, 1)) < 0.2, np.nan, 1)
        totals = Totals(3)
        totals.add_values(values, yardstick)
        together.absorb(totals)
        profiles.append(totals.profile())
    plain = Profile.merged(profiles).packed()
    assert plain["tails"]["table"][3:].any()  # some values are wild
    for name, fields in together.profile().packed().items():
        np.testing.assert_equal(fields, plain[name])
