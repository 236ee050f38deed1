"""Time the pages with 10,000 layers that each have traffic and an open incident."""

import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.dashboard.stage import Stage
from tests.dashboard.test_surroundings import multiply, troubled
from tests.support.api import ok
from tests.support.server import Server

LAYERS = 10_000
STREAMING_SECONDS = 10
LONGEST_TASK = "window.longest = 0; new PerformanceObserver((tasks) => tasks.getEntries().forEach((task) => "
LONGEST_TASK += "window.longest = Math.max(window.longest, task.duration))).observe({type: 'longtask'})"


def main():
    with tempfile.TemporaryDirectory() as home, Server(Path(home), max_layers=2 * LAYERS) as server:
        with Stage(server) as stage:
            table = troubled(stage)
            [real] = stage.incidents()
        multiply(server, real, LAYERS - 1)
        for number in range(LAYERS - 1):
            ok(server.http.post(f"/v1/layers/n{number}/infer", json={"data": [[-1, -1], [1, 1]]}))
        print("| page | first visit, s | next visit, s | longest task while it streams, ms |\n|---|--:|--:|--:|")
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            for title, address, content in (
                ("the overview", "", "tbody tr"),
                ("all incidents", "incidents", "tbody tr"),
                ("an incident", f"incidents/{real.id}", "pre"),
                ("a layer", f"layers/{table.name}", "tbody tr"),
            ):
                seconds = []
                for _ in range(2):
                    page.goto("about:blank")
                    start = time.monotonic()
                    page.goto(f"{server.url}/#/{address}")
                    page.wait_for_selector(f"main {content}")
                    seconds.append(time.monotonic() - start)
                page.evaluate(LONGEST_TASK)
                page.wait_for_timeout(1000 * STREAMING_SECONDS)
                longest = page.evaluate("window.longest") or "under 50"
                print(f"| {title} | {seconds[0]:.1f} | {seconds[1]:.1f} | {longest} |", flush=True)


if __name__ == "__main__":
    main()
