"""One fault, one incident: which troubles belong together, what an incident says, and what accepting it covers."""

import numpy as np
import pytest

from bn_core.steps import DAY, HOUR, WEEK
from bn_engine.monitor.alarm import documents, replay
from bn_engine.monitor.alarm.timeline import Step
from tests.alarm.feeds import Replay, by_key, by_source, part

CHANGES = {
    "×100": lambda x: x * 100,
    "×3": lambda x: x * 3,
    "÷3": lambda x: x / 3,
    "null": lambda x: x * np.nan,
    "stuck": lambda x: x * 0 + np.median(x),
    "leaked code": lambda x: np.where(np.arange(len(x)) % 5, x, -999),
}


class Shop(Replay):
    """Its prices are a fifth higher at noon than on average, and a fifth lower at midnight."""

    def __init__(self, rng, names=("price", "rating", "weight"), step=HOUR, days=8):
        super().__init__(names, step, WEEK // step)
        self.rng, self.names = rng, list(names)
        self.run(days * DAY // step)

    def rows(self, count=200, **changes):
        rows = self.rng.normal(100, 5, (self.rng.poisson(count), len(self.names)))
        rows[:, 0] *= 1 - 0.2 * np.cos(2 * np.pi * self.now / DAY)
        for name, change in changes.items():
            rows[:, self.names.index(name)] = CHANGES.get(change, change)(rows[:, self.names.index(name)])
        return rows

    def run(self, steps, count=200, **changes):
        return self.repeat(steps, lambda: self.rows(count, **changes))

    @property
    def told(self):
        return [(each.what, each.ended_by) for each in self.incidents]


@pytest.fixture
def shop(rng):
    return Shop(rng)


def test_a_later_fault_has_its_own_incident_times_and_end(shop):
    first = shop.run(4, price="×100")
    second = shop.run(2, price="×100", rating="null")
    mended = shop.run(3, price="×100")
    assert [(x.what, x.starts_at, x.opened_at, x.ends_at, x.ended_by) for x in shop.incidents] == [
        ("price moved", first, first + HOUR, None, None),
        ("rating missing", second, second + HOUR, mended, "mended"),
    ]


def test_troubles_of_neighbouring_steps_are_one_incident_which_ends_with_the_last(shop):
    start = shop.run(1, price="×100")
    second = shop.run(2, price="×100", rating="null")
    end_of_price = shop.run(4, rating="null")
    [incident] = shop.incidents
    stretches = {x["name"]: (x["since"], x["until"]) for x in incident.details["channels"]}
    time = documents._time
    assert stretches == {"price": (time(start), time(end_of_price)), "rating": (time(second), None)}
    assert "price" not in incident.details["summary"]
    shop.run(1, price="×100", rating="null")
    assert [x.ended_by for x in shop.incidents] == [None, None]


def test_past_ten_open_incidents_further_troubles_join_the_newest(rng):
    shop = Shop(rng, [f"c{number}" for number in range(13)], 6 * HOUR)
    for broken in range(1, 14):
        shop.run(2, **dict.fromkeys(shop.names[:broken], "null"))
    assert [len(each.details["channels"]) for each in shop.incidents] == [1] * 9 + [4]


def test_a_slight_change_hides_no_gross_fault_of_its_channel(shop):
    shop.run(5, rating=lambda x: x + 8)
    shop.run(5, rating="×100")
    slight, gross = shop.incidents
    assert (slight.ended_by, gross.ended_by) == ("worsened", None)
    assert gross.details["size"] > 10 * slight.details["size"] > 10


def test_the_other_channels_go_on_learning_during_an_incident(shop):
    shop.run(240, price="null")
    assert shop.told == [("price missing", None)]
    usual = next(iter(shop.timeline.feeds.values())).lineages.latest.usual
    assert usual.seen[2] > usual.seen[0] + 200


def test_the_sentence_tells_of_the_worst_step_against_the_steps_before_it(shop):
    shop.run(1, rating=lambda x: np.where(np.arange(len(x)) < 30, x * 100, x))
    shop.run(9, rating="×100")
    shop.run(4, rating=lambda x: x * 0.8)
    assert "rating has risen by 9,9" in shop.incidents[-1].details["summary"]
    assert "from about 100 to 10,0" in shop.incidents[-1].details["summary"]


def test_a_silence_tells_when_the_last_rows_came(shop):
    shop.run(6, count=60)
    stopped = shop.repeat(3, lambda: None)
    assert shop.incidents[-1].details["last_rows_at"] == documents._time(stopped)
    assert [each.details["reasons"] for each in shop.incidents] == [["volume"], ["silent"]]


def test_a_silent_source_hides_no_broken_column(rng):
    shop = Replay(("price", "rating"))

    def send(steps, sources, factor=1):
        shop.repeat(steps, lambda: by_source({x: rng.normal(100, 5, (200, 2)) * [1, factor] for x in sources}))

    send(40, "abcd")
    send(5, "abc")
    send(2, "abc", np.nan)
    assert [each.what for each in shop.incidents] == ["d: silent", "rating missing"]


@pytest.mark.parametrize("hour", [0, 6, 12, 19])
@pytest.mark.parametrize("steps", [1, 3])
def test_an_accept_at_any_hour_holds_through_the_later_ones(shop, hour, steps):
    shop.run(hour)
    shop.run(steps, price="×100")
    shop.accept()
    shop.run(10 * 24, price="×100")
    assert shop.told == [("price moved", "accepted")]


@pytest.mark.parametrize("fault", ["×3", "÷3", "null", "stuck", "leaked code"])
@pytest.mark.parametrize("steps_later", [1, 30])
def test_an_accepted_channel_stays_watched(shop, fault, steps_later):
    shop.run(2, price="×100")
    shop.accept()
    shop.run(steps_later, price="×100")
    shop.run(2, price=lambda x: CHANGES[fault](x * 100))
    assert [each.state for each in shop.incidents] == ["accepted", "open"]


def test_accepting_covers_no_other_incident(shop):
    shop.run(3, rating="null")
    shop.run(3, rating="null", price="×100")
    shop.accept()
    shop.run(5, rating="null", price="×100")
    assert shop.told == [("rating missing", None), ("price moved", "accepted")]


def test_an_accepted_silence_accepts_no_fault_that_the_feed_returns_with(shop):
    shop.run(1, weight=lambda x: x / 2)
    shop.repeat(4, lambda: None)
    shop.accept()
    shop.repeat(30, lambda: None)
    shop.run(2, weight=lambda x: x / 2)
    assert [each.state for each in shop.incidents] == ["accepted", "open"]


def test_a_backfill_opens_nothing_and_blunts_nothing(rng):
    shop = Shop(rng, days=0)
    for steps, count in ((50, 200), (3, 4000), (160, 200), (3, 4000), (3 * 168, 200)):
        shop.run(steps, count)
    assert shop.incidents == []
    for steps, count in ((24, 20), (24, 200), (6, 0)):
        shop.run(steps, count)
    assert [each.details["reasons"][-1] for each in shop.incidents] == ["volume", "silent"]


@pytest.mark.parametrize(("change", "ended_by"), [("×100", "lasting"), ("null", None), ("stuck", None)])
def test_a_backtest_accepts_a_lasting_change_of_level_and_nothing_else(shop, change, ended_by):
    for _ in range(120):
        replay.judge(shop.timeline, Step(shop.now, [part(shop.rows(price=change))]))
        shop.now += HOUR
    assert [each.ended_by for each in shop.incidents] == [ended_by]


@pytest.mark.parametrize("fault", ["×100", "null"])
@pytest.mark.slow
def test_one_row_a_day_is_judged_on_the_third_and_dated_from_the_first(rng, fault):
    stores = Replay(("sales",), DAY, learning_steps=200)

    def day(change=lambda x: x):
        rows = {f"store{number}": rng.normal(100 + number, 10, (1, 1)) for number in range(50)}
        return by_key(rows | {"store7": change(rows["store7"])})

    stores.repeat(211, day)
    start = stores.repeat(9, lambda: day(CHANGES[fault]))
    assert [(x.label, x.starts_at, x.opened_at) for x in stores.incidents] == [("store7", start, start + 3 * DAY)]


def test_two_values_of_a_column_that_is_mostly_null_are_not_stuck(rng):
    weather = Replay(("gust", "heat"), DAY, learning_steps=60)

    def day():
        gusts = np.where(rng.random(24) < rng.beta(0.6, 2), rng.integers(16, 24, 24) * 1.15, np.nan)
        return np.column_stack([gusts, rng.normal(size=24)])

    weather.repeat(400, day)
    assert not any("stuck" in each.details["reasons"] for each in weather.incidents)


@pytest.mark.parametrize(("rows", "learning_steps"), [(24, 30), (1, 150)])
@pytest.mark.slow
def test_counts_that_only_grow_open_one_incident_at_most(rng, rows, learning_steps):
    regions = Replay(("cases",), DAY, learning_steps)
    totals = {f"r{number}": rng.uniform(0, 100, (rows, 1)) * (number + 1) for number in range(6)}
    for day in range(400):
        for number, own in enumerate(totals.values()):
            own += rng.poisson(
                (number + 1) * (1 + 30 * np.exp(-(((day - learning_steps - 50 - 5 * number) / 40) ** 2))), own.shape
            )
        regions.send(by_key({key: own.copy() for key, own in totals.items()}))
    assert sum(each.kind == "whole" for each in regions.incidents) <= 1


def test_a_wide_layer_is_judged_as_a_whole(rng):
    names, mixing = [f"e{number}" for number in range(384)], rng.normal(size=(24, 384)) / 5
    camera = Replay(names, learning_steps=12)

    def frames(shift=0):
        wander = rng.standard_t(3, 384) * 0.05
        return (rng.normal(size=(100, 24)) + shift) @ mixing + wander + rng.normal(size=(100, 384)) / 3

    camera.repeat(60, frames)
    assert camera.incidents == []
    camera.repeat(3, lambda: frames(2))
    assert [each.what for each in camera.incidents] == ["many channels moved"]


@pytest.mark.parametrize(("first", "second"), [(lambda x: x + 25, "×100"), ("null", "null")])
def test_a_trouble_of_many_channels_hides_no_gross_fault_of_another(rng, first, second):
    shop = Shop(rng, [f"c{number}" for number in range(120)], 6 * HOUR)
    shop.run(4, **dict.fromkeys(shop.names[1:21], first))
    shop.run(4, **dict.fromkeys(shop.names[1:21], first), c100=second)
    assert [each.ended_by for each in shop.incidents] == ["worsened", None]
    assert shop.incidents[1].details["summary"].startswith("In t, c100 ")


@pytest.mark.parametrize("fault", ["stuck", "leaked code", "×100"])
def test_accepting_half_a_step_accepts_no_other_fault_in_the_next(shop, fault):
    shop.run(1, rating=lambda x: np.where(np.arange(len(x)) % 2, x, x * 100))
    shop.accept()
    shop.run(2, rating=lambda x: CHANGES[fault](x * 100))
    assert [each.state for each in shop.incidents] == ["accepted", "open"]
