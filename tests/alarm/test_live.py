"""From requests to stored incidents: across flushes, processes, restarts and changes to the layer."""

import numpy as np
import pytest

from bn_cli.tables.backtest import history_of
from bn_core.names import key_layer
from bn_core.profile.accumulator import Accumulator, Keys
from bn_core.steps import DAY, HOUR
from bn_engine import Engine, Pin, Shard, writes
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.layers.batch import Batch
from bn_engine.monitor.advice.remedies import advice
from bn_engine.monitor.alarm import documents, replay
from bn_engine.monitor.alarm.subject import LayerSubject
from bn_engine.monitor.record import source_limit
from bn_engine.monitor.record.series import Series
from bn_engine.operations import alarms, incidents, keyed
from bn_engine.store.copying import back_up, restore
from bn_engine.store.incidents import Filter


def sending(world, rng, shift=0, rows=200, name="a", **options):
    return lambda: world.engine.infer(name, rng.normal([100 + shift, 5], [10, 1], (rows, 2)), **options)


def brief(world):
    return [(each.label or each.kind, each.state, each.details["reasons"]) for each in world.incidents()]


def infer_by_key(engine, name, keys, rows, tag=None):
    distinct, codes = np.unique(keys, return_inverse=True)
    grouping = Keys.of([key_layer(name, key) for key in distinct.tolist()], codes)
    own, layers = keyed.layers_of(engine, name, grouping.labels, tag)
    keyed.infer(engine, own, layers, Batch(rows, own.config), grouping, 30, Series(Pin(tag)))


@pytest.fixture
def troubled(any_world, rng):
    """The layer `a`, with an open incident in `x`."""
    any_world.create()
    any_world.run(12, sending(any_world, rng))
    any_world.run(2, sending(any_world, rng, 40))
    assert brief(any_world) == [("whole", "open", ["mean"])]
    return any_world


def test_a_backtest_and_a_live_replay_of_the_same_rows_give_the_same_incidents(any_world, rng):
    world, steps, first = any_world, [], int(any_world.now // 60 * 60)
    for number in range(70):
        size = {40: 0, 41: 0, 42: 0, 50: 7, 51: 7, 52: 7}.get(number, rng.poisson(600))
        keys = rng.choice(["Zürich", "Oslo", "Bern", "Graz"], size)
        rows = rng.normal([100, 5], [10, 1], (size, 2)) * np.where(keys == "Oslo", 3, 1)[:, None]
        rows[:, 0] += 200 * (22 <= number < 25)
        rows[keys == "Zürich", 1] = np.nan if 31 <= number < 34 else rows[keys == "Zürich", 1]
        rows[:, 1] = 7 if number >= 64 else rows[:, 1]
        steps.append((keys, rows))
    layer = world.create(learning_steps=15)
    for keys, rows in steps:
        for some in np.array_split(np.arange(len(keys)), 3):
            if len(some):
                infer_by_key(world.engine, "a", keys[some], rows[some])
            world.engine.recorder.flush()
        world.skip(60)

    measuring = Accumulator(seed=0)
    for number, (keys, rows) in enumerate(steps):
        measuring.add(rows, np.full(len(rows), first + 60 * number), Keys.of([str(key) for key in keys]))
    history = history_of(measuring.finished(), 60)
    subject = LayerSubject("a", "", AlarmSettings(60, 900), [("a", layer.config)])
    timeline, _ = replay.taught(subject, history, first + 900)
    for step in replay.steps_of(history, 60, first + 900):
        timeline.advance(step)

    def essence(each):
        channels = [(channel["name"], channel["reasons"]) for channel in each.details["channels"]]
        return each.label, each.state, each.starts_at, each.ends_at, each.details["reasons"], channels

    live = [essence(each) for each in world.incidents()]
    assert live == [essence(documents.stored(subject, each)) for each in timeline.incidents.values()]
    assert [(each[0], each[4][0]) for each in live] == [
        ("", "mean"),
        ("Z_C3_BCrich", "missing"),
        ("", "silent"),
        ("", "volume"),
        ("", "stuck"),
    ]


def test_the_parts_of_two_processes_make_one_step_that_is_judged_once(any_world, rng):
    world = any_world
    world.create()
    other = world.start()

    def both(shift):
        for engine in (world.engine, other):
            engine.infer("a", rng.normal([100 + shift, 5], [10, 1], (12, 2)))

    world.run(13, lambda: both(0))
    start = world.run(2, lambda: both(60))
    end = world.run(3, lambda: both(0))
    assert [(each.starts_at, each.ends_at) for each in world.incidents()] == [(start, end)]
    assert world.count("bn_parts") == 0


@pytest.mark.parametrize("as_shards", [False, True])
@pytest.mark.parametrize(("share", "value", "reason"), [(0.01, -999.0, "outside"), (0.3, 100.1, "stuck")])
def test_a_leaked_value_is_still_one_value_after_sampling_merging_and_storing(
    world, rng, as_shards, share, value, reason
):
    world.step = HOUR
    layer = world.create(learning_steps=6)

    def hour(share):
        for _ in range(3):
            for _ in range(6):
                rows = rng.normal([100, 5], [10, 1], (3000, 2))
                rows[rng.random(3000) < share, 0] = value
                points = np.sort(rows, axis=0)[((np.arange(256) + 0.5) * 3000 / 256).astype(int)].T
                if as_shards:
                    world.engine.watch({layer: [Shard(3000, rows.mean(0), rows.var(0), points=points)]})
                else:
                    world.engine.infer("a", rows)
                world.engine.recorder.flush()
            world.engine.recorder.flush(open_steps=True)
            world.skip(1200)

    for each in [0] * 8 + [share]:
        hour(each)
    [incident] = world.incidents()
    assert reason in incident.details["reasons"]
    assert f" {value:g}" in incident.details["summary"]


def test_an_open_incident_outlives_a_restart_and_the_downtime_opens_none(troubled, rng):
    world = troubled
    world.create("b")
    world.run(12, lambda: (sending(world, rng, name="b")(), sending(world, rng, 40)()))
    [before] = world.incidents()
    sending(world, rng, name="b", rows=30)()
    world.stop(world.engine)
    world.now += 400 * DAY
    world.engine = world.start()
    world.skip(0)
    end = world.run(4, lambda: (sending(world, rng, name="b")(), sending(world, rng)()))
    assert [(each.id, each.ends_at) for each in world.incidents()] == [(before.id, end)]
    assert world.feeds("b") == {"whole": "watching"}


def test_a_backup_carries_settings_what_is_usual_incidents_and_waiting_traffic(troubled, rng, tmp_path):
    world = troubled
    world.patch(muted=("y",))
    sending(world, rng, 40, source="late")()
    world.engine.housekeeper.flush()
    back_up(world.store, tmp_path / "backup.db")
    restore(tmp_path / "backup.db", str(tmp_path / "restored.db"))
    with Engine(tmp_path / "restored.db") as restored:
        assert incidents.search(restored, Filter(), 10) == world.incidents()
        watched = alarms.heads(restored, "a", False)
        assert watched[0].alarm == AlarmSettings(60, 600, ("y",), None, True)
        assert [state for _, state in alarms.feeds(restored, watched, 10).feeds] == ["watching", "learning"]
        restored.commit(incidents.accept(restored, world.incidents()[0], None))
        batch = Batch(rng.normal([140, 5], [10, 1], (200, 2)), restored.layer("a").config)
        assert alarms.unusual(restored, restored.layer("a"), restored.normalizer.measure(batch).profile()) == [[], []]


ENDS = {
    "delete": lambda world: world.engine.commit(writes.delete("a")),
    "new step": lambda world: world.patch(step=120),
    "mute": lambda world: world.patch(muted=(0,)),
}


@pytest.mark.parametrize("end", ENDS)
def test_what_ends_an_incident_at_once(troubled, end):
    ENDS[end](troubled)
    assert [(each.state, each.ends_at) for each in troubled.incidents()] == [("ended", troubled.now)]


def test_baselines_rollbacks_tags_and_other_settings_end_none(troubled, rng):
    world = troubled
    world.engine.put_baseline("a", rng.normal([140, 5], [10, 1], (500, 2)))
    world.engine.commit(writes.snapshot("a", "prod"))
    world.engine.commit(writes.update("a", writes.rolling_back(Pin(version=0))))
    world.patch(step=60, learning=DAY, muted=("y",))
    world.run(4, sending(world, rng, 40))
    assert brief(world) == [("whole", "open", ["mean"])]
    assert alarms.heads(world.engine, "a", False)[0].alarm.muted == ("y",)


def test_a_recreated_layer_learns_afresh_and_its_incidents_have_new_ids(troubled, rng):
    world = troubled
    world.engine.commit(writes.delete("a"))
    assert [world.count(table) for table in ("bn_alarms", "bn_feeds", "bn_memories", "bn_trails", "bn_parts")] == [
        0
    ] * 5
    world.engine.create("a", num_features=2)
    assert alarms.heads(world.engine, "a", False)[0].alarm == AlarmSettings()
    world.patch(step=60, learning=600)
    world.run(12, sending(world, rng, 40))
    world.run(1, sending(world, rng))
    assert len({each.id for each in world.incidents()}) == 2
    world.stop(world.engine)
    world.now += 91 * DAY
    world.start().housekeeper.tidy()
    assert [each.state for each in world.incidents()] == ["open"]


def test_a_tags_feed_keeps_its_history_when_the_tag_moves_and_goes_with_it(world, rng):
    world.create()
    world.engine.commit(writes.snapshot("a", "prod"))
    world.run(12, lambda: (sending(world, rng, pin=Pin("prod"))(), sending(world, rng, pin=Pin(version=0))()))
    world.engine.observe("a", rng.normal([100, 5], [10, 1], (500, 2)))
    world.engine.commit(writes.snapshot("a", "prod", replace=True))
    assert world.feeds() == {"whole": "watching", "prod": "watching"}
    world.run(2, lambda: (sending(world, rng, 40, pin=Pin("prod"))(), sending(world, rng)()))
    sending(world, rng, 40, pin=Pin("prod"))()
    world.engine.commit(writes.delete_snapshot("a", "prod"))
    assert (brief(world), world.feeds()) == ([("prod", "ended", ["mean"])], {"whole": "watching"})


def test_nothing_is_judged_or_learnt_during_a_pause(world, rng):
    world.create()
    world.run(12, sending(world, rng))
    world.patch(paused_until=world.now + 10 * 60 - 5)
    world.run(5, sending(world, rng, 40))
    world.run(5, lambda: None)
    assert world.incidents() == []
    start = world.run(1, sending(world, rng, 40))
    assert [each.starts_at for each in world.incidents()] == [start]


def test_accepting_the_whole_feeds_incident_covers_its_sources_too(world, rng):
    world.create()

    def shops(shift):
        return lambda: [sending(world, rng, shift, 50, source=f"s{number}")() for number in range(5)]

    world.run(12, shops(0))
    world.run(2, shops(60))
    accepted = world.accept(world.incidents()[0], "in cents \0 now")
    assert (accepted.state, accepted.note, accepted.ends_at) == ("accepted", "in cents \0 now", world.now)
    world.run(5, shops(60))
    assert world.incidents() == [accepted]


def test_a_flood_of_new_sources_displaces_no_feed_and_counts_in_the_whole_one(world, rng, monkeypatch):
    monkeypatch.setattr(source_limit, "_CROWDED", 4)
    monkeypatch.setattr(source_limit, "_MOST_STRANGERS", 8)
    world.create()
    names = iter(range(10**6))

    def flood(shift):
        for _ in range(30):
            sending(world, rng, rows=5, source=f"new{next(names)}")()
        sending(world, rng, shift, source="known")()

    sending(world, rng, source="known")()
    world.skip(60)
    world.run(14, lambda: flood(0))
    world.run(1, lambda: flood(60))
    assert brief(world) == [("known", "open", ["mean"])]
    assert world.engine.reports.drift("a", 90).samples == 350


@pytest.mark.slow
def test_what_a_feed_stores_stays_within_its_bounds(world, rng):
    """The bounds are those of the manual."""
    world.step, channels = HOUR, 16
    world.create(learning_steps=7 * 24, feature_names=None, num_features=channels)

    def largest(table, column):
        with world.engine.database.reading() as session:
            return session.run(f"SELECT COALESCE(MAX(LENGTH({column})), 0) FROM {table}")[0][0]

    for days, memory_a_channel in ((6, 21_000), (24, 3_000)):
        world.run(24 * days, lambda: world.engine.infer("a", rng.normal(size=(100, channels))))
        assert 0 < largest("bn_memories", "blocks") <= 20_000 + memory_a_channel * channels
        assert 0 < largest("bn_feeds", "record") <= 6_000 + 1_300 * channels
        assert world.count("bn_trails") * largest("bn_trails", "footprint") <= 24_000 + 11_200 * channels
    assert (world.count("bn_parts"), world.incidents()) == (0, [])


def test_the_parts_of_a_long_step_stay_few(world, rng):
    world.step = 7 * DAY
    world.now = (world.now // world.step + 1) * world.step
    world.create()
    for _ in range(300):
        sending(world, rng)()
        world.engine.recorder.flush(open_steps=True)
        world.skip(200)
    assert 0 < world.count("bn_parts") <= 15


@pytest.mark.parametrize("gap", ["pause", "restart"])
def test_accepted_silence_retires_the_feed_also_after_a_gap(world, rng, gap):
    world.create()
    world.run(14, sending(world, rng))
    world.run(3, lambda: None)
    if gap == "pause":
        world.patch(paused_until=world.now + 200)
    else:
        world.stop(world.engine)
        world.engine = world.start()
    world.run(1, lambda: None)
    world.accept(world.incidents()[0])
    world.run(10, lambda: None)
    assert (brief(world), world.feeds()) == ([("whole", "accepted", ["silent"])], {})


def test_a_feed_that_returns_broken_has_an_incident_with_its_own_advice(world, rng):
    world.create()
    world.run(14, sending(world, rng))
    world.run(3, lambda: None)
    world.run(3, sending(world, rng, 40))
    silence, incident = world.incidents()
    assert (silence.ended_by, incident.details["reasons"]) == ("mended", ["mean"])
    assert "switched off" not in str(advice(world.engine.cache, incident))


def test_a_feed_that_dies_while_it_is_learning_is_missed_in_the_end(world, rng):
    world.create()
    world.run(6, sending(world, rng))
    world.run(15, lambda: None)
    assert brief(world) == [("whole", "open", ["silent"])]


def test_losing_the_baseline_ends_no_incident_while_the_fault_lasts(world, rng):
    world.create(learning_steps=100)
    world.engine.put_baseline("a", rng.normal([100, 5], [10, 1], (1000, 2)))
    world.run(2, sending(world, rng, np.nan))
    world.engine.commit(writes.update("a", writes.rolling_back(Pin(version=0))))
    world.run(5, sending(world, rng, np.nan))
    assert brief(world) == [("whole", "open", ["missing"])]
    world.run(3, sending(world, rng))
    assert brief(world) == [("whole", "ended", ["missing"])]


def test_a_damaged_feed_does_not_hold_up_the_others(world, rng, caplog):
    for name in "ab":
        world.create(name)
    world.run(12, lambda: [sending(world, rng, name=name)() for name in "ab"])
    with world.engine.database.writing() as session:
        session.run("UPDATE bn_feeds SET record = ? WHERE name = 'a'", [b"damaged"])
    world.run(1, lambda: [sending(world, rng, 40, name=name)() for name in "ab"])
    assert [each.name for each in world.incidents()] == ["b"]
    assert "the traffic of a cannot be judged" in caplog.text
    assert "of a cannot be judged" in world.engine.blindness.why("judging")
    world.run(90, sending(world, rng))
    assert world.count("bn_parts") <= 62


def test_a_very_wide_layer_is_judged_by_its_moments(world, rng):
    world.create(feature_names=None, num_features=2000)
    world.run(12, lambda: world.engine.infer("a", rng.normal(size=(100, 2000))))
    assert world.incidents() == []
    world.run(1, lambda: world.engine.infer("a", rng.normal(size=(100, 2000)) + 3 * np.eye(2000)[7]))
    [incident] = world.incidents()
    assert [(channel["index"], channel["reasons"]) for channel in incident.details["channels"]] == [(7, ["mean"])]
