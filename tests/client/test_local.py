"""Local layers: their answers, their traffic, and what they do when the service is away."""

import asyncio
import gc
import multiprocessing
import pickle
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bn_client import AsyncClient, BatchNormError, Client, InvalidInput, Unreachable
from tests.support.api import unique_name
from tests.support.programs import eventually
from tests.support.sales import SHOPS, sales
from tests.support.server import Server

pytestmark = pytest.mark.filterwarnings("ignore:layer .* has seen no data")


@pytest.fixture
def name(client, rng):
    name = unique_name()
    client.fit(name, pd.DataFrame(rng.normal(5, 2, (100, 2)), columns=["a", "b"]), snapshot="prod")
    return name


@pytest.fixture
def silent_url():
    """It takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def reporting_to(url, layer, client):
    return pickle.loads(pickle.dumps(layer).replace(client.url.encode(), url.encode()))


CONFIGS = st.fixed_dictionaries(
    {
        "scaling": st.sampled_from(["batchnorm", "standard"]),
        "averaging": st.sampled_from(["ema", "cumulative", "exact"]),
        "variance": st.sampled_from(["biased", "unbiased"]),
        "missing": st.sampled_from(["error", "skip"]),
        "eps": st.sampled_from([1e-12, 1e-5, 1.0]),
        "affine": st.booleans(),
    }
)
FORMS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "batch": lambda frame: pa.RecordBatch.from_pandas(frame, preserve_index=False),
    "records": lambda frame: frame.to_dict("records"),
    "record": lambda frame: frame.to_dict("records")[0],
}


def as_frame(answer):
    if isinstance(answer, dict | list):
        return pd.DataFrame([answer] if isinstance(answer, dict) else answer).fillna(np.nan).infer_objects()
    return answer if isinstance(answer, pd.DataFrame) else answer.to_pandas()


def outcome(call):
    try:
        return call()
    except BatchNormError as error:
        return error.code


@given(CONFIGS, st.sampled_from(list(FORMS)), st.booleans(), st.integers(0, 2**32), st.data())
def test_tables_are_answered_as_the_server_answers_them(client, config, form, keyed, seed, data):
    rng, name, features = np.random.default_rng(seed), unique_name(), ["Wide", "tiny", "flat", "far"]

    def table(rows, keys):
        frame = pd.DataFrame(rng.normal([0, 0, 3, 1e9], [1e3, 1e-9, 0, 1], (rows, 4)), columns=features)
        return frame.assign(shop=np.resize(keys, rows)) if keyed else frame

    client.create(name, feature_names=features, **config)
    if config["affine"]:
        client.put_state(name, weight=rng.normal(size=4), bias=rng.normal(size=4))
    if keyed:
        client.observe_by(name, table(100, ["ü", "ü", "7", "7", "rare"]), "shop")
    else:
        client.observe(name, table(50, None))
    rows = table(8, ["7", "ü", "rare", "new"])
    if data.draw(st.booleans()):
        rows.loc[rng.integers(2), "far"] = np.nan
    rows = rows[data.draw(st.permutations(list(rows)))].rename(
        columns={"Wide": data.draw(st.sampled_from([" WIDE", "Wide"]))}
    )
    rows = data.draw(st.sampled_from([rows, rows, rows.drop(columns="tiny"), rows.assign(id="x")]))
    given, extra = FORMS[form](rows), data.draw(st.sampled_from([None, "ignore"]))
    with client.local(name, by="shop" if keyed else None) as layer:
        ours = outcome(lambda: layer.infer(given, extra=extra, record=False))
    if keyed:
        theirs = outcome(lambda: client.infer_by(name, given, "shop", extra=extra, record=False))
    else:
        theirs = outcome(lambda: client.infer(name, given, extra=extra, record=False))
    if isinstance(theirs, str):
        assert isinstance(ours, str) and (ours == theirs or form.startswith("record"))
    else:
        assert type(ours) is type(theirs)
        pd.testing.assert_frame_equal(as_frame(ours), as_frame(theirs), rtol=1e-12, atol=1e-12, check_like=keyed)


@settings(max_examples=25)
@given(
    CONFIGS, st.sampled_from([0, 1, 2, -1]), st.sampled_from([(3,), (5, 3), (3, 3), (3, 3, 3), (2, 3, 4, 3), (0, 3)])
)
def test_arrays_are_answered_as_the_server_answers_them(client, config, axis, shape):
    rng, name = np.random.default_rng(0), unique_name()
    client.create(name, 3, axis=axis, **config)
    client.put_state(name, running_mean=[1, 2, 3], running_var=[0.5, 0, 9], count=[9, 9, 9])
    with client.local(name) as layer:
        for dtype, tolerance in ((np.float64, 1e-12), (np.float32, 1e-5), (np.int16, 1e-5), (bool, 1e-12)):
            rows = rng.normal(5, 3, shape).astype(dtype)
            ours, theirs = outcome(lambda: layer.infer(rows)), outcome(lambda: client.infer(name, rows, record=False))  # noqa: B023
            if isinstance(theirs, str):
                assert ours == theirs
            else:
                np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
    assert layer.rows_dropped == 0


def test_columns_keep_their_types_and_tensors_their_kind(client, name):
    layer, rows = client.local(name), np.random.default_rng(0).normal(size=(40_000, 2))
    for a, b in [("float32", "int8"), ("Int64", "boolean"), ("bool", "Float32"), ("category", "float64[pyarrow]")]:
        frame = pd.DataFrame({"b": [1, 0], "a": [0, 1]}, index=["x", "y"]).astype({"a": a, "b": b})
        for table in (frame, pa.Table.from_pandas(frame, preserve_index=False)):
            pd.testing.assert_frame_equal(as_frame(layer.infer(table)), as_frame(client.infer(name, table)), rtol=1e-6)
    record = {"a": Decimal("1.5"), "b": np.True_}
    assert layer.infer(record) == client.infer(name, record) == layer.infer({"a": 1.5, "b": 1})
    torch.testing.assert_close(layer.infer(torch.tensor(rows)), client.infer(name, torch.tensor(rows)))
    np.testing.assert_allclose(
        layer.infer(rows.astype("f4")), client.infer(name, rows.astype("f4")), atol=1e-6, strict=True
    )


@pytest.mark.parametrize(
    ("rows", "code"),
    [
        (np.array([[1, np.inf]]), "non_finite_input"),
        ({"a": 10**400, "b": 1}, "non_finite_input"),
        ({"a": "1", "b": 1}, "invalid_value"),
        ([{"a": 1}, 5], "invalid_value"),
        ({"c": 1}, "column_mismatch"),
        (np.ones((2, 3)), "shape_mismatch"),
        (pd.DataFrame({"a": ["x"], "b": [1]}), "unsupported_dtype"),
    ],
)
def test_refused_rows_are_no_traffic(client, name, rows, code):
    with client.local(name) as layer:
        assert outcome(lambda: layer.infer(rows)) == outcome(lambda: client.infer(name, rows)) == code
    assert client.drift(name).samples == 0


def test_an_output_that_overflows_is_refused(client, name):
    client.put_state(name, running_var=[1e-8, 1e-8], running_mean=[0, 0], count=[9, 9])
    for rows in (np.full((1, 2), 1e306), np.full((1, 2), 1e37, "f4"), pd.DataFrame({"a": [1e37], "b": 1}, dtype="f4")):
        assert outcome(lambda: client.local(name).infer(rows)) == "non_finite_result"  # noqa: B023


def test_it_keeps_its_version_and_reports_under_its_tag_and_source(client, name, rng):
    rows = rng.normal(5, 2, (30_000, 2))
    rows[::4, 1] = np.nan
    with client.local(name, snapshot="prod", source="oslo") as layer:
        before = layer.infer(rows[:1], record=False)
        client.fit(name, pd.DataFrame(rows * 9, columns=["a", "b"]), replace=True, snapshot="prod")
        for part in (rows[:1], rows[1:50], rows[50:]):
            layer.infer(part)
        assert np.array_equal(layer.infer(rows[:1], record=False), before, equal_nan=True)
    drift = client.drift(name, version=1, source="oslo")
    assert (layer.version, drift.samples, drift.channels[1].missing_rate) == (1, 30_000, 0.25)
    assert drift.channels[0].mean == pytest.approx(rows[:, 0].mean()) and drift.channels[0].distance < 0.15
    assert {(feed.snapshot, feed.source) for feed in client.alarm(name).feeds} >= {("prod", None), (None, "oslo")}


@pytest.mark.slow
def test_its_traffic_outlives_its_tag_and_its_version_but_not_its_channels(tmp_path):
    with Server(tmp_path, retain_versions=2, retain_seconds=0) as server, Client(server.url) as client:
        client.fit("a", pd.DataFrame({"x": [1, 2]}), snapshot="old")
        layer = client.local("a", snapshot="old")
        client.delete_snapshot("a", "old")
        eventually(lambda: client.observe("a", [[1]]) and outcome(lambda: client.get("a", version=1)) == "version_gone")
        layer.infer({"x": 1})
        assert (layer.flush(), client.drift("a").samples) == (True, 1)
        client.delete("a")
        client.create("a", feature_names=["y"])
        layer.infer({"x": 1})
        layer.flush()
        assert (layer.rows_dropped, layer.last_error.code) == (1, "config_conflict")


def test_record_takes_any_values(client):
    name = unique_name()
    client.create(name, feature_names=["score"])
    with client.local(name) as layer:
        for rows in ([0.5, np.inf, None, "x"], 0.5, {"score": "high", "id": 7}, pd.Series([1e300, -1e300]), [10**400]):
            layer.record(rows)
        layer.record(pd.DataFrame({"score": ["a", 1.0], "when": pd.Timestamp(0)}))
        with pytest.raises(InvalidInput, match="expected 1 channels"):
            layer.record(np.ones((2, 3)))
    drift = client.drift(name)
    assert (layer.rows_dropped, drift.samples, drift.channels[0].missing_rate) == (0, 11, pytest.approx(6 / 11))


def test_the_same_rows_open_the_same_incidents_here_and_on_the_server(client):
    history = sales(days=40).drop(columns=["note", "paid", "stamp"])
    history["when"] = history.index // 300 * 2
    here, there = unique_name(), unique_name()
    for name in (here, there):
        client.fit(name, history, time="when", step=2, by="shop", snapshot="prod")
    rows = sales(days=1, seed=5)[["shop", "price", "items"]]
    rows.loc[rows.shop == "Zürich", "items"] = np.nan
    with client.local(here, snapshot="prod", by="shop") as layer:
        time.sleep(2.1 - time.time() % 2)
        layer.infer(rows[:200])
        for record in rows[200:].to_dict("records"):
            layer.infer(record)
        layer.flush()
        client.infer_by(there, rows, "shop", snapshot="prod")

    def found(name):
        incidents = eventually(lambda: client.incidents(name))
        return [(each.key, each.snapshot, each.reasons, [c.name for c in each.channels]) for each in incidents]

    assert found(here) == found(there) == [("Zürich", None, ["missing"], ["items"])]


def test_replacing_what_is_usual_ends_its_incident(client):
    name, history = unique_name(), sales()[["price"]].assign(when=lambda table: table.index // 300 * 2)
    client.fit(name, history, time="when", step=2)
    client.infer(name, history[["price"]][:300] * 100)
    [incident] = eventually(lambda: client.incidents(name))
    client.fit(name, history, replace=True)
    assert client.incident(incident.id).state == "open"
    client.fit(name, history.assign(price=history.price * 100), time="when", step=2, replace=True)
    assert client.incident(incident.id).ended_by == "relearnt"


def test_rows_without_a_usable_key_are_recorded_in_the_whole_feed(client):
    name = unique_name()
    client.fit(name, sales()[["shop", "price"]], by="shop")
    with client.local(name, by="shop") as layer:
        layer.record([{"shop": key, "price": 1} for key in (None, 1.5, "x" * 300, "\ud800", "Oslo")] + [{"price": 1}])
        layer.record(pd.DataFrame({"shop": np.resize([None, *SHOPS], 20_000), "price": 1.0}))
        layer.record(pd.DataFrame({"shop": [7, None], "price": 1.0}))
        layer.record(pd.DataFrame({"shop": [[1], [2]], "price": 1.0}))
        layer.record(pa.table({"shop": [[1], [2]], "price": [1, 2]}))
        layer.record([])
        assert outcome(lambda: layer.infer({"shop": None, "price": 1})) == "invalid_value"
    assert (layer.rows_dropped, client.drift(name).samples) == (0, 20_012)
    assert {feed.key for feed in client.alarm(name).feeds} == {None, "7", *SHOPS}


def test_threads_and_forks_count_every_row_once(client, name):
    layer, row = client.local(name), np.ones((1, 2))

    def serve():
        for _ in range(5000):
            layer.infer(row)

    with ThreadPoolExecutor(3) as pool:
        threads = [pool.submit(serve) for _ in range(3)]
        children = [multiprocessing.get_context("fork").Process(target=serve) for _ in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join()
    assert [each.exception() for each in threads] + [child.exitcode for child in children] == [None] * 3 + [0] * 2
    layer.close()
    assert client.drift(name).samples == 25_000


@pytest.mark.slow
def test_a_hung_service_stalls_no_call_and_memory_stays_level(client, name, silent_url):
    layer, rows = reporting_to(silent_url, client.local(name), client), np.ones((500, 2))
    layer.infer(rows)
    flushing = threading.Thread(target=layer.flush)
    flushing.start()

    def peak(calls):
        tracemalloc.reset_peak()
        for _ in range(calls):
            layer.infer(rows)
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    peaks = peak(200), peak(2000)
    tracemalloc.stop()
    flushing.join()
    layer.infer(rows)
    assert not layer.flush()
    assert peaks[1] < 1.5 * peaks[0]
    assert isinstance(layer.last_error, Unreachable) and layer.rows_dropped >= 500
    layer.close(timeout=0)


def test_a_process_exits_while_the_service_hangs(client, name, silent_url):
    code = "import pickle, sys; layer = pickle.load(sys.stdin.buffer); print(layer.infer({'a': 1, 'b': None})['b'])"
    pickled = pickle.dumps(reporting_to(silent_url, client.local(name), client))
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled, timeout=30) == b"None\n"


@pytest.mark.slow
def test_a_pickle_holds_no_key_and_reporting_resumes_after_an_outage(tmp_path, monkeypatch):
    with Server(tmp_path, api_keys="hunter2:admin,reader:read") as server:
        with Client(server.url, "hunter2") as client:
            client.fit("a", np.arange(8.0).reshape(4, 2))
            pickled, expected = pickle.dumps(client.local("a")), client.infer("a", [1, 2], record=False)
        assert b"hunter2" not in pickled
        server.kill()
        monkeypatch.setenv("BN_API_KEY", "reader")
        layer = pickle.loads(pickled)
        np.testing.assert_allclose(layer.infer([1, 2]), expected, rtol=1e-12)
        eventually(lambda: layer.last_error and layer.rows_dropped == 1)
        server.start()
        layer.infer([1, 2])
        eventually(lambda: layer.last_error is None)
        assert Client(server.url).drift("a").samples == 1


def test_a_forgotten_layer_sends_its_last_report_and_leaves_no_thread(client, server, name):
    async def fetch():
        async with AsyncClient(server.url) as other:
            return await other.local(name)

    before = set(threading.enumerate())
    layer = asyncio.run(fetch())
    layer.infer({"a": 1, "b": 2})
    [thread] = [each for each in set(threading.enumerate()) - before if each.name == "bn-local"]
    del layer
    gc.collect()
    thread.join(30)
    assert (thread.is_alive(), client.drift(name).samples) == (False, 1)


def test_rows_after_close_are_answered_and_counted_as_dropped(client, name):
    layer = client.local(name)
    layer.close()
    assert layer.infer(np.ones((3, 2))).shape == (3, 2)
    assert (layer.rows_dropped, "closed" in str(layer.last_error)) == (3, True)
    assert outcome(lambda: client.local(name, source="a b")) == "invalid_name"
    assert outcome(lambda: client.local(name, by="shop", version=1)) == "invalid_value"


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("shape", [(70_001, 1), (70_001, 3), (2001, 40), (70, 1100)])
def test_large_batches_are_scaled_and_measured_alike_in_any_layout(client, rng, shape, keyed):
    name, rows = unique_name(), rng.normal(1e6, rng.uniform(1, 9, shape[1]), shape)
    rows[rng.random(shape) < 0.1] = rows[: shape[0] // 2, 0] = np.nan
    keys = {"shop": np.resize(["a", "b"], len(rows))} if keyed else {}
    mean, sigma = np.nanmean(rows, axis=0), np.nanstd(rows, axis=0, ddof=1)
    for laid_out in (rows, np.asfortranarray(rows), np.repeat(rows, 2, axis=0)[::2], rows[::-1].copy()[::-1]):
        table = pd.DataFrame(laid_out, copy=False).assign(**keys) if keyed else laid_out
        fitted = client.fit(name, table, replace=True, by="shop" if keyed else None)
        np.testing.assert_allclose([fitted.running_mean, fitted.sigma], [mean, sigma], rtol=1e-10)
        with client.local(name, by="shop" if keyed else None) as layer:
            theirs = client.infer_by(name, table, "shop") if keyed else client.infer(name, table)
            ours = layer.infer(table)
        np.testing.assert_allclose(*(np.asarray(x)[:, : shape[1]].astype(float) for x in (ours, theirs)), atol=1e-12)
