"""What a server loads, and when."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy

from tests.support.api import SAFETENSORS, HttpLayer, ok
from tests.support.programs import eventually
from tests.support.server import Server

BATCH = np.array([[1.0, 10.0], [3.0, 30.0]])
MIXED = safetensors.numpy.save({"data": BATCH, "grad_output": BATCH.astype(np.float32)})  # only torch takes this


def libraries(server):
    paths = " ".join(mapping.path for mapping in psutil.Process(server.process.pid).memory_maps())
    return {name for name in ("libtorch", "libarrow") if name in paths}


def starting_with(code):
    """A launcher that runs `code` in the server's process first."""
    return [sys.executable, "-c", f"import sys\n{code}\nfrom bn_cli import main\nsys.exit(main(['serve']))"]


def test_torch_and_pyarrow_load_on_first_need_and_the_request_counts_once(tmp_path):
    with Server(tmp_path, device="cpu") as server:
        layer = HttpLayer.create(server.http, feature_names=["a", "b"])
        for body in (BATCH, BATCH.astype(np.float32), BATCH.astype(int), BATCH.tolist()):
            ok(layer.post("train", body))
        for body in (BATCH, [{"a": 1, "b": 2}]):
            ok(layer.post("infer", body))
        for page in ("/metrics", "/v1/drift", "/openapi.json", f"{layer.path}/history"):
            ok(server.http.get(page))
        assert libraries(server) == set()
        assert ok(layer.post("train", BATCH.tolist(), {"Accept": "text/csv"})).text.startswith("a,b")
        assert layer.output("train", BATCH.astype(np.float16)).tolist() == [[-1, -1], [1, 1]]
        ok(layer.post("backward", {"data": BATCH.tolist(), "grad_output": BATCH.tolist()}))
        assert libraries(server) == {"libarrow"}
        ok(layer.post("backward", MIXED, SAFETENSORS))
        assert libraries(server) == {"libarrow", "libtorch"}
        assert layer.document()["version"] == 6
        assert "bn_inflight_bytes 0.0" in server.http.get("/metrics").text


def test_requests_go_on_while_torch_loads(tmp_path):
    """The import is held at a gate, with more requests waiting for it than the server has threads."""
    gate, reached = tmp_path / "gate", tmp_path / "reached"
    hold = f"""
import os, time
def hold(event, arguments):
    if event == "import" and arguments[0] == "torch":
        open({str(reached)!r}, "w").close()
        while not os.path.exists({str(gate)!r}):
            time.sleep(0.05)
sys.addaudithook(hold)"""
    with Server(tmp_path, device="cpu", launcher=starting_with(hold)) as server, ThreadPoolExecutor(40) as pool:
        layer, large = HttpLayer.create(server.http, 2), np.ones((100_000, 2))
        waiting = [pool.submit(layer.post, "backward", MIXED, SAFETENSORS) for _ in range(40)]
        eventually(reached.exists)
        for answer in (layer.post("infer", BATCH), layer.post("train", large), server.http.get("/metrics")):
            ok(answer)
        assert not any(request.done() for request in waiting)
        gate.touch()
        assert {request.result().status_code for request in waiting} == {200}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "loaded"), [({"preload": True}, {"libarrow", "libtorch"}), ({"fused_kernels": False}, {"libtorch"})]
)
def test_a_setting_loads_them_at_the_start(tmp_path, setting, loaded):
    with Server(tmp_path, **setting) as server:
        assert libraries(server) == loaded


def test_an_untested_uvicorn_serves_by_its_own_protocol_even_without_uvloop_and_simdjson(tmp_path):
    other = "import uvicorn; uvicorn.__version__ = '0.99.0'; sys.modules['uvloop'] = sys.modules['simdjson'] = None"
    with Server(tmp_path, http_protocol="auto", launcher=starting_with(other)) as server:
        layer = HttpLayer.create(server.http, 2, eps=3)
        assert layer.output("infer", [[2, 4]]).tolist() == [[1, 2]]
        assert layer.post("infer", b'{"data": [1, 2], "data": [3, 4]}').json()["code"] == "invalid_value"
        entries = [json.loads(line) for line in Path(server.log).read_text().splitlines()]
    assert [entry["http_protocol"] for entry in entries if entry["message"] == "starting"] == ["uvicorn"]
    assert any("pysimdjson" in entry["message"] for entry in entries)
