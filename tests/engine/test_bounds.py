"""Nothing grows with the past: deleted layers, pinned versions and history."""

import time

import numpy as np
import pytest

from bn_core.steps import DAY
from bn_engine import Engine, NotFound, Pin, Policy, writes
from bn_engine.monitor.record import bucket_rows
from bn_engine.store import floors
from tests.support.programs import eventually
from tests.support.stores import count_rows, delete_model, observe_keys, send_from_sources


def test_versions_never_repeat_after_a_deleted_layers_row_has_gone(store, monkeypatch):
    monkeypatch.setattr(floors, "MOST_DELETED", 5)
    with Engine(store) as engine, Engine(store) as other:
        seen = set()
        for _ in range(3):
            engine.create("t", num_features=1, averaging="exact")
            for _ in range(2):
                observe_keys(engine, "t", range(300))
                versions = {(head.name, head.version) for head in engine.cache.members("t")}
                assert not versions & seen
                seen |= versions
            eventually(lambda: other.cache.peek("t.7") and other.layer("t.7").version == engine.layer("t.7").version)
            delete_model(engine, "t")
            engine.housekeeper.tidy()
            assert count_rows(engine, "bn_layers") == 5
            eventually(lambda: len(engine.cache.heads) == len(other.cache.heads) == 5)
            with pytest.raises(NotFound):
                other.layer("t.7")
        assert count_rows(engine, "bn_floors") <= 3
        assert engine.create("unrelated", num_features=1).version == 0


@pytest.mark.slow
def test_a_million_keys_made_and_deleted_leave_next_to_nothing(tmp_path):
    sizes = []
    with Engine(tmp_path / "store.db", device="cpu") as engine:
        for first in range(0, 1_000_000, 9000):
            engine.create("t", num_features=1, averaging="exact")
            observe_keys(engine, "t", range(first, first + 9000))
            delete_model(engine, "t")
            engine.housekeeper.tidy()
            sizes.append((tmp_path / "store.db").stat().st_size)
        assert count_rows(engine, "bn_layers") == floors.MOST_DELETED
        assert count_rows(engine, "bn_floors") <= 3
        eventually(lambda: len(engine.cache.heads) == floors.MOST_DELETED)
    assert sizes[-1] < 1.5 * sizes[10]


def test_a_pinned_version_leaves_the_cache_when_no_pin_can_name_it(tmp_path):
    with Engine(tmp_path / "store.db", policy=Policy(retain_versions=2, retain_seconds=0)) as engine:
        engine.create("a", num_features=1)
        for _ in range(200):
            engine.commit(writes.snapshot("a", "prod", replace=True))
            engine.train("a", [[1.0], [3.0]])
            engine.infer("a", [[1.0]], Pin("prod"))
        engine.housekeeper.tidy()
        assert len(engine.cache._pinned) <= 20
        assert engine.cache.peek("a", Pin("prod")).version == 199


def test_a_wide_layers_history_thins_to_one_row_for_each_source(store):
    with Engine(store) as engine:
        layer, start = engine.create("wide", num_features=1024), int(time.time()) // DAY * DAY + DAY
        send_from_sources(engine, layer, range(start, start + 30, 5))
        engine.recorder.thin(start + 2 * DAY)
        with engine.database.reading() as session:
            thinned = [stretch for stretch in bucket_rows.read(session, layer, 0) if stretch.samples]
        assert (len(thinned), {stretch.rows for stretch in thinned}) == (100, {60})


@pytest.mark.slow
def test_a_month_of_100_sources_on_a_wide_layer_levels_off(tmp_path):
    rows_by_day = []
    with Engine(tmp_path / "store.db") as engine:
        layer, start = engine.create("wide", num_features=1024), int(time.time()) // DAY * DAY + DAY
        for midnight in range(start, start + 40 * DAY, DAY):
            for moment in range(midnight, midnight + DAY, DAY // 4):
                send_from_sources(engine, layer, [moment, moment + 60])
                engine.recorder.thin(moment + DAY // 4)
            rows_by_day.append(count_rows(engine, "bn_buckets"))
    assert np.max(rows_by_day[32:]) <= 1.1 * rows_by_day[31], rows_by_day
