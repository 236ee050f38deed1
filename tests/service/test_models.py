"""Models over HTTP: every call is one transaction."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import pytest

from tests.support.api import HttpLayer, ok, refused, scrape, series, unique_name
from tests.support.programs import eventually
from tests.support.server import Server


def shards(mean, rows=1000):
    return {"shards": [{"count": rows, "mean": [mean] * 8, "var": [1.0] * 8}]}


def body(value, names="cab", baseline=False, **more):
    layer = {"config": {"num_features": 8}, "state": {"running_mean": [value] * 8}}
    return {
        "layers": [{"name": x, **layer, **({"baseline": shards(value)} if baseline else {})} for x in names],
        **more,
    }


def means(response):
    return [layer["running_mean"][0] for layer in ok(response).json()["layers"]]


@pytest.fixture
def name():
    return unique_name("model")


@pytest.fixture
def url(name):
    return f"/v1/models/{name}"


def test_layers_keep_their_order_and_those_left_out_come_last(http, name, url):
    assert [x["name"] for x in ok(http.put(url, json=body(1)), 201).json()["layers"]] == [f"{name}.{x}" for x in "cab"]
    HttpLayer.create(http, 8, f"{name}-other.a")
    ok(http.put(url, json=body(2, ["b", ""])))
    layers = ok(http.get(url)).json()["layers"]
    assert [(x["name"].removeprefix(name), x["running_mean"][0]) for x in layers] == [
        (".b", 2),
        ("", 2),
        (".c", 1),
        (".a", 1),
    ]
    page = ok(http.get("/v1/models", params={"prefix": name, "limit": 1})).json()
    assert page == {"models": [{"name": name, "layers": 4, "whole": True}], "next": name}
    rest = ok(http.get("/v1/models", params={"prefix": name, "after": name})).json()
    assert rest == {"models": [{"name": f"{name}-other", "layers": 1, "whole": False}], "next": None}


@pytest.mark.parametrize(
    ("wrong", "status"),
    [
        ({"state": {"running_var": [-1] * 8}}, 422),
        ({"config": {"num_features": 8, "affine": False}}, 409),
        ({"config": {"num_features": 8, "axis": -1}}, 409),
        ({"baseline": shards(0, rows=5)}, 422),
        ({"config": {"num_features": 8, "epsilon": 1}}, 422),
    ],
)
def test_a_wrong_layer_is_named_and_nothing_changes(http, name, url, wrong, status):
    before = ok(http.put(url, json=body(1, ["a", "last"])), 201).json()
    changed = body(2, ["a", "new", "last"], snapshot="prod")
    changed["layers"][-1] |= wrong
    assert "last" in refused(http.put(url, json=changed), status)
    assert ok(http.get(url)).json() == before
    refused(http.get(f"/v1/layers/{name}.new"), 404)


def test_promotion_rollback_and_deletion(http, name, url):
    ok(http.put(url, json=body(1, snapshot="prod")), 201)
    refused(http.put(url, json=body(2, snapshot="prod")), 409, "snapshot_conflict")
    ok(http.put(url, json=body(2, "cabd", snapshot="next")))
    assert means(http.get(url, params={"snapshot": "prod"})) == [1, 1, 1]  # d came later
    ok(http.put(f"{url}/snapshots/old", json={"snapshot": "prod"}), 201)
    refused(http.put(f"{url}/snapshots/prod", json={"snapshot": "next"}), 409, "snapshot_conflict")
    assert ok(http.put(f"{url}/snapshots/prod?replace=true", json={"snapshot": "next"})).json()["layers"] == 4
    assert means(http.post(f"{url}/rollback", json={"snapshot": "old"})) == [1, 1, 1, 2]
    ok(http.put(f"{url}/snapshots/prod?replace=true", json={"snapshot": "old"}))
    ok(http.delete(f"{url}/snapshots/next"), 204)
    assert [(x["tag"], x["layers"]) for x in ok(http.get(f"{url}/snapshots")).json()["snapshots"]] == [
        ("old", 3),
        ("prod", 3),
    ]
    refused(http.delete(url), 409, "has_snapshots")
    assert len(means(http.get(url))) == 4
    ok(http.delete(url, params={"force": True}), 204)
    refused(http.get(url), 404, "model_not_found")


def test_a_tag_that_only_some_layers_have_is_not_a_model(http, name, url):
    first, _ = (HttpLayer.create(http, 8, f"{name}.{x}") for x in "ab")
    ok(first.put("snapshots/prod"), 201)
    assert f"{name}.b" in refused(http.get(url, params={"snapshot": "prod"}), 404, "snapshot_not_found")
    refused(http.post(f"{url}/rollback", json={"snapshot": "prod"}), 404, "snapshot_not_found")
    assert means(http.get(url, params={"snapshot": "prod", "partial": True})) == [0]


def test_etags_and_keys(http, url):
    refused(http.put(url, json=body(1), headers={"If-Match": "*"}), 412, "precondition_failed")
    first = ok(http.put(url, json=body(1), headers={"Idempotency-Key": "k"}), 201)
    etag = first.headers["ETag"]
    assert not ok(http.get(url, headers={"If-None-Match": f'"x", W/{etag}'}), 304).content
    ok(http.put(url, json=body(2), headers={"If-Match": etag}))
    refused(http.delete(url, headers={"If-Match": etag}), 412)
    again = ok(http.put(url, json=body(1), headers={"Idempotency-Key": "k"}), 201)
    assert (again.json(), again.headers["Idempotent-Replayed"]) == (first.json(), "true")
    refused(http.put(url, json=body(3), headers={"Idempotency-Key": "k"}), 422, "idempotency_key_reused")
    assert means(http.get(url, headers={"If-None-Match": etag})) == [2, 2, 2]
    for _ in range(2):
        ok(http.delete(url, headers={"Idempotency-Key": "gone"}), 204)


def test_whole_models_do_not_nest(http, url):
    ok(http.put(f"{url}.inner", json=body(1)), 201)
    refused(http.put(url, json=body(1)), 409, "model_conflict")
    refused(http.put(f"{url}.inner.deeper", json=body(1)), 409, "model_conflict")
    ok(http.put(f"{url}.sibling", json=body(1)), 201)


@pytest.mark.slow
def test_a_thousand_layers_are_one_call_each_way(store, tmp_path):
    with Server(tmp_path, store=store) as server:
        ok(server.http.put("/v1/models/big", json=body(3, map(str, range(1000)), snapshot="prod")), 201)
        server.restart()
        layers = ok(server.http.get("/v1/models/big?snapshot=prod")).json()["layers"]
        assert [layer["name"] for layer in layers] == [f"big.{depth}" for depth in range(1000)]


@pytest.mark.slow
def test_no_reader_replica_or_kill_sees_half_a_promotion(store, tmp_path):
    names, done, seen = [*map(str, range(20))], threading.Event(), []

    def promote(server, start):
        for value in range(start, 10**6, 2):
            with suppress(httpx.TransportError):
                ok(server.http.put("/v1/models/m?replace=true", json=body(value, names, snapshot="prod")))
            if done.wait(0.005):
                return

    def read(server):
        while not done.wait(0.002):
            with suppress(httpx.TransportError):
                seen.extend({*means(server.http.get("/v1/models/m", params=pin))} for pin in ({}, {"snapshot": "prod"}))
                seen.append({layer["version"] for layer in server.http.get("/v1/layers").json()["layers"]})

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = [
            stack.enter_context(Server(tmp_path, store=store, retain_seconds=0, retain_versions=2)) for _ in "ab"
        ]
        ok(servers[0].http.put("/v1/models/m", json=body(0, names, snapshot="prod")), 201)
        ok(servers[1].http.get("/v1/models/m"))
        jobs = [pool.submit(promote, x, i) for i, x in enumerate(servers)] + [pool.submit(read, x) for x in servers]
        try:
            eventually(lambda: len(seen) > 100)
            servers[0].restart()
            so_far = len(seen)
            eventually(lambda: len(seen) > so_far + 100)
        finally:
            done.set()
        [job.result() for job in jobs]
    assert {len(values) for values in seen} == {1}
    assert len(set().union(*seen)) > 10


def report(http, name, shifts, version=None, **query):
    own = {} if version is None else {"version": version}
    layers = {f"{name}.{depth}": shards(shift) | own for depth, shift in enumerate(shifts)}
    return ok(http.post("/v1/moments", json={"layers": layers}, params={"mode": "infer", **query}))


@pytest.mark.parametrize(
    ("shifts", "kind"),
    [([0] * 6, None), ([1, 1, 0, 0, 0, 0], "input"), ([0.6] * 6, "input"), ([0, 0, 0, 0, 1, 1], "content")],
)
def test_one_verdict_says_where_it_moved(http, name, url, shifts, kind):
    ok(http.put(url, json=body(0, "012345", baseline=True)), 201)
    report(http, name, shifts)
    drift = ok(http.get(f"{url}/drift")).json()
    assert (drift["samples"], drift["drifted"], drift["kind"]) == (1000, bool(kind), kind)
    np.testing.assert_allclose([layer["score"] for layer in drift["layers"]], shifts, atol=1e-4)
    alone = {"layers": {str(depth): shards(shift) for depth, shift in enumerate(shifts)}}
    assert ok(http.post(f"{url}/compare", json=alone)).json()["kind"] == kind
    eventually(lambda: scrape(http).get(series("bn_model_drifted", model=name, kind=kind or "input")) == bool(kind))


def test_one_bad_source_is_named_and_other_models_follow_their_layers(http, name, url):
    ok(http.put(url, json=body(0, "0123", baseline=True)), 201)
    for camera in range(10):
        report(http, name, [(camera == 7 and 0.8) or 0] * 4, source=f"cam{camera}")
    drift = ok(http.get(f"{url}/drift")).json()
    assert (drift["drifted"], [(x["source"], x["kind"]) for x in drift["sources"] if x["drifted"]]) == (
        False,
        [("cam7", "input")],
    )
    part = ok(http.get(f"{url}.2/drift", params={"source": "cam7"})).json()
    assert (part["drifted"], part["kind"]) == (True, None)


def test_reports_count_against_the_versions_that_served(http, name, url):
    ok(http.put(url, json=body(0, "01", baseline=True, snapshot="prod")), 201)
    ok(http.put(url, params={"replace": True}, json=body(2, "01", baseline=True, snapshot="prod")))
    assert report(http, name, [2, 2], version=1, snapshot="prod").json()["versions"] == {f"{name}.{x}": 1 for x in "01"}
    assert ok(http.get(f"{url}/drift")).json()["kind"] == "input"
    assert not ok(http.get(f"{url}/drift", params={"snapshot": "prod"})).json()["drifted"]
    refused(http.post("/v1/moments", json={"layers": {f"{name}.0": shards(0) | {"version": 1}}}), 422)


def test_a_write_key_publishes_but_neither_moves_a_tag_nor_changes_settings(tmp_path):
    with Server(tmp_path, api_keys="k:write", retain_versions=1, retain_seconds=0) as server:
        http = server.http
        http.headers["Authorization"] = "Bearer k"
        ok(http.put("/v1/models/m?replace=true", json=body(1, "0", snapshot="prod")), 201)
        refused(http.put("/v1/models/m?replace=true", json=body(2, "0", snapshot="prod")), 403, "insufficient_scope")
        other_eps = {"layers": [{"name": "0", "config": {"num_features": 8, "eps": 0.1}}]}
        refused(http.put("/v1/models/m", json=other_eps), 403, "insufficient_scope")
        ok(http.put("/v1/models/m", json=body(2, "0")))
        assert report(http, "m", [0], version=0, snapshot="prod").json()["versions"] == {"m.0": 1}  # 0 has expired
