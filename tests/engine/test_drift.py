import time
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

from bn_engine import Engine, Pin, Shard, writes
from bn_engine.monitor.drift.comparison import compare
from bn_engine.monitor.drift.deviations import Deviations, Reference
from bn_engine.monitor.drift.reports import Reports
from bn_engine.monitor.record import bucket_rows as buckets
from bn_engine.monitor.record.buckets import TIERS, Bucket, width_in_tier
from bn_engine.monitor.record.recorder import Recorder
from bn_engine.monitor.record.series import Series
from bn_engine.monitor.record.tails import Totals, with_tails

CHANNELS = 64
# Each draws values with mean 0 and variance 1.
DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.uniform(-(3**0.5), 3**0.5, shape),
    "exponential": lambda rng, shape: rng.exponential(size=shape) - 1,
    "lognormal": lambda rng, shape: (rng.lognormal(size=shape) - np.exp(0.5)) / np.sqrt((np.e - 1) * np.e),
    "student-t": lambda rng, shape: rng.standard_t(4, shape) / 2**0.5,
}
STANDARD = np.repeat([[0.0], [1.0]], CHANNELS, axis=1)


def traffic_of(rows, moments_only=False):
    totals = Totals(CHANNELS)
    totals.add_values(rows[:, :, None].copy(), STANDARD)
    totals.rows = len(rows)
    return with_tails(totals.profile(), STANDARD) if moments_only else totals.profile()


def flagged(rows, moments_only=False):
    evidence = Deviations(Reference(STANDARD, 1e-5, 0.25, None), [traffic_of(rows, moments_only)])
    return compare(evidence).drifted.nonzero()[0].tolist()


@pytest.mark.parametrize("moments_only", [False, True])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0.5), (1.6, 0), (0, 0)], ids=["shift", "spread", "stuck"])
def test_one_changed_channel_is_named_within_1000_rows(rng, scale, shift, moments_only):
    named = 0
    for _ in range(200):
        rows = rng.normal(size=(1000, CHANNELS))
        rows[:, 17] = rows[:, 17] * scale + shift
        named += flagged(rows, moments_only) == [17]
    assert named >= 197


@pytest.mark.slow
@pytest.mark.parametrize("rows", [10, 30, 100, 300, 1000])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_unchanged_traffic_raises_at_most_1_percent_false_alarms(rng, name, rows):
    assert sum(bool(flagged(DISTRIBUTIONS[name](rng, (rows, CHANNELS)))) for _ in range(400)) <= 4


@pytest.fixture
def engine(store):
    with Engine(store, device="cpu") as opened:
        yield opened


def test_traffic_merges_across_engines_and_survives_them(engine, store, rng):
    engine.create("a", num_features=3, eps=0.5)
    rows = rng.normal(2, 3, (60, 3))
    with Engine(store, device="cpu") as other:
        other.infer("a", rows[:25])
    engine.watch({engine.layer("a"): [Shard(10, rows[25:35].mean(0), rows[25:35].var(0))]})
    engine.infer("a", rows[35:])
    drift = engine.reports.drift("a")
    shift, ratio = rows.mean(0) / 1.5**0.5, np.sqrt((rows.var(0) + 0.5) / 1.5)
    assert (drift.samples, drift.drifted) == (60, True)
    assert drift.channels.mean_shift == approx(shift)
    assert drift.channels.std_ratio == approx(ratio)
    assert drift.channels.score == approx(np.hypot(shift, ratio - 1))


def test_rows_count_not_pixels(engine, rng):
    engine.create("a", num_features=2)
    engine.infer("a", rng.normal(size=(4, 2, 32, 32)) + 0.8)
    drift = engine.reports.drift("a")
    assert (drift.samples, drift.drifted) == (4, False)


def test_the_reference_is_the_latest_of_equally_busy_pins_unless_one_is_asked_for(engine):
    engine.create("a", num_features=1)
    engine.commit(writes.snapshot("a", "prod"))
    engine.train("a", [[1.0], [3.0]])
    engine.infer("a", [[0.0]])
    engine.infer("a", [[0.0]], Pin("prod"))
    assert engine.reports.drift("a").reference.version == 0
    assert engine.reports.drift("a", pin=Pin(version=1)).reference.version == 1
    engine.commit(writes.delete_snapshot("a", "prod"))
    assert engine.reports.drift("a").reference.version == 1


def test_a_recreated_layer_starts_without_traffic(engine):
    engine.create("a", num_features=1)
    engine.infer("a", [[5.0]])
    engine.commit(writes.delete("a"))
    engine.create("a", num_features=2)
    assert engine.reports.drift("a").samples == 0


def store_traffic(engine, layer, by_second):
    made = [
        Bucket(layer.name, 0, 0, second, second + 1, 0, None, layer.state.table[:2], traffic)
        for second, traffic in by_second
    ]
    with engine.database.writing() as session:
        buckets.insert(session, made)


def test_since_is_when_the_shift_began(engine, rng):
    layer, now = engine.create("a", num_features=CHANNELS), int(time.time())
    shift = np.eye(CHANNELS)[5] * 2
    store_traffic(
        engine,
        layer,
        [(now - age, traffic_of(rng.normal(size=(200, CHANNELS)) + shift * (age <= 4))) for age in range(9)],
    )
    drift = engine.reports.drift("a")
    assert (drift.channels.culprit, drift.since) == (5, now - 4)


def test_many_busy_layers_are_flushed_less_often_but_reported_at_once(tmp_path, rng):
    with Engine(tmp_path / "store.db") as engine:
        layers = [engine.create(f"n{i}", num_features=CHANNELS) for i in range(100)]
        recorder, start = Recorder(engine.database, engine.cache, engine.clock, engine.blindness), time.monotonic()
        profile = traffic_of(rng.normal(size=(10, CHANNELS)))

        def serve(some):
            for layer in some:
                recorder.record_shards(layer, Series(), profile)

        def stored_rows():
            return sum(drift.samples for drift in engine.reports.drifts(layers, 300))

        serve(layers[:50])
        recorder.flush_if_due(start + 1)
        assert stored_rows() == 500
        serve(layers)
        assert Reports(engine.database, engine.cache, recorder, engine.blindness).drift("n0").samples == 20
        recorder.flush_if_due(start + 2)
        assert stored_rows() == 510
        recorder.flush_if_due(start + 3)
        assert stored_rows() == 1500


def test_reports_on_some_layers_do_not_keep_the_others_from_being_stored(tmp_path, rng, monkeypatch):
    with Engine(tmp_path / "store.db") as engine:
        layers = [engine.create(f"n{i}", num_features=CHANNELS) for i in range(200)]
        now = SimpleNamespace(monotonic=lambda: 0)
        monkeypatch.setattr("bn_engine.monitor.record.recorder.time", now)
        recorder = Recorder(engine.database, engine.cache, engine.clock, engine.blindness)
        reports = Reports(engine.database, engine.cache, recorder, engine.blindness)
        for second in range(7):
            now.monotonic = lambda second=second: second
            for layer in layers:
                recorder.record_shards(layer, Series(), traffic_of(rng.normal(size=(10, CHANNELS))))
            assert reports.widened(1) == 5
            reports.marks(layers[:120], 300)
            recorder.flush_if_due(second)
        assert all(drift.samples >= 50 for drift in reports.drifts(layers[120:], 300))


@pytest.mark.slow
def test_thinning_bounds_a_day_of_history_and_loses_no_row(engine, rng):
    layer, now = engine.create("a", num_features=CHANNELS), int(time.time())
    traffic = traffic_of(rng.normal(size=(10, CHANNELS)))
    ages = [*range(700), *range(700, 85_000, 37)]
    store_traffic(engine, layer, [(now - age, traffic) for age in [*ages, 90_000]])
    engine.housekeeper.tidy()
    with engine.database.reading() as session:
        assert len(buckets.read(session, layer, 0)) < 450
    history = engine.reports.history("a", 86_400)
    assert history.drift.samples == 10 * len(ages)
    assert history.drift.channels.var == approx(traffic.moments.var)
    assert 60 < len(history.points) <= 120


@pytest.mark.parametrize("channels", [1, 4096, 4097, 20_000, 65_536])
def test_no_width_of_layer_outgrows_its_share_of_the_disk(channels):
    count = 3 * TIERS[0].age + sum(tier.age / width_in_tier(i, channels) for i, tier in enumerate(TIERS) if i)
    assert count * channels * 48 < 256 << 20


def test_the_largest_floats_do_not_blind_a_channel(engine):
    engine.create("a", num_features=1)
    for rows in ([[1.7e308]], [[-1.7e308]], [[1.7e308], [-1.7e308]], [[50.0]] * 1000):
        engine.infer("a", rows)
    drift = engine.reports.drift("a")
    assert (drift.samples, drift.drifted) == (1004, True)
