"""The states around the pages: locked, empty, hung, disconnected and unavailable."""

import os
import resource
import signal

import psutil
import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import PHONE, finding, fits_its_width, paste
from tests.support.api import HttpLayer, ok
from tests.support.server import Server

pytestmark = pytest.mark.slow


def test_from_a_locked_empty_server_through_an_outage(page, tmp_path, monkeypatch):
    with Server(
        tmp_path, api_keys="viewer:read,owner:admin label=ingest", retain_versions=2, retain_seconds=0
    ) as server:
        server.http.headers["Authorization"] = "Bearer owner"
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        heading, key = page.get_by_role("heading", level=1), page.get_by_label("API key")
        expect(heading).to_have_text("This server needs a key")
        expect(key).to_be_focused()
        expect(page.get_by_role("alert")).to_have_count(0)
        key.fill("guess")
        key.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("The server does not accept that key.")
        key.fill(" viewer ")
        held = []
        page.route("**/v1/dashboard/overview?*", lambda route: held.append(route), times=1)
        with page.expect_request("**/v1/dashboard/overview?*"):
            key.press("Enter")
        expect(page.get_by_role("button", name="Checking…")).to_be_disabled()
        held[0].continue_()
        expect(heading).to_have_text("No layers yet")
        expect(page.get_by_text(f"bnserve demo --url {server.url}")).to_be_visible()
        expect(page.get_by_text("First export BN_API_KEY, with a key that has the scope admin.")).to_be_visible()

        layers = [{"name": f"bn{depth:02}", "config": {"num_features": 1}} for depth in range(60)]
        ok(server.http.put("/v1/models/net", json={"layers": layers}), 201)
        layer = HttpLayer.create(server.http, name="alone")
        ok(layer.put("snapshots/first"), 201)
        for _ in range(3):
            ok(layer.put("state", {"running_mean": [4]}))
        page.goto(f"{server.url}/#/layers/alone/versions?from=0")  # it has expired, and only the tag holds it
        expect(finding(page)).to_contain_text("Snapshot first (version 0): create, by ingest")
        monkeypatch.setenv("BN_API_KEY", "owner")
        paste(page, "rollback")
        assert layer.document()["running_mean"] == [0]
        page.set_viewport_size(PHONE)
        page.goto(f"{server.url}/#/?model=net")
        page.reload()
        expect(page.get_by_text("50 of 61")).to_be_visible()

        # The page's requests wait for a minute, so within this test's patience only the heartbeat can tell.
        os.kill(server.process.pid, signal.SIGSTOP)
        expect(page.get_by_role("status")).to_have_text("Disconnected")
        expect(page.get_by_role("alert")).to_contain_text("the server does not answer. This is how things stood at")
        page.get_by_role("link", name="1h").click()  # the picture stays, and so does its time
        expect(page.get_by_role("alert")).to_contain_text("This is how things stood at")
        expect(page.locator("tbody tr")).to_have_count(50)
        assert fits_its_width(page)
        os.kill(server.process.pid, signal.SIGCONT)
        expect(page.get_by_role("alert")).to_have_count(0)

        page.get_by_role("button", name="Forget key").click()
        expect(heading).to_have_text("This server needs a key")
        assert not any("viewer" in url for url in urls)

        key.fill("viewer")
        server.kill()
        key.press("Enter")
        expect(page.get_by_role("status")).to_have_text("Disconnected")


def test_the_servers_own_explanation_is_shown(page, server):
    problem = {"code": "store_unavailable", "detail": "the store does not answer"}
    page.route("**/v1/dashboard/overview?*", lambda route: route.fulfill(status=503, json=problem))
    page.goto(server.url)
    expect(page.get_by_role("status")).to_have_text("Unavailable")
    expect(page.get_by_role("alert")).to_contain_text("the store does not answer")


def test_a_blind_monitor_does_not_look_healthy(page, tmp_path, rng):
    with Server(tmp_path) as server:
        layer = HttpLayer.create(server.http, 2000)
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_FSIZE, (1 << 16, resource.RLIM_INFINITY))
        ok(layer.post("infer", rng.normal(size=(100, 2000))))
        page.goto(server.url)
        expect(page.get_by_text("The monitor is blind, since storing traffic fails.")).to_be_visible()
        expect(page.get_by_role("heading", level=1)).to_have_text("The monitor is blind")
        page.get_by_role("link", name=layer.name).click()
        expect(page.get_by_role("heading", name="Latest versions")).to_be_visible()
        expect(page.get_by_text("The monitor is blind")).to_be_visible()
