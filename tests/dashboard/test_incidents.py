"""Incidents on every page, in Chromium, held against the API while they open and end."""

import re
from datetime import datetime

import pytest
from playwright.sync_api import expect

from bn_engine import Pin, writes
from tests.alarm.test_models import Site
from tests.dashboard.pages import (
    PHONE,
    card,
    expect_incidents,
    fits_its_width,
    hurry,
    paste,
    read_chart,
    rows_of,
    status,
    tile,
)
from tests.dashboard.stage import SHOPS, Shops, Stage, Table
from tests.support.api import ok, refused, unique_name
from tests.support.server import Server

HOSTILE = "<img src=x> it's && $(true)"
CONTRAST = """() => {
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (pixel.fillStyle of colours) pixel.fillRect(0, 0, 1, 1);
    const linear = [...pixel.getImageData(0, 0, 1, 1).data].map((x) => ((x / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const behind = (x) => (x ? [...behind(x.parentElement), getComputedStyle(x).backgroundColor] : []);
  return Math.min(...[...document.querySelectorAll(".badge, .callout, .connection, a, small, th")].map((x) => {
    const ratio = luminance([getComputedStyle(x).color]) / luminance(behind(x));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("stage")) as server, Stage(server) as stage:
        yield stage


@pytest.fixture
def stage(running):
    """Each test's layers are deleted after it, or they would fall silent in the next."""
    yield running
    for alarm in running.read("alarms")["alarms"]:
        ok(running.server.http.delete(f"/v1/models/{alarm['name']}?force=true"), 204)


@pytest.fixture
def go(page, stage):
    return lambda address: page.goto(f"{stage.server.url}/#/{address}")


def heading(page):
    return page.get_by_role("heading", level=1)


def seconds(time):
    return int(datetime.fromisoformat(time).timestamp())


def number(text):
    return float(text.replace("−", "-"))


def test_the_overview_follows_two_faults_in_a_row_with_the_pointer_in_its_table(page, stage, go):
    table = Table(stage).learnt()
    go(f"?model={table.name}")
    alarm = rows_of(page, "Layers and models").locator("td:nth-child(2)")
    expect(heading(page)).to_have_text("No open incidents")
    expect(alarm).to_have_text("Watching")
    for steps, shift, answer in ((2, 40, "1 open incident"), (4, 0, "No open incidents"), (2, -15, "1 open incident")):
        page.locator("tbody tr:visible").first.hover()
        table.run(steps, (shift, 0))
        hurry(page)
        expect(heading(page)).to_have_text(answer)
        expect(alarm).to_have_text("Incident" if shift else "Watching")
        for title, state in (("Open incidents", "open"), ("Recently ended", "ended")):
            expect_incidents(rows_of(page, title), [each for each in table.incidents if each["state"] == state])
    later, earlier = table.incidents
    assert ("fallen" in later["summary"], "risen" in earlier["summary"]) == (True, True)

    # An alert's link leads to the incident of its own time, also when it fires on for the three usual steps.
    for incident, at in ((earlier, earlier["start"]), (later, later["start"]), (earlier, earlier["end"])):
        go(f"incidents?of={table.name}&at={seconds(at) + stage.step}")
        expect(page).to_have_url(re.compile(f"#/incidents/{incident['id']}$"))
        expect(heading(page)).to_have_text(incident["summary"])


def test_an_incidents_page_proves_it_and_outlasts_its_layer(page, stage, go):
    table = Table(stage).learnt()
    table.run(2, (40, 0))
    [incident] = table.incidents
    [channel] = stage.read(f"incidents/{incident['id']}/evidence")["channels"]
    go(f"incidents/{incident['id']}")
    expect(status(page)).to_have_text("Open")
    expect(tile(page, "Began").first).to_have_text(incident["start"][11:19])
    expect(card(page, "What to do").locator("p")).to_have_text([advice["text"] for advice in incident["advice"]])
    seen, usual = rows_of(page, "Channels").locator(".number").all_inner_texts()[:2]
    listed = incident["channels"][0]
    shown = [number(text) for text in (seen, *usual.split(" to "))]
    assert shown == pytest.approx([listed["seen"], *listed["usual"]], rel=1e-3)
    for step in channel["steps"][:-4:-1]:
        reading = read_chart(page, "The measure over time", "ArrowLeft")
        expect(reading.locator("strong")).to_contain_text(f"{step['start'][11:19]} \u2013 {step['end'][11:19]}")
        assert number(reading.locator("dd").first.inner_text()) == pytest.approx(step["value"], rel=1e-3)
    band, faulty, shade = (
        page.locator(f".chart {x}").first.bounding_box() for x in (".usual-range", ".dots.unusual", ".shade")
    )
    assert faulty["y"] + faulty["height"] < band["y"] and shade["x"] < faulty["x"]
    before, during = (page.locator(f".chart .{kind} .density").get_attribute("d") for kind in ("baseline", "unusual"))
    assert peak_of(before) < peak_of(during)

    tile(page, "Where").get_by_role("link").click()
    expect(page.locator(".section")).to_contain_text("no ground for retraining")
    page.go_back()
    paste(page, "accept")
    expect(status(page)).to_have_text("Accepted")
    table.run(4, (40, 0))
    assert [each["state"] for each in table.incidents] == ["accepted"]
    ok(stage.server.http.delete(f"/v1/layers/{table.name}"), 204)
    page.reload()
    expect(heading(page)).to_have_text(incident["summary"])
    expect(page.locator(".chart .dots.unusual")).to_be_visible()
    expect(page.locator("pre")).to_have_count(0)
    go("incidents/0123456789abcdef")
    expect(heading(page)).to_have_text("No such incident")


def peak_of(path):
    return min((float(y), float(x)) for x, y in re.findall(r"([\d.]+),([\d.]+)", path))[1]


@pytest.mark.slow
def test_channels_are_muted_one_by_one_and_a_pause_ends_whatever_their_names(page, stage, go):
    table = Table(stage, columns=(HOSTILE, "-y")).learnt()
    table.run(2, (90, 4))
    page.set_viewport_size(PHONE)
    go(f"incidents/{table.incidents[0]['id']}")
    expect(heading(page)).to_contain_text(HOSTILE)
    expect(card(page, "What to do")).to_contain_text(f"If {HOSTILE} always moves")
    assert page.locator("main img").count() == 0 and fits_its_width(page)
    paste(page, "--mute", in_a_shell=True)
    expect(rows_of(page, "Channels").get_by_role("link")).to_have_text(["-y"])
    paste(page, "--mute")
    expect(status(page)).to_have_text("Ended")
    expect(card(page, "What to do")).to_contain_text("Its channel was muted. The fault may go on")

    stage.patch(table.name, paused_until=stage.now + 100 * 86_400)
    go(f"?model={table.name}")
    expect(rows_of(page, "Layers and models")).to_contain_text(["Paused2 channels muted"])
    go(f"layers/{table.name}")
    expect(page.get_by_text(f"These channels are muted, and open no incident: {HOSTILE}, -y.")).to_be_visible()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(CONTRAST) >= 4.5
    paste(page, "--pause")
    expect(status(page)).to_have_text("Watching")
    paste(page, "--unmute", in_a_shell=True)
    expect(page.get_by_text("These channels are muted")).to_have_count(0)


@pytest.mark.parametrize("tag", [None, "prod"])
def test_the_command_for_spoilt_statistics_mends_them_and_skips_a_rejected_candidate(page, stage, go, tag):
    table = Table(stage, pin=Pin(tag))
    stage.engine.commit(writes.snapshot(table.name, "prod"))
    table.learnt()
    for shift in (30, 800) if tag else (800,):
        stage.engine.train(table.name, table.rows((shift, 0)))
        stage.engine.commit(writes.snapshot(table.name, f"candidate{shift}"))
    stage.engine.commit(writes.snapshot(table.name, "prod", replace=True))
    table.run(2)
    go(f"incidents/{table.incidents[0]['id']}")
    expect(heading(page)).to_contain_text("the statistics of x are wrong")
    expect(page.locator("pre")).to_have_count(1)
    paste(page, "snapshot" if tag else "rollback")
    table.run(4)
    hurry(page)
    expect(status(page)).to_have_text("Ended")
    assert stage.read(f"layers/{table.name}", **({"snapshot": tag} if tag else {}))["running_mean"][0] < 101


def test_a_table_lists_its_keys_by_their_own_names_with_the_troubled_one_first(page, stage, go):
    shops = Shops(stage)
    shops.run(13)
    shops.run(2, broken="Zürich")
    go(f"layers/{shops.name}")
    keys = rows_of(page, "Keys")
    expect(keys.locator("td:first-child")).to_have_text(["Zürich", "<b>Oslo</b>", "Rome", "서울"])
    expect(keys.locator(".badge")).to_have_text(["Incident", *["Watching"] * (len(SHOPS) - 1)])
    misspelt = {"data": [{"shop": "Rome", "z": 1}]}
    refused(stage.server.http.post(f"/v1/models/{shops.name}/infer?key=shop", json=misspelt), 422)
    hurry(page)
    expect(page.get_by_text("has refused 1 batch for infer_by_key with 422")).to_be_visible()
    page.get_by_label("Find keys").fill("서")
    expect(keys).to_have_count(1)
    keys.get_by_role("link").click()
    expect(heading(page)).to_have_text("서울")
    expect(card(page, "Incidents")).to_contain_text("No incidents.")
    go("?q=zürich")
    rows_of(page, "Layers and models").get_by_role("link", name="Zürich").click()
    expect(status(page)).to_have_text("Incident")
    expect_incidents(rows_of(page, "Incidents"), shops.incidents)
    rows_of(page, "Incidents").get_by_role("link").click()
    expect(tile(page, "Where")).to_have_text(["Zürich", f"key Zürich of {shops.name}"])
    tile(page, "Where").get_by_role("link").click()
    expect(heading(page)).to_have_text("Zürich")
    expect(rows_of(page, "Columns")).to_contain_text([re.compile("x.*mean"), "y"])
    go("?status=incident")
    expect(rows_of(page, "Layers and models").locator("td:first-child a")).to_have_text([shops.name, "Zürich"])


@pytest.mark.slow
def test_a_networks_fog_ends_and_its_bad_import_is_no_cameras_fault(page, stage, go):
    site = Site(stage)
    site.run(16)
    site.run(2, cam2=lambda frames: 0.4 * frames + 0.6)
    site.run(3)
    site.layers["m.1"].running_mean += 2
    site.publish("prod")
    site.run(2)
    spoilt, fog = stage.incidents_of("m")
    assert [(each["source"], each["state"]) for each in (spoilt, fog)] == [(None, "open"), ("cam2", "ended")]
    go("layers/m")
    expect(status(page)).to_have_text("Incident")
    expect_incidents(rows_of(page, "Incidents"), [spoilt, fog])
    page.get_by_role("link", name=fog["summary"]).click()
    expect(tile(page, "Ended").first).to_have_text(fog["end"][11:19])
    expect(card(page, "What to do")).to_contain_text("Nothing. The traffic is as usual again.")
    tile(page, "Where").get_by_role("link").click()
    expect(page.get_by_label("Source", exact=True)).to_have_value("cam2")
    expect(card(page, "Traffic").locator(".strip")).to_be_visible()

    def mend(containing, *layers):
        go(f"incidents/{stage.incidents_of('m')[0]['id']}")
        expect(status(page)).to_have_text("Open")
        paste(page, containing, in_a_shell=True)
        for layer in layers:
            site.layers[layer].running_mean -= 2  # as a follower of the tag does
        stage.engine.cache.catch_up()
        site.run(4)
        hurry(page)
        expect(status(page)).to_have_text("Ended")

    mend("--model", "m.1")
    go(f"models/m?window=21600&until={int(stage.now)}")
    expect(status(page)).to_have_text("Watching")
    expect(page.locator(".section")).to_contain_text("of 3 layers differ")
    expect(page.locator(".section")).not_to_contain_text("statistics are wrong")
    ok(stage.server.http.delete("/v1/models/m/snapshots/good"), 204)  # so each layer takes a command of its own
    for layer in ("m.1", "m.4"):
        site.layers[layer].running_mean += 2
    site.publish("prod")
    site.run(2)
    mend("&&", "m.1", "m.4")


@pytest.mark.slow
def test_a_past_day_shows_its_silence_and_its_incident(page, stage, go):
    table = Table(stage, unique_name("quiet")).learnt()
    stage.run(3, lambda: None)
    table.run(4)
    [incident] = table.incidents
    go(f"layers/{table.name}?window=86400")
    expect(page.locator(".section")).to_contain_text("No inference traffic in this window.")
    expect(card(page, "Traffic").locator(".strip")).to_be_hidden()
    page.get_by_label("Up to").fill(f"{incident['end'][:10]}T23:59")
    until = seconds(f"{incident['end'][:10]}T23:59Z")
    expect(page).to_have_url(re.compile(f"until={until}"))
    rows = stage.read(f"layers/{table.name}/drift", window=86400, until=until)["samples"]
    expect(page.locator(".section")).to_contain_text(f"in {rows:,} rows")
    assert rows >= 800
    expect(card(page, "Traffic").locator(".strip")).to_be_visible()
    page.get_by_role("link", name="Now").click()
    expect(page.locator(".section")).to_contain_text("No inference traffic in this window.")

    page.get_by_role("link", name=incident["summary"]).click()
    reading = read_chart(page, "Rows in each step", *["ArrowLeft"] * 4)
    expect(reading).to_contain_text("Rows0Usual200Incidentsilent")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda stage, name: stage.patch(name, step=2 * stage.step), "made the alarm learn anew. The fault may go on"),
        (lambda stage, name: stage.engine.commit(writes.delete(name)), "Nothing shows that the fault was mended."),
        (lambda stage, name: stage.patch(name, paused_until=stage.now + 1e7), "this stays open even if it is mended"),
    ],
    ids=["new step", "deletion", "pause"],
)
def test_a_page_does_not_say_that_a_fault_is_over_when_it_is_not(page, stage, go, act, words):
    table = Table(stage).learnt()
    table.run(2, (40, 0))
    [incident] = table.incidents
    act(stage, table.name)
    stage.skip(stage.step)
    go(f"incidents/{incident['id']}")
    expect(card(page, "What to do")).to_contain_text(words)


@pytest.mark.slow
def test_two_faults_in_one_feed_lead_to_each_other_and_a_long_one_marks_its_left_out_time(page, stage, go):
    table = Table(stage, unique_name("Bulk.t"), source="Oslo").learnt()
    table.run(110, (40, 0))
    table.run(2, (40, 9))
    later, earlier = table.incidents
    go(f"incidents/{later['id']}")
    rows_of(page, "Also open here").get_by_role("link").click()
    expect(heading(page)).to_have_text(earlier["summary"])
    expect(page.locator(".chart .cut").first).to_contain_text("not shown")
    for text, found in (("bulk", table.name), ("oslo", "Oslo")):
        go(f"?q={text}")
        expect(rows_of(page, "Layers and models").locator("td:first-child a")).to_have_text([found])
    go("incidents?q=bulk")
    expect_incidents(rows_of(page, "The newest first"), [later, earlier])


@pytest.mark.slow
def test_a_tally_counts_all_that_it_names_and_brings_them_into_view(page, stage, go):
    team = unique_name("team")
    tables = [Table(stage, f"{team}.t{number}") for number in range(7)]
    stage.run(13, lambda: [table.send() for table in tables])
    stage.run(2, lambda: [table.send((40 * (place < 3), 0)) for place, table in enumerate(tables)])
    for table in tables:
        refused(stage.server.http.post(f"/v1/layers/{table.name}/infer", json={"data": [[1]]}), 422)
    page.set_viewport_size(PHONE)
    go(f"?model={team}")
    expect(heading(page)).to_have_text("3 open incidents")
    page.get_by_role("link", name="7 refused").click()
    rows = rows_of(page, "Layers and models")
    expect(rows.locator(".badge")).to_have_text(["Incident"] * 3 + ["Refused"] * 4)
    expect(rows.first).to_be_in_viewport()


@pytest.mark.slow
def test_a_tables_keys_go_back_with_it(page, stage, go):
    shops = Shops(stage)
    models = f"/v1/models/{shops.name}"
    ok(stage.server.http.put(f"{models}/snapshots/good"), 201)
    shops.run(13)
    records = [{"shop": shop, "x": 9e4, "y": 5} for shop in SHOPS] * 50
    ok(stage.server.http.post(f"{models}/observe?key=shop", json={"data": records}))
    shops.run(2)
    go(f"incidents/{shops.incidents[0]['id']}")
    expect(heading(page)).to_contain_text("statistics")
    paste(page, "rollback", in_a_shell=True)
    shops.run(4)
    assert {each["state"] for each in shops.incidents} == {"ended"}
    assert stage.read(f"layers/{shops.name}.Rome")["running_mean"][0] < 200


@pytest.mark.slow
def test_a_model_that_runs_in_train_mode_is_told_so(page, stage, go):
    site = Site(stage)
    site.run(16)
    site.run(2, altered={"m.1": "training"})
    [incident] = stage.read("incidents", name="m", open=True)["incidents"]  # an earlier test's model had this name
    go("models/m")
    rows_of(page, "Incidents").get_by_role("link", name="train mode").click()
    expect(card(page, "What to do")).to_contain_text(incident["advice"][0]["text"])
