"""The pages behind a real proxy, through outages, in Firefox and at scale."""

import json
import re

import pytest
from playwright.sync_api import expect

from bn_cli import main
from bn_engine import Engine, LayerConfig, writes
from bn_engine.store import incidents
from tests.dashboard.firefox import firefox
from tests.dashboard.pages import PHONE, card, expect_incidents, fits_its_width, paste, rows_of, status
from tests.dashboard.stage import Stage, Table
from tests.dashboard.test_reports import sales
from tests.support.nginx import nginx
from tests.support.postgres import Postgres
from tests.support.programs import eventually
from tests.support.server import Server

pytestmark = pytest.mark.slow

PREFIX = "/tools/bn/"


def connection(page):
    return page.locator("#connection")


def troubled(stage):
    """Return a table with an open incident. It is paused, so that it stays as it is when the server takes over."""
    table = Table(stage).learnt()
    table.run(2, (40, 0))
    stage.patch(table.name, paused_until=stage.now + 100 * 86_400)
    return table


def test_behind_a_proxys_prefix_and_through_a_restart(page, tmp_path):
    with Server(tmp_path) as server, Stage(server) as stage, nginx(tmp_path, [server], PREFIX) as port:
        home, urls = f"http://127.0.0.1:{port}{PREFIX}", []
        page.on("request", lambda request: urls.append(request.url))
        table = Table(stage).learnt()
        table.run(2, (40, 0))
        page.goto(home)
        rows_of(page, "Open incidents").hover()
        server.kill()
        expect(connection(page)).to_have_text("Disconnected")
        table.run(4)
        table.run(2, (-40, 0))
        server.start()
        later, earlier = table.incidents
        expect_incidents(rows_of(page, "Open incidents"), [later])
        expect_incidents(rows_of(page, "Recently ended"), [earlier])
        expect(connection(page)).to_have_text("Live")

        page.get_by_role("link", name=later["summary"]).click()
        expect(page.locator("pre").first).to_contain_text(f"--url {home[:-1]}")
        paste(page, "accept", in_a_shell=True)
        expect(status(page)).to_have_text("Accepted")

        page.goto(f"{home}docs/")
        for control in ('[data-path="/healthz"]', ".try-out__btn", ".execute"):
            page.locator(control).dispatch_event("click")  # a search by role is slow in so large a page
        expect(page.locator(".live-responses-table")).to_contain_text('"status": "ok"')
        assert [url for url in urls if not url.startswith((home, "data:"))] == []


def test_a_postgres_outage_is_not_shown_as_live(page, tmp_path):
    with Postgres() as postgres, Server(tmp_path, store=postgres.new_database()) as server:
        with Stage(server) as stage:
            table = troubled(stage)
        page.goto(server.url)
        expect_incidents(rows_of(page, "Open incidents"), table.incidents)
        postgres.kill()
        expect(connection(page)).to_have_text("Unavailable")
        expect(page.get_by_role("alert")).to_contain_text(re.compile("store.*This is how things stood at", re.DOTALL))
        expect(rows_of(page, "Open incidents")).to_have_count(1)
        postgres.start()
        expect(connection(page)).to_have_text("Live")
        expect_incidents(rows_of(page, "Open incidents"), table.incidents)


def test_firefox_shows_the_pages_and_a_report(tmp_path, rng):
    sales(rng, 30).to_parquet(tmp_path / "sales.parquet")
    report = tmp_path / "report.html"
    assert main(["backtest", str(tmp_path / "sales.parquet"), "--time", "day", "--step", "1d", "-o", str(report)]) == 0
    with Server(tmp_path) as server, firefox(tmp_path) as browser:
        with Stage(server) as stage:
            table = troubled(stage)
        [incident] = table.incidents
        for address, text, drawn in (
            ("", incident["summary"], ".badge.bad"),
            (f"incidents/{incident['id']}", incident["advice"][0]["text"], ".dots.unusual"),
            (f"layers/{table.name}?window=2592000", "Drift by channel", ".cells path"),
            (f"layers/{table.name}/versions?from=0", "x differs most", "tr.selected"),
        ):
            browser.open(f"{server.url}/#/{address}")
            eventually(lambda text=text, drawn=drawn: browser.shows(text, drawn))
        browser.open(report.as_uri())
        eventually(lambda: browser.shows("No incidents in sales.parquet", ".usual-range"))
        assert browser.errors == []


def test_ten_thousand_layers_and_incidents_make_small_pages(page, tmp_path):
    with Server(tmp_path, max_layers=20_000) as server:
        with Stage(server) as stage:
            troubled(stage)
            [real] = stage.incidents()
        multiply(server, real, 9_999)
        page.set_viewport_size(PHONE)
        page.goto(server.url)
        expect(page.get_by_role("heading", level=1)).to_have_text("10,000 open incidents")
        expect(page.get_by_text("50 of 10,000")).to_be_visible()
        assert page.locator("main *").count() < 1500 and fits_its_width(page)
        card(page, "Layers and models").get_by_role("button", name="Show more").click()
        link = rows_of(page, "Layers and models").nth(80).get_by_role("link")
        link.click()
        expect(status(page)).to_have_text("Incident")
        page.go_back()
        expect(link).to_be_in_viewport()
        page.get_by_label("Find layers").fill("n9876")
        expect(rows_of(page, "Layers and models")).to_have_count(1)
        page.get_by_role("link", name="All 10,000").click()
        expect(rows_of(page, "The newest first")).to_have_count(50)
        page.get_by_role("link", name="Older").click()
        expect(rows_of(page, "The newest first").first).to_contain_text("In n49,")
        expect(rows_of(page, "The newest first").first).to_be_in_viewport()
        page.get_by_label("Find incidents").fill("N987")
        expect(card(page, "The newest first").locator(".sentence a")).to_have_count(11)


def multiply(server, real, count):
    """Store so many more layers, each with a copy of a real incident."""
    with Engine(str(server.settings["store"]), device="cpu") as engine:
        config = LayerConfig.of(feature_names=["x", "y"])
        for made in [engine.writer.submit(writes.create(f"n{number}", config)) for number in range(count)]:
            made.result()
        copies = [
            real._replace(
                id=f"{number:016x}",
                name=f"n{number}",
                starts_at=real.starts_at - 1 - number,
                details=real.details | {"summary": real.details["summary"].replace(real.name, f"n{number}")},
            )
            for number in range(count)
        ]
        with engine.database.reading() as session:
            evidence = json.loads(incidents.evidence(session, real.id))
        for first in range(0, count, 500):
            with engine.database.writing() as session:
                incidents.write(session, [(copy, evidence) for copy in copies[first : first + 500]])
