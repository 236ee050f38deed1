"""A real server, beside a second process on its store whose clock a test moves. So hours of steps take moments.

That process has run for longest, so it is the one that judges. Its time is some days ago, and the server waits for it.
"""

import time

import numpy as np
import pytest

from bn_core.steps import DAY
from bn_engine import Engine
from bn_engine.clock import Clock
from tests.alarm.moved_clock import World
from tests.alarm.test_live import infer_by_key
from tests.support.api import ok, unique_name

CREEP = 0.01  # its clock never quite stands still, or the server would report that it has stopped storing traffic
SHOPS = {"Zürich": 10, "서울": 200, "<b>Oslo</b>": 50, "Rome": 80}


class Stage(World):
    def __init__(self, server, days_ago=20, step=600):
        self.server, self.store, self.step = server, str(server.settings["store"]), step
        self.now = (time.time() // DAY - days_ago) * DAY + 1
        self.engines, self.rng, self._began = [], np.random.default_rng(0), time.monotonic()

    def start(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Clock, "now", lambda _: self.now)
            engine = Engine(self.store, device="cpu")
            engine.clock.now = lambda: self.now + CREEP * (time.monotonic() - self._began)
        self.engines.append(engine)
        return engine

    def run(self, steps, send):
        self.engine.cache.catch_up()  # with what a command has changed through the server
        return super().run(steps, send)

    def read(self, path, **query):
        return ok(self.server.http.get(f"/v1/{path}", params=query)).json()

    def incidents_of(self, name):
        """As the API has them, the newest first."""
        return self.read("incidents", name=name)["incidents"]


class Table:
    """A layer of two columns, x about 100 and y about 5, that has learnt what is usual."""

    def __init__(self, stage, name=None, columns=("x", "y"), **traffic):
        self.stage, self.name, self.traffic = stage, name or unique_name("t"), traffic
        stage.create(self.name, feature_names=list(columns), momentum=1)
        stage.engine.train(self.name, self.rows(count=5000))

    def rows(self, shift=(0, 0), count=200):
        return self.stage.rng.normal(np.add([100, 5], shift), [10, 1], (count, 2))

    def send(self, shift=(0, 0)):
        self.stage.engine.infer(self.name, self.rows(shift), **self.traffic)

    def run(self, steps, shift=(0, 0)):
        return self.stage.run(steps, lambda: self.send(shift))

    def learnt(self):
        self.run(13)
        return self

    @property
    def incidents(self):
        return self.stage.incidents_of(self.name)


class Shops(Table):
    """A keyed table, in which each shop has a level of its own."""

    def __init__(self, stage, tag=None):
        self.stage, self.name, self.tag = stage, unique_name("shops"), tag
        stage.create(self.name, averaging="exact")
        keys, rows = self.table()
        records = [{"shop": key, "x": x, "y": y} for key, (x, y) in zip(keys.tolist(), rows.tolist(), strict=True)]
        ok(stage.server.http.post(f"/v1/models/{self.name}/observe?key=shop", json={"data": records}))

    def table(self, broken=None):
        parts = [self.rows((level + 900 * (shop == broken), 0), 80) for shop, level in SHOPS.items()]
        return np.repeat(list(SHOPS), 80), np.concatenate(parts)

    def run(self, steps, broken=None):
        return self.stage.run(steps, lambda: infer_by_key(self.stage.engine, self.name, *self.table(broken), self.tag))
