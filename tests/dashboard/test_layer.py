"""A layer's page, in Chromium."""

# ruff: noqa: RUF001  (the pages use dashes and apostrophes)

import re
import shlex
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import FEATURES, bell, card, clock, finding, headline, run_shown_command, serve, tile
from tests.support.api import ok, unique_name


def read_chart(page, label, *keys):
    chart = page.get_by_role("group", name=label)
    for key in keys:
        chart.press(key)
    return chart.get_by_role("status")


def test_it_says_which_channel_by_how_much_and_how_to_get_a_baseline(page, visit, new_layer, server):
    layer = new_layer(feature_names=FEATURES)
    ok(layer.put("state", {"running_mean": [0, 1e6, 0], "weight": [1, 1, 2.5], "bias": [0, 0, -0.75]}))
    ok(layer.put("snapshots/prod"), 201)
    serve(layer, [0, 1e6 - 3, 0.5])
    visit(layer)
    expect(headline(page)).to_have_text("income does not fit the statistics")
    expect(finding(page)).to_contain_text("Its mean is 999997.00, which is 3.00 σ below the statistics’ 1000000.00.")
    expect(finding(page)).to_contain_text("since the first recorded traffic")
    expect(card(page, "Channels").locator("tbody tr").first.locator("td")).to_contain_text(
        ["income", "Drifted", "mean", "3.00 σ", "0%", "−3.00 σ", "1.00×", "999997.00 ± 1.00", "1000000.00 ± 1.00"]
    )
    expect(card(page, "Snapshots").locator("tbody tr")).to_contain_text(["prod1"])
    running, live = (page.locator(f".chart .{kind} .band").bounding_box() for kind in ("running", "live"))
    assert live["y"] - running["y"] == pytest.approx(1.5 * running["height"], abs=1)  # 3 σ lower; a band is 2 σ high
    for label, reading in (("Running statistics", "Live999997.00"), ("Weight", "tenureValue2.5"), ("Bias", "−0.75")):
        expect(read_chart(page, label, "ArrowLeft")).to_contain_text(reading)

    commands = card(page, "This layer has no baseline").locator("pre")
    expect(commands.first).to_have_text(f"bnserve baseline {layer.name} FILE --url {server.url}")
    subprocess.run(shlex.split(commands.last.inner_text()), check=True, capture_output=True)
    expect(commands).to_have_count(0)


def test_each_channel_has_its_own_start_and_its_size_since_then(page, visit, with_baseline, past):
    layer = with_baseline(feature_names=FEATURES, missing="skip")
    for seconds_ago, means in ((180, [0, 0, 0]), (120, [0, 0, 0]), (60, [0, 4, 0]), (0, [0, 4, np.nan])):
        past.serve(layer, seconds_ago, bell(means))
    visit(layer)
    expect(headline(page)).to_have_text("income has risen")
    expect(page).to_have_url(re.compile("channel=1$"))
    expect(tile(page, "Drift since it began")).to_have_text(["4.00 σ", "mean +4.00 σ, spread 1.00×"])
    expect(tile(page, "Since").first).to_contain_text(clock(past.now - 60))
    expect(finding(page)).to_contain_text("The figures are of 800 rows since then.")
    expect(card(page, "Channels").locator("tbody tr").first).to_contain_text("+2.00 σ")
    usual, live = (page.locator(f".chart .{kind} .density").first.get_attribute("d") for kind in ("baseline", "live"))
    assert peak_of(usual) < peak_of(live)

    finding(page).get_by_role("link", name="tenure").click()
    expect(headline(page)).to_have_text("tenure has gone missing")
    expect(tile(page, "Missing")).to_have_text(["100%", "0% in the baseline"])
    expect(tile(page, "Since").first).to_contain_text(clock(past.now))
    expect(read_chart(page, "Live distribution", "ArrowLeft")).to_have_text("MissingLive100%Baseline0%")
    assert any("Liveall missing" in reading for reading in last_readings(page))


@pytest.mark.parametrize(
    ("usual", "live", "title", "sentence"),
    [
        ((0, 0.001), (0.003, 0.001), "has risen", "3.00 σ above the baseline’s 0.00000."),
        ((0, 0.001), (0, 0.003), "has widened", "Its σ is 0.003, or 3.00× the baseline’s 0.001."),
        ((0, 1), (0, 0), "is stuck", "Its σ is 0, or 0.00× the baseline’s 1."),
        ((20240101, 0), (20250101, 0), "has risen", "Its mean is 20250101, which is above the baseline’s 20240101."),
    ],
)
def test_small_and_constant_channels_are_told_in_their_own_terms(page, visit, new_layer, usual, live, title, sentence):
    layer = new_layer(1)
    ok(layer.put_baseline(usual[0] + usual[1] * bell([0], 4000)))
    ok(layer.post("infer", live[0] + live[1] * bell([0])))
    visit(layer)
    expect(headline(page)).to_have_text(f"channel 0 {title}")
    expect(finding(page)).to_contain_text(sentence)
    expect(finding(page).get_by_text("add ε")).to_have_count(int(usual[1] == 0.001))


def test_the_page_opens_at_the_channel_that_the_overview_names(page, visit, with_baseline, http):
    layer, rows = with_baseline(feature_names=FEATURES, missing="skip"), bell([0, 1, 0])
    rows[::2, 2] = np.nan  # the larger change, with the smaller score
    ok(layer.post("infer", rows))
    [line] = (line for line in http.get("/v1/drift?window=299").json()["layers"] if line["name"] == layer.name)
    assert layer.get("drift").json()["worst_channel"] == line["worst_channel"]
    visit(layer)
    expect(headline(page)).to_have_text("tenure is missing more often")


def last_readings(page):
    """The layer's creation may have a point of its own."""
    return [read_chart(page, "Running statistics", "ArrowLeft").text_content() for _ in range(3)]


def peak_of(path):
    return min(((float(y), float(x)) for x, y in re.findall(r"([\d.]+),([\d.]+)", path)))[1]


def test_a_start_before_the_window_is_found_and_a_long_window_keeps_the_times(page, visit, new_layer, past):
    layer = new_layer(1)
    for seconds_ago, mean in ((5400, 0), (3000, 0), (1800, 3), (0, 3)):
        past.serve(layer, seconds_ago, bell([mean]))
    visit(layer)
    expect(headline(page)).to_have_text("channel 0 has risen")
    expect(tile(page, "Since").first).to_contain_text(clock(past.now - 1800))
    page.get_by_role("link", name="24h").click()
    expect(tile(page, "Rows").first).to_have_text("1,600")
    expected = f"{clock(past.now - 1800)} – {clock(past.now - 1799)}Live3.00 ± 1.00"
    assert any(expected in reading for reading in last_readings(page))


@pytest.mark.parametrize("baseline", [False, True])
def test_a_bad_batch_is_blamed_and_the_shown_command_undoes_it(page, visit, new_layer, with_baseline, past, baseline):
    layer = (with_baseline if baseline else new_layer)(feature_names=FEATURES, momentum=0.5)
    good = layer.document()["version"]
    past.serve(layer, 120, bell([0, 0, 0]))
    past.at(60).train(layer.name, bell([0, 8, 0]))
    past.serve(layer, 0, bell([0, 0, 0]))
    ok(layer.patch(momentum=0.1))
    visit(layer)
    expect(headline(page)).to_have_text("The statistics of income have moved, not its traffic")
    expect(finding(page)).to_contain_text(
        "The traffic is as it was, at 0.00 ± 1.00. The running mean ± σ is 4.00 ± 1.00"
    )
    expect(finding(page)).to_contain_text(f"The first bad version is {good + 1} (train).")
    expect(tile(page, "Since").first).to_contain_text(clock(past.now - 60))
    run_shown_command(page)
    expect(headline(page)).to_have_text("Nothing has drifted")
    rows = card(page, "Latest versions").locator("tbody tr")
    expect(rows).to_contain_text([f"{good + 3}rollback––", f"{good + 2}patch––", f"{good + 1}train–8.00 σ"])


def test_a_stray_pin_or_a_small_source_flips_nothing_but_can_be_chosen(page, visit, new_layer):
    layer = new_layer(1)
    ok(layer.put("snapshots/old"), 201)
    ok(layer.put("state", {"running_mean": [10]}))
    serve(layer, [10], 4000, source="oslo")
    serve(layer, [11], 100, source="rome")
    serve(layer, [7], 100, snapshot="old")
    visit(layer)
    expect(headline(page)).to_have_text("A source has drifted, but not the layer as a whole")
    expect(tile(page, "Rows")).to_have_text(["4,100", "in the last 5m, and 100 under other pins"])
    expect(tile(page, "Version").first).to_have_text("1")
    finding(page).get_by_role("link", name="rome").click()
    expect(finding(page)).to_contain_text("Its mean is 11.00, which is 1.00 σ above")
    page.get_by_label("Source", exact=True).select_option("")
    page.get_by_label("Pin", exact=True).select_option("old")
    expect(finding(page)).to_contain_text("Its mean is 7.00, which is 7.00 σ above")
    expect(tile(page, "Version")).to_have_text(["0", "pinned as old; the latest is 1"])
    expect(read_chart(page, "Running statistics", "ArrowLeft")).to_contain_text("Version1")


def test_channels_are_chosen_by_link_keyboard_or_pointer(page, visit, new_layer):
    layer = new_layer(feature_names=FEATURES)
    serve(layer, [0, 2, 1])
    visit(layer, "?channel=0")
    title, heat_map = headline(page), page.get_by_role("group", name="Drift by channel")
    expect(title).to_have_text("age has not drifted, but others have")
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "Enter"):
        heat_map.press(key)
    expect(title).to_contain_text("tenure")
    expect(heat_map.get_by_role("status")).to_contain_text("Drift1.00 σ")
    heat_map.click()
    expect(title).to_contain_text("income")
    with page.expect_request(re.compile(r"history\?.*window=900&channels=1")):
        page.get_by_role("link", name="15m").click()


def test_a_tag_that_moved_to_a_bad_version_is_moved_back(page, visit, with_baseline):
    layer = with_baseline(feature_names=["age"])
    ok(layer.put("state", {"running_mean": [10]}))
    ok(layer.put("snapshots/prod"), 201)
    serve(layer, [0], snapshot="prod")
    visit(layer)
    expect(finding(page)).to_contain_text("Move the tag prod back to version 1.")
    run_shown_command(page)
    expect(tile(page, "Version")).to_have_text(["1", "pinned as prod; the latest is 2"])
    pinned, live = (page.locator(f".chart svg {shape}").bounding_box() for shape in (".pinned", ".live .line"))
    assert pinned["y"] == pytest.approx(live["y"], abs=2)


def test_a_wide_layer_makes_a_small_page_and_an_exact_match_comes_first(page, visit, new_layer):
    layer = new_layer(2048)
    ok(layer.put("state", {"weight": np.linspace(0, 2, 2048).tolist()}))
    serve(layer, 4 * (np.arange(2048) == 1234), 100)
    visit(layer)
    expect(headline(page)).to_contain_text("channel 1234")
    page.get_by_role("button", name="Show more").click()
    expect(page.get_by_text("20 of 2,048")).to_be_visible()
    assert page.locator("main *").count() < 1500
    page.get_by_label("Find channels").fill("23")
    expect(card(page, "Channels").get_by_role("link")).to_contain_text(["channel 23", "channel 1234"])
    expect(card(page, "Channels").get_by_role("link").first).to_have_text("channel 23")


def test_names_stay_text_show_where_they_differ_and_fit_a_phone(page, visit, new_layer, server):
    names = ['<img src="x"><b>"bold"</b> & ' + "long" * 20 + end for end in ("_left", "_right")]
    layer = new_layer(name=unique_name("w" * 75 + "." + "w" * 75), feature_names=names)
    ok(layer.put("snapshots/prod"), 201)
    serve(layer, [3, 0], source="s" * 100)
    page.set_viewport_size({"width": 360, "height": 740})
    visit(layer)
    expect(headline(page)).to_contain_text(names[0])
    expect(page.get_by_role("group", name="Drift by channel").locator("text")).to_contain_text(["_left", "_right"])
    expect(read_chart(page, "Drift by channel", "ArrowUp").locator("strong")).to_have_text(names[0])
    model = layer.name.split(".")[0]
    for address in (
        f"layers/{layer.name}",
        f"layers/{layer.name}/versions?from=prod",
        f"models/{model}",
        f"models/{model}/snapshots?from=prod",
        f"?q={layer.name}",
    ):
        page.goto(f"{server.url}/#/{address}")
        expect(
            page.locator("main").get_by_role("link", name=layer.name).or_(page.locator("h1", has_text=layer.name)).first
        ).to_be_visible()
        assert page.locator("main img, main b").count() == 0
        assert page.evaluate("() => document.documentElement.scrollWidth") == 360
        assert page.evaluate(
            "() => [...document.querySelectorAll('td.name')].every(x => x.scrollWidth <= x.clientWidth)"
        )


@pytest.mark.parametrize("mean", [0, 1e300])
def test_a_constant_channel_and_huge_values_are_drawn(page, visit, new_layer, mean):
    layer = new_layer(1, affine=False)
    ok(layer.put("state", {"running_mean": [mean], "running_var": [0]}))
    visit(layer)
    expect(page.get_by_text("No inference traffic in this window.").first).to_be_visible()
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


def test_a_strange_address_is_explained_as_text(page, visit, new_layer):
    visit(new_layer(1), "?source=<b>'; rm")
    expect(page.get_by_role("heading", level=1)).to_have_text("No such name")
    assert page.locator("main b, main pre").count() == 0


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
    expect(page.locator(".badge:visible")).to_have_text(["Unconfirmed", "Unconfirmed"])
