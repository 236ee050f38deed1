"""Categories, relations and repeated rows: in a backtest, and in live traffic by every way in."""

import io
import json
import pickle
import sqlite3
import time
from contextlib import closing

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from bn_cli import main
from bn_client import Client, InvalidInput, summarize
from bn_core.profile.categories import Cells, Counts, counts_by_step, value_of
from tests.client.proxy import Proxy
from tests.support.api import ok, unique_name
from tests.support.programs import eventually
from tests.support.server import Server, bnserve
from tests.support.trips import BY_DAY, FAULTS, date, day, trips

FLAGS = ["--time", "when", "--step", "1d", "--categories", "zip"]


@pytest.fixture
def backtest(tmp_path, capsys):
    def run(*days, flags=FLAGS):
        pd.concat(days).to_csv(tmp_path / "trips.csv", index=False)
        assert main(["backtest", str(tmp_path / "trips.csv"), *flags, "--learning", "35d", "--json"]) in (0, 3)
        return json.loads(capsys.readouterr().out)["incidents"]

    return run


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def history():
    return trips(40)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_opens_one_incident_in_its_first_step_and_is_named(backtest, history, fault):
    spoil, reasons, words = FAULTS[fault]
    [incident] = backtest(history, spoil(day(40)), trips(5, first=41))
    assert (incident["start"][:10], incident["end"][:10]) == ("2021-02-13", "2021-02-14")
    assert (incident["reasons"], words in incident["summary"]) == (reasons, True), incident["summary"]


def test_a_step_that_repeats_the_last_in_another_order_is_told(backtest, history):
    again = day(39).assign(when=date(40)).sample(frac=1, random_state=0)
    [incident] = backtest(history, again, trips(5, first=41))
    assert incident["summary"] == "In trips.csv, the rows are the same as in the step before."


def test_two_columns_that_trade_places_within_their_ranges_are_named(backtest):
    rng, table = np.random.default_rng(0), trips(50)
    table["planned"] += (20 * np.sin(np.arange(50)) + rng.normal(0, 1, 50))[(table.when - date(0)).dt.days]
    table["actual"] = table.planned + rng.normal(3, 1, len(table)).round(1)
    is_swapped = table.when.dt.floor("D") == date(44)
    table.loc[is_swapped, ["planned", "actual"]] = table.loc[is_swapped, ["actual", "planned"]].to_numpy()
    [incident] = backtest(table)
    assert (incident["reasons"], "below that of planned, and has never been" in incident["summary"]) == (
        ["relation"],
        True,
    )


def test_a_lasting_rename_is_accepted_and_the_column_stays_watched(backtest, history):
    later = trips(90, first=40).replace("UA", "United")
    later.loc[later.when.dt.floor("D") == date(120), "carrier"] = later.carrier.str.lower()
    assert [(x["start"][:10], x["ended_by"]) for x in backtest(history, later)] == [
        ("2021-02-13", "lasting"),
        ("2021-05-04", "mended"),
    ]


def test_a_rare_value_that_becomes_common_is_not_missed_on_the_days_without_it(backtest):
    days = [day(number) for number in range(120)]
    for own in days[::7]:
        own.loc[: 10 + 2 * (own.when[0] - date(0)).days // 7, "carrier"] = "Charter"
    assert backtest(*days) == []


def test_excluded_and_unchosen_text_is_no_category(backtest, history):
    broken = FAULTS["one value"][0](day(40))
    assert backtest(history, broken, day(41), flags=[*FLAGS, "--exclude", "carrier"]) == []
    assert backtest(history, broken, day(41), flags=[*FLAGS[:4], "--columns", "distance,email"]) == []


@pytest.mark.parametrize(
    ("value", "cells"),
    [
        ("7", [7, 7.0, "7", " 7.0 ", np.int8(7), np.float32(7)]),
        ("07", ["07"]),
        ("true", [True, "True", "TRUE", np.True_]),
        (None, [None, "", "  ", "NULL", "n/a", np.nan]),
        ("x" * 99 + "…", ["x" * 10_000]),
    ],
)
def test_a_cell_has_one_meaning(value, cells):
    assert {value_of(cell) for cell in cells} == {value}


def test_a_column_is_counted_as_its_cells_are_one_by_one(rng):
    words = ["a", " a", "", None, 7, "7.0", *(f"id{number}" for number in range(40))]
    codes, starts = rng.integers(6, size=500) * rng.integers(1, 9, size=500), rng.integers(3, size=500)
    for start, found in counts_by_step(Cells(codes, lambda places: [words[x] for x in places]), starts).items():
        expected = Counts()
        for code in codes[starts == start]:
            expected.add(words[code])
        assert (found.rows, found.missing, found.values) == (expected.rows, expected.missing, expected.values)


def as_csv(http, name, rows):
    text = rows.rename(columns=str.upper).to_csv(index=False)
    answer = ok(http.post(f"/v1/layers/{name}/infer", content=text, headers={"Content-Type": "text/csv"}))
    return pd.read_csv(io.StringIO(answer.text)).rename(columns=str.lower)


def as_json(http, name, rows):
    return pd.DataFrame(
        ok(http.post(f"/v1/layers/{name}/infer", json={"data": rows.to_dict("records")})).json()["data"]
    )


def locally(client, name, rows, as_records):
    with client.local(name) as first, pickle.loads(pickle.dumps(first)) as layer:
        return pd.DataFrame([*map(layer.infer, rows.to_dict("records"))]) if as_records else layer.infer(rows)


WAYS = {
    "JSON": lambda client, http, name, rows: as_json(http, name, rows),
    "CSV": lambda client, http, name, rows: as_csv(http, name, rows),
    "records": lambda client, http, name, rows: pd.DataFrame(client.infer(name, rows.to_dict("records"))),
    "pandas": lambda client, http, name, rows: client.infer(name, rows.astype({"carrier": "category", "zip": float})),
    "Polars": lambda client, http, name, rows: client.infer(name, pl.from_pandas(rows)).to_pandas(),
    "Arrow": lambda client, http, name, rows: client.infer(name, pa.table(rows.astype({"zip": str}))).to_pandas(),
    "local frame": lambda client, http, name, rows: locally(client, name, rows, as_records=False),
    "local records": lambda client, http, name, rows: locally(client, name, rows, as_records=True),
}


def in_short_steps(history):
    return history.assign(when=date(0) + pd.to_timedelta((history.when - date(0)).dt.days * 2, "s"))


def test_every_way_in_carries_categories_and_rows_without_them_say_nothing(client, http, history):
    features, names = ["distance", "minutes", "planned", "actual"], {way: unique_name() for way in [*WAYS, "without"]}
    summary = summarize(in_short_steps(history), time="when", step=2, categories=["zip"])
    for name in names.values():
        assert client.fit(name, summary).categories == ["zip", "carrier", "email"]
    rows = day(40).drop(columns="when").replace("UA", "United").assign(email="secret@example.org")
    client.infer(names["without"], rows, extra="ignore", record=False)
    client.infer(names["without"], rows[features])
    for way, send in WAYS.items():
        pd.testing.assert_frame_equal(
            send(client, http, names[way], rows), client.infer(names[way], rows[features], record=False)
        )
    for way in WAYS:
        [incident] = eventually(lambda way=way: client.incidents(names[way]))
        assert {x.name: x.reasons for x in incident.channels} == {
            "carrier": ["mix", "new_values"],
            "email": ["stuck"],
        }, way
    assert client.incidents(names["without"]) == []


def test_a_later_fit_without_a_category_refuses_no_caller_of_the_earlier_one(client, history):
    client.fit(name := unique_name(), history, **BY_DAY, categories=["zip"], snapshot="v1")
    client.fit(name, history.drop(columns="carrier"), **BY_DAY, replace=True)
    assert client.alarm(name).categories == ["zip", "carrier", "email"]
    assert len(client.infer(name, day(40).drop(columns="when"), snapshot="v1").columns) == 4


def test_bad_categories_are_refused_by_their_cause(client, http, history):
    client.fit(name := unique_name(), history, **BY_DAY)
    with pytest.raises(InvalidInput, match="distance"):
        client.patch_alarm(name, categories=["distance"])
    with pytest.raises(InvalidInput, match="postcode"):
        client.fit(unique_name(), history, **BY_DAY, categories=["postcode"])
    refusal = http.post(f"/v1/layers/{name}/infer", json={"data": [{"distance": 1, "carrier": ["UA"]}]})
    assert (refusal.status_code, "is a category" in refusal.json()["detail"]) == (422, True)


def test_personal_and_rare_values_are_nowhere(tmp_path, history):
    """Some customers fill a tenth of each day, and the rare carriers are in every report."""
    history, broken = in_short_steps(history), FAULTS["renamed"][0](day(40)).drop(columns="when")
    history.to_csv(tmp_path / "history.csv", index=False)
    broken.to_csv(tmp_path / "day.csv", index=False)
    with Server(tmp_path, log_level="debug") as server, Proxy(server.url) as proxy, Client(proxy.url) as client:
        times = ["--time", "when", "--step", "2s"]
        printed = [bnserve("fit", "a", "history.csv", *times, cwd=tmp_path, url=proxy.url)]
        client.fit("b", summarize(history[:5000], time="when", step=2) + summarize(history[5000:], time="when", step=2))
        printed += [bnserve("check", "a", "day.csv", "-o", "check.html", cwd=tmp_path, url=proxy.url)]
        with client.local("b") as layer:
            layer.record(broken)
            layer.infer(broken.to_dict("records"))
        sent = [request.content for request in proxy.requests]
        client.infer("a", broken), client.infer("a", broken.to_dict("records"))
        assert not any(b"@example" in request.content for request in proxy.requests)
        as_json(server.http, "a", broken), as_csv(server.http, "a", broken)
        eventually(
            lambda: {(x.name, x.delivery) for x in client.incidents()} >= {("a", True), ("a", False), ("b", False)}
        )
        time.sleep(1)
        routes = ["/metrics", "/v1/incidents", "/v1/layers/a/alarm", "/v1/layers/b/alarm"]
        shown = [
            ok(server.http.get(x)).content
            for x in [*routes, *(f"/v1/incidents/{x.id}/evidence" for x in client.incidents())]
        ]
        printed += [bnserve("backup", "backup.db", cwd=tmp_path, store=server.settings["store"])]
    printed += [bnserve("backtest", "history.csv", *times, "-o", "backtest.html", cwd=tmp_path)]
    assert [each.returncode for each in printed] == [0, 3, 0, 0]
    files = [path.read_bytes() for path in tmp_path.iterdir() if path.suffix != ".csv" and path.is_file()]
    with closing(sqlite3.connect(tmp_path / "backup.db")) as backup:
        assert b"United" in b"".join(
            row[0] for row in backup.execute("SELECT record FROM bn_feeds")
        )  # it is not encoded
    everything = b"".join([*sent, *shown, *files, *((x.stdout + x.stderr).encode() for x in printed)])
    assert b"United" in everything and b"secret" not in everything.lower()


@pytest.mark.parametrize("kind", ["in parts", "sparse", "few addresses", "later"])
def test_text_that_may_be_personal_stays_private(client, history, kind):
    number, name = (history.when - date(0)).dt.days, unique_name()
    people = {
        "in parts": "person " + (number * 25 + history.index % 25).astype(str),
        "sparse": ("person " + history.index.astype(str)).where(history.index % 150 == 0),
        "few addresses": "person" + (history.index % 5).astype(str) + "@example.org",
        "later": "person " + (history.index % 5).astype(str),
    }
    table = history.assign(email=people[kind])
    if kind == "later":
        client.fit(name, history, **BY_DAY)
    if kind == "in parts":
        table = sum(summarize(own, **BY_DAY) for _, own in table.groupby(number))
    client.fit(name, table, **BY_DAY)
    common = client.alarm(name).common_values
    assert (common["email"], len(common["carrier"])) == (None, 4)


def test_a_local_layer_tells_of_copies_and_of_a_loose_column(client, history):
    summary, rows = summarize(in_short_steps(history), time="when", step=2), day(40).drop(columns="when")
    names = {fault: client.fit(unique_name(), summary).name for fault in ("copies", "shuffled")}
    for fault, name in names.items():
        with client.local(name) as layer:
            layer.record(FAULTS[fault][0](rows))
    for fault, name in names.items():
        assert eventually(lambda name=name: client.incidents(name))[0].reasons == FAULTS[fault][1]
