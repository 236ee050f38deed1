"""Judging layers together, piece by piece, or only when they change gives the same verdicts."""

import time
import tracemalloc

import numpy as np
import pytest

from bn_engine import Conflict, Engine, Policy, writes
from bn_engine.monitor.record import bucket_rows
from bn_engine.monitor.record.buckets import Bucket
from tests.support.stores import ten_rows


def assert_same(first, second):
    assert (first.samples, first.since, first.sources.keys()) == (second.samples, second.since, second.sources.keys())
    for field, values in vars(first.channels).items():
        np.testing.assert_allclose(values, getattr(second.channels, field), rtol=1e-12, err_msg=field)


def test_together_or_piece_by_piece_each_layer_gets_its_own_verdict(store, rng, monkeypatch):
    with Engine(store) as engine:
        for index in range(24):
            name, channels = f"n{index}", 2 + index % 2
            engine.create(name, num_features=channels, missing="skip", drift_threshold=0.25 + index // 20)
            if index % 3:
                engine.put_baseline(name, rng.normal(size=(300 + 100 * index, channels)))
            for turn in range(1 + index % 10):
                rows = rng.normal(index % 4 / 5, 1 + (index % 5 == 0), (5 + 9 * index, channels))
                rows[:: 2 + index % 7 * 20, 0] = np.nan
                engine.infer(name, rows, source=f"cam{turn % 2}" if index > 15 else None)
                engine.recorder.flush()
        layers = engine.cache.layers_under("")
        alone = [engine.reports.drift(layer.name) for layer in layers]
        assert 3 < sum(drift.drifted for drift in alone) < 21
        for bytes_at_once in (1 << 25, 1):
            monkeypatch.setattr(bucket_rows, "_BYTES_AT_ONCE", bytes_at_once)
            for first, second in zip(alone, engine.reports.drifts(layers, 300), strict=True):
                assert_same(first, second)


def test_a_round_judges_only_the_layers_that_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("bn_engine.monitor.drift.ranking._FREE_SECONDS", np.inf)
    with Engine(tmp_path / "store.db") as engine:
        for name in "abcd":
            engine.create(name, num_features=1)
            engine.infer(name, np.linspace(-1.7, 1.7, 100)[:, None])
        before = {entry.layer.name: entry for entry in engine.ranking.ask().result().layers}
        engine.infer("a", [[0.0]])
        engine.commit(writes.update("b", writes.importing({"running_mean": [9]})))
        engine.commit(writes.delete("c"))
        after = {entry.layer.name: entry for entry in engine.ranking.ask().result().layers}
        assert ([*after], after["a"].samples, after["b"].drifted) == (
            ["b", *sorted("ad", key=[*after].index)],
            101,
            True,
        )
        assert after["d"] is before["d"]


def test_a_wide_layers_history_is_never_in_memory_at_once(tmp_path):
    with Engine(tmp_path / "store.db") as engine:
        layer, now = engine.create("wide", num_features=16_384), int(time.time())
        traffic = ten_rows(16_384)
        statistics = layer.state.table[:2]
        with engine.database.writing() as session:
            bucket_rows.insert(session, [Bucket("wide", 0, 0, now - 200, now + 9, 0, None, statistics, traffic)] * 200)
        tracemalloc.start()
        try:
            assert engine.reports.history("wide").drift.samples == 2000
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 200 * 16_384 * 48 / 2
        engine.recorder.thin(now + 300)
        with engine.database.reading() as session:
            thinned = bucket_rows.read(session, layer, 0)
        assert (len(thinned) <= 6, sum(stretch.rows for stretch in thinned)) == (True, 2000)


def test_the_channels_of_all_layers_have_a_limit_across_processes(store):
    with (
        Engine(store, policy=Policy(max_channels=10)) as first,
        Engine(store, policy=Policy(max_channels=10)) as second,
    ):
        first.create("a", num_features=6)
        with pytest.raises(Conflict, match="limit of 10 channels"):
            second.create("b", num_features=5)
        second.create("b", num_features=4)
        first.commit(writes.delete("a"))
        assert first.create("c", num_features=6).version == 0
