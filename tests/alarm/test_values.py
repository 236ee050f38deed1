"""One feed's values through time: what opens an incident, what does not, and what ends it."""

import numpy as np
import pytest
from pytest import approx

from bn_core.steps import DAY, HOUR
from bn_engine.monitor.judging.subject import WHOLE
from bn_engine.monitor.judging.values import Values
from tests.alarm.feeds import Replay


def spoiling(rng, rows, spoil):
    def make():
        values = rng.normal(100, 10, (rows, 2))
        values[:, 0] = spoil(values[:, 0])
        return values

    return make


def first(share, value):
    return lambda x: np.where(np.arange(len(x)) < share * len(x), value, x)


@pytest.fixture
def learnt(rng):
    replay = Replay()
    replay.healthy = spoiling(rng, 1000, lambda x: x)
    replay.repeat(31, replay.healthy)
    assert replay.timeline.feeds[WHOLE].status == "watching"
    return replay


@pytest.mark.parametrize(
    ("spoil", "reason", "sentence"),
    [
        (lambda x: x * 100, "mean", "σ), from about 100 to "),
        (lambda x: x - 15, "mean", "(1.5 σ), from about 100 to 8"),
        (lambda x: (x - 100) * 2 + 100, "spread", "the spread of x has widened from about 2"),
        (lambda x: x * np.nan, "missing", "x is missing in 100% of the rows, up from none"),
        (first(0.04, np.nan), "missing", "x is missing in 4% of the rows"),
        (first(0.01, -999), "outside", "x has values down to -999, where its usual least is"),
        (first(1 / 3, 100.5), "shape", "x is 100.5 in 3"),
        (first(1, 42), "stuck", "x is stuck at 42 in 100% of the rows"),
        (first(1, 0), "stuck", "x is stuck at 0 in 100% of the rows"),
    ],
)
def test_a_fault_opens_one_incident_in_its_first_step_and_three_usual_steps_end_it(
    learnt, rng, spoil, reason, sentence
):
    start = learnt.repeat(1, spoiling(rng, 1000, spoil))
    assert learnt.brief == [("whole", "open", ["x"])]
    learnt.repeat(4, spoiling(rng, 1000, spoil))
    end = learnt.repeat(2, learnt.healthy)
    assert learnt.brief == [("whole", "open", ["x"])]
    learnt.repeat(5, learnt.healthy)
    [incident] = learnt.incidents
    assert (incident.state, incident.starts_at, incident.ends_at) == ("ended", start, end)
    assert reason in incident.details["reasons"]
    assert sentence in incident.details["summary"]


@pytest.mark.parametrize("wild", [-9999, 1e9, 1e300])
def test_one_stray_value_wakes_nobody_and_blinds_nothing(learnt, rng, wild):
    learnt.repeat(10, spoiling(rng, 1000, first(1 / 1000, wild)))
    assert learnt.incidents == []
    learnt.repeat(1, spoiling(rng, 1000, lambda x: x + 15))
    assert learnt.brief == [("whole", "open", ["x"])]


DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "lognormal": lambda rng, shape: rng.lognormal(0, 1.5, shape),
    "pareto": lambda rng, shape: rng.pareto(1.5, shape),
    "counts": lambda rng, shape: rng.poisson(1.5, shape) * 1.0,
    "rare flag": lambda rng, shape: (rng.random(shape) < 0.01) * 1.0,
    "prices with gaps": lambda rng, shape: np.where(rng.random(shape) < 0.03, np.nan, rng.gamma(2, 9, shape).round(2)),
    "large and narrow": lambda rng, shape: rng.normal(1e9, 0.01, shape),
}


@pytest.mark.slow
@pytest.mark.parametrize("rows", [(20, 40), (20, 2000), (500, 1000)], ids=str)
@pytest.mark.parametrize("draw", DRAWS)
def test_unchanged_traffic_is_unusual_in_at_most_1_percent_of_its_steps(rng, draw, rows):
    replay = Replay(tuple("abcdefgh"))
    replay.repeat(31, lambda: DRAWS[draw](rng, (rng.integers(*rows), 8)))
    verdicts = [replay.send(DRAWS[draw](rng, (rng.integers(*rows), 8)))[WHOLE] for _ in range(400)]
    assert sum(verdict.get(Values).unusual.any() for verdict in verdicts) <= 4


def daily(replay, rng, change=lambda x: x):
    return lambda: change(rng.normal(100 + 20 * np.sin(2 * np.pi * replay.now / DAY), 10, (300, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("change", [lambda x: x * 1.6, lambda x: x + 60, lambda x: x * np.nan])
def test_a_daily_rhythm_is_quiet_and_no_fault_becomes_usual_by_lasting(rng, change):
    replay = Replay(learning_steps=7 * 24)
    replay.repeat(14 * 24 + 18, daily(replay, rng))  # to the bottom of the cycle, where a fault is nearest the range
    assert replay.incidents == []
    start = replay.repeat(20 * 24, daily(replay, rng, change))
    end = replay.repeat(3 * 24, daily(replay, rng))
    assert [(each.starts_at, each.ends_at) for each in replay.incidents] == [(start, end)]


def test_a_leap_is_unusual_even_within_the_days_range(rng):
    replay = Replay(step=300, learning_steps=2 * 288)
    replay.repeat(2 * 288 + 216, daily(replay, rng))
    replay.repeat(1, daily(replay, rng, lambda x: x + 38))
    assert [each.details["reasons"] for each in replay.incidents] == [["mean"]]


def test_a_season_that_was_never_seen_opens_nothing(rng):
    replay, weather = Replay(step=DAY, learning_steps=60), [0]

    def day():
        weather[0] = 0.7 * weather[0] + rng.normal(0, 2)
        return rng.normal(10 + weather[0] - 12 * np.cos(2 * np.pi * (replay.now - start) / (365 * DAY)), 3, (48, 2))

    start = replay.now
    replay.repeat(500, day)
    assert sum((each.ends_at or replay.now) - each.starts_at for each in replay.incidents) <= 5 * DAY


def test_two_faults_are_two_incidents(learnt, rng):
    learnt.repeat(20, spoiling(rng, 1000, lambda x: x + 40))
    learnt.repeat(30, learnt.healthy)
    learnt.send(spoiling(rng, 1000, lambda x: x - first(0.5, 15)(0 * x))())  # it begins within a step
    learnt.repeat(4, spoiling(rng, 1000, lambda x: x - 15))
    earlier, later = learnt.incidents
    assert (earlier.state, later.state, earlier.id == later.id) == ("ended", "open", False)
    assert "x has risen by" in earlier.details["summary"]
    assert "x has fallen by" in later.details["summary"]
    assert "(1.5 σ)" in later.details["summary"]
    assert later.details["channels"][0]["seen"] == approx(85, abs=0.5)


@pytest.mark.parametrize("shares", [(1, 0.15), (0.15, 1)], ids=["half mended", "half broken"])
def test_a_short_fault_is_described_by_its_worse_step(learnt, rng, shares):
    for share in shares:
        learnt.send(spoiling(rng, 1000, lambda x, share=share: x + first(share, 40)(0 * x))())
    learnt.repeat(4, learnt.healthy)
    [incident] = learnt.incidents
    assert incident.details["channels"][0]["seen"] == approx(140, abs=2)


def test_silence_does_not_end_an_incident(learnt, rng):
    learnt.repeat(3, spoiling(rng, 1000, lambda x: x * np.nan))
    learnt.repeat(500, lambda: None)
    assert [(x.state, x.details["reasons"]) for x in learnt.incidents] == [("open", ["missing"]), ("open", ["silent"])]


def test_small_steps_are_joined_and_dated_from_the_first(rng):
    replay = Replay()
    replay.repeat(200, spoiling(rng, 5, lambda x: x))
    start = replay.repeat(3, spoiling(rng, 5, lambda x: x + 30))
    assert replay.incidents == []
    replay.repeat(1, spoiling(rng, 5, lambda x: x + 30))
    assert [each.starts_at for each in replay.incidents] == [start]


@pytest.mark.parametrize(
    "spoil", [first(1, 42), first(1, np.nan), first(0.2, -999), lambda x: x * 100, lambda x: x / 60]
)
def test_a_fault_while_learning_is_set_aside_and_caught_later(rng, spoil):
    replay = Replay()
    for steps, change in ((5, lambda x: x), (2, spoil), (15, lambda x: x), (1, spoil), (12, lambda x: x)):
        replay.repeat(steps, spoiling(rng, 200, change))
    assert replay.incidents == []
    replay.repeat(1, spoiling(rng, 200, spoil))
    assert replay.brief == [("whole", "open", ["x"])]


def test_what_comes_every_night_is_no_fault_of_the_history(rng):
    replay = Replay(learning_steps=7 * 24)
    at_three = lambda x: x * (replay.now % DAY != 3 * HOUR)  # noqa: E731
    replay.repeat(21 * 24, spoiling(rng, 100, at_three))
    assert replay.incidents == []


@pytest.mark.parametrize(
    ("spoil", "reasons"),
    [
        (first(0.5, np.nan), ["missing"]),
        (first(1, 100), ["stuck"]),
        (first(0.05, -999), ["outside"]),
        (lambda x: x + 25, None),
        (lambda x: (x - 100) / 3 + 100, None),
    ],
)
def test_while_learning_only_what_is_wrong_at_any_hour_counts(rng, spoil, reasons):
    with_baseline, without = Replay(baseline=rng.normal(100, 10, (5000, 2))), Replay()
    for replay in (with_baseline, without):
        replay.repeat(2, spoiling(rng, 200, spoil))
    assert [each.details["reasons"] for each in with_baseline.incidents] == ([reasons] if reasons else [])
    assert without.incidents == []


@pytest.mark.parametrize(
    ("then", "opened"), [(40, []), (0, [("whole", "open", ["x"])]), (80, [("whole", "open", ["x"])])]
)
def test_an_accepted_level_is_usual_and_any_other_is_not(learnt, rng, then, opened):
    learnt.repeat(3, spoiling(rng, 1000, lambda x: x + 40))
    learnt.accept()
    learnt.timeline.incidents.clear()
    learnt.repeat(20, spoiling(rng, 1000, lambda x: x + 40))
    assert learnt.incidents == []
    learnt.repeat(2, spoiling(rng, 1000, lambda x: x + then))
    assert learnt.brief == opened


def test_a_week_after_a_new_unit_was_accepted_the_old_one_is_a_fault(learnt, rng):
    learnt.repeat(3, spoiling(rng, 1000, lambda x: x * 100))
    learnt.accept()
    learnt.repeat(7 * 24 + 1, spoiling(rng, 1000, lambda x: x * 100))
    assert len(learnt.incidents) == 1
    for factor in (1, 50, 120):
        learnt.repeat(1, spoiling(rng, 1000, lambda x, factor=factor: x * factor))
        assert learnt.brief[-1] == ("whole", "open", ["x"])
        learnt.repeat(3, spoiling(rng, 1000, lambda x: x * 100))


def test_accepting_after_the_first_half_broken_step_is_enough(learnt, rng):
    learnt.repeat(1, spoiling(rng, 1000, lambda x: x + first(0.3, 40)(0 * x)))
    learnt.accept()
    learnt.repeat(10, spoiling(rng, 1000, lambda x: x + 40))
    assert len(learnt.incidents) == 1


@pytest.mark.parametrize("column", [0, 1])
def test_a_fault_that_was_mended_meanwhile_is_not_accepted_with_the_rest(learnt, rng, column):
    def rows(nulls):
        values = spoiling(rng, 1000, lambda x: x * 100)()
        values[:nulls, column] = np.nan
        return values

    learnt.repeat(2, lambda: rows(500))
    learnt.repeat(3, lambda: rows(0))
    assert "unusual too" not in learnt.incidents[0].details["summary"]
    learnt.accept()
    learnt.repeat(5, lambda: rows(0))
    learnt.repeat(1, lambda: rows(500))
    assert [each.details["reasons"] for each in learnt.incidents[1:]] == [["missing"]]


def test_a_holiday_flag_and_a_quiet_night_of_small_counts_are_usual(rng):
    replay = Replay(step=DAY, learning_steps=200)
    for day in range(600):
        replay.send(np.column_stack([np.full(24, day % 37 == 5), rng.poisson(0.7, 24)]).astype(float))
    assert replay.incidents == []


def test_a_fault_that_is_accepted_while_learning_stays_accepted(rng):
    replay = Replay(baseline=rng.normal(100, 10, (5000, 2)))
    replay.repeat(2, spoiling(rng, 200, first(0.5, np.nan)))
    replay.accept()
    replay.timeline.incidents.clear()
    replay.repeat(50, spoiling(rng, 200, first(0.5, np.nan)))
    assert (replay.incidents, replay.timeline.feeds[WHOLE].status == "learning") == ([], False)


def test_new_decimals_count_only_where_the_values_were_coarse(rng):
    replay = Replay(("count", "amount"))
    make = lambda: np.column_stack([rng.poisson(rng.uniform(20, 60), 200), rng.normal(100, 10, 200)])  # noqa: E731
    replay.repeat(40, lambda: make().round(2))
    replay.repeat(5, make)
    assert replay.incidents == []
    replay.send(make() * [1.1, 1])
    assert replay.brief == [("whole", "open", ["count"])]


def test_a_muted_channel_opens_nothing_and_its_fault_is_not_learnt(rng):
    replay = Replay(muted=("x",))
    replay.repeat(31, spoiling(rng, 200, lambda x: x))
    replay.repeat(60, spoiling(rng, 200, lambda x: x * 100))
    assert replay.incidents == []
    assert replay.timeline.feeds[WHOLE].lineages.latest.usual.high[4, 0] < 110
