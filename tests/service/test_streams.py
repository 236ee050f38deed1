"""Stream positions, and statistics for each key against pandas' groupby."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

from bn_client import Client, Conflict, InvalidInput, NotFound, Offsets
from tests.support.api import HttpLayer, ok, refused, unique_name
from tests.support.server import Server

SCALER = {
    "feature_names": ["a", "b"],
    "scaling": "standard",
    "averaging": "exact",
    "variance": "biased",
    "missing": "skip",
}
CSV = {"Content-Type": "text/csv"}


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


def at(start, end, stream="s"):
    return {"stream": stream, "from": start, "to": end}


def test_a_consumer_that_resends_is_told_where_to_resume(new_layer, http):
    layer = new_layer(averaging="exact")
    ok(layer.post("observe", np.ones((100, 1)), **at(0, 100)))
    refused(conflict := layer.post("observe", np.ones((150, 1)), **at(0, 150)), 409, "offset_conflict")
    assert conflict.json()["position"] == 100
    refused(layer.post("train", [[1], [None]], **at(100, 102)), 422)
    for _ in range(2):
        ok(layer.post("train", np.ones((25, 1)), {"Idempotency-Key": "k"}, **at(100, 125)))
    refused(
        layer.post("train", np.ones((25, 1)), {"Idempotency-Key": "k"}, **at(125, 150)), 422, "idempotency_key_reused"
    )
    ok(layer.post("moments", {"shards": [{"count": 25, "mean": [1], "var": [0]}]}, **at(125, 150)))
    assert layer.document()["count"] == [150]
    ok(layer.post("rollback", {"version": 1}))
    assert layer.get("streams").json() == {"streams": {"s": 150}}
    ok(http.delete(f"{layer.path}/streams/s"), 204)
    refused(http.delete(f"{layer.path}/streams/s"), 404, "stream_not_found")
    ok(layer.post("observe", [[1]], **at(7, 8)))


@pytest.mark.parametrize(
    "query", [at(2, 1), at(-1, 1), at(0, 2**53), at(0, 1, "a b"), {"stream": "s"}, {"from": 0, "to": 1}]
)
def test_wrong_offsets_change_nothing(new_layer, query):
    layer = new_layer(averaging="exact")
    refused(layer.post("observe", [[1]], **query), 422)
    assert (layer.document()["version"], layer.get("streams").json()) == (0, {"streams": {}})


@pytest.fixture
def frame(rng):
    keys = rng.choice(["north", "a.b", "größe", "7"], 400)
    frame = pd.DataFrame({"b": rng.normal(size=400) + [len(key) for key in keys], "shop": keys, "a": rng.random(400)})
    return frame.set_axis(range(1000, 1400)).mask(frame.index.to_numpy()[:, None] % [9, 999, 999] == [1, -1, -1])


def by_pandas(frame):
    return frame.assign(**frame.groupby("shop")[["a", "b"]].transform(lambda x: (x - x.mean()) / x.std(ddof=0)))


def test_each_format_gives_pandas_result_with_the_key_in_its_place(client, http, new_layer, frame):
    name = new_layer(**SCALER).name
    url = f"/v1/models/{name}"
    records = {"data": [{k: None if x != x else x for k, x in row.items()} for row in frame.to_dict("records")]}
    client.observe_by(name, frame[:100], "shop", offsets=Offsets("s", 0, 100))
    ok(
        http.post(
            f"{url}/observe?key=SHOP", content=frame[100:200].to_csv(index=False, sep=";", decimal=","), headers=CSV
        )
    )
    for _ in range(2):
        ok(http.post(f"{url}/observe?key=shop", json={"data": records["data"][200:]}, headers={"Idempotency-Key": "k"}))
    with pytest.raises(Conflict) as conflict:
        client.observe_by(name, frame, "shop", offsets=Offsets("s", 0, 400))
    assert (conflict.value.position, client.streams(name), client.get(name).count[0]) == (100, {"s": 100}, 400)
    assert [x.name.removeprefix(name) for x in client.get_model(name).layers] == [
        "",
        ".7",
        ".a_2Eb",
        ".gr_C3_B6_C3_9Fe",
        ".north",
    ]
    as_csv = ok(http.post(f"{url}/infer?key=shop", content=frame.to_csv(index=False), headers=CSV))
    for answer in (
        client.infer_by(name, frame, "shop"),
        client.infer_by(name, pl.from_pandas(frame.astype({"shop": "category"})), "shop")
        .to_pandas()
        .astype({"shop": str}),
        pd.read_csv(io.BytesIO(as_csv.content)),
        pd.DataFrame(ok(http.post(f"{url}/infer?key=shop", json=records)).json()["data"]),
    ):
        pd.testing.assert_frame_equal(answer.set_axis(frame.index), by_pandas(frame), rtol=1e-9)
    assert client.drift(name).samples == 4 * 400


def test_the_models_own_layer_serves_new_and_thin_keys_and_a_rollback_resets_them(client, new_layer, frame):
    name = new_layer(**SCALER).name
    client.observe_by(name, frame, "shop")
    client.snapshot_model(name, "prod")
    late = pd.DataFrame({"shop": 9, "a": np.arange(40.0), "b": [5.0, 7.0] + [None] * 38})
    before = client.infer(name, late[["a", "b"]])
    pd.testing.assert_frame_equal(client.infer_by(name, late, "shop")[["a", "b"]], before)
    client.observe_by(name, late, "shop")
    served = client.infer_by(name, late, "shop")
    pd.testing.assert_frame_equal(served, by_pandas(late).assign(b=client.infer(name, late[["a", "b"]]).b))
    assert client.infer_by(name, late, "shop", min_count=2).b[:2].tolist() == [-1, 1]
    pd.testing.assert_frame_equal(client.infer_by(name, late, "shop", snapshot="prod")[["a", "b"]], before)
    client.rollback_model(name, "prod")
    assert client.get(f"{name}.9").count.tolist() == [0, 0]


def test_a_snapshot_of_the_layer_alone_does_not_serve_its_keys(client, new_layer, frame):
    name = new_layer(**SCALER).name
    client.observe_by(name, frame, "shop")
    client.snapshot(name, "prod")
    with pytest.raises(NotFound, match="--model"):
        client.infer_by(name, frame, "shop", snapshot="prod")
    client.snapshot_model(name, "prod")
    pd.testing.assert_frame_equal(client.infer_by(name, frame, "shop", snapshot="prod"), by_pandas(frame))


@pytest.mark.parametrize(("label", "key", "dtype"), [(0, 0, object), ("shop  id", "Shop id", "category")])
def test_pandas_keys_of_mixed_type_come_back_as_they_went(client, new_layer, label, key, dtype):
    name = new_layer(**SCALER).name
    frame = pd.DataFrame({label: pd.Series([7, "7", "x", "x"], dtype=dtype), "a": [1.0, 3, 10, 30], "b": 0.0})
    frame.index = [5, 5, 2, 2]
    client.observe_by(name, frame, key)
    pd.testing.assert_frame_equal(client.infer_by(name, frame, key, min_count=2), frame.assign(a=[-1.0, 1, -1, 1]))
    for cell, cause in ((1.5, "row 2 must be text or an integer"), (None, "row 2 is missing")):
        with pytest.raises(InvalidInput, match=cause):
            client.observe_by(name, pd.DataFrame({"shop": [7, "x", cell], "a": 1.0}), "shop")
    with pytest.raises(InvalidInput, match="one column"):
        client.infer_by(name, frame, [key])


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({}, "row 1 is missing"),
        ({"shop": None}, "missing"),
        ({"shop": 1.5}, "1.5"),
        ({"shop": True}, "True"),
        ({"shop": "é" * 40}, "200"),
    ],
)
def test_a_bad_key_refuses_the_whole_table(http, new_layer, second, cause):
    name = new_layer(**SCALER).name
    body = {"data": [{"shop": "x", "a": 1}, {"a": 2, **second}]}
    assert cause in refused(http.post(f"/v1/models/{name}/observe?key=shop", json=body), 422)
    assert [x["version"] for x in http.get(f"/v1/models/{name}").json()["layers"]] == [0]


def test_other_faults_of_a_keyed_table(client, http, new_layer):
    name = new_layer(**SCALER).name
    url = f"/v1/models/{name}/observe?key=shop"
    for text, cause in (("a,b\n1,2\n", "no key column"), ("shop,a\nx,1\n,2\n", "row 3"), ("shop,a\n7.0,1\n", "7.0")):
        assert cause in refused(http.post(url, content=text, headers=CSV), 422)
    assert "records" in refused(http.post(url, json={"data": [[1, 2]]}), 422)
    with pytest.raises(InvalidInput, match="text or integers"):
        client.observe_by(name, pd.DataFrame({"shop": [1.0], "a": [1.0]}), "shop")
    refused(http.post(f"/v1/models/{unique_name()}/observe?key=shop", json={"data": []}), 404, "layer_not_found")


@pytest.mark.slow
def test_more_keys_than_the_store_has_room_for_are_refused_whole(tmp_path, store):
    with Server(tmp_path, store=store, max_layers=4) as server:
        layer, _ = HttpLayer.create(server.http, name="m", **SCALER), HttpLayer.create(server.http)
        body = {"data": [{"shop": key, "a": 1} for key in range(3)]}
        assert "no room for 3" in refused(
            server.http.post("/v1/models/m/observe?key=shop", json=body), 409, "limit_reached"
        )
        assert (layer.document()["version"], len(server.http.get("/v1/layers").json()["layers"])) == (0, 2)


def test_a_models_rollback_resets_later_keys_but_no_other_later_layer(http, new_layer):
    own = new_layer(1)
    ok(http.put(f"/v1/models/{own.name}/snapshots/prod"), 201)
    later = [new_layer(width, f"{own.name}.{name}") for name, width in (("key", 1), ("wide", 2), ("a.b", 1))]
    for layer, width in zip(later, (1, 2, 1), strict=True):
        ok(layer.post("observe", [[1] * width, [3] * width]))
    ok(http.post(f"/v1/models/{own.name}/rollback", json={"snapshot": "prod"}))
    assert [layer.document()["num_batches_tracked"] for layer in later] == [0, 1, 1]
