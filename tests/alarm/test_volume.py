"""Too few rows, by the hour of the week."""

import numpy as np
import pytest

from bn_core.steps import DAY, HOUR, WEEK
from bn_engine.monitor.judging.subject import WHOLE
from tests.alarm.feeds import MONDAY, Replay


class Office(Replay):
    """Rows come on weekdays from 8 to 18, most of them around noon."""

    def __init__(self, rng, step, rows_an_hour=300):
        super().__init__(("x",), step, WEEK // step)
        self.rng, self.rows_an_hour, self.clock_shift = rng, rows_an_hour, 0

    def due(self):
        hours = (self.now - MONDAY + self.clock_shift + np.arange(0, self.step, 300)) / HOUR
        is_open = (hours // 24 % 7 < 5) & (hours % 24 >= 8) & (hours % 24 < 18)
        return (is_open * (1 - 0.06 * np.abs(hours % 24 - 13))).sum() * self.rows_an_hour / 12

    def run(self, seconds, share=1.0):
        return self.repeat(
            seconds // self.step, lambda: self.rng.normal(size=(self.rng.poisson(self.due() * share), 1))
        )


@pytest.mark.parametrize("step", [900, HOUR, 2 * HOUR, DAY])
def test_nights_weekends_and_a_change_of_the_clocks_open_nothing(rng, step):
    office = Office(rng, step)
    office.run(2 * WEEK)
    for shift in (HOUR, 0):
        office.clock_shift = shift
        office.run(WEEK)
    assert (office.incidents, office.timeline.feeds[WHOLE].volume.is_ready) == ([], True)


@pytest.mark.parametrize(("step", "rows_an_hour"), [(300, 60), (300, 3000), (HOUR, 60), (HOUR, 3000)])
def test_four_silent_hours_of_a_working_day_open_one_incident(rng, step, rows_an_hour):
    office = Office(rng, step, rows_an_hour)
    office.run(WEEK + 2 * DAY + 10 * HOUR)
    start = office.run(4 * HOUR, share=0)
    end = office.run(2 * DAY)
    [incident] = office.incidents
    assert (incident.details["reasons"][-1], incident.state) == ("silent", "ended")
    assert start - 2 * step <= incident.starts_at <= start
    assert end <= incident.ends_at <= end + step


@pytest.mark.parametrize(("step", "rows_an_hour"), [(300, 300), (300, 5000), (HOUR, 300), (DAY, 300)])
def test_a_day_at_half_its_volume_opens_an_incident(rng, step, rows_an_hour):
    office = Office(rng, step, rows_an_hour)
    office.run(2 * WEEK + DAY)
    start = office.run(DAY, share=0.5)
    office.run(WEEK)
    assert office.incidents
    for incident in office.incidents:
        assert (incident.details["reasons"], incident.state) == (["volume"], "ended")
        assert start <= incident.starts_at < start + DAY
        assert "the rows have fallen to" in incident.details["summary"]


@pytest.mark.parametrize(("rows", "reason"), [(0, "silent"), (50, "volume")])
def test_a_time_of_the_week_that_is_new_is_held_to_all_steps(rng, rows, reason):
    replay = Replay(("x",), step=2, learning_steps=10)
    replay.repeat(12, lambda: rng.normal(size=(100, 1)))
    start = replay.repeat(3, lambda: rng.normal(size=(rows, 1)))
    assert [(each.starts_at, each.details["reasons"]) for each in replay.incidents] == [(start, [reason])]


def test_downtime_is_not_judged_for_volume_nor_learnt_from(rng):
    replay = Replay(("x",), step=2, learning_steps=10)
    replay.repeat(12, lambda: rng.normal(size=(100, 1)))
    for rows in (30, 0, 0, 0, 0, 25):
        replay.send(rng.normal(size=(rows, 1)), uptime=0)
    replay.repeat(3, lambda: rng.normal(size=(100, 1)))
    assert replay.incidents == []
    replay.repeat(1, lambda: None)
    assert replay.brief == [("whole", "open", [])]


def test_a_nightly_job_that_stops_is_missed(rng):
    replay = Replay(("x",), learning_steps=14 * 24)
    for _ in range(21):
        replay.repeat(1, lambda: rng.normal(size=(500, 1)))
        replay.repeat(23, lambda: None)
    assert replay.incidents == []
    replay.repeat(2 * 24, lambda: None)
    assert "far longer than any pause before" in replay.incidents[0].details["summary"]


@pytest.mark.parametrize("rows", [0, 40])
def test_accepted_silence_retires_the_feed_and_accepted_volume_becomes_usual(rng, rows):
    replay = Replay(("x",), step=2, learning_steps=10)
    replay.repeat(12, lambda: rng.normal(size=(100, 1)))
    replay.repeat(5, lambda: rng.normal(size=(rows, 1)))
    replay.accept()
    replay.timeline.incidents.clear()
    replay.repeat(50, lambda: rng.normal(size=(rows, 1)))
    assert (replay.incidents, replay.timeline.feeds[WHOLE].volume.is_retired) == ([], rows == 0)
    replay.repeat(5, lambda: rng.normal(size=(100, 1)))
    replay.repeat(1, lambda: None)
    assert [each.details["reasons"] for each in replay.incidents] == [["silent"]]


def test_the_weeks_between_a_trial_and_the_launch_do_not_count_as_learning(rng):
    office = Office(rng, HOUR)
    office.send(rng.normal(size=(30, 1)))
    office.repeat(3 * 7 * 24 - 1, lambda: None)
    office.run(2 * DAY)
    assert office.timeline.feeds[WHOLE].status == "learning"
