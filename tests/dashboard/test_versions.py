"""Opening and comparing versions, in Chromium."""

from playwright.sync_api import expect

from tests.dashboard.pages import FEATURES, card, finding, headline, run_shown_command
from tests.support.api import ok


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
    expect(card(page, "Channels").locator("tbody tr").nth(1)).to_contain_text("income5.00 ± 1.00")

    card(page, "Snapshots").get_by_role("link", name="Compare").click()
    expect(headline(page)).to_have_text("income differs most, by 2.00 σ")
    expect(card(page, "Channels").locator("tbody tr").first).to_contain_text("income2.00 σ3.00 ± 1.005.00 ± 1.00")
    expect(finding(page)).to_contain_text("Snapshot prod (version 3): import")

    for end, shown in (("99", "Cannot open version 99"), ("21", "income differs most, by 17.00 σ")):
        page.get_by_label("To", exact=True).fill(end)
        page.keyboard.press("Enter")
        expect(headline(page)).to_have_text(shown)
    expect(finding(page)).to_contain_text("Settings: momentum 0.1 → 0.5.")
    finding(page).get_by_role("button", name="Copy").click()
    assert page.evaluate("() => getSelection().toString()").startswith(f"bnserve rollback {layer.name} prod")
    run_shown_command(page)
    assert layer.document()["running_mean"] == [0, 3, 0]
