"""A write to hundreds of layers is rehearsed off the writer's thread, and comes to the same as any other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bn_engine import Conflict, Engine, Policy, Unavailable, writes
from tests.support.programs import eventually
from tests.support.stores import count_rows, keyed_write, observe_keys

KEYS = range(300)


def held_while_worked_out(write):
    """Returns an event that says when `write` has been worked out, and one that lets it go on."""
    apply, entered, release = write.apply, threading.Event(), threading.Event()

    def held(drafts):
        outcome = apply(drafts)
        entered.set()
        release.wait(30)
        return outcome

    write.apply = held
    return entered, release


@pytest.fixture
def engine(store):
    with Engine(store, device="cpu", policy=Policy(max_layers=400)) as opened:
        opened.create("t", num_features=1, averaging="exact")
        yield opened


def test_other_layers_writes_pass_it_and_its_own_layers_wait(engine):
    engine.create("other", num_features=1)
    entered, release = held_while_worked_out(write := keyed_write(engine, "t", KEYS))
    large = engine.writer.submit(write)
    assert entered.wait(30)
    later = engine.writer.submit(writes.snapshot("t.5", "after"))
    engine.train("other", [[1.0], [3.0]])
    assert not large.done()
    release.set()
    assert large.result().version == later.result().layer.version == 1


def test_a_change_by_another_process_meanwhile_is_not_lost(engine, store):
    observe_keys(engine, "t", KEYS, 1.0)
    entered, release = held_while_worked_out(write := keyed_write(engine, "t", KEYS, 2.0))
    large = engine.writer.submit(write)
    assert entered.wait(30)
    with Engine(store, device="cpu") as other:
        other.observe("t.5", [[6.0]])
    release.set()
    large.result()
    assert (engine.layer("t.5").version, engine.layer("t.5").state.table[0, 0]) == (3, 3.0)


def test_layers_made_meanwhile_count_against_the_limit(engine):
    entered, release = held_while_worked_out(write := keyed_write(engine, "t", KEYS))
    large = engine.writer.submit(write)
    assert entered.wait(30)
    engine.create("u", num_features=1, averaging="exact")
    observe_keys(engine, "u", range(150))
    release.set()
    with pytest.raises(Conflict, match="limit of 400 layers"):
        large.result()
    assert count_rows(engine, "bn_layers") == 152


def test_racing_and_repeated_writes_each_count_once(engine, store):
    with Engine(store, device="cpu") as other, ThreadPoolExecutor(4) as pool:
        calls = [
            pool.submit(observe_keys, each, "t", KEYS, idempotency_key=f"batch-{number}")
            for number in range(4)
            for each in (engine, other)
        ]
        assert sorted(call.result().version for call in calls) == [1, 1, 2, 2, 3, 3, 4, 4]
    engine.cache.catch_up()
    assert {engine.layer(f"t.{key}").state.count[0] for key in KEYS} == {4}


def test_past_a_few_waiting_ones_the_next_is_refused_at_once(engine):
    entered, release = held_while_worked_out(write := keyed_write(engine, "t", KEYS))
    first = engine.writer.submit(write)
    assert entered.wait(30)
    others = [engine.writer.submit(keyed_write(engine, "t", KEYS)) for _ in range(9)]
    eventually(others[-1].done)
    assert isinstance(others[-1].exception(), Unavailable)
    release.set()
    assert [each.result().version for each in (first, *others[:-1])] == [*range(1, 10)]
