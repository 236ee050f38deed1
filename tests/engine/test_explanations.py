"""When a change began, how large it is, and who is to blame."""

import time

import numpy as np
import pytest
from pytest import approx

from bn_engine import Engine, Moments, Pin, Shard, writes
from bn_engine.monitor.drift.versions import Only
from bn_engine.monitor.score import batch_shift

NOW = int(time.time()) // 3600 * 3600


@pytest.fixture
def engine(tmp_path):
    with Engine(tmp_path / "store.db", device="cpu") as opened:
        at(opened, 5000).create("a", num_features=2, momentum=0.5, missing="skip")
        yield opened


def at(engine, seconds_ago):
    engine.recorder.flush()
    engine.clock.now = lambda: NOW - seconds_ago
    return engine


def explain(engine, channel=0, window=300):
    return at(engine, 0).reports.history("a", window, channels=[channel]).explanation


FAULTS = {
    "mean": lambda rows: rows + 8,
    "spread": lambda rows: np.sign(rows) * 9,
    "missing": lambda rows: rows * np.nan,
}


@pytest.mark.parametrize(
    ("fault", "baseline"), [("mean", False), ("mean", True), ("spread", False), ("spread", True), ("missing", True)]
)
def test_one_row_a_minute_is_dated_to_the_row(engine, rng, fault, baseline):
    if baseline:
        engine.put_baseline("a", rng.normal(size=(4000, 2)))
    for minutes in range(80, 0, -1):
        row = rng.normal(size=(1, 2))
        at(engine, 60 * minutes).infer("a", FAULTS[fault](row) if minutes <= 31 else row)
    drift = at(engine, 0).reports.drift("a", 7200)
    assert (drift.since, drift.maybe_earlier) == (NOW - 31 * 60, False)


def test_the_size_leaves_out_the_bucket_that_is_partly_clean(engine, rng):
    for seconds_ago in range(120, 60, -1):
        at(engine, seconds_ago).infer("a", rng.normal(size=(200, 2)) + 3 * (seconds_ago <= 85))
    at(engine, 0).recorder.thin(NOW)
    found = explain(engine)
    assert (found.since, found.at_latest, found.until) == ((NOW - 90, False), NOW - 80, None)
    assert (found.samples, found.live.mean_shift[0]) == (4000, approx(3, abs=0.06))
    assert np.median(found.quantiles) == approx(3, abs=0.2)


def test_a_change_that_is_over_has_an_end(engine, rng):
    for seconds_ago, shift in ((200, 0), (150, 3), (100, 3), (50, 0), (10, 0)):
        at(engine, seconds_ago).infer("a", rng.normal([shift, 0], 1, (1000, 2)))
    found = explain(engine)
    assert (found.since.time, found.until, found.samples, found.reasons) == (NOW - 150, NOW - 50, 2000, ["mean"])
    steady = explain(engine, 1)
    assert (steady.since, steady.reasons, steady.samples) == (None, [], 5000)


@pytest.mark.parametrize("baseline", [False, True])
def test_the_last_good_version_is_found_among_many(engine, rng, baseline):
    if baseline:
        engine.put_baseline("a", rng.normal(size=(4000, 2)))
    at(engine, 200).infer("a", rng.normal(size=(2000, 2)))
    at(engine, 100)
    for _ in range(11):
        engine.train("a", rng.normal(size=(4000, 2)))
    good = engine.layer("a").version
    for _ in range(6):
        engine.train("a", rng.normal([9, 0], 1, (100, 2)))
    at(engine, 50).infer("a", rng.normal(size=(2000, 2)))
    found, drift = explain(engine), engine.reports.drift("a")
    assert (found.reasons, found.last_good.version, found.since) == (["statistics"], good, (NOW - 100, False))
    assert (drift.channels.reasons_of(0), drift.channels.reasons_of(1), drift.since) == (["statistics"], [], NOW - 100)


def test_statistics_that_only_follow_the_traffic_are_not_blamed(engine, rng):
    at(engine, 200).infer("a", rng.normal(size=(20_000, 2)))
    for _ in range(8):
        at(engine, 100).train("a", rng.normal([3, 0], 1, (500, 2)))
    at(engine, 50).infer("a", rng.normal([3, 0], 1, (500, 2)))
    assert at(engine, 0).reports.drift("a").channels.reasons_of(0) == ["mean"]
    assert explain(engine).until == NOW - 50


def test_history_holds_only_the_traffic_that_the_verdict_is_on(engine, rng):
    at(engine, 300).train("a", rng.normal(size=(4000, 2)))
    at(engine, 200).infer("a", rng.normal(size=(4000, 2)))
    at(engine, 100).infer("a", rng.normal(9, 1, (100, 2)), Pin(version=0))
    for pin, samples, drifted in ((Pin(), 4000, False), (Only(version=0), 100, True)):
        points = at(engine, 0).reports.history("a", 600, pin).points
        assert [(point.samples, point.drifted) for point in points if point.samples] == [(samples, drifted)]


@pytest.mark.parametrize(
    ("first", "calm_seconds", "second"), [(4, 60, -1.5), (4, 120, 1), (3, 60, 3)], ids=["opposite", "weaker", "again"]
)
def test_of_two_faults_the_later_one_is_explained(engine, rng, first, calm_seconds, second):
    engine.put_baseline("a", rng.normal(size=(4000, 2)))
    for seconds_ago in range(250, 0, -5):
        shift = second if seconds_ago <= 40 else first * (40 + calm_seconds < seconds_ago <= 80 + calm_seconds)
        at(engine, seconds_ago).infer("a", rng.normal([shift, 0], 1, (200, 2)))
    found = explain(engine)
    assert (found.since.time, found.until) == (NOW - 40, None)
    assert (found.live.mean_shift[0], found.live.std_ratio[0]) == (approx(second, abs=0.1), approx(1, abs=0.1))


@pytest.mark.parametrize("into_the_bucket", [0, 3, 7])
def test_the_range_for_the_start_holds_the_start(engine, rng, into_the_bucket):
    engine.put_baseline("a", rng.normal(size=(4000, 2)))
    start = NOW - 90 + into_the_bucket
    for seconds_ago in range(130, 60, -1):
        at(engine, seconds_ago).infer("a", rng.normal(size=(200, 2)) * (NOW - seconds_ago < start))
    at(engine, 0).recorder.thin(NOW)
    found = explain(engine)
    assert NOW - 100 <= found.since.time <= start <= found.at_latest <= NOW - 70


@pytest.mark.parametrize("baseline", [False, True])
def test_the_last_good_version_fits_every_spoilt_channel(engine, rng, baseline):
    if baseline:
        engine.put_baseline("a", rng.normal(size=(4000, 2)))
    good = engine.layer("a").version
    at(engine, 200).infer("a", rng.normal(size=(2000, 2)))
    for mean in ([5, 0], [5, 0], [5, 9]):
        at(engine, 100).commit(writes.update("a", writes.importing({"running_mean": mean})))
    at(engine, 50).infer("a", rng.normal(size=(2000, 2)))
    assert [explain(engine, channel).last_good.version for channel in (0, 1)] == [good, good]


def test_a_training_batch_is_scored_by_the_sigma_that_the_layer_divides_by(engine):
    engine.create("large", num_features=1, averaging="exact", scaling="standard", variance="biased")
    engine.merge("large", [Shard(10**6, [1e9], [1e-4])])
    batch = Moments.of(100, [1e9 + 0.1], [1e-4])
    assert engine.layer("large").yardstick[1] == [1]
    assert batch_shift(engine.layer("large"), batch) == approx(0.1, rel=1e-3)
