"""The overview, in Chromium."""

# ruff: noqa: RUF001  (the pages use dashes and apostrophes)

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import FEATURES, bell, headline, serve, tile
from tests.support.api import ok, refused, unique_name


@pytest.fixture
def prefix():
    return unique_name("m")


def test_each_row_pairs_a_channel_with_its_own_score_and_reason(page, server, new_layer, with_baseline, prefix):
    lossy = with_baseline(name=f"{prefix}.lossy", feature_names=FEATURES, missing="skip")
    serve(lossy, [np.nan, 2, 0])
    empty, turned_away, idle = (new_layer(name=f"{prefix}.{x}", missing="skip") for x in ("empty", "bad", "idle"))
    serve(empty, [np.nan])
    for _ in range(3):
        refused(turned_away.post("infer", [[1, 2]]), 422)
    refused(idle.post("train", [[1, 2]]), 422)
    wild = new_layer(name=f"{prefix}.wild")
    ok(wild.post("infer", [[1e200]]))  # the largest score of all, though not drifted
    page.goto(f"{server.url}/#/?model={prefix}")
    expect(page.locator("tbody td:nth-child(3)")).to_have_text(
        ["2 layers drifted", "age (missing)", "channel 0 (missing)", "3 batches refused", "channel 0", ""]
    )
    expect(page.locator("tbody .badge")).to_have_text([*["Drifted"] * 3, "Refused", "Unconfirmed", "No traffic"])
    expect(page.locator("tbody td:nth-child(4)")).to_have_text(["", "–", "–", "", "1.0e+150 σ", ""])
    largest = max(ok(server.http.get("/v1/drift")).json()["layers"], key=lambda line: line["score"])
    expect(tile(page, "Largest score").last).to_have_text(largest["name"])

    page.get_by_label("Status").select_option("Refused")
    expect(page.locator("tbody td:first-child > a")).to_have_text([prefix, turned_away.name])
    page.get_by_role("link", name=turned_away.name).click()
    expect(headline(page)).to_have_text("Batches are refused")
    expect(page.get_by_text("refused 3 batches for infer with 422")).to_be_visible()


def test_rows_stay_put_under_the_pointer_and_back_keeps_the_search(page, server, new_layer, prefix):
    first, second = (new_layer(name=f"{prefix}-{x}", feature_names=FEATURES) for x in "ab")
    serve(first, [0, 2, 0])
    page.goto(server.url)
    page.get_by_label("Find layers").fill(prefix)
    rows = page.locator("tbody tr")
    expect(rows).to_contain_text(["income (mean)2.00 σ", "No traffic"])
    rows.first.hover()
    ok(second.post("infer", bell([5, 0, 0])))
    expect(rows).to_contain_text(["income (mean)2.00 σ", "age (mean)5.00 σ"])
    expect(page.get_by_text("The order is held")).to_be_visible()
    page.get_by_role("heading", level=1).hover()
    expect(rows).to_contain_text([second.name, first.name])

    page.get_by_label("Find layers").press("Tab")
    page.keyboard.press("Enter")
    expect(headline(page)).to_contain_text("age")
    page.go_back()
    expect(page.get_by_label("Find layers")).to_have_value(prefix)
    expect(rows).to_have_count(2)
