"""The overview's table and a model's drift, in Chromium."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import FEATURES, PHONE, bell, card, hurry, read_chart, rows_of, serve, status
from tests.support.api import HttpLayer, ok, refused, unique_name

PATHS = ["stem", "block1", "block2", "block3", "head"]  # in forward order, which is not that of the names


@pytest.fixture
def team():
    return unique_name("team")


def publish(http, name):
    baseline = {"shards": [{"count": 4000, "mean": [0, 0], "var": [1, 1], "points": bell([0, 0], 256).T.tolist()}]}
    layers = [{"name": path, "config": {"num_features": 2}, "baseline": baseline} for path in PATHS]
    ok(http.put(f"/v1/models/{name}", json={"layers": layers, "snapshot": "prod"}), 201)


def run(http, model, shifts, rows=400, **query):
    for path, shift in zip(PATHS, shifts, strict=True):
        serve(HttpLayer(http, f"{model}.{path}"), [shift, shift], rows, **query)


def table(page):
    return rows_of(page, "Layers and models")


def names(page):
    return table(page).locator("td:first-child a")


@pytest.mark.slow
def test_what_needs_action_leads_also_on_a_phone_and_each_page_agrees(page, server, http, new_layer, team):
    for name, shifts in (("a-net", [0] * 5), ("b-net", [0, 0, 1, 0, 0])):
        publish(http, f"{team}.{name}")
        run(http, f"{team}.{name}", shifts)
    idle, turned_away, ruined = (new_layer(name=f"{team}.{name}") for name in ("c-idle", "d-refused", "e-ruined"))
    refused(idle.post("train", [[1, 2]]), 422)
    serve(turned_away, [0])
    for _ in range(40):
        refused(turned_away.post("infer", [[1, 2]]), 422)
    ok(ruined.put("snapshots/prod"), 201)
    serve(ruined, [0], snapshot="prod")
    ok(ruined.post("train", np.full((2, 1), 9e9)))
    page.set_viewport_size(PHONE)
    page.goto(f"{server.url}/#/models/{team}")  # it is no whole model, so it has no verdict of its own
    expected = {"d-refused": "Refused", "e-ruined": "Do not promote", "a-net": "Learning"}
    expected |= {"b-net": "Learning", "c-idle": "No traffic"}  # its drift does not move b-net up
    expect(names(page)).to_have_text([f"{team}.{name}" for name in expected])
    expect(table(page).locator("td:nth-child(2) .badge")).to_have_text([*expected.values()])
    expect(table(page)).to_contain_text(["40 batches refused"])
    warnings = {"d-refused": "refused 40 batches for infer with 422", "e-ruined": "Do not promote the latest version"}
    for name, word in expected.items():
        page.get_by_role("link", name=f"{team}.{name}").click()
        expect(status(page)).to_have_text(word)
        expect(page.locator(".callout.warning")).to_contain_text([warnings[name]] if name in warnings else [])
        page.go_back()

    page.get_by_label("State", exact=True).select_option("Refused")
    page.get_by_label("Find layers").fill("idle")
    expect(page.get_by_text("No match has the state Refused.")).to_be_visible()
    page.get_by_role("link", name="Show the 1 with another").click()
    expect(names(page)).to_have_text([idle.name])


def test_only_the_order_is_held_under_the_pointer_and_back_keeps_the_search(page, server, http, new_layer, team):
    first, second, doomed = (new_layer(name=f"{team}-{x}", feature_names=FEATURES) for x in "bcd")
    serve(first, [0, 0, 0])
    page.goto(server.url)
    page.get_by_label("Find layers").fill(team)
    expect(names(page)).to_have_text([first.name, second.name, doomed.name])
    table(page).first.hover()
    serve(second, [5, 0, 0])
    refused(second.post("infer", [[1, 2]]), 422)
    ok(http.delete(doomed.path), 204)
    newcomer = new_layer(name=f"{team}-a")
    refused(newcomer.post("infer", [[1, 2]]), 422)
    expect(names(page)).to_have_text([newcomer.name, first.name, second.name])
    expect(table(page)).to_contain_text(["Refused", "Learning", "5.00 σage (mean)"])
    expect(page.get_by_text("The order is held")).to_be_visible()
    page.get_by_role("heading", level=1).hover()
    hurry(page)
    expect(names(page)).to_have_text([newcomer.name, second.name, first.name])

    page.get_by_label("Find layers").press("Tab")
    page.keyboard.press("Enter")
    expect(status(page)).to_have_text("Refused")
    page.go_back()
    expect(page.get_by_label("Find layers")).to_have_value(team)
    expect(table(page)).to_have_count(3)


@pytest.mark.slow
def test_a_tap_holds_nothing(browser, server, new_layer, team):
    _, second = (new_layer(name=f"{team}.{x}") for x in "ab")
    with browser.new_context(viewport=PHONE, has_touch=True, is_mobile=True) as phone:
        page = phone.new_page()
        page.goto(f"{server.url}/#/?model={team}")
        table(page).first.locator(".badge").tap()
        refused(second.post("infer", [[1, 2]]), 422)
        hurry(page)
        expect(names(page).first).to_have_text(second.name)


@pytest.mark.slow
def test_a_models_drifted_source_leads_to_its_depth_and_its_layer(page, server, http, team):
    publish(http, team)
    run(http, team, np.zeros(5), 8000, source="cam1")
    run(http, team, [2, 1, 0.5, 0, 0], source="cam7")
    page.goto(f"{server.url}/#/?model={team}")
    expect(names(page)).to_have_text([team, *(f"{team}.{path}" for path in PATHS), "cam1", "cam7"])
    table(page).first.get_by_role("link", name="cam7").click()
    expect(page.locator(".section")).to_contain_text("in 400 rows. The early layers have moved.")
    expect(rows_of(page, "Sources")).to_have_text(["cam7Learning0.70 σ400", "cam1Learning0.00 σ8,000"])
    expect(card(page, "Layers").locator(".score")).to_have_text(["2.00 σ", "1.00 σ", "0.50 σ", "0.00 σ", "0.00 σ"])
    reading = read_chart(page, "Drift by layer", *["ArrowLeft"] * len(PATHS))
    expect(reading).to_have_text(f"{team}.stemLayer1Median2.00 σRows400")
    page.keyboard.press("Enter")
    expect(rows_of(page, "Channels").first).to_contain_text("+2.00 σ")
    expect(page.get_by_role("navigation", name="Breadcrumb")).to_have_text(f"Overview / {team} / ")


@pytest.mark.slow
def test_a_models_wrong_statistics_are_no_kind_of_fault_in_its_sources(page, server, http, team):
    publish(http, team)
    ok(HttpLayer(http, f"{team}.stem").put("state", {"running_mean": [5, 5]}))
    run(http, team, [0, 3, 3, 3, 3], source="cam1")
    assert ok(http.get(f"/v1/models/{team}/drift")).json()["kind"] == "statistics"
    page.goto(f"{server.url}/#/models/{team}")
    expect(page.locator(".section")).to_contain_text("statistics are wrong")
    expect(rows_of(page, "Sources")).to_have_text(["cam1Learning2.40 σ400"])
