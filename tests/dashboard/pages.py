"""Finding things on the pages, and sending traffic whose figures are known exactly."""

import shlex
import time
from datetime import UTC, datetime
from statistics import NormalDist

import numpy as np

from bn_cli import main
from tests.support.api import ok

FEATURES = ["age", "income", "tenure"]


def card(page, title):
    return page.locator(".card").filter(has=page.get_by_role("heading", name=title))


def tile(page, label):
    return page.locator(".tile").filter(has=page.locator("dt").get_by_text(label, exact=True)).locator("dd")


def finding(page):
    return page.get_by_role("region", name="Finding")


def headline(page):
    return finding(page).get_by_role("heading", level=2)


def run_shown_command(page):
    program, *arguments = shlex.split(finding(page).locator("pre").inner_text())
    assert (program, main(arguments)) == ("bnserve", 0)


def bell(means, rows=400):
    """Bell-shaped columns with exactly these means, and a variance of exactly 1."""
    values = np.array([NormalDist().inv_cdf((rank + 0.5) / rows) for rank in range(rows)])
    return (values / values.std())[:, None] + np.array(means, float)


def serve(layer, means, rows=400, **query):
    ok(layer.post("infer", bell(means, rows), **query))


def clock(moment):
    return datetime.fromtimestamp(moment, UTC).strftime("%H:%M:%S")


class Past:
    """A second process on the server's store, with a clock that can be set."""

    def __init__(self, engine):
        self.engine = engine
        self.now = int(time.time()) // 60 * 60  # so that whole minutes before it start a bucket

    def at(self, seconds_ago):
        self.engine.recorder.flush()
        self.engine.clock.now = lambda: self.now - seconds_ago
        return self.engine

    def serve(self, layer, seconds_ago, rows):
        self.at(seconds_ago).infer(layer.name, rows)
        self.engine.recorder.flush()
