import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from bn_engine import Engine
from tests.dashboard.pages import Past
from tests.support.api import ok
from tests.support.programs import require_program

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=30_000)  # it only ends a test that has failed


@pytest.fixture(scope="module")  # no longer, because Playwright keeps an event loop running in this thread
def browser():
    chromium = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    """A page that must end without a script error or a breach of its Content-Security-Policy."""
    page, faults = browser.new_page(timezone_id="UTC"), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def visit(page, server):
    return lambda layer, rest="": page.goto(f"{server.url}/#/layers/{layer.name}{rest}")


@pytest.fixture
def past(server):
    with Engine(server.settings["store"], device="cpu") as engine:
        yield Past(engine)


@pytest.fixture
def with_baseline(new_layer, rng):
    """Makes a layer whose baseline, like its statistics, has a mean of exactly 0 and a variance of exactly 1."""

    def make(**config):
        layer, rows = new_layer(**config), rng.normal(size=(4000, len(config["feature_names"])))
        ok(layer.put_baseline(np.array((rows - rows.mean(axis=0)) / rows.std(axis=0))))
        return layer

    return make
