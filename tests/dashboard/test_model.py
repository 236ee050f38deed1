"""A model's pages, in Chromium, reached as the alerts link to them."""

# ruff: noqa: RUF001  (the pages use dashes and apostrophes)

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import bell, card, finding, headline, run_shown_command, serve, tile
from tests.support.api import HttpLayer, ok, unique_name

PATHS = ["stem", "block1", "block2", "block3", "head"]  # in forward order, which is not that of the names


@pytest.fixture
def model(http):
    name, points = unique_name("net"), bell([0, 0], 256).T.tolist()
    baseline = {"shards": [{"count": 4000, "mean": [0, 0], "var": [1, 1], "points": points}]}
    layers = [{"name": path, "config": {"num_features": 2}, "baseline": baseline} for path in PATHS]
    ok(http.put(f"/v1/models/{name}", json={"layers": layers, "snapshot": "prod"}), 201)
    return name


def run(http, model, shifts, rows=400, **query):
    for path, shift in zip(PATHS, shifts, strict=True):
        serve(HttpLayer(http, f"{model}.{path}"), [shift, shift], rows, **query)


def test_one_bad_source_leads_to_its_depth_its_layer_and_the_command(page, server, http, model):
    run(http, model, np.zeros(5), 8000, source="cam1")
    run(http, model, [2, 1, 0.5, 0, 0], source="cam7")
    page.goto(f"{server.url}/#/?model={model}")
    expect(page.locator("tr.model .badge")).to_have_text("Bad source")
    page.get_by_role("link", name=model, exact=True).click()
    expect(headline(page)).to_have_text("A source has drifted, but not the model as a whole")
    expect(card(page, "Sources").locator("tbody tr")).to_have_text(
        ["cam7Driftedinput0.70 σ400", "cam1Steady–0.00 σ8,000"]
    )

    page.goto(f"{server.url}/#/models/{model}?source=cam7")
    expect(headline(page)).to_have_text("The input from cam7 has changed")
    expect(tile(page, "Kind").first).to_have_text("input")
    call = f'adapt(model, batches, Client("{server.url}"), "{model}", snapshot="prod", save_as="{model}-cam7")'
    expect(finding(page).locator("pre")).to_contain_text(call)
    expect(card(page, "Layers").locator("tbody .score")).to_have_text(
        ["2.00 σ", "1.00 σ", "0.50 σ", "0.00 σ", "0.00 σ"]
    )
    depth = page.get_by_role("group", name="Drift by layer")
    for _ in PATHS:
        depth.press("ArrowLeft")
    expect(depth.get_by_role("status")).to_have_text(f"{model}.stemLayer1Median2.00 σRows400")
    depth.press("Enter")
    expect(finding(page)).to_contain_text("Its mean is 2.00, which is 2.00 σ above the baseline’s 0.00.")


def test_other_content_is_not_to_be_adapted_to(page, server, http, model):
    run(http, model, [0, 0, 0, 0, 1])
    page.goto(f"{server.url}/#/models/{model}")
    expect(headline(page)).to_have_text("The content has changed")
    expect(finding(page)).to_contain_text("do not adapt")


def test_a_bad_import_is_named_compared_and_rolled_back(page, server, http, model):
    ok(HttpLayer(http, f"{model}.block2").put("state", {"running_mean": [0, 6]}))
    run(http, model, np.zeros(5))
    page.goto(f"{server.url}/#/models/{model}")
    expect(headline(page)).to_have_text("The statistics have moved, not the traffic")
    expect(finding(page)).to_contain_text(f"no longer fit in {model}.block2.")
    expect(finding(page).locator("pre")).to_have_text(f"bnserve rollback {model} prod --model --url {server.url}")
    page.get_by_role("link", name="See what has changed since").click()
    expect(headline(page)).to_have_text("1 of 5 layers differ")
    expect(page.locator("tbody tr").nth(2)).to_contain_text("6.00 σchannel 1")
    run_shown_command(page)
    expect(headline(page)).to_have_text("No layer differs")


@pytest.mark.parametrize("pin", [{}, {"snapshot": "prod"}])
def test_a_snapshot_of_the_bad_statistics_is_never_the_remedy(page, server, http, model, pin):
    ok(http.put(f"/v1/models/{model}/snapshots/monday"), 201)
    ok(HttpLayer(http, f"{model}.block2").put("state", {"running_mean": [0, 6]}))
    ok(http.put(f"/v1/models/{model}/snapshots/prod?replace=true"))
    run(http, model, np.zeros(5), **pin)
    page.goto(f"{server.url}/#/models/{model}")
    expect(finding(page).locator("pre")).to_contain_text(f"bnserve rollback {model} monday --model")
    ok(http.delete(f"/v1/models/{model}/snapshots/monday"), 204)
    expect(finding(page)).to_contain_text("No snapshot is known to be from before the damage.")
    expect(finding(page).locator("pre")).to_have_count(0)


def test_the_refusals_of_all_layers_add_up_and_a_refused_write_is_none(page, server, http, model):
    stem, head, frozen = (HttpLayer(http, f"{model}.{path}") for path in ("stem", "head", "block1"))
    for layer in (stem, head, head):
        assert layer.post("infer", np.zeros((1, 3))).status_code == 422
    ok(frozen.patch(frozen=True))
    shards = {"shards": [{"count": 9, "mean": [0, 0], "var": [1, 1]}]}
    assert http.post(f"/v1/layers/{frozen.name}/moments", json=shards).status_code == 409
    page.goto(f"{server.url}/#/models/{model}")
    expect(finding(page)).to_contain_text(f"No rows were served by {stem.name}, {head.name}.")
    expect(finding(page)).to_contain_text("has refused 3 batches for infer with 422")
