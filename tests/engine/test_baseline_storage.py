"""What baselines and summaries cost in the store, and that they survive it."""

import time

import numpy as np
import pytest
from pytest import approx

from bn_core.profile.moments import Missing, Moments
from bn_core.profile.profile import Profile
from bn_engine import Engine, Pin, Policy, SetupError, writes
from bn_engine.monitor.record import bucket_rows
from bn_engine.monitor.record.buckets import TIERS, Bucket, coarsened
from bn_engine.store.copying import back_up, restore


def count(engine, table):
    with engine.database.reading() as session:
        return session.run(f"SELECT COUNT(*) FROM {table}")[0][0]


def test_a_baseline_is_stored_once_and_goes_with_its_last_version_or_snapshot(store, rng):
    with Engine(store, policy=Policy(retain_versions=2, retain_seconds=0)) as engine:
        engine.create("a", num_features=2)
        for tag in ("kept", None, None):
            engine.put_baseline("a", rng.normal(size=(50, 2)))
            if tag:
                engine.commit(writes.snapshot("a", tag))
        for _ in range(40):
            engine.observe("a", rng.normal(size=(5, 2)))
        assert count(engine, "bn_baselines") == 2
        with Engine(store) as other:
            assert [other.layer("a", pin).baseline.taken_at for pin in (Pin("kept"), Pin())] == [1, 3]
        engine.commit(writes.delete_snapshot("a", "kept"))
        assert count(engine, "bn_baselines") == 1
        engine.commit(writes.delete("a"))
        assert (count(engine, "bn_baselines"), engine.create("a", num_features=2).baseline) == (0, None)


def test_a_backup_carries_baselines_sources_and_summaries(store, tmp_path, rng):
    with Engine(store) as engine:
        engine.create("a", num_features=1)
        engine.put_baseline("a", rng.normal(size=(1000, 1)))
        engine.infer("a", rng.choice([-1.0, 1.0], (1000, 1)), source="cam")
        before = engine.reports.drift("a")
    back_up(store, tmp_path / "backup.db")
    restore(tmp_path / "backup.db", str(tmp_path / "restored.db"))
    with Engine(tmp_path / "restored.db") as engine:
        after = engine.reports.drift("a")
        assert (after.channels.reasons_of(0), after.channels.distance) == (["shape"], before.channels.distance)
        assert after.sources["cam"].drifted
        with engine.database.writing() as session:
            session.run("UPDATE bn_baselines SET checksum = ?", [b"damaged"])
    with pytest.raises(SetupError, match="corrupt"):
        Engine(tmp_path / "restored.db")


def second_of(engine, rows):
    """One second's traffic, as the recorder stores it."""
    engine.create("recorded", num_features=rows.shape[1], missing="skip")
    engine.infer("recorded", rows)
    engine.recorder.flush()
    with engine.database.reading() as session:
        parts = [each.traffic() for each in bucket_rows.read(session, engine.layer("recorded"), 0) if each.samples]
    engine.commit(writes.delete("recorded"))
    [traffic] = parts
    return traffic


def store_seconds(engine, layer, by_second):
    statistics = layer.state.table[:2]
    made = [Bucket(layer.name, 0, 0, at, at + 1, 0, None, statistics, traffic) for at, traffic in by_second]
    with engine.database.writing() as session:
        bucket_rows.insert(session, made)


@pytest.mark.parametrize("offset", [0, 299, 3599, 43_199])
def test_a_busy_month_takes_at_most_four_times_format_1s_day(tmp_path, rng, offset):
    """At its worst: every channel has missing values, and each tier is about to be thinned."""
    rows = rng.normal(size=(200, 64))
    rows[0] = np.nan
    ages = [*range(40), *range(40, 1000, 10), *range(1000, 11_000, 60), *range(11_000, 130_000, 600)]
    ages += range(130_000, 32 * 86_400, 43_200)
    with Engine(tmp_path / "store.db") as engine:
        traffic, layer = second_of(engine, rows), engine.create("a", num_features=64)
        now = (int(time.time()) // 86_400 + 2) * 86_400 + offset
        store_seconds(engine, layer, [(now - age, traffic) for age in ages])
        engine.recorder.thin(now)
        with engine.database.reading() as session:
            blobs = session.run("SELECT statistics, traffic, irregular, summary FROM bn_buckets")
            assert now - bucket_rows.read(session, layer, 0)[0].starts_at == approx(30.25 * 86_400, abs=43_200)
    assert sum(len(blob or b"") for row in blobs for blob in row) <= 4 * 330 * 48 * 64


@pytest.mark.parametrize("reason", ["shape", "missing"])
def test_an_old_fault_is_still_seen_and_dated_after_thinning(store, rng, reason):
    with Engine(store) as engine:
        spoilt = rng.choice([-1.0, 1.0], (500, 1)) if reason == "shape" else np.full((500, 1), np.nan)
        clean, faulty = second_of(engine, rng.normal(size=(500, 1))), second_of(engine, spoilt)
        layer, now = engine.create("a", num_features=1), int(time.time())
        engine.put_baseline("a", rng.normal(size=(5000, 1)))
        store_seconds(engine, layer, [(now - day * 86_400, faulty if day <= 10 else clean) for day in range(25)])
        engine.housekeeper.tidy()
        drift = engine.reports.drift("a", 30 * 86_400)
        assert (drift.samples, drift.channels.reasons_of(0)) == (12_500, [reason])
        assert now - drift.since == approx(10.25 * 86_400, abs=43_200 / 2)


def test_thinning_again_and_again_adds_no_bias():
    """A share of 1% is less than one point's, and must not be rounded away or up."""
    values, buckets = np.repeat([[0.0, 1.0]], [99, 1], axis=1), []
    for second in range(3000):
        traffic = Profile.of(100, Moments.of(100, [0.01], 0.0099), Missing(np.zeros(1))).with_sample(values.T)
        buckets.append(Bucket("a", 0, 0, 10 * second, 10 * second + 1, 0, None, np.zeros((2, 1)), traffic))
    for tier in range(1, len(TIERS) - 1):
        buckets = coarsened(buckets, tier)
        summaries = [bucket.traffic.quantiles for bucket in buckets if bucket.traffic.quantiles]
        assert sum(summary.weight[0] for summary in summaries) == 300_000
        if len(summaries) >= 100:
            assert np.mean([summary.points.mean() for summary in summaries]) == approx(0.01, abs=0.005)


def test_baselines_count_towards_a_layers_bytes(store, rng):
    with Engine(store, policy=Policy(retain_bytes=20_000)) as engine:
        engine.create("a", num_features=2)
        for _ in range(12):
            engine.put_baseline("a", rng.normal(size=(300, 2)))
        assert count(engine, "bn_baselines") == len(engine.versions("a")) == 4


def test_each_step_of_an_hours_history_shows_a_change_of_shape(tmp_path, rng):
    with Engine(tmp_path / "store.db") as engine:
        faulty = second_of(engine, rng.choice([-1.0, 1.0], (500, 1)))
        layer, now = engine.create("a", num_features=1), int(time.time())
        engine.put_baseline("a", rng.normal(size=(5000, 1)))
        store_seconds(engine, layer, [(now - age, faulty) for age in range(60, 3500, 60)])
        engine.housekeeper.tidy()
        points = [point.channels for point in engine.reports.history("a", 3600).points if point.samples]
        assert [verdict.reasons_of(0) for verdict in points] == [["shape"]] * 58
