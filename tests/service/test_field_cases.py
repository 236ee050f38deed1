"""Faults that other BatchNorm implementations have had, each with its right result."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from pytest import approx

from tests.support.api import JSON, ok, refused, scrape, unique_name

ONE_THREE = [[1], [3]]


def column(values, dtype=np.float64):
    return np.array(values, dtype)[:, None]


def statistics(layer):
    document = layer.document()
    return approx((document["running_mean"][0], document["running_var"][0]), rel=1e-6, abs=1e-7)


def test_baseline(new_layer):
    layer = new_layer()
    assert layer.output("train", ONE_THREE).ravel() == approx([-0.999995, 0.999995])
    assert statistics(layer) == (0.2, 1.1)
    assert layer.output("infer", ONE_THREE).ravel() == approx([0.762767, 2.669683])


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("route", ["train", "observe", "infer", "inverse"])
def test_one_bad_value_is_refused_by_its_place(new_layer, route, bad):
    layer = new_layer(2)
    before = layer.document()
    for dtype in (np.float16, np.float32, np.float64):
        detail = refused(layer.post(route, np.array([[1, bad], [3, 2]], dtype)), 422, "non_finite_input")
        assert "row 0, channel 1" in detail
    assert layer.document() == before


@pytest.mark.parametrize(
    ("config", "expected"),
    [({"variance": "biased"}, (0.2, 1.0)), ({"momentum": 0.9}, (1.8, 1.9)), ({"init": "first_batch"}, (2, 2))],
)
def test_conventions_change_the_state_but_not_the_output(new_layer, config, expected):
    layer = new_layer(**config)
    assert layer.output("train", ONE_THREE).ravel() == approx([-0.999995, 0.999995])
    assert statistics(layer) == expected


def test_a_batch_of_one(new_layer):
    layer = new_layer()
    refused(layer.post("train", [[5]]), 422, "batch_too_small")
    assert layer.output("infer", [[5]]).item() == approx(4.999975)
    assert ok(layer.post("train", [[[1, 3]]])).json()["version"] == 1


@pytest.mark.parametrize("shape", [(0, 1), (2, 1, 0)])
def test_an_empty_batch(new_layer, shape):
    layer = new_layer()
    refused(layer.post("train", np.zeros(shape)), 422, "empty_batch")
    assert layer.output("infer", np.zeros(shape)).shape == shape
    assert layer.document()["num_batches_tracked"] == 0


@pytest.mark.parametrize(
    ("batch", "output", "expected"),
    [
        (column([-300, 300], np.float16), [-1, 1], (0, 180000)),
        (column([-1e30, 1e30], np.float32), [-1, 1], (0, 2e60)),
        (column([10000, 10001, 10002], np.float32), [-1.224736, 0, 1.224736], (10001, 1)),
        (column([1000000.7] * 100, np.float32), [0] * 100, (1000000.6875, 0)),
    ],
    ids=["half precision", "variance beyond float32", "cancellation", "constant channel"],
)
def test_hard_numbers(new_layer, batch, output, expected):
    layer = new_layer(momentum=1)
    assert layer.output("train", batch).ravel() == approx(output, abs=1e-5)
    assert statistics(layer) == expected


def test_long_float32_sums(new_layer):
    layer = new_layer(momentum=1)
    ok(layer.post("train", column([1000.1, 1000.3] * 100_000, np.float32)))
    assert statistics(layer) == (1000.199982, 0.0100013)


def test_padding_is_not_data(new_layer):
    layer = new_layer(momentum=1, missing="skip")
    assert ok(layer.post("train", [[[1, 3, 5]], [[7, None, None]]])).json()["data"][1][0][1:] == [None, None]
    assert statistics(layer) == (4, 6.666667)


def test_uneven_shards(new_layer):
    layer = new_layer(momentum=1)
    shards = [{"count": 2, "mean": [1], "var": [1]}, {"count": 4, "mean": [11], "var": [1]}]
    assert ok(layer.post("moments", {"shards": shards})).json() == {"version": 1}
    assert statistics(layer) == (7.666667, 27.866667)


@pytest.mark.parametrize(("averaging", "expected"), [("cumulative", (6, 1.666667)), ("exact", (7.666667, 27.866667))])
def test_batch_sizes(new_layer, averaging, expected):
    layer = new_layer(averaging=averaging)
    for batch in ([0, 2], [10, 10, 12, 12]):
        ok(layer.post("train", column(batch)))
    assert statistics(layer) == expected


def test_an_import_is_not_erased(new_layer):
    layer = new_layer(averaging="cumulative")
    ok(layer.put("state", {"running_mean": [10], "running_var": [4], "num_batches_tracked": 3}))
    ok(layer.post("train", ONE_THREE))
    assert statistics(layer) == (8, 3.5)


def test_a_freeze_holds_on_every_writing_route(http, new_layer):
    layer = new_layer()
    before = ok(layer.patch(frozen=True)).json()
    shards = {"shards": [{"count": 2, "mean": [1], "var": [1]}]}
    for response in (
        layer.post("train", ONE_THREE),
        layer.post("observe", ONE_THREE),
        layer.post("moments", shards),
        http.post("/v1/moments", json={"layers": {layer.name: shards}}),
        layer.post("step", {"grad_weight": [1], "grad_bias": [1], "lr": 0.1}),
        layer.put("state", {"bias": [1]}),
        layer.post("reset"),
        layer.post("rollback", {"version": 0}),
        http.delete(layer.path, params={"force": True}),
    ):
        refused(response, 409, "layer_frozen")
    assert layer.document() == before
    ok(layer.put("snapshots/kept"), 201)
    ok(layer.patch(frozen=False))
    ok(layer.post("train", ONE_THREE))


@pytest.mark.parametrize(("headers", "mean"), [({"Idempotency-Key": "once"}, 0.2), ({}, 0.38)])
def test_a_retry_counts_once(new_layer, headers, mean):
    layer = new_layer()
    for _ in range(2):
        ok(layer.post("train", ONE_THREE, headers))
    assert layer.document()["running_mean"] == approx([mean])


def test_impossible_settings(http, new_layer):
    for setting in ({"momentum": 1.5}, {"eps": -1}):
        detail = refused(http.put(f"/v1/layers/{unique_name()}", json={"num_features": 1, **setting}), 422)
        assert next(iter(setting)) in detail
    layer = new_layer()
    assert "running_var" in refused(layer.put("state", {"running_var": [-1]}), 422)
    assert layer.document()["version"] == 0


def test_a_counter_passes_32_bits(new_layer):
    layer = new_layer()
    ok(layer.put("state", {"num_batches_tracked": 2147483647}))
    ok(layer.post("train", ONE_THREE))
    assert layer.document()["num_batches_tracked"] == 2147483648


@pytest.mark.parametrize("token", [b"NaN", b'"NaN"', b"1e999", b"-Infinity"])
def test_an_error_about_nan_is_valid_json(http, new_layer, token):
    layer = new_layer(2)
    detail = refused(layer.post("train", b'{"data": [[1, %b], [3, 2]]}' % token, JSON), 422)
    assert "row 0, channel 1" in detail or "data[0][1]" in detail
    refused(http.put(f"{layer.path}-new", content=b'{"num_features": 1, "eps": %b}' % token, headers=JSON), 422)
    refused(http.patch(layer.path, content=b'{"eps": %b}' % token, headers=JSON), 422)
    refused(http.put(f"{layer.path}/state", content=b'{"running_mean": [0, %b]}' % token, headers=JSON), 422)
    assert layer.document()["version"] == 0


def test_big_json_equals_binary_while_health_answers(server, new_layer, rng):
    layer, batch = new_layer(64), rng.normal(size=(4096, 64))
    with ThreadPoolExecutor(1) as pool, httpx.Client(base_url=server.url) as prober:
        answer = pool.submit(layer.output, "infer", batch.tolist())
        while not answer.done():
            ok(prober.get("/healthz"))
    np.testing.assert_array_equal(answer.result(), layer.output("infer", batch))


def test_series_go_with_their_layer_and_strays_add_none(http, new_layer):
    layer = new_layer()
    ok(layer.post("train", ONE_THREE))
    ok(layer.post("infer", ONE_THREE))
    assert layer.name in http.get("/metrics").text
    ok(http.delete(layer.path), 204)
    assert layer.name not in http.get("/metrics").text
    before = scrape(http).keys()
    for index in range(100):
        refused(http.get(f"/stray/{index}"), 404, "route_not_found")
        refused(http.post(f"/v1/layers/stray-{index}/infer", json={"data": [1]}), 404, "layer_not_found")
    assert scrape(http).keys() <= before
