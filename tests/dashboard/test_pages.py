"""What the pages show, in Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.api import ok, unique_name

FEATURES = ["age", "income", "tenure"]


def card(page, title):
    return page.locator(".card").filter(has=page.get_by_role("heading", name=title))


def tile(page, label):
    return page.locator(".tile").filter(has=page.locator("dt").get_by_text(label, exact=True)).locator(".value")


def serve(layer, shifts, **pin):
    """Traffic with a variance of exactly 1, and these means."""
    ok(layer.post("infer", np.tile([[-1.0], [1.0]], (200, 1)) + shifts, **pin))


@pytest.fixture
def visit(page, server):
    return lambda layer, query="": page.goto(f"{server.url}/#/layers/{layer.name}{query}")


def test_the_overview_ranks_by_drift_and_follows_it_live(page, server, new_layer):
    prefix = unique_name()
    idle, steady, shifted = (new_layer(name=f"{prefix}.{x}", feature_names=FEATURES) for x in "abc")
    serve(steady, [0, 0, 0.1])
    serve(shifted, [0, 2, 0])
    page.goto(server.url)
    page.get_by_label("Find layers").fill(prefix)
    rows = page.locator("tbody tr")
    expect(rows).to_contain_text([f"{shifted.name}Drifted2.00 σincome", "Steady0.10 σtenure", "No traffic"])

    page.get_by_role("link", name=shifted.name).focus()
    serve(idle, [5, 0, 0])
    expect(rows).to_contain_text([f"{idle.name}Drifted5.00 σage", shifted.name, steady.name])
    page.keyboard.press("Enter")  # the focus has moved down with its layer
    expect(page.get_by_role("heading", level=1)).to_have_text(shifted.name)


def test_a_layers_page_says_which_channel_by_how_much_and_since_when(page, visit, new_layer):
    layer = new_layer(feature_names=FEATURES)
    ok(layer.put("state", {"running_mean": [0, 1e6, 0], "weight": [1, 1, 2.5], "bias": [0, 0, -0.75]}))
    ok(layer.put("snapshots/prod"), 201)
    serve(layer, [0, 1e6 - 3, 0.5])
    visit(layer)
    expect(tile(page, "Worst channel")).to_have_text("income")
    expect(tile(page, "Drift")).to_have_text("3.00 σ")
    since = page.evaluate("time => new Date(time).toTimeString().slice(0, 8)", layer.get("drift").json()["since"])
    expect(tile(page, "Shifted since")).to_have_text(since)
    expect(card(page, "Worst channels").locator("tbody tr").first.locator("td")).to_have_text(
        ["income", "Drifted", "3.00 σ", "−3.00 σ", "1.00×", "999997.00 ± 1.00", "1000000.00 ± 1.00"]
    )
    expect(card(page, "Latest versions").locator("td:first-child")).to_have_text(["1", "0"])
    expect(card(page, "Snapshots").locator("tbody tr")).to_contain_text(["prod1"])
    running, live = (page.locator(f".chart .{kind} .band").bounding_box() for kind in ("running", "live"))
    assert live["y"] - running["y"] == pytest.approx(1.5 * running["height"], abs=1)  # 3 σ lower; a band is 2 σ high
    for label, reading in (("Running statistics", "Live999997.00"), ("Weight", "tenureValue2.5"), ("Bias", "−0.75")):
        chart = page.get_by_role("group", name=label)
        chart.press("ArrowLeft")
        expect(chart.get_by_role("status")).to_contain_text(reading)


def test_channels_are_chosen_by_link_keyboard_or_pointer(page, visit, new_layer):
    layer = new_layer(feature_names=FEATURES)
    serve(layer, [0, 2, 1])
    visit(layer, "?channel=0")
    title, heat_map = page.locator("h2 bdi"), page.get_by_role("group", name="Drift by channel")
    expect(title).to_have_text("age")
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "Enter"):
        heat_map.press(key)
    expect(title).to_have_text("tenure")
    expect(heat_map.get_by_role("status")).to_contain_text("Drift1.00 σ")
    heat_map.click()
    expect(title).to_have_text("income")
    with page.expect_request(re.compile(r"history\?.*window=3600&channels=1")):
        page.get_by_role("link", name="1h").click()


def test_pinned_traffic_is_drawn_against_the_version_that_serves_it(page, visit, new_layer):
    layer = new_layer(1)
    ok(layer.put("snapshots/prod"), 201)
    ok(layer.put("state", {"running_mean": [10]}))
    serve(layer, [0], snapshot="prod")
    visit(layer)
    expect(page.get_by_text("traffic is pinned to 0")).to_be_visible()
    expect(tile(page, "Drift")).to_have_text("0.00 σ")
    pinned, live = (page.locator(f".chart {shape}").bounding_box() for shape in (".pinned", ".live .line"))
    assert pinned["y"] == pytest.approx(live["y"], abs=2)


def test_a_wide_layer_makes_a_small_page(page, visit, new_layer):
    layer = new_layer(2048)
    ok(layer.put("state", {"weight": np.linspace(0, 2, 2048).tolist()}))
    serve(layer, 4 * (np.arange(2048) == 1234))
    visit(layer)
    expect(tile(page, "Worst channel")).to_have_text("channel 1234")
    page.get_by_role("button", name="Show more").click()
    expect(page.get_by_text("20 of 2,048 channels")).to_be_visible()
    assert page.locator("main *").count() < 1000
    page.get_by_label("Find channels").fill("2047")
    expect(card(page, "Worst channels").get_by_role("link")).to_have_text(["channel 2047"])


def test_feature_names_stay_text_and_fit_a_phone(page, visit, new_layer):
    name = '<img src="x"><b>"bold"</b> & ' + "long" * 20
    layer = new_layer(name=unique_name("w" * 150), feature_names=[name, "größe"])
    serve(layer, [3, 0])
    page.set_viewport_size({"width": 360, "height": 740})
    visit(layer)
    expect(tile(page, "Worst channel")).to_have_text(name)
    page.get_by_role("group", name="Drift by channel").press("ArrowUp")
    expect(page.locator(".tip strong")).to_have_text(name)
    assert page.locator("main img, main b").count() == 0
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("mean", [0, 1e300])
def test_a_constant_channel_and_huge_values_are_drawn(page, visit, new_layer, mean):
    layer = new_layer(1, affine=False)
    ok(layer.put("state", {"running_mean": [mean], "running_var": [0]}))
    visit(layer)
    expect(page.get_by_text("No inference traffic in this window.")).to_be_visible()
    expect(page.get_by_text("This layer is not affine.")).to_have_count(2)
    assert page.locator(".chart .running .line").bounding_box()["width"] > 0
    assert "NaN" not in page.locator("main").inner_html()


def test_the_colours_follow_the_system(page, server):
    page.goto(server.url)
    lightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("() => getComputedStyle(document.body).backgroundColor")
        lightness[scheme] = np.mean([int(part) for part in re.findall(r"\d+", colour)])
    assert lightness["dark"] < 50 < 200 < lightness["light"]


def test_a_deleted_layer_says_so(page, visit, http, new_layer):
    layer = new_layer(1)
    visit(layer)
    expect(page.get_by_role("heading", level=1)).to_have_text(layer.name)
    ok(http.delete(layer.path), 204)
    expect(page.get_by_role("heading", level=1)).to_have_text("No such layer")


def test_it_works_under_a_proxys_path_prefix(page, server, new_layer):
    layer, prefixed, urls = new_layer(1), f"{server.url}/tools/bn/", []
    page.on("request", lambda request: urls.append(request.url))
    page.route(f"{prefixed}**", lambda route: route.continue_(url=route.request.url.replace("/tools/bn", "")))
    page.goto(f"{prefixed}#/layers/{layer.name}")
    expect(page.get_by_role("heading", level=1)).to_have_text(layer.name)
    assert [url for url in urls if not url.startswith(prefixed)] == []


def test_a_high_score_on_one_row_is_neither_steady_nor_drifted(page, new_layer, visit):
    layer = new_layer()
    layer.post("infer", [100]).raise_for_status()
    visit(layer)
    expect(page.locator(".badge")).to_have_text(["Unconfirmed", "Unconfirmed"])
