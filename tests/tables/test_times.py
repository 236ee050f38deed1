"""The time column: as `TimeColumn` reads it, and as the commands and the client do."""

import json
from datetime import UTC, date, datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import bn_client
from bn_cli import main
from bn_core.options import Caller
from bn_core.times.column import TimeColumn


def read(cells, time_format=None, zone=None):
    column = TimeColumn("when", time_format, zone, caller=Caller.COMMAND)
    seconds = column.seconds(pa.array(cells), lambda place: place + 2)
    return [f"{datetime.fromtimestamp(each, UTC):%Y-%m-%d %H:%M:%S}" for each in seconds.tolist()]


@pytest.mark.parametrize(
    "cell",
    [
        "2025-03-14T15:30:00Z",
        "2025-03-14 16:30:00.000 +0100",
        "2025-03-14 16:30:00+01",
        "2025-03-14 16:30:00 GMT+1",
        "2025-03-14T21:00:00.123456789012+05:30",
        "2025-03-14T16:30:00+01:00[Europe/Berlin]",
        "2025-03-14 16:30:00 +0100 CET",
        "2025-03-14 15:30:00,250",
        "2025/3/14 15:30",
        "2025.03.14 15.30.00",
        "2025-03-14 03:30:00 PM",
        "3/14/2025 3:30\u202fp.m.",
        "14.03.2025 15:30",
        "14 Mar 2025 15:30",
        "14-MAR-25 03.30.00.000000 PM",
        "March 14th, 2025 at 3:30 PM",
        "Fri, 14 Mar 2025 15:30:00 GMT",
        "Fri Mar 14 15:30:00 UTC 2025",
        "Fri Mar 14 2025 16:30:00 GMT+0100 (Central European Standard Time)",
        "14/Mar/2025:16:30:00 +0100",
        "20250314T153000Z",
        "2025-W11-5T15:30:00",
        " 2025-03-14 15:30 utc ",
        "20250314153000",
        1_741_966_200_000,
        1_741_966_200_000_000,
        1_741_966_200_999_999_999,
        "1741966200000000000",
        1_741_966_200.5,
    ],
)
def test_a_time_with_one_reading_is_read(cell):
    assert read([cell]) == ["2025-03-14 15:30:00"]


def test_one_cell_settles_the_order_of_a_column():
    assert read(["3/4/2025", "3/14/2025"]) == ["2025-03-04 00:00:00", "2025-03-14 00:00:00"]
    assert read(["3/4/2025", "14/3/2025"]) == ["2025-04-03 00:00:00", "2025-03-14 00:00:00"]
    assert read(["2025/3/4 9:05", "2025-03-04", "2025-03-04 24:00"]) == [
        "2025-03-04 09:05:00",
        "2025-03-04 00:00:00",
        "2025-03-05 00:00:00",
    ]


@pytest.mark.parametrize(
    ("cell", "readings"),
    [
        ("03/04/2025", {"%d/%m/%Y": "2025-04-03 00:00", "%m/%d/%Y": "2025-03-04 00:00"}),
        (2503141530, {"%s": "2049-04-27 13:05", "%y%m%d%H%M": "2025-03-14 15:30"}),
        ("202503141530", {"%s": "1976-06-01 18:52", "%Y%m%d%H%M": "2025-03-14 15:30"}),
    ],
)
def test_two_readings_are_refused_and_each_offered_format_gives_its_own(cell, readings):
    with pytest.raises(bn_client.InvalidInput, match="the time column 'when' has two readings") as refusal:
        read([cell])
    for time_format, time in readings.items():
        assert f"{time} with --time-format {time_format!r}" in str(refusal.value)
        assert read([cell], time_format)[0].startswith(time)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["2025-03-14", ""], {}, "is empty in row 3"),
        (["2025-03-14", "now"], {}, "'now' in row 3"),
        (["2025-02-28", "2025-02-30"], {}, "'2025-02-30' in row 3"),
        (["14/3/2025", "3/14/2025"], {}, "'3/14/2025' in row 3"),
        (["2025-03-14 15:30 CET"], {}, "UTC, GMT and those of --zone"),
        (["2025-03-14 15:30 PST"], {"zone": "Europe/Berlin"}, "UTC, GMT and CET, CEST"),
        (["14. Januar 2025"], {"time_format": "%d. %B %Y"}, "Months are read in English"),
        (["Mar 14 15:30:00"], {"time_format": "%b %d %H:%M:%S"}, "is no format with a year"),
        (["3/14/2025 3:30 PM"], {"time_format": "%m/%d/%Y %H:%M %p"}, "would lose AM and PM"),
        (["2012-03-14 15:30 MSK"], {"zone": "Europe/Moscow"}, "'2012-03-14 15:30 MSK' in row 2"),
        ([202503, 202504], {}, "has two readings"),
        (["15:30"], {}, "is no time"),
        (["2025-03-14"], {"time_format": "%d/%m/%Y"}, "does not fit --time-format '%d/%m/%Y'"),
        (["2025-03-14"], {"time_format": "YYYY-MM-DD"}, "is no format"),
        (["2025-03-14"], {"time_format": "%Y%Q"}, "cannot be used"),
        ([date(2025, 3, 14)], {"time_format": "%Y-%m-%d"}, "leave --time-format out"),
        (["2025-03-14"], {"zone": "Berlin"}, "--zone must name a zone"),
        ([True], {}, "has the type 'bool'"),
    ],
)
def test_what_is_no_time_is_named(cells, options, message):
    with pytest.raises(bn_client.InvalidInput) as refusal:
        read(cells, **options)
    assert message in str(refusal.value)


def test_a_zone_applies_to_wall_clocks_alone():
    cells = ["2025-01-14 16:30", "2025-07-14 17:30", "2025-07-14 17:30 CEST", "2025-07-14 15:30Z"]
    assert {time[11:] for time in read(cells, zone="Europe/Berlin")} == {"15:30:00"}
    assert read([datetime(2025, 1, 14, 16, 30)], zone="Europe/Berlin") == ["2025-01-14 15:30:00"]
    assert read(["2025-03-14T15:30Z"], "%Y-%m-%dT%H:%MZ", "Europe/Berlin") == ["2025-03-14 15:30:00"]
    assert read(["45730,6875"], "excel", "Europe/Berlin") == ["2025-03-14 15:30:00"]
    assert read([1_741_966_200_000], zone="Europe/Berlin") == ["2025-03-14 15:30:00"]


def feed(times, rows=30):
    when = np.repeat(times, rows)
    return pd.DataFrame({"when": when, "x": np.random.default_rng(0).normal(size=len(when))})


@pytest.fixture
def backtest(tmp_path, capfd):
    """The report on a table or a file, with what was noted beside it."""

    def backtest(table, step, *flags):
        if isinstance(table, pd.DataFrame):
            table.to_csv(path := tmp_path / "feed.csv", index=False)
            table = path
        status = main(["backtest", str(table), "--time", "when", "--step", step, "--json", *flags])
        printed = capfd.readouterr()
        assert status in (0, 3), printed.err
        return json.loads(printed.out) | {"notes": printed.err}

    return backtest


LISBON = pd.date_range("2025-08-15", "2025-11-15", tz="Europe/Lisbon")
BERLIN_SPRING = pd.date_range("2025-03-01", "2025-04-05", freq="h", tz="Europe/Berlin").tz_localize(None)
BERLIN_AUTUMN = pd.date_range("2025-10-01", "2025-11-02", freq="h", tz="Europe/Berlin").tz_localize(None)


@pytest.mark.parametrize(
    ("times", "step", "flags"),
    [
        (LISBON, "1d", []),
        (LISBON.tz_localize(None), "1d", ["--zone", "Europe/Lisbon"]),
        (pd.date_range("2025-01-15", "2025-04-15", tz="Europe/Lisbon"), "1d", []),
        (BERLIN_SPRING, "1h", []),
        (BERLIN_SPRING, "1h", ["--zone", "Europe/Berlin"]),
        (BERLIN_AUTUMN, "1h", []),
        (BERLIN_AUTUMN, "1h", ["--zone", "Europe/Berlin"]),
        (pd.date_range("2025-02-10", "2025-03-15", freq="h", tz="America/Denver").tz_localize(None), "1h", []),
    ],
)
def test_a_change_of_the_clocks_opens_no_incident(backtest, times, step, flags):
    assert backtest(feed(times), step, *flags)["incidents"] == []


def test_an_hour_without_rows_on_another_night_is_still_an_outage(backtest):
    [incident] = backtest(feed(BERLIN_SPRING.drop("2025-03-26 02:00")), "1h")["incidents"]
    assert (incident["start"], incident["reasons"]) == ("2025-03-26T02:00:00Z", ["silent"])


@pytest.mark.parametrize("year", [1800, 1969, 2150])
def test_a_fault_is_found_in_any_year(backtest, year):
    table = feed(pd.date_range(f"{year}-11-01", periods=90))
    table.loc[table.when == f"{year}-12-20", "x"] += 50
    assert [each["start"] for each in backtest(table, "1d")["incidents"]] == [f"{year}-12-20T00:00:00Z"]


def test_one_stray_time_does_not_use_up_the_learning(backtest):
    table = feed(pd.date_range("2025-01-01", periods=45))
    table.loc[7, "when"] = pd.Timestamp("2023-01-01")
    report = backtest(table, "1d")
    assert (report["judged"], report["incidents"]) == (30, [])
    assert "left out 1 row from 2023-01-01" in report["notes"]


def test_the_order_of_a_long_file_may_be_settled_by_its_last_rows(backtest):
    table = feed(pd.date_range("2025-03-01", "2025-03-13", freq="6h"), 6000)
    table["when"] = table.when.dt.strftime("%m/%d/%Y %H:%M")
    assert backtest(table, "6h")["steps"] == 49


def test_a_workbook_time_counts_as_excel_shows_it(backtest, tmp_path, cli):
    book = openpyxl.Workbook()
    book.active.append(["when", "x"])
    table = feed(pd.date_range("2025-03-14", periods=30, freq="h"))
    table.loc[table.when == "2025-03-14 14:00", "when"] -= pd.Timedelta("4ms")
    for row in table.itertuples():
        book.active.append([row.when.to_pydatetime(), row.x])
    book.save(tmp_path / "feed.xlsx")
    assert backtest(tmp_path / "feed.xlsx", "1h")["incidents"] == []
    cli("fit", "feed.xlsx")
    assert "T13:59:59.996" in cli("transform", "feed.xlsx").out


@pytest.mark.parametrize("as_arrow", [False, True])
def test_the_client_takes_a_time_from_the_index_with_a_format_and_a_zone(server, cli, as_arrow):
    table = feed(pd.date_range("2025-03-01 00:30", periods=10))
    table.loc[table.when == "2025-03-05 00:30", "x"] = 7.0
    table = table.assign(when=table.when.dt.strftime("%d/%m/%Y %H:%M")).set_index("when")
    table = pa.Table.from_pandas(table) if as_arrow else table
    with bn_client.Client(server.url) as client:
        with pytest.raises(bn_client.InvalidInput, match="time_format='%d/%m/%Y %H:%M'"):
            client.fit(cli.layer.name, table, time="when", step=86_400)
        options = {"time_format": "%d/%m/%Y %H:%M", "zone": "Europe/Berlin"}
        fitted = client.fit(cli.layer.name, table, time="when", step=86_400, **options)
    assert fitted.config["feature_names"] == ["x"]
    assert [each["start"] for each in fitted.document["usual"]["set_aside"]] == ["2025-03-04T00:00:00Z"]
