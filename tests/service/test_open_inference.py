"""`/v2`, mostly through NVIDIA's own client."""

import json

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.api import ok, scrape, series


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as opened:
        yield opened


@pytest.fixture
def layer(new_layer):
    layer = new_layer(3)
    ok(layer.put("state", {"running_mean": [1, 2, 3], "running_var": [4, 9, 16], "bias": [0, 1, 2]}))
    return layer


def inputs(x, binary=True):
    return [triton.InferInput("any name", x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)]


def test_health_metadata_and_index(client, layer):
    ok(layer.put("snapshots/prod"), 201)
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.is_model_ready(layer.name) and client.is_model_ready(layer.name, "prod")
    assert not client.is_model_ready(layer.name, "7") and not client.is_model_ready("absent")
    metadata = client.get_model_metadata(layer.name, "prod")
    assert (metadata["versions"], metadata["inputs"][0]["shape"]) == (["1", "prod"], [-1, 3])
    assert {"name": layer.name, "version": "1", "state": "READY"} in client.get_model_repository_index()


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.uint8, np.int16, np.int32, np.int64])
def test_every_type_equals_v1(client, layer, rng, dtype, binary):
    x = rng.uniform(0, 100, (4, 3, 5)).astype(dtype)
    outputs = [triton.InferRequestedOutput("mine", binary)]
    result = client.infer(layer.name, inputs(x, binary), outputs=outputs, request_id="7")
    np.testing.assert_array_equal(result.as_numpy("mine"), layer.output("infer", x), strict=True)
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("7", "1")


def test_the_models_config_and_the_root_with_a_slash(client, http, layer):
    config, metadata = client.get_model_config(layer.name), client.get_model_metadata(layer.name)
    assert config["input"] == [{"name": "input", "data_type": "TYPE_FP32", "dims": metadata["inputs"][0]["shape"]}]
    assert client.get_model_config(layer.name, "0") == config
    assert http.get("/v2/").json() == client.get_server_metadata()


def test_bfloat16(client, layer):
    x = np.array([[3, 5, 7]], ml_dtypes.bfloat16)
    result = client.infer(layer.name, inputs(x))
    assert result.get_output("output")["datatype"] == "BF16"
    assert result.as_numpy("output").tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_a_large_tensor(client, layer, rng, compression):
    x = rng.normal(size=(8, 3, 128, 128)).astype(np.float32)
    result = client.infer(layer.name, inputs(x), request_compression_algorithm=compression)
    np.testing.assert_array_equal(result.as_numpy("output"), layer.output("infer", x))


def test_versions_are_tags_or_numbers_and_traffic_is_counted(client, http, layer):
    ok(layer.put("snapshots/first", {"version": 0}), 201)
    x = np.array([[1.0, 2.0, 3.0]])
    for version in ("0", "first"):
        np.testing.assert_allclose(client.infer(layer.name, inputs(x), version).as_numpy("output"), x, rtol=1e-5)
    assert layer.get("drift").json().items() >= {"samples": 2, "reference_version": 0}.items()
    assert scrape(http)[series("bn_samples_total", layer=layer.name, mode="infer")] == 2


def test_the_client_shows_our_errors(client, layer):
    with pytest.raises(InferenceServerException, match="expected 3 channels"):
        client.infer(layer.name, inputs(np.zeros((1, 2))))
    with pytest.raises(InferenceServerException, match="row 0, channel 1"):
        client.infer(layer.name, inputs(np.array([[0, np.nan, 0]])))
    with pytest.raises(InferenceServerException, match="no layer 'absent'"):
        client.infer("absent", inputs(np.zeros((1, 3))))


TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 3]}
BINARY = {**TENSOR, "parameters": {"binary_data_size": 12}}


def test_nested_data_and_fields_of_other_clients(http, layer):
    body = {"model_name": layer.name, "outputs": [], "inputs": [{**TENSOR, "data": [[1, 2, 3]], "parameters": None}]}
    answer = ok(http.post(f"/v2/models/{layer.name}/infer", json=body)).json()
    assert (answer["model_name"], answer["outputs"][0]["data"]) == (layer.name, [0, 1, 2])


@pytest.mark.parametrize(
    ("tensors", "raw", "status"),
    [
        ([], b"", 422),
        ([TENSOR], b"", 422),
        ([BINARY, BINARY], bytes(24), 422),
        ([BINARY], bytes(8), 400),
        ([{**BINARY, "shape": [10**9, 3]}], bytes(12), 400),
        ([{**TENSOR, "data": [1, 2]}], b"", 422),
        ([{**TENSOR, "data": [1, 2, 1e39]}], b"", 422),
        ([{**TENSOR, "datatype": "UINT8", "data": [1, 2, 256]}], b"", 422),
        ([{**TENSOR, "datatype": "BYTES", "data": ["a", "b", "c"]}], b"", 422),
        ([{**TENSOR, "parameters": {"shared_memory_region": "r"}}], b"", 422),
    ],
)
def test_wrong_requests_get_the_protocols_own_errors(http, layer, tensors, raw, status):
    text = json.dumps({"inputs": tensors}).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))}
    response = ok(http.post(f"/v2/models/{layer.name}/infer", content=text + raw, headers=headers), status)
    assert (response.headers["Content-Type"], list(response.json())) == ("application/json", ["error"])


def test_a_pin_in_the_query_is_not_ignored(http, layer):
    body = {"inputs": [{**TENSOR, "data": [1, 2, 3]}]}
    ok(http.post(f"/v2/models/{layer.name}/infer?snapshot=prod", json=body), 422)


@pytest.mark.parametrize("path", ["models/stats", "models/m/stats", "trace/setting", "systemsharedmemory/status"])
def test_tritons_other_routes_say_that_they_are_not_offered(http, path):
    assert "not offered" in ok(http.get(f"/v2/{path}"), 404).json()["error"]
