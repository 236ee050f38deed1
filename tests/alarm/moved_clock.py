"""Engines whose clock a test moves, so that hours of steps are judged in moments. Everything else is real."""

import time
from types import SimpleNamespace

from bn_core.steps import DAY
from bn_engine import Engine, clock
from bn_engine.operations import alarms, incidents
from bn_engine.store.incidents import Filter


class World:
    def __init__(self, store, monkeypatch, step=60):
        self.store, self.step = store, step
        self.now = (time.time() // DAY + 1) * DAY + 1
        self.error = 0  # of the system's clock
        self.engines = []
        moved = SimpleNamespace(time=lambda: self.now + self.error, monotonic=lambda: self.now)
        monkeypatch.setattr(clock, "time", moved)

    def __enter__(self):
        self.engine = self.start()
        return self

    def __exit__(self, *_):
        for engine in self.engines:
            engine.close()

    def start(self):
        self.engines.append(Engine(self.store, device="cpu"))
        return self.engines[-1]

    def stop(self, engine):
        self.engines.remove(engine)
        engine.close()

    def create(self, name="a", learning_steps=10, **config):
        layer = self.engine.create(name, **{"feature_names": ["x", "y"], "missing": "skip"} | config)
        self.patch(name, step=self.step, learning=learning_steps * self.step)
        return layer

    def patch(self, name="a", model=False, **changes):
        self.engine.commit(alarms.patch(self.engine, name, changes, model))
        for engine in self.engines:
            engine.cache.catch_up()

    def run(self, steps, send):
        """Send traffic in each of so many steps, and have them judged. Returns when the first began."""
        start = int(self.now // self.step * self.step)
        for _ in range(steps):
            send()
            self.skip(self.step)
        return start

    def skip(self, seconds):
        self.now += seconds
        for engine in self.engines:
            engine.recorder.flush_ended_steps()
        for engine in self.engines * 2:
            engine.evaluator.catch_up()

    def incidents(self, **wanted):
        """The oldest first."""
        return incidents.search(self.engines[0], Filter(**wanted), 1000)[::-1]

    def feeds(self, name="a", model=False):
        page = alarms.feeds(self.engine, alarms.heads(self.engine, name, model), 20_000)
        return {feed.label or feed.kind: state for feed, state in page.feeds}

    def accept(self, incident, note=None):
        return self.engine.commit(incidents.accept(self.engine, incident, note))

    def count(self, table, what="*"):
        with self.engine.database.reading() as session:
            return session.run(f"SELECT COUNT({what}) FROM {table}")[0][0]
