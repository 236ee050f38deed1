import pytest
from playwright.sync_api import expect, sync_playwright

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
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
    yield page
    page.close()
    assert faults == []
