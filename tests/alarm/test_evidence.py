"""What an incident keeps for its pictures."""

import json
from datetime import datetime

import numpy as np
import pytest

from bn_core.steps import DAY, HOUR
from bn_engine import writes
from bn_engine.monitor.alarm import documents
from bn_engine.operations import incidents
from tests.alarm.feeds import Replay, by_key, by_source
from tests.alarm.test_live import sending


def pictured(replay):
    timeline = replay.timeline
    return [documents.evidence_document(timeline.subject, incident) for incident in timeline.incidents.values()]


def column(steps, field):
    return [step[field] for step in steps]


def seconds(time):
    return datetime.fromisoformat(time).timestamp()


@pytest.fixture
def rows(rng):
    return lambda shift=0, count=400: rng.normal([100 + shift, 5], [10, 1], (count, 2))


@pytest.fixture
def learnt(rows):
    replay = Replay()
    replay.repeat(40, rows)
    return replay


def test_it_has_the_steps_before_during_and_after_with_the_incidents_own_numbers(learnt, rows):
    start = learnt.repeat(4, lambda: rows(40))
    learnt.repeat(9, rows)
    [incident], [evidence] = learnt.incidents, pictured(learnt)
    [listed], [channel] = incident.details["channels"], evidence["channels"]
    steps = channel["steps"]
    assert column(steps, "unusual") == [False] * 24 + [True] * 4 + [False] * 3
    assert [seconds(time) for time in column(steps, "start")] == [start + HOUR * step for step in range(-24, 7)]
    assert column(steps, "value") == pytest.approx([100] * 24 + [140] * 4 + [100] * 3, abs=2)
    assert (channel["measure"], steps[0]["usual"]) == (listed["measure"], listed["usual"])
    assert listed["seen"] in column(steps, "value")
    for side, mean in (("before", 100), ("during", 140)):
        deciles = np.quantile(channel[side]["quantiles"], [0.1, 0.5, 0.9])
        assert deciles == pytest.approx([mean - 12.8, mean, mean + 12.8], abs=1.5)
    assert column(evidence["rows"], "value") == [400] * 31


def test_a_second_fault_is_not_blended_with_the_first(learnt, rows):
    for shift in (40, -30):
        learnt.repeat(3, lambda shift=shift: rows(shift))
        learnt.repeat(5, rows)
    second = pictured(learnt)[1]["channels"][0]
    assert (second["before"]["mean"], second["during"]["mean"]) == pytest.approx((100, 70), abs=1)
    assert max(column(second["steps"], "value")) < 103


def test_a_long_incident_keeps_its_beginning_and_its_end_within_the_manuals_bound(rng):
    replay = Replay(names=tuple("abcdefghij"))
    replay.repeat(40, lambda: rng.normal(size=(300, 10)))
    start = replay.repeat(130, lambda: rng.normal(rng.uniform(20, 90, 10), size=(300, 10)))
    [evidence] = pictured(replay)
    assert len(evidence["channels"]) == 6
    assert column(evidence["channels"], "name")[:3] == column(replay.incidents[0].details["channels"], "name")[:3]
    starts = [seconds(time) for time in column(evidence["rows"], "start")]
    assert (len(starts), starts[24], starts[-1]) == (96, start, replay.now - HOUR)
    assert all(channel["before"]["mean"] == pytest.approx(0, abs=0.1) for channel in evidence["channels"])
    assert len(json.dumps(evidence, separators=(",", ":"))) < 140_000


def test_missing_values_are_shares_and_a_rare_code_shows_among_the_values(learnt, rows):
    broken = rows(count=1000)
    broken[:400, 0], broken[:15, 1] = np.nan, -999
    learnt.send(broken)
    channels = {channel["name"]: channel for channel in pictured(learnt)[0]["channels"]}
    assert column(channels["x"]["steps"], "value")[-2:] == pytest.approx([0, 0.4])
    assert (channels["x"]["before"]["missing_rate"], channels["x"]["during"]["missing_rate"]) == (0, 0.4)
    assert channels["y"]["during"]["quantiles"][0] == -999 < channels["y"]["before"]["quantiles"][0]


def test_silence_shows_in_the_rows(learnt):
    learnt.repeat(3, lambda: None)
    [evidence] = pictured(learnt)
    assert column(evidence["rows"], "value")[-4:] == [400, 0, 0, 0]
    assert column(evidence["rows"], "unusual")[-4:] == [False, True, True, True]
    assert (evidence["rows"][-1]["usual"], evidence["channels"]) == ([400, None], [])


@pytest.mark.parametrize(("split", "field", "earlier"), [(by_key, "key", 12), (by_source, "source", 24)])
def test_a_part_is_pictured_by_its_own_steps(rows, split, field, earlier):
    replay, levels = Replay(), {"a": 0, "b": 500, "c": 900}
    replay.repeat(40, lambda: split({name: rows(level) for name, level in levels.items()}))
    replay.send(split({name: rows(level + 60 * (name == "b")) for name, level in levels.items()}))
    [channel] = pictured(replay)[0]["channels"]
    assert channel[field] == "b"
    assert column(channel["steps"], "value") == pytest.approx([600] * earlier + [660], abs=3)


def test_it_outlasts_a_restart_the_traffic_and_the_layer(any_world, rng):
    world = any_world
    world.create()
    world.run(30, sending(world, rng))
    world.stop(world.engine)
    world.engine = world.start()
    world.run(2, sending(world, rng, 40))
    [incident] = world.incidents()
    evidence = incidents.evidence(world.engine, incident.id)
    assert column(json.loads(evidence)["channels"][0]["steps"], "value") == pytest.approx([100] * 24 + [140] * 2, abs=3)
    world.engine.commit(writes.delete("a"))
    world.now += 60 * DAY
    world.engine.housekeeper.tidy()
    assert (world.count("bn_buckets"), incidents.evidence(world.engine, incident.id)) == (0, evidence)


def test_spoilt_statistics_are_pictured_beside_traffic_that_has_not_moved(world, rng):
    world.create(momentum=1)
    world.engine.train("a", rng.normal([100, 5], [10, 1], (5000, 2)))
    world.run(14, sending(world, rng))
    world.engine.train("a", rng.normal([900, 5], [10, 1], (5000, 2)))
    world.run(2, sending(world, rng))
    [channel] = json.loads(incidents.evidence(world.engine, world.incidents()[0].id))["channels"]
    assert channel["measure"] == "served_mean"
    assert column(channel["steps"], "value") == pytest.approx([100] * 14 + [900] * 2, abs=1)
    assert (channel["before"]["mean"], channel["during"]["mean"]) == pytest.approx((100, 100), abs=2)
