"""Bad statistics are told from bad traffic, and the advice names the version that mends them."""

import numpy as np
import pytest

from bn_engine import Conflict, Pin, Policy, writes
from bn_engine.monitor.advice.remedies import advice
from tests.alarm.test_live import brief, infer_by_key, sending

GOOD = {"running_mean": [100.0, 5.0], "running_var": [100.0, 1.0], "count": 1000}


def put(world, name="a", **changes):
    return world.engine.commit(writes.update(name, writes.importing(GOOD | changes))).version


def commands(world):
    [incident] = world.incidents(open_only=True)
    return [advice.command for advice in advice(world.engine.cache, incident)]


@pytest.fixture
def served(world, rng):
    """The layer `a` at version 1, which fits its traffic. Its feed is still learning."""
    world.create(learning_steps=1000)
    put(world)
    world.run(2, sending(world, rng))
    return world


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"running_mean": [150, 5]}, "the statistics of x are wrong: their mean of 150 is too high for the traffic's "),
        ({"running_var": [100, 100]}, "the statistics of y are wrong: their σ of 10 is too large"),
    ],
)
def test_a_bad_import_opens_an_incident_that_only_a_rollback_ends(served, rng, change, sentence):
    put(served, **change)
    served.run(5, sending(served, rng))
    [incident] = served.incidents()
    assert (brief(served), commands(served)) == ([("whole", "open", ["statistics"])], ["bnserve rollback a 1"])
    assert sentence in incident.details["summary"]
    with pytest.raises(Conflict, match="cannot be accepted"):
        served.accept(incident, "no")
    served.engine.commit(writes.update("a", writes.rolling_back(Pin(version=1))))
    served.run(3, sending(served, rng))
    assert [(each.state, each.note) for each in served.incidents()] == [("ended", None)]


def test_the_first_fit_and_training_that_follows_the_traffic_are_no_fault(world, rng):
    world.create(learning_steps=1000)
    world.run(2, sending(world, rng))
    for shift in np.linspace(0, 60, 40):
        world.engine.train("a", rng.normal([100 + shift, 5], [10, 1], (64, 2)))
        world.run(1, sending(world, rng, shift))
    assert world.incidents() == []


def test_small_bad_changes_add_up(served, rng):
    for mean in range(102, 120, 2):
        put(served, running_mean=[mean, 5])
        served.run(1, sending(served, rng))
    assert brief(served) == [("whole", "open", ["statistics"])]


def test_the_advice_goes_back_before_the_first_of_two_bad_versions(served, rng):
    for mean in ([100.1, 5], [100, 5.1], [99.9, 5], [100, 4.9]):
        good = put(served, running_mean=mean)
    for mean in ([200, 5], [200, 5], [200, 5], [200, 50]):
        put(served, running_mean=mean)
    served.run(1, sending(served, rng))
    assert (good, commands(served)) == (5, ["bnserve rollback a 5"])


def test_for_pinned_traffic_the_tag_moves_back_to_what_it_served_and_not_to_a_reject(served, rng):
    served.engine.commit(writes.snapshot("a", "prod"))
    served.run(2, sending(served, rng, pin=Pin("prod")))
    put(served, running_mean=[101, 5])
    served.engine.commit(writes.snapshot("a", "candidate"))
    put(served, running_mean=[0, 0])
    served.engine.commit(writes.snapshot("a", "prod", replace=True))
    served.run(1, sending(served, rng, pin=Pin("prod")))
    assert brief(served) == [("prod", "open", ["statistics"])]
    assert commands(served) == ["bnserve snapshot a prod --version 1 --replace"]


def test_once_the_good_version_has_expired_the_advice_is_a_tag_that_holds_it_or_no_command(served, rng):
    engine = served.engine
    engine.commit(writes.snapshot("a", "prod"))
    put(served, running_mean=[102, 5])
    engine.commit(writes.snapshot("a", "candidate"))
    engine.commit(writes.update("a", writes.rolling_back(Pin("prod"))))
    served.run(1, sending(served, rng))
    engine.writer.policy = Policy(retain_bytes=1)
    put(served, running_mean=[0, 0])
    served.run(1, sending(served, rng))
    assert commands(served) == ["bnserve rollback a prod"]
    engine.commit(writes.delete_snapshot("a", "prod"))
    assert commands(served) == [None]


def test_a_new_feed_holds_its_first_statistics_against_the_baselines(world, rng):
    world.create()
    put(world)
    world.engine.put_baseline("a", rng.normal([100, 5], [10, 1], (1000, 2)))
    put(world, running_mean=[0, 5])
    world.run(1, sending(world, rng))
    assert commands(world) == ["bnserve rollback a 2"]


def test_one_keys_bad_statistics_are_that_keys_incident(world, rng):
    for name in ("a", "a.oslo", "a.bern"):
        world.create(name)
        put(world, name)

    def send():
        infer_by_key(world.engine, "a", np.repeat(["oslo", "bern"], 100), rng.normal([100, 5], [10, 1], (200, 2)))

    world.run(2, send)
    put(world, "a.bern", running_mean=[1, 5])
    world.run(1, send)
    assert (brief(world), commands(world)) == ([("bern", "open", ["statistics"])], ["bnserve rollback a.bern 1"])
    world.engine.commit(writes.delete("a.bern"))
    assert brief(world) == [("bern", "ended", ["statistics"])]


def test_statistics_that_the_traffic_has_followed_can_be_accepted_and_need_no_rollback(world, rng):
    world.create()
    put(world)
    world.run(14, sending(world, rng))
    put(world, running_mean=[200, 5])
    world.run(1, sending(world, rng))
    world.run(4, sending(world, rng, 100))
    [incident] = world.incidents()
    assert "rollback" not in str(advice(world.engine.cache, incident))
    assert world.accept(incident).state == "accepted"


def test_the_incident_ends_when_no_traffic_is_served_by_the_bad_statistics(served, rng):
    served.engine.commit(writes.snapshot("a", "good"))
    put(served, running_mean=[200, 5])
    served.run(2, sending(served, rng))
    served.run(3, sending(served, rng, pin=Pin("good")))
    assert [each.state for each in served.incidents()] == ["ended"]


def test_traffic_that_names_a_bad_version_by_number_is_told_so(served, rng):
    put(served, running_mean=[200, 5])
    bad = served.engine.layer("a").version
    put(served)
    served.run(2, sending(served, rng, pin=Pin(version=bad)))
    [(text, command)] = advice(served.engine.cache, served.incidents()[0])
    assert ("by number" in text, command) == (True, None)
