"""Rows that move between tags, sources, keys and lineages."""

import numpy as np
import pytest

from bn_core.steps import HOUR
from bn_engine.monitor.judging.lineages import Fit
from bn_engine.monitor.judging.ranges import Lesson
from bn_engine.monitor.judging.subject import WHOLE
from bn_engine.monitor.judging.track import Track
from bn_engine.monitor.judging.values import measured
from tests.alarm.feeds import MONDAY, Replay, by_key, by_source, part, profile


class Table(Replay):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def rows(self, factor=1, count=100):
        return self.rng.normal(10, 1, (count, 2)) * [factor, 1]

    def run(self, steps, split, **factors):
        self.repeat(steps, lambda: split({name: self.rows(factor) for name, factor in factors.items()}))

    def serve(self, steps, lineage, factor=1):
        self.repeat(steps, lambda: [part(self.rows(factor), lineage=lineage)])

    def fit(self, lineage, factor=1):
        subject, track, blocks = self.timeline.subject, Track(), []
        for start in range(MONDAY - 30 * HOUR, MONDAY, HOUR):
            measures = measured(subject, profile(self.rows(factor)))
            blocks.append(track.block_of(measures, start, start, HOUR))
            track.follow(measures, start, np.zeros(2, bool))
        self.timeline.feed(WHOLE).teach(Lesson.of(subject, blocks, track), Fit(lineage, lineage - 1))

    @property
    def told(self):
        return [(each.what, each.ended_by) for each in self.incidents]


def by_tag(rows_by_tag):
    return [part(rows, tag=tag) for tag, rows in rows_by_tag.items()]


@pytest.fixture
def table(rng):
    return Table(rng)


@pytest.mark.parametrize("split", [by_tag, by_source])
def test_the_incident_of_a_feed_that_is_replaced_ends_with_it(table, split):
    table.run(36, split, a=1, b=1, c=1)
    table.run(4, split, a=100, b=1, c=1)
    table.run(6, split, new=1, b=1, c=1)
    assert table.told == [("a: x moved", "deleted")]


@pytest.mark.parametrize(("untagged", "told"), [(2000, [("v1: silent", None)]), (2500, [])])
def test_a_tag_that_stops_is_silent_unless_its_rows_come_without_it(table, untagged, told):
    table.repeat(36, lambda: [part(table.rows(count=500), tag="v1"), part(table.rows(count=2000))])
    table.repeat(20, lambda: table.rows(count=untagged))
    assert table.told == told


def test_one_batch_under_a_new_source_explains_no_outage(table):
    table.run(36, by_source, a=1, b=1, c=1)
    table.run(1, by_source, stray=1, b=1, c=1)
    table.run(3, by_source, b=1, c=1)
    assert table.told == [("a: silent", None)]


def test_a_second_respelling_opens_its_own_incident_and_mending_both_ends_it(table):
    table.run(36, by_key, de=1, fr=1, it=1, es=1)
    table.run(8, by_key, DE=1, fr=1, it=1, es=1)
    table.run(40, by_key, DE=1, FR=1, it=1, es=1)
    table.run(6, by_key, de=1, fr=1, it=1, es=1)
    assert table.told == [("new keys", "worsened"), ("new keys", "mended")]


def test_after_an_accept_and_a_fit_the_old_version_takes_its_old_unit_back(table):
    table.fit(1)
    table.serve(10, 1)
    table.serve(4, 1, 100)
    table.accept()
    table.serve(3, 1, 100)
    table.fit(2, 100)
    table.serve(5, 2, 100)
    table.serve(30, 1)
    assert table.told == [("x moved", "accepted")]


def test_an_accept_leaves_a_candidate_as_it_was_taught(table):
    table.fit(1)
    table.serve(4, 1, 100)
    table.fit(2, 100)
    table.accept()
    table.serve(1, 2, 10_000)
    assert table.told == [("x moved", "accepted"), ("x moved", None)]


def test_a_source_that_misses_a_new_unit_is_named(table):
    def serve(steps, lineage, **factors):
        table.repeat(steps, lambda: [part(table.rows(x), source=name, lineage=lineage) for name, x in factors.items()])

    table.fit(1)
    serve(36, 1, a=1, b=1, c=1, d=1)
    table.fit(2, 100)
    serve(8, 2, a=1, b=100, c=100, d=100)
    serve(8, 2, a=100, b=100, c=100, d=100)
    assert table.told == [("a: x moved", "mended")]


def test_a_candidate_is_remembered_longer_than_the_fits_before_it(table):
    for lineage in range(1, 15):
        table.fit(lineage, lineage)
        table.serve(3, min(lineage, 12), min(lineage, 12))
    table.serve(1, 13, 1)
    assert table.told == [("x moved", None)]
    assert len(table.timeline.feeds[WHOLE].lineages.changed_memory()) <= 10


@pytest.mark.parametrize("steps", [6, 20, 50])
def test_keys_that_were_spelt_wrongly_for_a_while_are_not_missed(table, steps):
    table.run(36, by_key, de=1, fr=1, it=1)
    table.run(steps, by_key, DE=1, FR=1, it=1)
    table.send(by_key({key: table.rows(count=50) for key in ("de", "fr", "DE", "FR")} | {"it": table.rows()}))
    table.run(80, by_key, de=1, fr=1, it=1)
    assert table.told == [("new keys", "mended")]


def test_a_source_that_came_and_went_within_its_learning_is_not_missed(table):
    table.run(36, by_source, a=1, b=1)
    table.run(10, by_source, a=1, b=1, trial=1)
    table.run(80, by_source, a=1, b=1)
    assert table.told == []


@pytest.mark.parametrize("rows", [2, 9, 18, 30])
def test_a_small_canary_in_a_new_unit_opens_nothing(table, rows):
    def step(count):
        old = [part(table.rows(), source=name, tag="v1", lineage=1) for name in "abc"]
        return old + [part(table.rows(100, count), source=name, tag="v2", lineage=2) for name in "abc" if count]

    table.fit(1)
    table.repeat(36, lambda: step(0))
    table.fit(2, 100)
    table.repeat(60, lambda: step(rows))
    assert table.told == []


def test_an_accept_of_three_rows_holds(table):
    table.repeat(400, lambda: table.rows(count=1))
    table.repeat(3, lambda: table.rows(100, 1))
    table.accept()
    table.repeat(300, lambda: table.rows(100, 1))
    assert [each.ended_by for each in table.incidents] == ["accepted"]
