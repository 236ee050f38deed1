"""Finding things on the pages, and sending traffic whose figures are known exactly."""

import os
import shlex
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from statistics import NormalDist

import numpy as np
from playwright.sync_api import expect

from bn_cli import main
from tests.support.api import ok
from tests.support.server import environment

PHONE = {"width": 360, "height": 740}
FEATURES = ["age", "income", "tenure"]


def card(page, title):
    return page.locator(".card").filter(has=page.get_by_role("heading", name=title))


def tile(page, label):
    return page.locator(".tile").filter(has=page.locator("dt").get_by_text(label, exact=True)).locator("dd")


def finding(page):
    return page.get_by_role("region", name="Finding")


def headline(page):
    return finding(page).get_by_role("heading", level=2)


def rows_of(page, title):
    return card(page, title).locator("tbody tr")


def status(page):
    return page.locator(".heading .badge")


def read_chart(page, label, *keys):
    chart = page.get_by_role("group", name=label).first
    for key in keys:
        chart.press(key)
    return chart.get_by_role("status")


def hurry(page):
    """Have the page refresh now, as it does when its tab comes to the front."""
    page.evaluate("() => document.dispatchEvent(new Event('visibilitychange'))")


def paste(page, containing, file=None, in_a_shell=False):
    """Run the page's command that has this text, with `file` in the place of FILE. A shell takes a second more."""
    command = page.locator(".command pre", has_text=containing).inner_text().replace(" FILE ", f" {file} ")
    if in_a_shell:
        variables = environment() | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run(command, shell=True, env=variables, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
    else:
        program, *arguments = shlex.split(command)
        assert (program, main(arguments)) == ("bnserve", 0)
    hurry(page)


def expect_incidents(rows, incidents):
    """These rows show these incidents of the API, in this order."""
    expect(rows.locator(".sentence a")).to_have_text([incident["summary"] for incident in incidents])
    expect(rows.locator(".badge")).to_have_text([incident["state"].title() for incident in incidents])
    for place, incident in enumerate(incidents):
        for time_of_day in (incident[field][11:19] for field in ("start", "end") if incident[field]):
            expect(rows.nth(place).locator(".sentence small")).to_contain_text(time_of_day)


def fits_its_width(page):
    return page.evaluate(
        """() => document.documentElement.scrollWidth <= innerWidth &&
        [...document.querySelectorAll(".scrolls, .connection")].every((x) => x.scrollWidth <= x.clientWidth)"""
    )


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
