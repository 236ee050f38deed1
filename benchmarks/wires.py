"""One workload as each contender's request, checked against torch before it is timed."""

import io
import json
from typing import Any, NamedTuple

import numpy as np

from benchmarks.load import Request
from benchmarks.peers.reference import SHAPES, Model, state

JSON = {"Content-Type": "application/json"}


class Workload(NamedTuple):
    model: str
    mode: str
    binary: bool
    connections: int

    def __str__(self) -> str:
        shape = ",".join(map(str, SHAPES[self.model]))
        return f"[{shape}] {self.mode}, {'binary' if self.binary else 'JSON'}"

    @property
    def batch(self) -> Any:
        return random_batch(SHAPES[self.model])

    def check(self, output: Any) -> None:
        expected = Model(self.model)(self.batch, self.mode == "train")
        np.testing.assert_allclose(np.reshape(output, expected.shape), expected, rtol=1e-4, atol=1e-4)


def random_batch(shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def create_layer(port: int, name: str, channels: int) -> None:
    Request(port, f"/v1/layers/{name}", _dump({"feature_names": _features(channels)}), JSON).send("PUT")
    Request(port, f"/v1/layers/{name}/state", _dump(state(channels)), JSON).send("PUT")
    normal = npy_request(port, name, "baseline", np.random.default_rng(1).standard_normal((1000, channels)))
    normal.send("PUT")


def npy_request(port: int, name: str, mode: str, batch: Any) -> Request:
    body = io.BytesIO()
    np.save(body, batch)
    return Request(port, f"/v1/layers/{name}/{mode}", body.getvalue(), {"Content-Type": "application/x-npy"})


def native(port: int, workload: Workload, prefix: str = "/v1/layers") -> Request:
    if workload.binary:
        request = npy_request(port, workload.model, workload.mode, workload.batch)
        workload.check(np.load(io.BytesIO(request.send()[1])))
    else:
        request = Request(port, f"{prefix}/{workload.model}/{workload.mode}", _dump({"data": workload.batch}), JSON)
        workload.check(json.loads(request.send()[1])["data"])
    return request


def record(port: int, workload: Workload) -> Request:
    [row] = workload.batch.tolist()
    body = _dump({"data": [dict(zip(_features(len(row)), row, strict=True))]})
    request = Request(port, f"/v1/layers/{workload.model}/infer", body, JSON)
    workload.check([*json.loads(request.send()[1])["data"][0].values()])
    return request


def open_inference(port: int, workload: Workload) -> Request:
    batch, path = workload.batch, f"/v2/models/{workload.model}/infer"
    tensor = {"name": "input", "datatype": "FP32", "shape": batch.shape}
    if not workload.binary:
        request = Request(port, path, _dump({"inputs": [{**tensor, "data": batch.ravel()}]}), JSON)
        workload.check(json.loads(request.send()[1])["outputs"][0]["data"])
        return request
    parameters = {"binary_data_output": True} | ({"train": True} if workload.mode == "train" else {})
    text = _dump({"inputs": [{**tensor, "parameters": {"binary_data_size": batch.nbytes}}], "parameters": parameters})
    request = Request(port, path, text + batch.tobytes(), {"Inference-Header-Content-Length": str(len(text))})
    headers, answer = request.send()
    workload.check(np.frombuffer(answer[int(headers["Inference-Header-Content-Length"]) :], np.float32))
    return request


def raw_bytes(port: int, workload: Workload) -> Request:
    request = Request(port, f"/raw/{workload.model}/{workload.mode}", workload.batch.tobytes())
    workload.check(np.frombuffer(request.send()[1], np.float32))
    return request


def echoed(port: int, workload: Workload) -> Request:
    request = Request(port, "/", workload.batch.tobytes() if workload.binary else _dump({"data": workload.batch}))
    assert request.send()[1] == request.body
    return request


def _features(channels: int) -> list[str]:
    return [f"feature{channel}" for channel in range(channels)]


def _dump(document: object) -> bytes:
    """As a Python caller writes it."""
    return json.dumps(document, separators=(",", ":"), default=np.ndarray.tolist).encode()
