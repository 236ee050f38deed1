"""One suite for both databases."""

import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from bn_engine import (
    ConfigPatch,
    Conflict,
    Engine,
    InvalidInput,
    LayerConfig,
    NotFound,
    Pin,
    Policy,
    SetupError,
    Shard,
    Unavailable,
    writes,
)
from bn_engine.catalog.writer import Write
from bn_engine.operations.learning import shards_change
from bn_engine.store import migrations, open_store
from bn_engine.store.copying import back_up, restore
from tests.support.programs import eventually

BATCH = np.array([[1.0], [3.0]])


@pytest.fixture
def connect(store):
    """Opens engines on one store, as separate processes would."""
    with ExitStack() as stack:
        yield lambda **policy: stack.enter_context(Engine(store, device="cpu", policy=Policy(**policy)))


def code_of(kind, call, *arguments, **options):
    with pytest.raises(kind) as refusal:
        call(*arguments, **options)
    return refusal.value.code


def rows(engine, table):
    with engine.database.reading() as session:
        return session.run(f"SELECT COUNT(*) FROM {table}")[0][0]


def hold_the_writer(engine):
    """Until the event is set, submitted writes gather into one group."""
    entered, release = threading.Event(), threading.Event()
    engine.writer.submit(Write((), lambda _: (entered.set(), release.wait(30))))
    entered.wait(30)
    return release


def same(first, second):
    return all(
        np.array_equal(a.table, b.table) and a.num_batches_tracked == b.num_batches_tracked
        if field == "state"
        else a == b
        for field in (f.name for f in dataclasses.fields(first))
        for a, b in [(getattr(first, field), getattr(second, field))]
    )


def test_everything_survives_reopening_bit_for_bit(connect, rng):
    engine = connect()
    engine.create("a", feature_names=["größe", "it's \x00 ?"], momentum=0.3, eps=1e-3, missing="skip")
    engine.train("a", rng.normal(size=(5, 2)))
    engine.commit(writes.snapshot("a", "prod"))
    engine.commit(writes.patch("a", ConfigPatch(eps=0.5, frozen=True)))
    pins = [Pin(), Pin("prod"), Pin(version=0)]
    before = [engine.layer("a", pin) for pin in pins]
    engine.close()
    reopened = connect()
    assert all(same(layer, reopened.layer("a", pin)) for layer, pin in zip(before, pins, strict=True))


def test_two_engines_take_turns_and_lose_nothing(connect, rng):
    engines, values = [connect(), connect()], rng.normal(5, 2, (200, 1))
    engines[0].create("a", num_features=1, averaging="exact")
    with ThreadPoolExecutor(8) as pool:
        versions = list(pool.map(lambda i: engines[i % 2].observe("a", values[i]), range(200)))
    assert sorted(versions) == list(range(1, 201))
    for engine in engines:
        state = eventually(lambda e=engine: e.cache.peek("a", min_version=200)).state
        np.testing.assert_allclose(state.table[:2, 0], [values.mean(), values.var(ddof=1)], rtol=1e-12)


def test_racing_creations_make_one_layer_and_respect_the_limit(connect):
    engines, config = [connect(max_layers=5), connect(max_layers=5)], LayerConfig(num_features=1)
    futures = [engine.writer.submit(writes.create(f"n{i}", config)) for i in range(8) for engine in engines]
    assert sum(future.result()[1] for future in futures if not future.exception()) == 5
    assert {future.exception().code for future in futures if future.exception()} == {"limit_reached"}


def test_another_engines_tags_and_deletions_arrive_unasked(connect):
    writer, reader = connect(), connect()
    writer.create("a", num_features=1)
    writer.commit(writes.snapshot("a", "prod"))
    assert reader.layer("a", Pin("prod")).version == 0
    writer.train("a", BATCH)
    writer.commit(writes.snapshot("a", "prod", replace=True))
    eventually(lambda: reader.layer("a", Pin("prod")).version == 1)
    writer.commit(writes.delete("a", force=True))
    eventually(lambda: reader.cache.peek("a") is None)
    assert code_of(NotFound, reader.layer, "a", Pin("prod")) == "layer_not_found"


def test_inference_makes_no_query(connect, monkeypatch):
    engine = connect()
    engine.create("a", num_features=1)
    engine.commit(writes.snapshot("a", "prod"))
    engine.train("a", BATCH)
    pinned = engine.infer("a", BATCH, Pin("prod"))
    monkeypatch.setattr(engine.cache, "_database", None)
    assert not np.array_equal(engine.infer("a", BATCH), pinned)
    np.testing.assert_array_equal(engine.infer("a", BATCH, Pin("prod")), pinned)


def test_a_group_shares_one_commit_and_a_refusal_spoils_no_neighbour(connect):
    engine, commits = connect(), []
    engine.create("a", num_features=1)
    engine.writer.on_commit.append(lambda heads, _: commits.append(heads))
    release = hold_the_writer(engine)
    changes = [writes.importing({"bias": [value]}) for value in (1, np.inf, 3)]
    futures = [engine.writer.submit(writes.update("a", change)) for change in changes]
    tagged = engine.writer.submit(writes.snapshot("a", "first", Pin(version=1)))
    assert engine.layer("a").version == 0
    release.set()
    assert (futures[0].result().version, futures[2].result().version) == (1, 2)
    assert futures[1].exception().code == "non_finite_input"
    assert tagged.result().layer.state.bias == [1]
    assert len(commits) == 1


def test_deleting_and_recreating_within_one_group(connect):
    engine = connect()
    layer = engine.create("a", num_features=1)
    stale, _ = shards_change(layer, [Shard(2, [1], [1])])
    release = hold_the_writer(engine)
    queued = [
        writes.update("a", stale, writes.Conditions(key="k")),
        writes.delete("a"),
        writes.create("a", LayerConfig(num_features=2)),
        writes.update("a", stale, writes.Conditions(key="k")),
    ]
    futures = [engine.writer.submit(write) for write in queued]
    release.set()
    assert futures[3].exception().code == "config_conflict"
    assert connect().layer("a").version == 2
    assert code_of(NotFound, engine.layer, "a", Pin(version=1)) == "version_gone"


def test_a_failed_commit_changes_nothing_and_uses_up_no_key(connect):
    engine = connect()
    engine.create("a", num_features=1)
    with engine.database.writing() as session:  # the next version's row is taken, so its insert fails
        row = "name, 1, 0, 0, 1, 0, 1, 0, 0, checksum, state, baseline, kind, author, fingerprint, restored, 0"
        session.run(f"INSERT INTO bn_versions SELECT {row} FROM bn_versions")
    assert code_of(Unavailable, engine.train, "a", BATCH, key="k") == "store_unavailable"
    assert engine.layer("a").version == 0
    with engine.database.writing() as session:
        session.run("DELETE FROM bn_versions WHERE version = 1")
    assert engine.observe("a", BATCH, key="k") == 1


def test_a_key_counts_once_across_engines_until_it_expires(connect):
    engines = [connect(), connect()]
    engines[0].create("a", num_features=1)
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda i: engines[i % 2].observe("a", BATCH, key="k"), range(6))) == {1}
    assert code_of(InvalidInput, engines[1].observe, "a", BATCH[::-1], key="k") == "idempotency_key_reused"
    forgetful = connect(idempotency_seconds=1e-6)
    assert [forgetful.observe("a", BATCH, key="brief") for _ in range(2)] == [2, 3]
    forgetful.housekeeper.tidy()
    assert rows(forgetful, "bn_receipts") == 1


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        ({"retain_versions": 5, "retain_seconds": 0}, 5),
        ({"retain_versions": 5, "retain_seconds": 3600}, 21),
        ({"retain_bytes": 1000}, 3),
        ({"retain_bytes": 1}, 1),
    ],
)
def test_retention(connect, policy, kept):
    engine = connect(**policy)
    engine.create("a", num_features=1)
    engine.commit(writes.snapshot("a", "start"))
    for _ in range(20):
        engine.train("a", BATCH)
    assert [summary.version for summary in engine.versions("a")] == list(range(20, 20 - kept, -1))
    assert engine.layer("a", Pin(version=21 - kept)).version == 21 - kept
    assert engine.layer("a", Pin("start")).version == 0
    assert code_of(NotFound, engine.layer, "a", Pin(version=21)) == "version_not_found"
    if kept <= 20:
        assert code_of(NotFound, engine.layer, "a", Pin(version=20 - kept)) == "version_gone"


def test_versions_of_an_idle_layer_expire_too(connect):
    engine = connect(retain_versions=2, retain_seconds=0.3)
    engine.create("a", num_features=1)
    for _ in range(6):
        engine.train("a", BATCH)
    time.sleep(0.3)
    engine.housekeeper.tidy()
    assert [summary.version for summary in engine.versions("a")] == [6, 5]


def test_the_file_stops_growing_under_endless_training(tmp_path, rng):
    path, sizes = tmp_path / "store.db", []
    for _ in range(4):
        with Engine(path, device="cpu", policy=Policy(retain_bytes=4 << 20)) as engine:
            change, _ = shards_change(engine.create("a", num_features=256), [Shard(9, *rng.random((2, 256)))])
            for _ in range(40):
                for future in [engine.writer.submit(writes.update("a", change)) for _ in range(25)]:
                    future.result()
        sizes.append(path.stat().st_size)
    assert sizes[-1] < 1.1 * sizes[0] < 7 << 20  # while 48 MiB of versions were written


def test_the_snapshot_limit_still_lets_a_tag_move(connect):
    engine = connect(max_snapshots=1)
    engine.create("a", num_features=1)
    engine.commit(writes.snapshot("a", "one"))
    assert code_of(Conflict, engine.commit, writes.snapshot("a", "two")) == "limit_reached"
    engine.train("a", BATCH)
    assert engine.commit(writes.snapshot("a", "one", replace=True)).layer.version == 1


def test_a_newer_format_is_refused_and_an_older_one_migrated(connect, store, monkeypatch):
    with connect() as engine:
        engine.create("a", num_features=1)
    with monkeypatch.context() as future:
        future.setattr(
            migrations, "MIGRATIONS", [*migrations.MIGRATIONS, ["CREATE TABLE bn_new (x {blob})", "nonsense"]]
        )
        assert code_of(SetupError, connect) == "store_unusable"
        migrations.MIGRATIONS[-1].pop()  # the failed attempt left nothing behind
        with ThreadPoolExecutor(3) as pool:
            for database in pool.map(open_store, [store] * 3):
                database.close()
        with connect() as engine:
            assert engine.layer("a").version == 0
    with pytest.raises(SetupError, match="has format 5, and this release reads up to 4"):
        connect()


def test_a_damaged_state_is_never_served(connect, store):
    with connect() as engine:
        engine.create("a", num_features=1)
    with closing(open_store(store)) as database, database.writing() as session:
        session.run("UPDATE bn_versions SET state = ?", [bytes(48)])
    with pytest.raises(SetupError, match="version 0 of layer 'a' is damaged"):
        connect()


@pytest.mark.parametrize("target", ["sqlite", "postgres"])
def test_a_backup_during_training_restores_whole_into_either_database(connect, store, tmp_path, postgres, target):
    engine, stop = connect(), threading.Event()
    pair = {name: shards_change(engine.create(name, num_features=1), [Shard(2, [2], [1])])[0] for name in "ab"}
    engine.create("gone", num_features=1)
    engine.commit(writes.delete("gone"))
    engine.create("keyed", num_features=1)
    engine.observe("keyed", BATCH, key="k")
    engine.commit(writes.snapshot("keyed", "prod"))
    engine.infer("keyed", BATCH)
    engine.recorder.flush()

    def train_in_step():
        while not stop.is_set():
            engine.commit(writes.update_all(pair, writes.UNCONDITIONAL))

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train_in_step)
        eventually(lambda: engine.layer("a").version > 5)
        try:
            assert back_up(store, tmp_path / "backup.db") == 3
        finally:
            stop.set()
        training.result()
    location = postgres.new_database() if target == "postgres" else str(tmp_path / "restored.db")
    assert restore(tmp_path / "backup.db", location) == 3
    with Engine(location, device="cpu") as restored:
        assert restored.layer("a").version == restored.layer("b").version > 5
        assert same(restored.layer("keyed", Pin("prod")), engine.layer("keyed"))
        assert restored.observe("keyed", BATCH, key="k") == 1
        assert restored.reports.drift("keyed").samples == 2
        assert restored.create("gone", num_features=1).version == 1
    with pytest.raises(SetupError, match="is in use"):
        restore(tmp_path / "backup.db", location)
    with pytest.raises(SetupError, match="never overwrites"):
        back_up(store, tmp_path / "backup.db")


def test_a_bug_in_one_write_fails_no_other(connect):
    engine = connect()
    engine.create("a", num_features=1)
    release = hold_the_writer(engine)
    changes = [writes.resetting, lambda _: 1 / 0, writes.resetting]
    first, broken, last = (engine.writer.submit(writes.update("a", change)) for change in changes)
    release.set()
    assert (first.result().version, last.result().version) == (1, 2)
    assert isinstance(broken.exception(), ZeroDivisionError)


def test_a_store_that_lost_commits_is_reloaded(connect):
    engine = connect()
    engine.create("a", num_features=1)
    for _ in range(3):
        engine.train("a", BATCH)
    engine.layer("a", Pin(version=1))
    with engine.database.writing() as session:
        session.run("DELETE FROM bn_changes")
        session.run("DELETE FROM bn_versions WHERE version > 0")
        session.run("UPDATE bn_layers SET version = 0, revision = 1")
    assert engine.observe("a", BATCH * 10) == 1
    assert engine.layer("a").state.running_mean == engine.layer("a", Pin(version=1)).state.running_mean == [2]
