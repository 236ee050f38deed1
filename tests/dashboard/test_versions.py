"""Opening and comparing versions, in Chromium."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import FEATURES, PHONE, bell, card, finding, headline, paste, rows_of, serve
from tests.dashboard.test_overview import publish
from tests.support.api import HttpLayer, ok, unique_name

pytestmark = pytest.mark.slow


def test_any_version_opens_and_any_two_compare(page, visit, new_layer):
    layer = new_layer(feature_names=FEATURES)
    for version in range(1, 21):
        ok(layer.put("state", {"running_mean": [0, version, 0]}))
    ok(layer.put("snapshots/prod", {"version": 3}), 201)
    ok(layer.patch(momentum=0.5))
    visit(layer)
    page.get_by_role("link", name="All versions").click()
    expect(finding(page)).to_contain_text("Version 21: patch")
    page.get_by_role("link", name="Older").click()
    versions = card(page, "Versions")
    expect(versions.locator("td:first-child")).to_have_text([*"6543210"])
    versions.get_by_role("link", name="5", exact=True).click()
    expect(finding(page)).to_contain_text("Version 5: import")
    expect(rows_of(page, "Channels").nth(1)).to_contain_text("income5.00 ± 1.00")

    card(page, "Snapshots").get_by_role("link", name="Compare").click()
    expect(headline(page)).to_have_text("income differs most: 2.00 σ")
    expect(card(page, "Channels").locator("tbody tr").first).to_contain_text("income2.00 σ3.00 ± 1.005.00 ± 1.00")
    expect(finding(page)).to_contain_text("Snapshot prod (version 3): import")

    for end, shown in (("99", "Cannot compare"), ("21", "income differs most: 17.00 σ")):
        page.get_by_label("To", exact=True).fill(end)
        page.keyboard.press("Enter")
        expect(headline(page)).to_have_text(shown)
    expect(finding(page)).to_contain_text("Changed: momentum 0.1 → 0.5.")
    finding(page).get_by_role("button", name="Copy").last.click()
    assert page.evaluate("() => getSelection().toString()").startswith(f"bnserve rollback {layer.name} prod")
    paste(page, "rollback")
    assert layer.document()["running_mean"] == [0, 3, 0]
    page.get_by_role("link", name="Newest").click()
    expect(versions.locator("tbody tr").first).to_contain_text("22rollback to 3")
    expect(page.get_by_text("no recent traffic shows that it fits")).to_be_visible()
    serve(layer, [0, 20, 0], snapshot="prod")
    paste(page, "snapshot")
    assert layer.document(snapshot="prod")["version"] == 21


def test_a_ruined_version_is_not_offered_for_promotion(page, visit, new_layer):
    layer = new_layer()
    ok(layer.put("snapshots/prod"), 201)
    serve(layer, [0], snapshot="prod")
    ok(layer.post("train", np.full((2, 1), 9e9)))
    visit(layer, "/versions?from=prod")
    expect(page.locator(".callout")).to_contain_text("Do not promote version 1.")
    expect(page.locator("pre")).to_contain_text(["rollback"])
    expect(page.locator("pre")).to_have_count(1)
    visit(layer, "/versions?from=1&to=prod")  # in reverse
    expect(finding(page)).to_contain_text("Version 1")
    expect(page.locator("pre")).to_contain_text([f"rollback {layer.name} prod"])
    expect(page.locator("pre")).to_have_count(1)
    paste(page, "rollback")
    assert layer.document()["running_mean"] == [0]
    expect(page.locator("pre")).to_have_count(0)


def test_a_frozen_layer_is_offered_no_rollback(page, visit, new_layer):
    layer = new_layer()
    ok(layer.put("state", {"running_mean": [0.1]}))
    ok(layer.patch(frozen=True))
    visit(layer, "/versions?from=0")
    expect(headline(page)).to_contain_text("differs most")
    expect(page.locator("pre")).to_have_count(0)


def test_a_part_of_a_model_or_a_table_leads_to_the_wholes_commands(page, server, http):
    model, table = unique_name("net"), unique_name("shops")
    publish(http, model)
    ok(HttpLayer(http, f"{model}.stem").put("state", {"weight": [1, 2]}))
    HttpLayer.create(http, name=table, feature_names=["x"], averaging="exact")
    for level in (1, 2):
        records = [{"shop": shop, "x": level + row} for shop in ("a", "b") for row in range(2)]
        ok(http.post(f"/v1/models/{table}/observe?key=shop", json={"data": records}))
        if level == 1:
            ok(http.put(f"/v1/models/{table}/snapshots/prod"), 201)
    for whole, part in ((model, f"{model}.stem"), (table, f"{table}.a"), (table, table)):
        page.goto(f"{server.url}/#/layers/{part}/versions?from=prod")
        expect(page.get_by_text(f"This belongs to {whole},")).to_be_visible()
        expect(page.locator("pre")).to_have_count(0)
    page.get_by_role("link", name=f"The snapshots of {table}").click()
    page.get_by_label("From", exact=True).fill("prod")
    page.keyboard.press("Enter")
    expect(headline(page)).to_have_text("3 of 3 layers differ")
    paste(page, "rollback")
    assert [HttpLayer(http, f"{table}{key}").document()["running_mean"] for key in ("", ".a", ".b")] == [[1.5]] * 3


def test_a_models_comparison_hides_no_change_on_a_phone_and_its_commands_work(page, server, http):
    model = unique_name("net")
    publish(http, model)
    ok(HttpLayer(http, f"{model}.block1").put("state", {"weight": [1, -5]}))
    ok(HttpLayer(http, f"{model}.block2").put_baseline(bell([3, 3])))
    ok(HttpLayer(http, f"{model}.head").patch(momentum=0.5))
    ok(http.put(f"/v1/models/{model}/snapshots/candidate"), 201)
    ok(http.put(f"/v1/models/{model}/snapshots/previous", json={"snapshot": "prod"}), 201)
    page.set_viewport_size(PHONE)
    page.goto(f"{server.url}/#/models/{model}/snapshots?from=prod&to=candidate")
    expect(headline(page)).to_have_text("3 of 5 layers differ")
    for change in ("channel 1: γ 1 → -5", "baseline of version 1 → of version 2", "momentum 0.1 → 0.5"):
        expect(page.get_by_text(change)).to_be_visible()
    paste(page, "snapshot")
    expect(headline(page)).to_have_text("No layer differs")
    page.goto(f"{server.url}/#/models/{model}/snapshots?from=previous")
    paste(page, "rollback")
    expect(headline(page)).to_have_text("1 of 5 layers differ")  # a rollback leaves the momentum
