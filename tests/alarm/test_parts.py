"""Sources, tags and keys: one fault opens one incident, for the feed that it belongs to."""

import numpy as np
import pytest

from bn_core.steps import DAY
from bn_engine.monitor.alarm import admission
from bn_engine.monitor.judging.subject import WHOLE, FeedId
from tests.alarm.feeds import Replay, by_key, by_source, part

SPLITS = pytest.mark.parametrize("split", [by_key, by_source])
FAULTS = {
    "÷100": lambda x: x / 100,
    "×100": lambda x: x * 100,
    "all 0": lambda x: x * 0,
    "half null": lambda x: np.where(np.arange(len(x)) % 2, np.nan, x),
}


class Shops(Replay):
    """Each has its own price level. The first has half the others' volume."""

    def __init__(self, rng, split, count, steps=20):
        super().__init__(("price", "items"), step=DAY, learning_steps=steps)
        self.rng, self.split = rng, split
        self.levels = {f"shop{number}": rng.lognormal(3, 1) for number in range(count)}
        self.run(steps + 1)

    def rows(self, changes):
        tables = {}
        for number, (shop, level) in enumerate(self.levels.items()):
            size = self.rng.poisson(60 if number else 30)
            prices = changes.get(shop, lambda x: x)((level * self.rng.lognormal(0, 0.3, size)).round(2))
            if len(prices):
                tables[shop] = np.column_stack([prices, 1 + self.rng.poisson(2, len(prices))])
        return self.split(tables)

    def run(self, steps, **changes):
        return [self.send(self.rows(changes)) for _ in range(steps)]

    def everywhere(self, change):
        return dict.fromkeys(self.levels, change)


@pytest.mark.slow
@SPLITS
def test_of_200_shops_the_broken_one_is_named_and_the_healthy_ones_stay_quiet(rng, split):
    shops = Shops(rng, split, 200, steps=14)
    steps = shops.run(20)
    assert sum(any(x.troubles() for x in step.values()) for step in steps) <= 1
    for fault in FAULTS.values():
        shops.timeline.incidents.clear()
        shops.run(1, shop0=fault)
        shops.run(3)
        assert shops.brief == [("shop0", "ended", ["price"])]


@SPLITS
@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_one_part_is_its_own_although_the_whole_feed_shows_it(rng, split, count, fault):
    shops = Shops(rng, split, count)
    shops.run(5, shop1=FAULTS[fault])
    assert shops.brief == [("shop1", "open", ["price"])]


@pytest.mark.slow
@SPLITS
@pytest.mark.parametrize("change", [*FAULTS.values(), lambda x: (x * 1.8).round(2)], ids=[*FAULTS, "×1.8"])
def test_one_fault_everywhere_is_one_incident_and_a_part_that_stays_broken_opens_its_own(rng, split, change):
    shops = Shops(rng, split, 30)
    shops.run(4, **shops.everywhere(change))
    assert shops.brief == [("whole", "open", ["price"])]
    shops.run(5, shop7=change)
    assert shops.brief == [("whole", "ended", ["price"]), ("shop7", "open", ["price"])]


def test_a_rare_default_everywhere_is_the_whole_feeds_although_few_parts_show_it(rng):
    shops = Shops(rng, by_source, 30)
    shops.run(3, **shops.everywhere(lambda x: np.where(rng.random(len(x)) < 0.015, -99_999, x)))
    assert shops.brief == [("whole", "open", ["price"])]


@pytest.mark.parametrize("count", [2, 30])
def test_a_source_that_dies_is_silent_alone_and_all_that_do_are_one_incident(rng, count):
    shops = Shops(rng, by_source, count)
    shops.run(3, shop1=lambda x: x[:0])
    assert [(each.label, each.details["reasons"]) for each in shops.incidents] == [("shop1", ["silent"])]
    shops.run(4)
    shops.run(3, **shops.everywhere(lambda x: x[:0]))
    assert shops.brief == [("shop1", "ended", []), ("whole", "open", [])]


def test_retiring_one_source_retires_no_other_that_is_silent_too(rng):
    shops = Shops(rng, by_source, 10)
    shops.run(3, shop1=lambda x: x[:0])
    shops.run(3, **shops.everywhere(lambda x: x[:0]))
    shops.accept("shop1")
    shops.run(8, shop1=lambda x: x[:0], shop2=lambda x: x[:0])
    assert shops.brief[1:] == [("whole", "ended", []), ("shop2", "open", [])]


def test_a_source_that_sticks_while_all_have_shifted_has_an_incident_of_its_own(rng):
    shops, shifted = Shops(rng, by_source, 6), lambda x: x * 100
    shops.run(3, **shops.everywhere(shifted))
    shops.run(3, **shops.everywhere(shifted) | {"shop1": lambda x: 0 * x})
    assert [(each.label, each.state) for each in shops.incidents] == [("", "open"), ("shop1", "open")]


@SPLITS
@pytest.mark.parametrize("where", ["one", "all"])
def test_one_acceptance_does_for_every_feed_that_showed_the_fault(rng, split, where):
    shops = Shops(rng, split, 10)
    changes = {"shop1": FAULTS["×100"]} if where == "one" else shops.everywhere(FAULTS["×100"])
    shops.run(4, **changes)
    [incident] = shops.timeline.incidents.values()
    shops.accept(incident.feed.label)
    shops.timeline.incidents.clear()
    shops.run(10, **changes)
    assert shops.incidents == []


@pytest.mark.parametrize("canary_rows", [50, 8])
def test_a_new_canary_is_judged_at_once_and_its_sources_are_not_blamed(rng, canary_rows):
    replay = Replay()

    def step(canary):
        parts = [part(rng.normal(size=(19 * canary_rows, 2)), source=f"s{n}", tag="prod") for n in range(2)]
        return parts + [part(rng.normal(size=(canary_rows, 2)) * canary, source=f"s{n}", tag="canary") for n in (0, 1)]

    replay.repeat(31, lambda: step(1)[:2])
    replay.repeat(3, lambda: step(1))
    replay.repeat(3, lambda: step([1, np.nan]))
    assert [(each.kind, each.label, each.details["reasons"]) for each in replay.incidents] == [
        ("tag", "canary", ["missing"])
    ]


def test_a_fault_in_the_only_source_and_tag_is_the_whole_feeds(rng):
    replay = Replay()
    replay.repeat(31, lambda: [part(rng.normal(size=(200, 2)), source="app", tag="prod")])
    replay.repeat(3, lambda: [part(rng.normal([5, 0], 1, size=(200, 2)), source="app", tag="prod")])
    assert replay.brief == [("whole", "open", ["x"])]


def test_new_sources_displace_none_and_idle_ones_are_forgotten(rng, monkeypatch):
    monkeypatch.setitem(admission.MOST_FEEDS, "source", 3)
    replay = Replay(step=DAY, learning_steps=100)

    def send(*sources):
        replay.send(by_source({source: rng.normal(size=(30, 2)) for source in sources}))
        return {feed.label for feed in replay.timeline.feeds if feed != WHOLE}

    send("x", "y", "z")
    assert send("a", "b", "x") == {"x", "y", "z"}
    for _ in range(28):
        assert send("x") == {"x", "y", "z"}
    assert send("x") == {"x"}
    assert send("a", "x") == {"a", "x"}
    assert replay.timeline.feeds[FeedId("source", "x")].lineages.latest.steps == 32
