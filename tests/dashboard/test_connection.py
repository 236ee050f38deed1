"""The states around the pages: locked, empty, disconnected and unavailable."""

from playwright.sync_api import expect

from tests.support.api import HttpLayer
from tests.support.server import Server


def test_from_a_locked_empty_server_through_an_outage(page, tmp_path):
    with Server(tmp_path, api_keys="viewer:read,owner:admin") as server:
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
        key.press("Enter")
        expect(heading).to_have_text("No layers yet")
        expect(page.get_by_text(f"bnserve demo --url {server.url}")).to_be_visible()

        page.reload()
        for index in range(60):
            HttpLayer.create(server.http, name=f"layer{index:02}")
        expect(page.get_by_text("50 of 60 layers")).to_be_visible()

        server.kill()
        expect(page.get_by_role("status")).to_have_text("Disconnected")
        expect(page.get_by_role("alert")).to_contain_text("the server does not answer. This is how things stood at")
        expect(page.locator("tbody tr")).to_have_count(50)
        server.start()
        expect(page.get_by_role("status")).to_have_text("Live")
        expect(page.get_by_role("alert")).to_have_count(0)

        page.get_by_role("button", name="Forget key").click()
        expect(heading).to_have_text("This server needs a key")
        assert not any("viewer" in url for url in urls)


def test_the_servers_own_explanation_is_shown(page, server):
    problem = {"code": "store_unavailable", "detail": "the store does not answer"}
    page.route("**/v1/drift?*", lambda route: route.fulfill(status=503, json=problem))
    page.goto(server.url)
    expect(page.get_by_role("status")).to_have_text("Unavailable")
    expect(page.get_by_role("alert")).to_contain_text("the store does not answer")
