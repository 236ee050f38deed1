"""`bnserve backtest`, `fit --time` and `compare --unusual`."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from bn_cli import main
from tests.alarm.test_routes import fits_the_document
from tests.support.api import SAFETENSORS, HttpLayer, ok, refused, unique_name
from tests.support.server import Server

BY_DAY = ("--time", "when", "--step", "1d")


def sales(days=45):
    """Three shops, shuffled. `price` is stuck on 5 March, and Zürich's is in cents on 2 and 3 April."""
    rng, rows = np.random.default_rng(0), 24 * 5 * days
    when = pd.Timestamp("2013-03-01") + pd.to_timedelta(np.arange(rows) * 720, "s")
    table = pd.DataFrame({"when": when, "shop": np.resize(["Zürich", "Oslo", "Bern"], rows)})
    table["price"] = (rng.lognormal(3, 0.2, rows) * table.shop.map({"Zürich": 1, "Oslo": 2, "Bern": 4})).round(2)
    table["items"] = 1 + rng.poisson(3, rows)
    day = table.when.dt.strftime("%m-%d")
    table.loc[day == "03-05", "price"] = 9.99
    table.loc[day.isin(["04-02", "04-03"]) & (table.shop == "Zürich"), "price"] *= 100
    return table.sample(frac=1, random_state=0)


@pytest.fixture
def run(capsys, tmp_path):
    """Runs a command in which the table stands for a CSV of it, and returns its status and output."""

    def run(*arguments):
        for each in arguments:
            if isinstance(each, pd.DataFrame):
                each.to_csv(tmp_path / "sales.csv", index=False)
        status = main([str(tmp_path / "sales.csv" if isinstance(x, pd.DataFrame) else x) for x in arguments])
        return status, "".join(capsys.readouterr())

    return run


def found(run, table, *flags):
    status, output = run("backtest", table, *BY_DAY, "--json", *flags)
    assert status in (0, 3), output
    return [(each["key"], each["start"][:10], each["end"][:10]) for each in json.loads(output)["incidents"]]


def test_a_backtest_needs_no_server_and_names_the_key(run):
    status, output = run("backtest", sales(), *BY_DAY, "--by", "shop")
    assert status == 3
    assert "  2013-03-05 00:00:00  stuck" in output
    assert "ended  2013-04-02 00:00:00 to 2013-04-04 00:00:00 UTC" in output
    assert "In key Zürich of sales.csv, price has risen by" in output
    assert output.endswith("1 incident in the 30 steps that followed.\n")
    assert found(run, sales()) == [(None, "2013-04-02", "2013-04-04")]
    status, output = run("backtest", sales(30), *BY_DAY, "--learning", "14d", "--json")
    assert (status, json.loads(output)) == (
        0,
        {"steps": 30, "judged": 16, "unjudged": {"rows": 0, "keys": 0}, "incidents": []},
    )


def seconds(when):
    return (when - pd.Timestamp(0)) // pd.Timedelta("1s")


TIMES = {
    "T and Z": lambda when: when.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "an offset": lambda when: (when + pd.Timedelta("9h")).dt.strftime("%Y-%m-%d %H:%M:%S.%f+09:00"),
    "a named zone": lambda when: when.dt.strftime(" %Y-%m-%d %H:%M utc"),
    "dates": lambda when: when.dt.date,
    "slashes": lambda when: when.dt.strftime("%Y/%m/%d %H:%M"),
    "the day first": lambda when: when.dt.strftime("%d/%m/%Y"),
    "seconds": seconds,
    "fractions": lambda when: seconds(when) + 0.25,
    "milliseconds": lambda when: seconds(when) * 1000,
    "zoned": lambda when: when.dt.tz_localize("UTC").dt.tz_convert("America/New_York"),
    "nanoseconds": lambda when: when.astype("datetime64[ns]") + pd.Timedelta("719.999999999s"),
}


@pytest.mark.parametrize("form", TIMES)
def test_every_form_of_time_gives_the_same_incidents(run, tmp_path, form):
    table = sales().assign(when=lambda table: TIMES[form](table.when))
    table.to_parquet(tmp_path / "sales.parquet")
    assert found(run, table) == found(run, tmp_path / "sales.parquet") == [(None, "2013-04-02", "2013-04-04")]


def with_times(change):
    return lambda table: table.assign(when=change(table.when))


BAD_FILES = {
    "has no time column 'when'; it has": lambda table: table.rename(columns={"when": "date"}),
    "is empty in row 2; give every row its time": with_times(lambda when: ""),
    "is empty in row 5;": with_times(lambda when: when.mask(np.arange(len(when)) == 3)),
    "is no time from 1748 to 2191": with_times(lambda when: when.dt.strftime("%A")),
    "with --time-format '%Y%m%d'": with_times(lambda when: when.dt.strftime("%Y%m%d")),
    "with --time-format 'excel'": with_times(lambda when: seconds(when) / 86_400 + 25_569),
    "is not written as the other rows are": with_times(lambda x: seconds(x) * np.resize([1, 1000], len(x))),
    "takes 7 steps of 20 rows or more, and the history has": lambda table: table[table.when < "2013-03-05"],
    "there are no rows": lambda table: table[:0],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_time_or_a_short_history_is_named_and_changes_nothing(run, server, http, message):
    table, name = BAD_FILES[message](sales()), unique_name()
    for command in (["backtest"], ["fit", "--url", server.url, "--by", "shop", name]):
        status, output = run(*command, table, *BY_DAY)
        assert (status, output.count("\n"), message in output) == (1, 1, True), output
    assert ok(http.get("/v1/layers", params={"prefix": name})).json()["layers"] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step", "1s"], "a step is 2 seconds to 7 days long"),
        (["--step", "2s"], "which is over 1,000,000 steps"),
        (["--learning", "50d"], "leaves nothing to judge"),
        (["--learning", "2d"], "--learning says how much of the file is history"),
        (["--by", "when"], "cannot be both the key and the time"),
    ],
)
def test_flags_that_cannot_work_say_why(run, flags, message):
    status, output = run("backtest", sales(), *BY_DAY, *flags)
    assert (status, message in output) == (1, True), output


def test_a_fit_with_time_leaves_no_learning_to_wait_for(run, server, http):
    layer, table, url = HttpLayer(http, unique_name()), sales(), ("--url", server.url)
    history, day = table[table.when < "2013-03-25"], table.when.dt.strftime("%m-%d")
    assert run("fit", layer.name, history, "--time", "when", *url) == (
        1,
        "bnserve: --time and --step go together, as in --time departed --step 1h\n",
    )
    status, output = run("fit", layer.name, history, *BY_DAY, "--by", "shop", "--json", *url)
    usual = json.loads(output)["usual"]
    assert (status, usual["steps"], usual["feeds"]) == (0, 24, 4)
    assert {(each["start"], each["channels"][0]["name"]) for each in usual["set_aside"]} == {
        ("2013-03-05T00:00:00Z", "price")
    }
    assert layer.document()["config"]["feature_names"] == ["price", "items"]
    assert layer.document()["running_mean"][0] == pytest.approx(history.price.mean())
    assert (ok(layer.get("alarm")).json()["step"], layer.is_watched()) == (86_400, True)
    for when, expected in (("03-28", 0), ("03-05", 3), ("04-02", 3)):
        assert run("compare", layer.name, table[day == when], "--unusual", *url)[0] == expected


def test_compare_cannot_say_what_is_unusual_before_anything_is_learnt(run, server):
    name, url = unique_name(), ("--url", server.url)
    run("fit", name, sales(10), *url)
    assert run("compare", name, sales(10), *url)[0] == 0
    status, output = run("compare", name, sales(10), "--unusual", *url)
    assert (status, "has not learnt what is usual yet" in output) == (1, True)


def test_changing_a_step_that_was_set_needs_admin(run, tmp_path, monkeypatch):
    with Server(tmp_path, api_keys="writer:write,root:admin") as server:
        server.http.headers["Authorization"] = "Bearer root"
        layer, versions = HttpLayer(server.http, "a"), []
        for key, step, status in (("writer", "1d", 0), ("writer", "1d", 0), ("writer", "12h", 1), ("root", "12h", 0)):
            monkeypatch.setenv("BN_API_KEY", key)
            assert run("fit", "a", sales(10), "--time", "when", "--step", step, "--url", server.url)[0] == status
            versions.append(layer.document()["version"])
        assert (versions, ok(layer.get("alarm")).json()["step"]) == ([1, 2, 2, 3], 43_200)


def head(**changes):
    table = {"config": {"num_features": 1}, "whole": {"count": 160, "mean": [0], "var": [1]}, "step": 60} | changes
    return {"table": np.frombuffer(json.dumps(table).encode(), np.uint8)}


GOOD_HISTORY = {
    **head(),
    "start": 60 * np.arange(8),
    "key": np.full(8, -1),
    "rows": np.full(8, 20),
    "moments": np.tile([[20.0], [0.0], [20.0]], (8, 1, 1)),
    "sampled": np.full(8, 20),
    "sample": np.resize([-1.0, 1.0], (160, 1)),
}


@pytest.mark.parametrize(
    "wrong",
    [
        head(step=1),
        head(step=None),
        head(whole={"count": 160, "mean": [0, 0], "var": [1, 1]}),
        {"table": np.zeros(3)},
        {"start": np.full(8, -1)},
        {"start": 61 * np.arange(8)},
        {"start": np.zeros(8, int)},
        {"start": 60.0 * np.arange(8)},
        {"key": np.zeros(8, int)},
        {"rows": np.full(8, 19)},
        {"rows": np.full(8, 2**62)},
        {"sampled": np.full(8, 19)},
        {"moments": np.full((8, 3, 1), np.nan)},
        {"moments": np.zeros((8, 3, 2))},
        {"sample": np.full((160, 1), np.inf)},
        head(keys=[1]),
        head(keys=["a", "a"]),
        {"more": np.zeros(1)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_table_is_refused(http, new_layer, wrong):
    layer = new_layer(1)
    refused(layer.post("fit", safetensors.numpy.save(GOOD_HISTORY | wrong), SAFETENSORS), 422)
    assert (ok(layer.get("alarm")).json()["step"], layer.document()["version"]) == (300, 0)
    fitted = ok(layer.post("fit", safetensors.numpy.save(GOOD_HISTORY), SAFETENSORS)).json()
    fits_the_document(http, "/v1/layers/{name}/fit", "post", fitted)
    assert fitted["usual"]["steps"] == 8
    assert "no steps" in refused(layer.post("traffic", safetensors.numpy.save(GOOD_HISTORY), SAFETENSORS), 422)
    counted = ok(layer.post("traffic", safetensors.numpy.save(head(step=None)), SAFETENSORS)).json()
    fits_the_document(http, "/v1/layers/{name}/traffic", "post", counted)
