import gzip
import io
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from pytest import approx

from tests.support.api import JSON, NPY, SAFETENSORS, ok, refused, scrape, series, to_npy
from tests.support.oracle import as_float64, assert_close, train_output

BATCH = [[1], [3]]
SHARDS = {"shards": [{"count": 2, "mean": [2], "var": [1]}]}


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 4, 2), (2, 3, 40_000), (70_000, 3)])
def test_every_format_gives_torchs_result(new_layer, rng, shape):
    layer, x = new_layer(3), rng.normal(size=shape)
    expected = train_output(x)
    assert_close(layer.output("train", x.tolist()), expected, 1e-9)
    flat = ok(layer.post("train", {"data": x.ravel().tolist(), "shape": shape})).json()
    assert flat["shape"] == list(shape)
    assert_close(flat["data"], expected.ravel(), 1e-9)
    for array in (x, np.asfortranarray(x), x.astype(">f8")):
        assert_close(layer.output("train", array), expected, 1e-9)
    answer = ok(layer.post("train", safetensors.numpy.save({"data": x}), SAFETENSORS))
    assert_close(safetensors.numpy.load(answer.content)["data"], expected, 1e-9)
    assert answer.headers["BN-Version"] == "6"


def test_bfloat16_stays_bfloat16_where_the_format_has_it(new_layer):
    layer, body = new_layer(), safetensors.torch.save({"data": torch.tensor(BATCH, dtype=torch.bfloat16)})
    output = safetensors.torch.load(ok(layer.post("train", body, SAFETENSORS)).content)["data"]
    assert (output.dtype, output.tolist()) == (torch.bfloat16, [[-1], [1]])
    as_npy = ok(layer.post("train", body, SAFETENSORS | {"Accept": "application/x-npy"}))
    assert np.load(io.BytesIO(as_npy.content)).dtype == np.float32


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", "application/x-npy"),
        ("text/html", "application/x-npy"),
        ("application/json, */*", "application/json"),
        ("application/json, application/x-npy", "application/x-npy"),
        ("application/json;q=0.2, Application/X-Safetensors; q=0.9", "application/x-safetensors"),
    ],
)
def test_accept_picks_the_answers_format(new_layer, accept, expected):
    assert (
        ok(new_layer().post("infer", np.ones((2, 1), np.float16), {"Accept": accept})).headers["Content-Type"]
        == expected
    )


def test_a_single_sample_and_no_samples(new_layer):
    layer = new_layer(2, axis=3, eps=3)
    assert ok(layer.post("infer", [2, 4])).json() == {"data": [1, 2], "version": 0}
    assert ok(layer.post("infer", [])).json() == {"data": [], "version": 0}
    assert "axis is 3" in refused(layer.post("infer", [[2, 4]]), 422)


def test_clip_and_inverse(new_layer, rng):
    layer, x = new_layer(2), rng.normal(5, 3, (9, 2))
    ok(layer.put("state", {"running_mean": [5, 4], "running_var": [9, 2], "weight": [2, -1], "bias": [1, 0]}))
    y = layer.output("infer", x)
    assert_close(layer.output("inverse", y), x, 1e-12)
    np.testing.assert_array_equal(layer.output("infer", x, clip=0.5), y.clip(-0.5, 0.5))
    ok(layer.put("state", {"weight": [1, 0]}))
    assert "channel 1" in refused(layer.post("inverse", y), 422, "not_invertible")


def test_observe_row_by_row_and_normalize_at_the_new_version(new_layer):
    layer = new_layer(averaging="exact")
    assert ok(layer.post("observe", [4])).json() == {"version": 1}
    assert layer.document()["running_var"] == [0]
    answer = ok(layer.post("observe", [8], normalize=True)).json()
    assert answer == ok(layer.post("infer", [8])).json()
    refused(layer.post("train", [8]), 422, "batch_too_small")
    refused(new_layer().post("observe", [4]), 422, "batch_too_small")


def test_backward_in_both_formats(new_layer, rng):
    layer, (x, upstream) = new_layer(3), rng.normal(size=(2, 6, 3))
    inputs = as_float64(x).requires_grad_()
    torch.nn.functional.batch_norm(inputs, None, None, training=True).backward(as_float64(upstream))
    by_json = ok(layer.post("backward", {"data": x.tolist(), "grad_output": upstream.tolist()})).json()
    body = safetensors.numpy.save({"data": x, "grad_output": upstream})
    for answer in (by_json, safetensors.numpy.load(ok(layer.post("backward", body, SAFETENSORS)).content)):
        assert_close(answer["grad_input"], inputs.grad, 1e-8)
        assert_close(answer["grad_bias"], upstream.sum(0), 1e-8)
    wrong = {"data": x.tolist(), "grad_output": upstream[:2].tolist()}
    assert "shape of data" in refused(layer.post("backward", wrong), 422)
    refused(layer.post("backward", x), 415)
    assert layer.document()["version"] == 0
    plain = ok(new_layer(affine=False).post("backward", {"data": [1], "grad_output": [2]}, mode="infer")).json()
    assert plain == {"grad_input": [approx(2, abs=1e-4)], "grad_weight": None, "grad_bias": None, "version": 0}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ('{"data": [[1, 2], [3]]}', 422, "data[1] must be a list of 2"),
        ('{"data": [[1, 2], [3], [4, 5, 6]]}', 422, "data[1]"),
        ('{"data": [[1, 2], [3, [4]]]}', 422, "data[1][1] must be a number, got a list"),
        ('{"data": [[1, 2], [[], [3, 4]]]}', 422, "data[1][0]"),
        ('{"data": [1, [2]]}', 422, "data[1]"),
        ('{"data": [[1, 2], 3]}', 422, "data[1]"),
        ('{"data": [[1, true], [3, 4]]}', 422, "got true"),
        ('{"data": [[1, "2"], [3, 4]]}', 422, "the text '2'"),
        ('{"data": [[1, null], [3, 4]]}', 422, "row 0, channel 1"),
        ('{"data": [[1, 2, 3], [4, 5, 6]]}', 422, "expected 2 channels on axis 1, got 3"),
        ('{"data": [1, 2, 3], "shape": [2, 2]}', 422, "4 numbers"),
        ('{"data": [1, 2], "shape": [-1, 2]}', 422, "shape"),
        ('{"data": [], "shape": [0, 2, 9999999999, 9999999999]}', 422, "shape"),
        ('{"data": [[[[[[[[[1]]]]]]]]]}', 422, "rank"),
        ('{"data": 5}', 422, "list"),
        ('{"dta": [[1, 2]]}', 422, "'dta'"),
        ('{"data": [[1, 2], [3, 4]], "data": []}', 422, "twice"),
        ("[[1, 2]]", 422, "object"),
        ('{"data": [[1, 2]', 400, "line 1"),
        ("", 400, "not JSON"),
        pytest.param('{"data": ' + "[" * 100_000 + "]" * 100_000 + "}", 400, "deeply", id="deep"),
    ],
)
def test_wrong_json_says_where(new_layer, body, status, words):
    layer = new_layer(2)
    assert words in refused(layer.post("train", body.encode(), JSON), status)
    assert layer.document()["version"] == 0


def test_an_integer_beyond_64_bits_is_a_number(new_layer):
    body = b'{"data": [100000000000000000000]}'  # as JavaScript writes 1e20
    assert ok(new_layer(eps=3).post("infer", body, JSON)).json()["data"] == [5e19]


def safetensors_body(header, values):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + values


F32_PAIR = {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        (NPY, to_npy(np.ones((2, 1)))[:-1], 400),
        (NPY, to_npy(np.ones((2, 1))) + b"\0", 400),
        (NPY, to_npy(np.ones((2, 1))).replace(b"(2, 1), }         ", b"(9999999999, 1), }"), 400),
        (NPY, to_npy(np.array([[{}], [{}]])), 422),
        (NPY, to_npy(np.ones((2, 1), bool)), 422),
        (NPY, to_npy(np.ones((2, 1), complex)), 422),
        (NPY, to_npy(np.float32(1)), 422),
        (
            NPY,
            to_npy(np.ones((2, 1), "<f4")).replace(b"'<f4'", b"('<f4',[('a','<i4')])").replace(b" " * 16, b"", 1),
            422,
        ),
        (NPY, b"PK\x03\x04", 400),
        (SAFETENSORS, b"\xff" * 16, 400),
        (SAFETENSORS, safetensors_body({"data": F32_PAIR}, bytes(4)), 400),
        (SAFETENSORS, safetensors_body({"data": F32_PAIR, "twin": F32_PAIR}, bytes(8)), 400),
        (SAFETENSORS, safetensors_body({"x": F32_PAIR}, bytes(8)), 422),
        (SAFETENSORS, safetensors_body({"data": {**F32_PAIR, "dtype": "BOOL"}}, bytes(8)), 422),
        ({"Content-Type": "application/x-pickle"}, b"", 415),
        (JSON | {"Content-Encoding": "br"}, b"", 415),
        (JSON | {"Content-Encoding": "gzip"}, gzip.compress(b'{"data": [[1], [3]]}')[:-3], 400),
        (JSON | {"Content-Encoding": "gzip"}, gzip.compress(b'{"data": [[1], [3]]}') * 2, 400),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_wrong_binary_body_changes_nothing(new_layer, headers, body, status):
    layer = new_layer()
    refused(layer.post("train", body, headers), status)
    assert layer.document()["version"] == 0


def test_compressed_and_chunked_bodies(http, new_layer, rng):
    layer, x = new_layer(4), rng.normal(size=(100_000, 4))
    body, expected = to_npy(x), ok(layer.post("infer", x)).content
    for encoding, compress in (("gzip", gzip.compress), ("deflate", zlib.compress)):
        assert ok(layer.post("infer", compress(body, 1), NPY | {"Content-Encoding": encoding})).content == expected
    chunks = (body[start : start + 70_001] for start in range(0, len(body), 70_001))
    assert ok(http.post(f"{layer.path}/infer", content=chunks, headers=NPY)).content == expected


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("train", BATCH),
        ("observe", BATCH),
        ("moments", SHARDS),
        ("step", {"grad_weight": [1], "grad_bias": [1], "lr": 0.5}),
        ("reset", None),
        ("rollback", {"version": 0}),
    ],
)
def test_a_replay_answers_as_the_first_time_whatever_happened_since(new_layer, route, body):
    layer = new_layer()
    first = ok(layer.post(route, body, {"Idempotency-Key": "k"}))
    ok(layer.put("state", {"weight": [7]}))
    ok(layer.patch(frozen=True))
    again = ok(layer.post(route, body, {"Idempotency-Key": '"k"'}))
    assert "Idempotent-Replayed" not in first.headers
    assert (again.headers["Idempotent-Replayed"], again.headers["BN-Version"]) == ("true", "1")
    assert again.content == first.content
    assert layer.document()["version"] == 3


def test_a_failure_uses_up_no_key_and_another_request_cannot_reuse_one(new_layer):
    layer, key = new_layer(), {"Idempotency-Key": "k"}
    refused(layer.post("train", BATCH, key, if_version=5), 409)
    ok(layer.post("train", BATCH, key))
    refused(layer.post("train", BATCH[::-1], key), 422, "idempotency_key_reused")
    refused(layer.post("observe", BATCH, key), 422, "idempotency_key_reused")
    refused(layer.post("train", BATCH, {"Idempotency-Key": "k" * 256}), 400, "malformed_header")


def test_concurrent_repeats_make_one_version(new_layer):
    layer = new_layer()
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: ok(layer.post("train", BATCH, {"Idempotency-Key": "k"})), range(16)))
    assert len({answer.content for answer in answers}) == 1
    assert sum("Idempotent-Replayed" not in answer.headers for answer in answers) == 1


def test_a_whole_models_moments_are_all_or_nothing(http, new_layer):
    first, second = new_layer(), new_layer()
    for mode in ("train", "infer"):
        wrong = {first.name: SHARDS, second.name: {"shards": [{"count": 2, "mean": [1], "var": [-1]}]}}
        assert second.name in refused(http.post("/v1/moments", json={"layers": wrong}, params={"mode": mode}), 422)
    body = {"layers": {first.name: SHARDS, second.name: SHARDS}}
    ok(second.patch(frozen=True))
    refused(http.post("/v1/moments", json=body), 409, "layer_frozen")
    assert (first.document()["version"], first.get("drift").json()["samples"]) == (0, 0)
    ok(second.patch(frozen=False))
    for _ in range(2):
        answer = ok(http.post("/v1/moments", json=body, headers={"Idempotency-Key": "k"}))
        assert answer.json() == {"versions": {first.name: 1, second.name: 3}}
    assert answer.headers["Idempotent-Replayed"] == "true"


@pytest.mark.parametrize(
    "fault", [{"count": 1}, {"count": 0}, {"count": 2.5}, {"mean": [1, 2]}, {"var": [1e308]}, {"sample": 1}]
)
def test_a_wrong_shard(new_layer, fault):
    refused(new_layer().post("moments", {"shards": [SHARDS["shards"][0] | fault]}), 422)


def test_drift_history_and_metrics_name_the_shifted_channel(http, new_layer, rng):
    layer = new_layer(feature_names=["age", 'in"come\n', "absent"], missing="skip")
    quiet = ok(layer.get("drift")).json()
    assert (quiet["samples"], quiet["score"], quiet["drifted"]) == (0, None, False)
    ok(layer.post("infer", rng.normal(size=(500, 3)) + np.array([0, 2, np.nan])))
    ok(
        layer.post(
            "moments",
            {"shards": [{"count": [90, 90, 0], "mean": [0, 2, 0], "var": [1, 1, 0], "samples": 10}]},
            mode="infer",
        )
    )

    drift = ok(layer.get("drift", window=60)).json()
    assert (drift["samples"], drift["drifted"], drift["score"]) == (510, True, approx(2, abs=0.2))
    assert [(c["name"], c["drifted"]) for c in drift["channels"]] == [
        ("age", False),
        ('in"come\n', True),
        ("absent", True),
    ]
    assert drift["channels"][2]["score"] is None
    history = ok(layer.get("history", channels="1")).json()
    assert sum(point["samples"] for point in history["points"]) == 510
    assert history["points"][-1]["mean"] == [approx(2, abs=0.2)]
    refused(layer.get("history", channels="3"), 422)
    refused(layer.get("drift", window=30 * 86_400 + 1), 422)

    ok(layer.post("train", [[3, 0, None], [5, 2, None]]))
    metrics = scrape(http)
    assert metrics[series("bn_batch_shift", layer=layer.name)] == approx(4, abs=1e-3)
    assert metrics[series("bn_running_mean", layer=layer.name, channel='in"come\n')] == approx(0.1)
    assert metrics[series("bn_samples_total", layer=layer.name, mode="infer")] == 510
    assert metrics[series("bn_requests_total", layer=layer.name, operation="history", status="422")] == 1
