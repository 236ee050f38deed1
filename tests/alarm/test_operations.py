"""What operators do to a feed, on the real engine: retraining, rolling back, renaming, restarting, and junk."""

import numpy as np
import pytest

from bn_core.steps import DAY, HOUR
from bn_engine.monitor.alarm import admission
from bn_engine.operations import alarms
from tests.alarm.life import Fault, Life, Player, Version
from tests.alarm.test_live import brief, infer_by_key, sending


@pytest.fixture
def pinned(world):
    """A table that was fitted, whose three sources name the first version's tag, after ten days."""
    world.step = 12 * HOUR
    player = Player(Life(1, world.step, 20, []), world)
    player.play()
    return player


def run(player, steps):
    for _ in range(steps):
        player.number += 1
        player.send(np.random.default_rng(player.number))
        player.world.skip(player.life.step)


def test_a_candidate_that_was_fitted_to_broken_rows_ends_no_incident_of_production(pinned, rng):
    pinned.faults.append(Fault("×100", "price", "whole", "", False))
    run(pinned, 2)
    pinned.teach({("source", "s0", "price"): 100, ("source", "s1", "price"): 100}, replace=True, rng=rng)
    run(pinned, 6)
    assert [each.state for each in pinned.world.incidents()] == ["open"]


def test_retraining_on_a_new_unit_ends_its_incident_and_going_back_opens_none(pinned, rng):
    world, old, units = pinned.world, pinned.serving, {("whole", "", "price"): 100}
    pinned.serving = Version(old.tag, units)
    run(pinned, 2)
    pinned.teach(units, replace=True, rng=rng)
    pinned.serving = pinned.versions[-1]
    run(pinned, 20)
    pinned.roll_back(rng)
    assert pinned.serving is old
    run(pinned, 20)
    assert [each.ended_by for each in world.incidents()] == ["relearnt"]
    assert world.feeds("t").keys() & {version.tag for version in pinned.versions} == {old.tag}


def test_a_source_whose_rows_go_to_known_sources_is_silent(pinned):
    pinned.sources[2] = "s0"
    run(pinned, 3)
    assert brief(pinned.world) == [("s2", "open", ["silent"])]


def test_renamed_sources_open_nothing_and_blind_nothing(pinned):
    pinned.sources = ["a", "b", "c"]
    run(pinned, 4)
    assert (pinned.world.incidents(), pinned.world.feeds("t").keys() & {"s0", "s1", "s2"}) == ([], set())
    pinned.faults.append(Fault("×100", "price", "whole", "", False))
    run(pinned, 1)
    assert [each.what for each in pinned.world.incidents()] == ["price moved"]


def test_keys_that_are_spelt_anew_are_one_incident_that_names_both(pinned):
    pinned.keys[:2] = ["K0", "K1"]
    run(pinned, 4)
    [incident] = pinned.world.incidents()
    assert (incident.kind, incident.details["reasons"]) == ("whole", ["new_values"])
    assert "the keys 'k0', 'k1' have gone, and the new keys 'K0', 'K1' have come" in incident.details["summary"]
    pinned.keys[:2] = ["k0", "k1"]
    run(pinned, 5)
    assert [each.ended_by for each in pinned.world.incidents()] == ["mended"]


def test_a_restart_each_day_neither_delays_the_learning_nor_hides_a_dead_feed(world, rng):
    world.step = DAY
    world.create(learning_steps=7)

    def day(send):
        world.stop(world.engine)
        world.now += 3
        world.engine = world.start()
        world.skip(0)
        send()
        world.skip(DAY - 3)

    for _ in range(9):
        day(sending(world, rng))
    assert world.feeds() == {"whole": "watching"}
    day(lambda: None)
    assert brief(world) == [("whole", "open", ["silent"])]


@pytest.mark.parametrize("seconds", [5, 120])
def test_after_a_clock_that_was_a_day_ahead_judging_resumes(world, rng, seconds):
    world.create()
    world.run(14, sending(world, rng))
    world.error = DAY
    for _ in range(seconds // 5):
        sending(world, rng, rows=17)()
        world.skip(5)
    world.error = 0
    world.run(5, sending(world, rng))
    assert world.incidents() == []
    world.run(3, sending(world, rng, 40))
    assert brief(world) == [("whole", "open", ["mean"])]


def test_junk_keys_cost_nothing_lasting_and_leave_room_for_a_real_one(world, rng):
    world.create()
    infer_by_key(world.engine, "a", np.array([f"order{n}" for n in range(10_000)]), rng.normal(size=(10_000, 2)))
    world.run(2, lambda: infer_by_key(world.engine, "a", np.array(["oslo"] * 50), rng.normal(size=(50, 2))))
    assert ("oslo" in world.feeds(), world.count("bn_feeds")) == (True, 102)


def test_a_full_table_says_so_and_gives_way_to_a_key_that_has_a_layer(world, rng, monkeypatch, caplog):
    monkeypatch.setitem(admission.MOST_FEEDS, "key", 5)
    world.create()
    world.engine.create("a.oslo", feature_names=["x", "y"], missing="skip")

    def send(keys):
        world.run(2, lambda: infer_by_key(world.engine, "a", np.repeat(keys, 30), rng.normal(size=(30 * len(keys), 2))))

    send([*"abcdefg"])
    assert alarms.feeds(world.engine, alarms.heads(world.engine, "a", False), 10).full == ["key"]
    assert "a has its limit of 5 feeds for keys" in caplog.text
    send([*"abcdefg", "oslo"])
    assert ("oslo" in world.feeds(), world.count("bn_feeds")) == (True, 6)


@pytest.mark.parametrize("first", ["accepted", "mended"])
def test_accepting_an_incident_that_has_ended_teaches_nothing(world, rng, first):
    world.create()
    world.run(14, sending(world, rng))
    world.run(2, sending(world, rng, 40))
    [incident] = world.incidents()
    if first == "accepted":
        world.accept(incident)
    world.run(3, sending(world, rng, 40 * (first == "accepted")))
    world.run(2, sending(world, rng, 400))
    assert world.accept(incident).ended_by == first
    world.run(4, sending(world, rng, 400))
    assert [each.ended_by for each in world.incidents()] == [first, None]
