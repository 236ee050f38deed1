"""The reports of `backtest -o` and `compare -o`, opened as files in Chromium and held against the commands' JSON."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from bn_cli import main
from tests.dashboard.pages import PHONE, card, fits_its_width, read_chart, rows_of
from tests.support.api import unique_name

HOSTILE = "</script><!--<img src=x>"
SHOPS = ["Zürich", "<b>Oslo</b>"]


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Runs a command with a report, and gives its JSON."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status):
        assert main([*arguments, "--json", "-o", "report.html"]) == status
        return json.loads(capfd.readouterr().out)

    return command


@pytest.fixture
def open_report(page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    address = (tmp_path / "report.html").as_uri()
    yield lambda: page.goto(address)
    assert {url for url in requests if not url.startswith("data:")} == {address}
    assert page.locator("main img, main b").count() == 0


def sales(rng, days, rows_a_day=200):
    times = pd.date_range("1999-12-01", periods=days).repeat(rows_a_day)
    values = {"price": rng.normal(100, 10, len(times)), HOSTILE: rng.normal(5, 1, len(times))}
    return pd.DataFrame({"day": times, "shop": np.resize(SHOPS, len(times)), **values})


def test_a_backtest_shows_each_column_and_each_incident(page, run, open_report, rng, browser, tmp_path):
    table = sales(rng, 90)
    table.loc[table.day.between("2000-01-20", "2000-01-21") & (table.shop == "Zürich"), "price"] *= 100
    table.loc[table.day == "2000-02-05", HOSTILE] = np.nan
    table[table.day != "2000-02-18"].to_parquet("<i>sales.parquet")
    incidents = run("backtest", "<i>sales.parquet", "--time", "day", "--step", "1d", "--by", "shop", status=3)[
        "incidents"
    ]
    assert [(each["key"], each["start"][:10]) for each in incidents] == [
        ("Zürich", "2000-01-20"),
        (None, "2000-02-05"),
        (None, "2000-02-18"),
    ]
    page.set_viewport_size(PHONE)
    open_report()
    expect(page.get_by_role("heading", level=1)).to_have_text("3 incidents in <i>sales.parquet")
    expect(page.locator("details .sentence")).to_have_text([each["summary"] for each in incidents])
    expect(page.locator("details small").first).to_contain_text("Thu 20 Jan 2000, for 2 d")
    charts = page.get_by_role("group", name="over the whole file")
    expect(charts.locator(".strip")).to_have_count(4)
    assert [path.get_attribute("d").count("Z") for path in charts.locator(".strip").all()] == [1, 1, 1, 1]
    assert fits_its_width(page)

    last_day = table[table.day == table.day.max()].price
    level = last_day.clip(*last_day.quantile([0.1, 0.9])).mean()
    reading = read_chart(page, "price over the whole file", "ArrowLeft")
    assert float(reading.locator("dd").first.inner_text()) == pytest.approx(level, abs=0.2)
    expect(read_chart(page, "price over", *["ArrowLeft"] * 38)).to_contain_text("Inkey Zürich")
    expect(charts.first.locator(".beyond")).to_contain_text("↑")  # so the ordinary days are not flattened
    reading = read_chart(page, "Rows over the whole file", *["ArrowLeft"] * 11)
    expect(reading).to_contain_text("Rows0Usual200Incidentsilent")
    page.keyboard.press("Enter")
    expect(page.locator("summary").last).to_be_focused()

    with browser.new_context(java_script_enabled=False) as viewer:
        plain = viewer.new_page()
        plain.goto((tmp_path / "report.html").as_uri())
        assert all(each["summary"] in plain.inner_text("main") for each in incidents)


@pytest.mark.slow
def test_a_backtest_leads_with_its_worst_incidents_and_draws_no_dots_without_room(page, run, open_report, rng):
    table = sales(rng, 100, rows_a_day=100)
    day = (table.day - table.day.min()).dt.days
    table.loc[day.isin([50, 60, 70, 80, 97, 98, 99]), "price"] *= 100
    table.loc[day.isin([40, 41, 42, 43]), "price"] *= 10  # the longest, and the slightest
    table[(day > 2) | (table.index % 10 == 0)].to_parquet("sales.parquet")  # so the first steps are judged as one
    incidents = run("backtest", "sales.parquet", "--time", "day", "--step", "1d", status=3)["incidents"]
    page.set_viewport_size(PHONE)
    open_report()
    expect(page.locator("button .sentence")).to_have_text([each["summary"] for each in incidents[1:]])
    expect(page.locator("button small").last).to_contain_text("Tue 7 Mar 2000, to the end")
    expect(page.locator("details")).to_have_count(6)
    expect(page.locator(".dots.plain").first).to_have_attribute("d", "")


@pytest.mark.slow
def test_a_long_calm_file_has_few_points_and_says_so(page, run, open_report, rng):
    times = pd.date_range("2026-01-01", periods=400, freq="h").repeat(25)
    wide = pd.DataFrame(rng.normal(size=(len(times), 120))).add_prefix("c")
    wide.assign(hour=times).to_parquet("wide.parquet")
    run("backtest", "wide.parquet", "--time", "hour", "--step", "1h", "--learning", "16d", status=0)
    open_report()
    expect(page.get_by_role("heading", level=1)).to_have_text("No incidents in wide.parquet")
    for remark in ("A point stands for 4 steps", "Only 100 of the 120 columns are charted."):
        expect(page.get_by_text(remark)).to_be_visible()
    expect(read_chart(page, "c0 over", "ArrowLeft")).to_contain_text("Its steps")


def test_a_comparison_shows_each_column_and_the_troubled_key(page, run, open_report, rng, server, capfd):
    name, url = unique_name(), ("--url", server.url)
    sales(rng, 30).drop(columns="day").to_parquet("normal.parquet")
    assert main(["fit", name, "normal.parquet", "--by", "shop", *url]) == 0
    capfd.readouterr()
    today = sales(rng, 20).drop(columns="day")
    today = pd.concat([today[today.shop == "Zürich"], today[today.shop != "Zürich"][:50].assign(**{HOSTILE: np.nan})])
    today.to_parquet("today.parquet")
    compared = run("compare", name, "today.parquet", "--by", "shop", *url, status=3)
    assert not compared["drifted"]
    open_report()
    expect(page.get_by_role("heading", level=1)).to_have_text("Drift in 1 of 2 keys.")
    expect(page.locator("main > header")).to_contain_text(f"today.parquet was compared with the layer {name} at")
    expect(rows_of(page, "Columns").locator(".score")).to_have_text(
        [f"{c['score']:.2f} σ" for c in compared["channels"]]
    )
    expect(rows_of(page, "Keys in trouble")).to_contain_text([f"<b>Oslo</b>: {HOSTILE} is missing in 100% of the rows"])
    expect(read_chart(page, "The values of <b>Oslo", "ArrowLeft")).to_have_text("MissingFile100%Baseline0%")
    expect(card(page, "price").locator(".density")).to_have_count(2)


@pytest.mark.slow
def test_a_comparison_without_a_baseline_draws_the_statistics(page, run, open_report, rng, server, new_layer):
    np.save("batch.npy", rng.normal([0, 3], 1, (500, 2)))
    run("compare", new_layer(2).name, "batch.npy", "--url", server.url, status=3)
    open_report()
    expect(rows_of(page, "Columns").first).to_contain_text("1 has moved from a mean of 0 to")
    expect(page.locator(".legend").first).to_have_text("statistics (bell curve from mean and σ)file")


def test_a_comparison_names_a_leaked_code_on_a_phone_and_without_scripts(
    page, run, open_report, rng, server, browser, tmp_path, capfd
):
    name, url, table = unique_name(), ("--url", server.url), sales(rng, 30).drop(columns=["day", "shop"])
    table.to_parquet("normal.parquet")
    assert main(["fit", name, "normal.parquet", *url]) == 0
    capfd.readouterr()
    table.assign(price=table.price.mask(table.index % 100 == 0, -999)).to_parquet("today.parquet")
    run("compare", name, "today.parquet", *url, status=3)
    page.set_viewport_size(PHONE)
    open_report()
    words = re.compile(r"price is -999 in about [\d.]+% of the rows, where [\d.]+ ± [\d.]+ is usual\.")
    expect(page.get_by_text(words)).to_be_visible()
    assert fits_its_width(page)
    with browser.new_context(java_script_enabled=False) as viewer:
        plain = viewer.new_page()
        plain.goto((tmp_path / "report.html").as_uri())
        assert words.search(plain.inner_text("main"))


def test_a_report_that_cannot_be_made_leaves_nothing(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backtest = ["backtest", "absent.csv", "--time", "t", "--step", "1d", "-o"]
    for output, cause in (
        ("nowhere/report.html", "cannot write nowhere/report.html"),
        ("a.html", "cannot read absent"),
    ):
        assert main([*backtest, output]) == 1
        assert cause in capfd.readouterr().err
    with pytest.raises(SystemExit):
        main([*backtest, "data.csv"])
    assert "must end in .html" in capfd.readouterr().err
    assert list(tmp_path.iterdir()) == []
