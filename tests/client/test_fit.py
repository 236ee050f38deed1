"""`client.fit`, summaries, and the flags that `bnserve fit` and `compare` share with them."""

import asyncio
import dataclasses
import json
import pickle
import random
import threading
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from bn_cli import main
from bn_client import AccessDenied, AsyncClient, Client, Conflict, InvalidInput, NotFound, summarize
from bn_core.profile.accumulator import Accumulator, Keys
from bn_core.profile.groups import Groups
from bn_engine import Engine
from bn_engine.layers.config import LayerConfig
from bn_engine.operations import alarms
from bn_engine.operations.conditions import Conditions
from bn_engine.operations.fitting import TableFit
from bn_engine.operations.measured_table import MeasuredTable
from tests.client.proxy import Proxy, drop_answer
from tests.support.api import unique_name
from tests.support.sales import BY_DAY_AND_SHOP, assert_fitted_to, assert_knows_the_shops, rank_error, sales
from tests.support.server import Server


@pytest.fixture
def name():
    return unique_name()


@pytest.fixture
def run(server, name, tmp_path, capsys):
    def run(command, table, *flags):
        table.to_csv(tmp_path / "sales.csv", index=False)
        status = main([command, name, str(tmp_path / "sales.csv"), "--url", server.url, *flags])
        return status, "".join(capsys.readouterr())

    return run


def in_shuffled_parts(table):
    parts = [summarize(table[start : start + 700], **BY_DAY_AND_SHOP) for start in range(0, len(table) + 700, 700)]
    random.Random(0).shuffle(parts)
    return sum(pickle.loads(pickle.dumps(part)) for part in parts)


@pytest.mark.parametrize("form", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas, in_shuffled_parts])
def test_every_form_of_a_table_teaches_the_same(client, name, form):
    table = sales()
    layer = client.fit(name, form(table), **BY_DAY_AND_SHOP)
    assert (layer.version, layer.config["feature_names"]) == (1, ["price", "items", "stamp"])
    assert (layer.document["keys"], layer.document["usual"]["steps"]) == (3, 20)
    assert_knows_the_shops(client, name, table)


def test_the_command_is_the_same_fit(client, name, run):
    assert run("fit", sales(), "--time", "when", "--step", "1d", "--by", "shop")[0] == 0
    assert_knows_the_shops(client, name, sales())
    assert client.get(name).config == client.fit(unique_name(), sales()).config


def test_many_tiny_summaries_add_up_without_bias_and_stay_small(client, name, rng):
    values = np.sort(np.where(rng.random(60_000) < 0.3, 0, rng.lognormal(0, 1, 60_000)))[:, None]
    parts = [summarize(part) for part in np.split(values, 1500)]
    in_groups = [sum(parts[first : first + 50]) for first in range(0, len(parts), 50)]
    client.fit(name, sum(reversed(in_groups)))
    assert rank_error(client.baseline(name).channels[0].quantiles, pd.Series(values[:, 0])) < 0.02
    assert len(pickle.dumps(summarize(np.tile(values, (10, 1))))) == pytest.approx(
        len(pickle.dumps(sum(in_groups))), 0.01
    )


def test_measuring_ten_times_the_rows_takes_no_more_memory(rng):
    def peak(chunks):
        tracemalloc.start()
        measuring = Accumulator(seed=0)
        for _ in range(chunks):
            codes = rng.integers(3, size=20_000)
            measuring.add(rng.random((20_000, 4)), 60 * rng.integers(2, size=20_000), Keys(list("abc"), codes))
        measuring.finished()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(100) < 1.2 * peak(10)


def test_replace_keeps_nothing_of_the_last_month_but_its_snapshot(client, name, run):
    may, june = sales(), sales(start="2013-06-01", level=5, seed=1)
    client.fit(name, pd.concat([may, may[:40].assign(shop="closed")]), snapshot="may", **BY_DAY_AND_SHOP)
    served = client.infer_by(name, may, "shop", snapshot="may", extra="ignore", record=False)
    for _ in range(2):
        status, output = run(
            "fit", june, "--time", "when", "--step", "1d", "--by", "shop", "--replace", "--snapshot", "june"
        )
        assert (status, "Refitted" in output, "tagged june" in output) == (0, True, True)
        assert_knows_the_shops(client, name, june)
    assert client.compare(name, may[:300], extra="ignore").unusual is True
    assert not client.get(f"{name}.closed").count.any()
    with pytest.raises(NotFound):
        client.baseline(f"{name}.closed")
    assert client.infer_by(name, may, "shop", snapshot="may", extra="ignore", record=False).equals(served)
    assert [each.tag for each in client.model_snapshots(name) if each.layers == 5] == ["june", "may"]


def test_without_replace_a_fit_adds_and_says_when_a_reset_left_a_baseline(client, name, run):
    table = sales()
    client.fit(name, table[:1000])
    client.fit(name, table[1000:])
    assert_fitted_to(client, name, table)
    client.reset(name)
    with pytest.warns(UserWarning, match="replace=True starts both over"):
        client.fit(name, table)
    client.reset(name)
    assert "--replace starts both over" in run("fit", table)[1]


@pytest.mark.parametrize("config", [{}, {"averaging": "cumulative"}, {"averaging": "decay", "half_life": 10}])
def test_replace_gives_the_tables_statistics_under_any_averaging(client, name, config):
    table = sales()[["price", "items"]]
    client.create(name, feature_names=["items", "price"], variance="biased", **config)
    layer = client.fit(name, table, replace=True)
    np.testing.assert_allclose(layer.running_var, table[["items", "price"]].var(ddof=0), rtol=1e-12)
    assert client.fit(name, table[:5], replace=True).document["baseline_rows"] == 0


def test_a_small_key_gets_statistics_but_no_baseline(client, name):
    client.fit(name, pd.DataFrame({"shop": [7] * 30 + ["7"] + ["b"] * 29, "x": np.arange(60)}), by="shop")
    assert (client.baseline(f"{name}.7").samples, client.get(f"{name}.b").count.tolist()) == (31, [29])
    with pytest.raises(NotFound):
        client.baseline(f"{name}.b")


def test_booleans_count_where_they_are_named(client, name):
    table = sales()
    client.fit(name, table, columns=["paid", "PRICE"])
    client.fit(name, summarize(table))
    assert client.get(name).config["feature_names"] == ["paid", "price"]
    assert_fitted_to(client, name, pd.concat([table, table]))


def test_a_lost_answer_counts_once_and_the_async_client_fits_too(client, server, name):
    async def fit(url):
        async with AsyncClient(url) as other:
            return await other.fit(name, sales(), by="shop", snapshot="prod")

    with Proxy(server.url) as proxy:
        proxy.faults.append(drop_answer())
        assert asyncio.run(fit(proxy.url)).version == 1
    assert_fitted_to(client, name, sales())


@pytest.mark.slow
def test_moving_a_tag_needs_admin_and_a_refusal_changes_nothing(tmp_path, store):
    with Server(tmp_path, store=store, api_keys="writer:write,root:admin") as server:
        writer, root = Client(server.url, "writer"), Client(server.url, "root")
        writer.fit("a", sales(), snapshot="prod", **BY_DAY_AND_SHOP)
        before = writer.get_model("a").etag
        with pytest.raises(AccessDenied, match="moving the snapshot"):
            writer.fit("a", sales(level=5).replace("Bern", "Graz"), replace=True, snapshot="prod", **BY_DAY_AND_SHOP)
        assert writer.get_model("a").etag == before
        assert_knows_the_shops(writer, "a", sales())
        with pytest.raises(Conflict, match="would mix two versions"):
            root.fit("a", sales(), replace=True, snapshot="prod")
        moved = root.fit("a", sales(), replace=True, snapshot="prod", by="shop")
        assert moved.version == root.get("a", snapshot="prod").version


BAD = {
    "go together": lambda table: (table, {"time": "when"}),
    "whole seconds": lambda table: (table, {"time": "when", "step": "1h"}),
    "no time column 'day'": lambda table: (table, {"time": "day", "step": 60}),
    "has two readings": lambda table: (table.assign(when="03/04/2013"), {"time": "when", "step": 60}),
    "takes 7 steps": lambda table: (table[:900], {"time": "when", "step": 86_400}),
    "no key column": lambda table: (table, {"by": "store"}),
    "must be text or an integer": lambda table: (table, {"by": "price"}),
    "is missing in a row": lambda table: (table.assign(shop=table.shop.mask(table.index == 5)), {"by": "shop"}),
    "over 200 characters": lambda table: (table.assign(shop="ü" * 40), {"by": "shop"}),
    "'price' has values that are infinite": lambda table: (table.assign(price=np.inf), {}),
    "none of the columns": lambda table: (table[["note", "paid"]], {}),
    "'note' must hold numbers": lambda table: (table, {"columns": ["note"]}),
    "columns= has 'cost'": lambda table: (table, {"columns": ["cost"]}),
    "are both the feature": lambda table: (table.rename(columns={"items": "price"}), {}),
    "there are no rows": lambda table: (table[:0], {}),
    "got LazyFrame": lambda table: (pl.from_pandas(table).lazy(), {}),
    "made with by=None": lambda table: (summarize(table), {"by": "shop"}),
    "varaince": lambda table: (table, {"varaince": "biased"}),
    "read as a version": lambda table: (table, {"snapshot": "7"}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_and_leaves_no_layer(client, name, message):
    data, options = BAD[message](sales())
    with pytest.raises(InvalidInput, match=message):
        client.fit(name, data, **options)
    assert client.layers(name) == []


def test_parts_that_disagree_do_not_add_up(client, name):
    table = sales()
    for other, message in [
        (summarize(table.astype({"price": str})), "'price' holds numbers in only one"),
        (summarize(table.drop(columns="items")), "only one of the two summaries has 'items'"),
        (summarize(table, by="shop"), "the same options"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            summarize(table) + other
    untyped = table[table.columns[::-1]].assign(price=None)
    client.fit(name, summarize(table) + summarize(untyped))
    assert_fitted_to(client, name, pd.concat([table, untyped]))
    with pytest.raises(Conflict, match="for a new layer"):
        client.fit(name, table, variance="biased")
    with pytest.warns(UserWarning, match="lacks 'items'"):
        client.fit(name, table.drop(columns="items"))


def test_compare_by_names_the_keys(name, run):
    run("fit", sales(), "--time", "when", "--step", "1d", "--by", "shop", "--snapshot", "prod")
    day = sales(days=2, seed=3)[300:]
    assert run("compare", day, "--by", "shop")[0] == run("compare", day, "--by", "shop", "--unusual")[0] == 0
    swapped = day.assign(shop=day.shop.replace({"Zürich": "Oslo", "Oslo": "Zürich"}))
    assert run("compare", swapped)[0] == 0
    status, output = run("compare", pd.concat([swapped, day[:1].assign(shop="new")]), "--by", "shop")
    assert (status, "Zürich" in output, "Drift in 2 of 3 keys." in output, "'new'" in output) == (3, True, True, True)
    status, output = run("compare", swapped, "--by", "shop", "--snapshot", "prod", "--unusual", "--json")
    report = json.loads(output)
    assert (status, report["name"], report["file"].endswith("sales.csv"), report["time"][-1]) == (3, name, True, "Z")
    assert {each["key"]: each["unusual"] for each in report["keys"]} == {"Bern": False, "Oslo": True, "Zürich": True}


def test_layers_under_a_table_that_are_no_keys_are_left_alone(client, name):
    table = sales()[["shop", "price"]]
    client.fit(f"{name}.raw", table, snapshot="prod")
    client.fit(f"{name}.predicted", table.rename(columns={"price": "guess"}), snapshot="prod")
    client.fit(f"{name}.predicted", table.rename(columns={"price": "guess"}))
    with pytest.warns(UserWarning, match="neither replaced nor tagged; if they are its keys, give by="):
        client.fit(name, table, replace=True, snapshot="prod")
    assert client.get(f"{name}.raw").version == 1
    client.fit(name, table, by="shop", snapshot="prod")
    client.fit(name, table, by="shop", snapshot="next")
    assert [(each.tag, each.version) for each in client.snapshots(f"{name}.predicted")] == [("prod", 1)]
    for tag in ("prod", "next"):
        ours = client.local(name, by="shop", snapshot=tag).infer(table, record=False)
        pd.testing.assert_frame_equal(ours, client.infer_by(name, table, "shop", snapshot=tag))


def test_a_column_that_is_not_chosen_is_not_learnt_as_missing(client, name, run):
    table = sales()
    client.fit(name, table, **BY_DAY_AND_SHOP)
    client.fit(name, table, columns=["price"], **BY_DAY_AND_SHOP)
    run("fit", table, "--columns", "price", "--time", "when", "--step", "1d", "--by", "shop")
    for layer in (name, f"{name}.Oslo"):
        assert client.baseline(layer).channels[1].missing_rate == 0
        broken = client.compare(layer, table[table.shop == "Oslo"][:100].assign(items=np.nan), extra="ignore")
        assert broken.channels[1].unusual == ["missing"]


@pytest.mark.slow
def test_a_fit_of_many_keys_with_their_history_is_worked_out_beside_the_writer(store, monkeypatch):
    table = sales(days=8, rows_a_day=6000)[["when", "price"]].assign(shop=np.resize(np.arange(260), 48_000))
    threads, teach = [], alarms.teach
    monkeypatch.setattr(
        alarms, "teach", lambda *given: threads.append(threading.current_thread().name) or teach(*given)
    )
    whole, *others = summarize(table, **BY_DAY_AND_SHOP).splits.values()
    groups = Groups.chained(others)
    groups = dataclasses.replace(groups, labels=[f"t.{key}" for key in groups.labels])
    measured = MeasuredTable.of(LayerConfig.of(num_features=1, averaging="exact"), whole.shard(0), groups, 86_400)
    with Engine(store, device="cpu") as engine:
        for replace in (False, False, True):
            engine.commit(TableFit(engine, "t", measured, Conditions(), replace=replace).write)
        feeds = alarms.feeds(engine, alarms.heads(engine, "t", False), 1000).feeds
    assert [state for _, state in feeds] == ["watching"] * 261
    assert {name.partition("_")[0] for name in threads} == {"bn-rehearsal"}


def test_columns_that_may_have_been_meant_as_features_are_not_left_out_in_silence(client, name, run):
    table = pd.DataFrame({"a": [1.0, 2, 3], "mixed": [1.0, "n/a", 3], "text": ["1.5", "?", "2"], "id": list("xyz")})
    with pytest.warns(UserWarning, match="left out 'mixed', 'text', where"):
        client.fit(name, table, by="id")
    with pytest.warns(UserWarning, match="left out 'new'; a layer's features cannot change"):
        client.fit(name, table.assign(new=1), by="id", replace=True)
    status, output = run("compare", table.assign(id=list("XYZ")), "--by", "id")
    assert (status, "none of the file's keys" in output) == (1, True)


def test_a_fit_with_a_key_counts_once_and_again_when_its_layers_are_gone(client, name):
    for _ in range(2):
        fits = [client.fit(name, sales(), idempotency_key="nightly", **BY_DAY_AND_SHOP) for _ in range(2)]
        assert fits[0].version == fits[1].version
        assert_fitted_to(client, name, sales())
        client.delete_model(name)


def test_the_result_lists_the_columns_that_are_no_features(client, name):
    months = pd.period_range("2025-01", periods=2, freq="M")
    frame = pd.DataFrame({"x": [1.0, 3], "shop": ["a", "b"], "open": [True, False], "month": months})
    fitted = client.fit(name, frame)
    assert fitted.config["feature_names"] == ["x"]
    assert [each["column"] for each in fitted.left_out] == ["shop", "open", "month"]


@pytest.mark.parametrize("index", [pd.Index([7, 3, 5]), pd.Index([7, 3, 5], name="id")], ids=["unnamed", "named"])
def test_pandas_index_in_an_arrow_table_is_no_feature_by_any_way_in(client, name, index):
    table = pa.Table.from_pandas(pd.DataFrame({"x": [1.0, 2, 3]}, index))
    assert client.fit(name, table).config["feature_names"] == ["x"]
    with client.local(name) as local:
        assert local.infer(table)["x"].to_pylist() == client.infer(name, table)["x"].to_pylist() == [-1, 0, 1]
