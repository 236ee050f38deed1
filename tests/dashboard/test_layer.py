"""A layer's traffic and drift, in Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from bn_engine import Pin, writes
from tests.dashboard.pages import (
    FEATURES,
    PHONE,
    bell,
    card,
    clock,
    fits_its_width,
    hurry,
    paste,
    read_chart,
    rows_of,
    serve,
    status,
)
from tests.support.api import ok, unique_name
from tests.support.programs import eventually


def drift(page):
    return page.locator(".section")


def followed(page):
    return card(page, "Channels").locator("tr.selected a")


def test_it_shows_the_apis_numbers_and_its_command_gives_a_baseline(page, visit, new_layer, tmp_path):
    layer = new_layer(feature_names=FEATURES)
    ok(layer.put("state", {"running_mean": [0, 1e6, 0], "weight": [1, 1, 2.5], "bias": [0, 0, -0.75]}))
    ok(layer.put("snapshots/prod"), 201)
    serve(layer, [0, 1e6 - 3, 0.5])
    visit(layer)
    expect(status(page)).to_have_text("Learning")
    expect(drift(page)).to_contain_text("2 of 3 channels differ from the statistics, in 400 rows.")
    expect(rows_of(page, "Channels").first.locator("td")).to_contain_text(
        ["income", "mean", "3.00 σ", "0%", "−3.00 σ", "1.00×", "999997.00 ± 1.00", "1000000.00 ± 1.00"]
    )
    expect(rows_of(page, "Snapshots")).to_contain_text(["prod1"])
    running, live = (page.locator(f".chart .{kind} .line").bounding_box() for kind in ("running", "live"))
    assert live["y"] > running["y"]
    for label, reading in (("Weight", "tenureValue2.5"), ("Bias", "−0.75")):
        expect(read_chart(page, label, "ArrowLeft")).to_contain_text(reading)

    np.savetxt(tmp_path / "rows.csv", bell([0, 1e6 - 3, 0.5]), delimiter=",", header=",".join(FEATURES), comments="")
    paste(page, "bnserve baseline", tmp_path / "rows.csv")
    expect(drift(page)).to_contain_text("from the baseline")


def test_a_change_of_shape_or_of_missing_values_looks_as_serious_as_it_is(page, visit, with_baseline, past):
    layer, rows = with_baseline(feature_names=FEATURES, missing="skip"), bell([0, 0, 0])
    past.serve(layer, 60, rows.copy())
    rows[:, 1], rows[::2, 2] = np.sign(rows[:, 1]), np.nan
    past.serve(layer, 0, rows)
    visit(layer)
    assert max(channel["score"] for channel in layer.drift()["channels"]) < 0.05

    def shows_the_apis_sizes():
        """They are read anew each time, since thinning the history moves them a little."""
        strengths = sorted((channel["strength"] for channel in layer.drift()["channels"]), reverse=True)
        shown = rows_of(page, "Channels").locator(".score").all_text_contents()
        return shown[:2] == [f"{strength:.2f}× the limit" for strength in strengths[:2]]

    eventually(shows_the_apis_sizes)
    expect(followed(page)).to_have_text(layer.drift()["worst_channel"]["name"])
    expect(page.locator(".cells .heat-4")).to_have_count(1)
    reading = read_chart(page, "Drift by channel", "ArrowUp", "ArrowDown", "ArrowDown")
    expect(reading).to_contain_text(re.compile(rf"tenure.*{clock(past.now)}.*the limit"))
    page.keyboard.press("Enter")
    expect(followed(page)).to_have_text("tenure")
    expect(read_chart(page, "Live distribution", "ArrowLeft")).to_have_text("MissingLive50%Baseline0%")


@pytest.mark.slow
def test_a_constant_column_that_begins_to_move_looks_as_serious_as_it_is(page, visit, new_layer):
    layer = new_layer(scaling="standard")  # which gives a constant a σ of 1
    ok(layer.put_baseline(np.zeros((400, 1))))
    ok(layer.post("infer", 0.05 * bell([1])))
    visit(layer)
    [channel] = layer.drift()["channels"]
    assert channel["score"] < 0.1 and "spread" in channel["reasons"]
    expect(rows_of(page, "Channels").locator(".score")).to_contain_text("× the limit")
    expect(drift(page)).to_contain_text("it may be time to retrain")


@pytest.mark.slow
def test_a_source_or_a_pin_can_be_chosen_and_a_wrong_choice_is_explained(page, visit, new_layer):
    layer = new_layer(2)
    ok(layer.put("snapshots/old"), 201)
    ok(layer.put("state", {"running_mean": [10, 0]}))
    serve(layer, [10, 0], 4000, source="oslo")
    serve(layer, [11, 0], 100, source="rome")
    serve(layer, [7, 0], 100, snapshot="old")
    visit(layer)
    expect(drift(page)).to_contain_text(re.compile(r"0 of 2 .* in 4,100 rows served by version 1\."))
    card(page, "Sources").get_by_role("link", name="rome").click()
    expect(rows_of(page, "Channels").first).to_contain_text("+1.00 σ")
    page.get_by_label("Source", exact=True).select_option("")
    page.get_by_label("Pin", exact=True).select_option("old")
    expect(rows_of(page, "Channels").first).to_contain_text("+7.00 σ")
    for query, explanation in (
        ("channel=99", "There is no channel 99: they run from 0 to 1."),
        ("source=paris", "No traffic in this window names the source paris. It has: oslo, rome."),
        ("pin=new", "No traffic in this window has the pin new."),
        ("window=77&chanel=1", "This part of the address means nothing here: window=77, chanel=1"),
        ("source=<b>'; rm", "No such name"),
    ):
        visit(layer, f"?{query}")
        expect(page.get_by_text(explanation)).to_be_visible()
    assert page.locator("main b, main pre").count() == 0


@pytest.mark.slow
def test_a_promotion_does_not_look_like_a_silence(page, visit, new_layer, past):
    layer = new_layer()
    ok(layer.put("state", {"running_mean": [0.01]}))
    for seconds_ago, version, rows in ((120, 0, 300), (60, 1, 400)):
        past.engine.cache.catch_up()
        past.at(seconds_ago).infer(layer.name, bell([0], rows), Pin(version=version))
    past.engine.recorder.flush()
    points = ok(layer.get("history")).json()["points"]
    assert [(each["samples"], each["all_samples"]) for each in points if each["all_samples"]] == [(0, 300), (400, 400)]
    for query, rows in (("", "300"), ("?pin=1", "0")):
        visit(layer, query)
        expect(drift(page)).to_contain_text("in 400 rows")
        page.get_by_role("group", name="Rows over time").hover(position={"x": 1, "y": 50})
        expect(read_chart(page, "Rows over time").locator("dd")).to_have_text(rows)


@pytest.mark.slow
def test_a_wide_layer_makes_a_small_page_and_the_keyboard_keeps_its_place(page, visit, new_layer):
    layer = new_layer(2048)
    ok(layer.put("state", {"weight": np.linspace(0, 2, 2048).tolist()}))
    serve(layer, 4 * (np.arange(2048) == 1234), 100)
    visit(layer)
    expect(followed(page)).to_have_text("channel 1234")
    assert page.locator("main *").count() < 1500
    page.get_by_label("Find channels").fill("23")
    expect(rows_of(page, "Channels").get_by_role("link")).to_contain_text(["channel 23", "channel 1234"])
    page.get_by_label("Find channels").fill("123")
    page.get_by_role("button", name="Show more").press("Enter")
    expect(rows_of(page, "Channels")).to_have_count(12)
    expect(rows_of(page, "Channels").nth(10).get_by_role("link")).to_be_focused()


@pytest.mark.slow
def test_names_stay_text_show_where_they_differ_and_fit_a_phone(page, visit, new_layer, server):
    names = ['<img src="x"><b>"bold"</b> & ' + "long" * 20 + end for end in ("_left", "_right")]
    korean = "서울특별시의 평균 배달 시간"
    layer = new_layer(name=unique_name("w" * 75 + "." + "w" * 75), feature_names=[*names, korean])
    ok(layer.put("snapshots/prod"), 201)
    serve(layer, [3, 0, 0], source="s" * 100)
    page.set_viewport_size(PHONE)
    visit(layer)
    expect(followed(page)).to_have_text(names[0])
    expect(rows_of(page, "Channels").first.get_by_text("serving 0.00 ± 1.00")).to_be_visible()
    labels = page.get_by_role("group", name="Drift by channel").locator("text[text-anchor=end]")
    expect(labels).to_contain_text(["_l", "_r", "서울"])
    assert all(label.evaluate("(text) => text.getBBox().x") >= 0 for label in labels.all())
    expect(read_chart(page, "Drift by channel", "ArrowUp").locator("strong")).to_have_text(names[0])
    model = layer.name.split(".")[0]
    for address in (
        f"layers/{layer.name}",
        f"layers/{layer.name}/versions?from=prod",
        f"models/{model}/snapshots?from=prod",
        f"?q={layer.name}",
    ):
        page.goto(f"{server.url}/#/{address}")
        expect(page.locator("main :is(a, h1)", has_text=layer.name).first).to_be_visible()
        assert page.locator("main img, main b").count() == 0
        assert fits_its_width(page), address


@pytest.mark.slow
@pytest.mark.parametrize("mean", [0, 1e300])
def test_a_constant_channel_and_huge_values_are_drawn(page, visit, new_layer, mean):
    layer = new_layer(1, affine=False)
    ok(layer.put("state", {"running_mean": [mean], "running_var": [0]}))
    visit(layer)
    expect(page.get_by_text("No inference traffic in this window.").first).to_be_visible()
    expect(page.get_by_text("This layer is not affine.")).to_have_count(2)
    assert page.locator(".chart .running .line").bounding_box()["width"] > 0
    assert "NaN" not in page.locator("main").inner_html()


@pytest.mark.slow
def test_a_deleted_layer_says_so(page, visit, http, new_layer):
    layer = new_layer(1)
    visit(layer)
    expect(page.get_by_role("heading", level=1)).to_have_text(layer.name)
    ok(http.delete(layer.path), 204)
    hurry(page)
    expect(page.get_by_role("heading", level=1)).to_have_text("No such layer")


@pytest.mark.slow
def test_a_high_score_on_one_row_is_no_drift(page, new_layer, visit):
    layer = new_layer()
    ok(layer.post("infer", [100]))
    visit(layer)
    expect(drift(page)).to_contain_text("0 of 1 channel differ")


def test_the_past_is_held_against_the_version_that_served_it(page, visit, new_layer, past):
    layer = new_layer(feature_names=FEATURES)
    ok(layer.put("snapshots/prod"), 201)
    for minutes_ago, means in ((5, None), (3, [0, 0, 7]), (1, [0, 5, 0])):
        if means:
            past.at(60 * minutes_ago + 30).commit(writes.update(layer.name, writes.importing({"running_mean": means})))
            past.engine.commit(writes.snapshot(layer.name, "prod", replace=True))
        past.engine.cache.catch_up()
        for pin in (Pin(), Pin("prod")):
            past.at(60 * minutes_ago).infer(layer.name, bell([0, 0, 0]), pin)
    past.engine.recorder.flush()
    for pin in ("_none", "prod"):
        for minutes_ago, version, differing, worst, serving in (
            (5, 0, 0, None, "0.00 ± 1.00"),
            (3, 1, 1, "tenure", "7.00 ± 1.00"),
            (1, 2, 1, "income", "5.00 ± 1.00"),
        ):
            visit(layer, f"?window=60&pin={pin}&until={past.now - 60 * minutes_ago + 20}")
            story = f"{differing} of 3 channels differ from the statistics, in 400 rows served by version {version}."
            expect(drift(page)).to_contain_text(story)
            expect(rows_of(page, "Channels").first.locator("td").last).to_have_text(serving)
            if worst:
                expect(followed(page)).to_have_text(worst)


@pytest.mark.slow
def test_a_link_keeps_the_channel_that_the_page_chose(page, visit, new_layer):
    layer = new_layer(feature_names=FEATURES)
    serve(layer, [0, 2, 0], source="oslo")
    visit(layer)
    expect(followed(page)).to_have_text("income")
    copied = page.url
    serve(layer, [0, 0, 9], source="rome")
    page.get_by_label("Source", exact=True).select_option("rome")
    expect(followed(page)).to_have_text("tenure")
    of_rome = page.url
    serve(layer, [30, 0, 0], source="rome")
    for address, channel in ((copied, "income"), (of_rome, "tenure")):
        page.goto("about:blank")
        page.goto(address)
        expect(followed(page)).to_have_text(channel)

    for time in ("2020-01-01T10:00", "2020-01-01T10:30"):
        page.get_by_label("Up to").fill(time)
    expect(page.get_by_text("The traffic and drift below are of the past")).to_be_visible()
    page.go_back()
    expect(page).to_have_url(of_rome)
    expect(page.get_by_label("Up to")).not_to_have_value(re.compile("2020"))


@pytest.mark.slow
def test_a_cell_of_a_wide_layer_opens_its_own_worst_channel(page, visit, new_layer, past):
    layer = new_layer(256)
    past.serve(layer, 120, bell(3 * (np.arange(256) == 1), 100))
    past.serve(layer, 60, bell(9 * (np.arange(256) == 2), 100))
    visit(layer)
    expect(followed(page)).to_have_text("channel 2")
    reading = read_chart(page, "Drift by channel", "ArrowLeft", "ArrowLeft", *["ArrowUp"] * 64)
    expect(reading).to_contain_text("channel 1, the worst of 0")
    page.keyboard.press("Enter")
    expect(followed(page)).to_have_text("channel 1")


@pytest.mark.slow
def test_a_layer_that_is_being_trained_keeps_its_headings(page, visit, new_layer):
    layer, seen = new_layer(2), set()
    serve(layer, [0, 0])
    visit(layer)
    expect(status(page)).to_have_text("Learning")
    for _ in range(15):
        ok(layer.post("train", bell([0, 0])))
        serve(layer, [0, 0])
        hurry(page)
        ok(layer.post("train", bell([0, 0])))
        page.wait_for_timeout(200)
        seen.add(tuple(page.locator("main :is(h1, h2, th, .badge):visible").all_inner_texts()))
    assert len(seen) == 1
