"""Bodies and clients that misbehave, against a server with small limits and a cap on its memory."""

import gzip
import json
import resource
import socket
import sys
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from tests.support.api import JSON, NPY, HttpLayer, ok, refused, scrape, series, to_npy
from tests.support.programs import eventually
from tests.support.server import Server
from tests.support.sockets import begin_request, read_answer

MIB = 1 << 20
BATCH = np.ones((7 * MIB // 4, 1), np.float32)
REPEATS = 60  # of that batch, to pass the cap
# With no garbage collector, whatever a request leaves in a reference cycle counts against the cap for good.
NO_COLLECTOR = "import gc, runpy, sys; gc.disable(); del sys.argv[:3]; runpy.run_module('bn_cli', None, '__main__')"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("small"),
        launcher=[sys.executable, "-c", NO_COLLECTOR],
        max_binary_bytes=8 * MIB,
        max_text_bytes=MIB,
        max_inflight_bytes=12 * MIB,
        upload_timeout=1.5,
        retain_versions=2,
        retain_seconds=0,
        metrics_max_layers=3,
        metrics_max_channel_series=10,
    ) as server:
        if sys.platform == "linux":  # far less than the bodies below claim or inflate to
            process = psutil.Process(server.process.pid)
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 300 * MIB,) * 2)
        yield server


def in_flight(server):
    return scrape(server.http)[series("bn_inflight_bytes")]


@pytest.fixture
def layer(small):
    """After each test the server is healthy, holds no memory for it, and has changed nothing."""
    layer = HttpLayer.create(small.http)
    yield layer
    eventually(lambda: in_flight(small) == 0)
    ok(small.http.get("/healthz"))
    ok(layer.post("infer", BATCH))
    assert layer.document()["version"] == 0
    assert scrape(small.http)[series("bn_rejected_total", code="internal_error")] == 0
    ok(small.http.delete(layer.path), 204)


@pytest.mark.parametrize(("content_type", "length"), [("application/x-npy", 1 << 40), ("application/json", MIB + 1)])
def test_an_oversized_body_is_refused_from_its_header(small, layer, content_type, length):
    with begin_request(small, f"{layer.path}/train", length, content_type) as connection:
        status, body = read_answer(connection)
    assert (status, json.loads(body)["code"]) == (413, "body_too_large")


def test_a_chunked_body_is_refused_when_it_passes_the_limit(small, layer):
    with begin_request(small, f"{layer.path}/train", None) as connection:
        for _ in range(9):
            connection.sendall(b"100000\r\n" + bytes(MIB) + b"\r\n")
        assert read_answer(connection)[0] == 413


def test_a_gigabyte_of_zeros_is_not_inflated(small, layer):
    bomb, headers = gzip.compress(bytes(16 * MIB)) * 64, {"Content-Encoding": "gzip"}
    assert "after decompression" in refused(layer.post("train", bomb, NPY | headers), 413)
    ok(small.http.post(f"/v2/models/{layer.name}/infer", content=bomb[:MIB], headers=headers), 413)


def test_small_bodies_that_would_grow_past_the_budget(layer):
    refused(layer.post("train", b'{"data": [' + b"[0]," * 200_000 + b"[0]]}", JSON), 413)
    refused(layer.post("train", np.zeros((7 * MIB, 1), np.uint8)), 413)
    refused(layer.post("infer", np.zeros((10**9, 1, 0)), {"Accept": "application/json"}), 422)
    refused(layer.post("train", b"[" * 20_000, JSON), 400)


@pytest.mark.parametrize(
    ("route", "first_value", "status"),
    [("infer", np.nan, 422), ("train", np.inf, 422), ("train?if_version=9", 1, 409), ("infer?snapshot=absent", 1, 404)],
)
def test_refused_bodies_do_not_pile_up(layer, route, first_value, status):
    body = to_npy(np.insert(BATCH, 0, first_value, axis=0))
    for _ in range(REPEATS):
        refused(layer.http.post(f"{layer.path}/{route}", content=body, headers=NPY), status)


@pytest.mark.parametrize("config", [{"num_features": "many"}, {"num_features": 1}], ids=["type", "validator"])
def test_refused_documents_do_not_pile_up(small, layer, config):
    body = json.dumps(config | {"feature_names": [f"{n:x}" for n in range(40_000)]})
    for _ in range(2 * REPEATS):
        refused(small.http.put(layer.path, content=body, headers=JSON), 422)


def test_a_stalled_upload_is_408(small, layer):
    with begin_request(small, f"{layer.path}/train", 1000) as connection:
        connection.sendall(bytes(10))
        assert read_answer(connection)[0] == 408
        assert connection.recv(1) == b""


def test_clients_that_vanish_leave_nothing_behind(small, layer):
    body = to_npy(BATCH)
    for route, sent in (("train", 0), ("train", MIB), *[("train", len(body) - 1)] * REPEATS, ("infer", len(body))):
        with begin_request(small, f"{layer.path}/{route}", len(body)) as connection:
            connection.sendall(body[:sent])
        eventually(lambda: in_flight(small) == 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
def test_a_client_that_never_reads_its_answer_is_dropped(small, layer):
    body = to_npy(BATCH)
    with begin_request(small, f"{layer.path}/infer", len(body), receive_buffer=4096) as connection:
        connection.sendall(body)
        eventually(lambda: in_flight(small) >= len(body))
        eventually(lambda: in_flight(small) == 0)


def test_overload_is_503_while_small_requests_pass_and_then_recovers(small, layer):
    body = to_npy(BATCH)
    with begin_request(small, f"{layer.path}/infer", len(body)) as holder:
        holder.sendall(body[:-100])
        eventually(lambda: in_flight(small) > len(body) - 100)
        response = layer.post("train", BATCH)
        holder.sendall(body[-100:-50])
        refused(response, 503, "overloaded")
        assert response.headers["Retry-After"] == "1"
        ok(small.http.get("/readyz"))
        ok(layer.post("infer", [1]))
        holder.sendall(body[-50:])
        assert read_answer(holder)[0] == 200


def test_slow_readers_of_a_wide_layer_stay_within_the_budget_and_leave_room_for_inference(small, layer):
    wide = HttpLayer.create(small.http, 8192)
    ok(wide.post("train", np.random.default_rng(0).normal(size=(2, 8192))))
    with ExitStack() as stack:
        readers = [stack.enter_context(socket.socket()) for _ in range(4)]
        for reader in readers:
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            reader.connect(("127.0.0.1", small.port))
            reader.sendall(f"GET {wide.path} HTTP/1.1\r\nHost: test\r\n\r\n".encode() * 40)
        eventually(lambda: wide.get().status_code == 503)
        assert in_flight(small) <= 3 * MIB
        ok(layer.post("infer", BATCH))
    eventually(lambda: small.http.delete(wide.path).status_code == 204)


def test_a_replay_that_outlived_its_version_says_what_it_was_computed_with(small):
    layer, key = HttpLayer.create(small.http), {"Idempotency-Key": "k"}
    first = ok(layer.post("train", [[1], [3]], key))
    for _ in range(4):
        ok(layer.post("train", [[1], [3]]))
    again = ok(layer.post("train", [[1], [3]], key))
    assert (again.content, again.headers["BN-Version"], again.headers["BN-Computed-With"]) == (first.content, "1", "4")
    refused(layer.get(version=1), 410, "version_gone")
    ok(small.http.delete(layer.path), 204)


def test_labels_stay_within_their_budgets(small):
    layers = [HttpLayer.create(small.http, width) for width in (4, 300, 2, 1, 1)]
    metrics = scrape(small.http)
    labels = [dict(pairs) for _, pairs in metrics]
    assert {found.get("layer") for found in labels} == {None, "", "_other", *(layer.name for layer in layers[:3])}
    assert sum("channel" in found for found in labels) == 8
    assert metrics[series("bn_running_var_across_channels", layer=layers[1].name, statistic="max")] == 1
    assert metrics[series("bn_requests_total", layer="_other", operation="create_layer", status="201")] == 2
    assert [metrics[series("bn_metrics_omitted", kind=kind)] for kind in ("layers", "channels")] == [2, 304]
