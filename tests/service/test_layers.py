import numpy as np
import pytest
import safetensors.numpy
from pytest import approx

from tests.support.api import JSON, SAFETENSORS, HttpLayer, ok, refused, unique_name

BATCH = [[1], [3]]


def test_a_new_layers_document(http):
    name = unique_name()
    response = ok(http.put(f"/v1/layers/{name}", json={"num_features": 2}), 201)
    document = response.json()
    assert document.pop("created_at") == document.pop("updated_at")
    assert response.headers["BN-Version"] == "0"
    assert document == {
        "name": name,
        "version": 0,
        "config": {
            "num_features": 2,
            "feature_names": None,
            "axis": 1,
            "eps": 1e-5,
            "scaling": "batchnorm",
            "averaging": "ema",
            "half_life": None,
            "momentum": 0.1,
            "variance": "unbiased",
            "init": "standard",
            "affine": True,
            "missing": "error",
            "frozen": False,
            "drift_threshold": 0.25,
        },
        "running_mean": [0, 0],
        "running_var": [1, 1],
        "weight": [1, 1],
        "bias": [0, 0],
        "num_batches_tracked": 0,
        "count": [0, 0],
        "batches": [0, 0],
    }


def test_put_accepts_the_first_or_the_present_config_and_no_other(http, new_layer):
    layer = new_layer()
    present = ok(layer.patch(momentum=0.5)).json()
    for config in ({"num_features": 1}, present["config"]):
        assert ok(http.put(layer.path, json=config)).json() == present
    assert "eps is 1e-05, not 0.1" in refused(http.put(layer.path, json={"num_features": 1, "eps": 0.1}), 409)


@pytest.mark.parametrize(
    ("config", "averaging"), [({"momentum": None}, "cumulative"), ({"averaging": "exact", "momentum": 0.3}, "exact")]
)
def test_momentum_reads_null_outside_ema(new_layer, config, averaging):
    layer = new_layer(**config)
    assert layer.document()["config"].items() >= {"averaging": averaging, "momentum": None}.items()
    assert "ema" in refused(layer.patch(momentum=0.2), 422)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, "num_features or feature_names"),
        ({"num_features": 0}, "num_features"),
        ({"num_features": 65537}, "65536"),
        ({"num_features": True}, "integer"),
        ({"num_features": "3"}, "integer"),
        ({"num_features": 1, "momentun": 0.2}, "momentun: unknown field"),
        ({"num_features": 1, "averaging": "ema", "momentum": None}, "needs a momentum"),
        ({"num_features": 1, "eps": 0}, "eps"),
        ({"num_features": 1, "eps": 10**400}, "eps"),
        ({"num_features": 1, "axis": 8}, "axis"),
        ({"feature_names": ["a", "a"]}, "repeats 'a'"),
        ({"feature_names": ["a"], "num_features": 2}, "1 names"),
        ([1], "body"),
    ],
)
def test_a_wrong_config_names_its_fault_and_creates_nothing(http, config, words):
    path = f"/v1/layers/{unique_name()}"
    assert words in refused(http.put(path, json=config), 422)
    refused(http.get(path), 404, "layer_not_found")


@pytest.mark.parametrize("name", ["-a", "a b", "ä", "a%0A", "a%00", "x" * 201])
def test_a_wrong_name(http, name):
    refused(http.put(f"/v1/layers/{name}", json={"num_features": 1}), 422, "invalid_name")
    refused(http.post(f"/v1/layers/{name}/infer", json={"data": [1]}), 422, "invalid_name")


def test_documents_must_be_json(http):
    path = f"/v1/layers/{unique_name()}"
    refused(http.put(path, content=b"{", headers=JSON), 400, "malformed_body")
    refused(http.put(path, content=b"[" * 100_000, headers=JSON), 400, "malformed_body")
    refused(http.put(path, content=rb'{"\ud800": 1}', headers=JSON), 422)
    refused(http.put(path, content=rb'{"feature_names": ["\ud800"]}', headers=JSON), 422)
    assert "application/json" in refused(http.put(path, data={"num_features": 1}), 415)
    ok(http.put(path, content=b'{"num_features": 1}'), 201)


def test_listing_pages_by_name(http, new_layer):
    prefix = unique_name()
    names = [new_layer(name=f"{prefix}.{suffix}").name for suffix in "ecadb"]
    found, after = [], ""
    while after is not None:
        page = ok(http.get("/v1/layers", params={"prefix": prefix, "limit": 2, "after": after})).json()
        found, after = found + [layer["name"] for layer in page["layers"]], page["next"]
    assert found == sorted(names)
    assert http.get("/v1/layers", params={"prefix": prefix, "limit": 5}).json()["next"] is None


def test_a_patch_is_one_version_and_an_idle_one_none(new_layer):
    layer = new_layer()
    assert [ok(layer.patch(eps=0.5, drift_threshold=1)).json()["version"] for _ in range(2)] == [1, 1]
    assert layer.output("infer", [3]) == approx(3 / 1.5**0.5)
    for changes in ({"num_features": 2}, {"eps": None}, {"momentum": None}):
        refused(layer.patch(**changes), 422)


def test_a_recreated_layer_continues_the_numbering_and_forgets_its_keys(http, new_layer):
    layer, key = new_layer(), {"Idempotency-Key": "k"}
    ok(layer.post("train", BATCH, key))
    assert ok(http.delete(layer.path), 204).headers["BN-Version"] == "1"
    refused(http.delete(layer.path), 404)
    assert HttpLayer.create(http, name=layer.name).document()["version"] == 2
    assert ok(layer.post("train", BATCH, key)).json()["version"] == 3


@pytest.mark.parametrize(
    "query", ["snapshoot=prod", "version=0&version=0", "version=-1", "version=0&snapshot=a", "clip=0", "clip=nan"]
)
def test_a_wrong_query_is_never_ignored(http, new_layer, query):
    layer = new_layer()
    refused(http.post(f"{layer.path}/infer?{query}", json={"data": [1]}), 422)
    refused(http.get(f"{layer.path}?{query}"), 422)


def test_a_wrong_method_lists_the_right_ones(new_layer):
    response = new_layer().get("train")
    refused(response, 405)
    assert response.headers["Allow"] == "POST"


def test_if_version_guards_every_write(http, new_layer):
    layer = new_layer()
    ok(layer.post("train", BATCH, if_version=0))
    for response in (
        layer.post("train", BATCH, if_version=0),
        layer.post("reset", if_version=0),
        layer.put("state", {"bias": [1]}, if_version=2),
        layer.put("snapshots/a", if_version=0),
        http.patch(layer.path, json={"eps": 1}, params={"if_version": 0}),
        http.delete(layer.path, params={"if_version": 0}),
    ):
        refused(response, 409, "version_conflict")
        assert response.headers["BN-Version"] == "1"
    refused(layer.get(min_version=2), 404, "version_not_found")


@pytest.mark.parametrize("config", [{}, {"averaging": "exact", "affine": False}])
def test_state_travels_between_layers_in_both_formats(http, new_layer, rng, config):
    source = new_layer(3, **config)
    ok(source.post("train", rng.normal(size=(5, 3))))
    state = ok(source.get("state")).json()
    binary = ok(http.get(f"{source.path}/state", headers={"Accept": SAFETENSORS["Content-Type"]})).content
    loaded = {name: array.tolist() for name, array in safetensors.numpy.load(binary).items()}
    assert loaded == {name: value for name, value in state.items() if value is not None}
    by_json, by_binary = new_layer(3, **config), new_layer(3, **config)
    ok(by_json.put("state", state))
    ok(http.put(f"{by_binary.path}/state", content=binary, headers=SAFETENSORS))
    assert by_json.get("state").json() == by_binary.get("state").json() == state


@pytest.mark.parametrize(
    ("config", "fields", "words"),
    [
        ({}, {}, "at least one"),
        ({}, {"running_mean": [1, 2]}, "shape [1]"),
        ({}, {"weight": None}, "cannot be null"),
        ({}, {"weight": [True]}, "weight"),
        ({}, {"count": [1.5]}, "whole number"),
        ({}, {"num_batches_tracked": 2**63}, "whole number"),
        ({"affine": False}, {"bias": [1]}, "affine"),
        ({"averaging": "exact"}, {"running_mean": [1]}, "count"),
        ({"averaging": "exact"}, {"running_mean": [1], "count": 0}, "count above 0"),
        ({}, dict.fromkeys(map(str, range(1000))), "1000 fields"),
    ],
)
def test_a_wrong_state_changes_nothing(new_layer, config, fields, words):
    layer = new_layer(**config)
    assert words in refused(layer.put("state", fields), 422)
    assert layer.document()["version"] == 0


def test_reset_keeps_the_parameters(new_layer):
    layer = new_layer()
    ok(layer.post("train", BATCH))
    stepped = ok(layer.post("step", {"grad_weight": [2], "grad_bias": [-4], "lr": 0.25})).json()
    assert (stepped["weight"], stepped["bias"]) == ([0.5], [1])
    expected = {"weight": [0.5], "bias": [1], "running_mean": [0], "running_var": [1], "count": [0], "version": 3}
    assert ok(layer.post("reset")).json().items() >= expected.items()


@pytest.mark.parametrize("fault", [{"grad_weight": [1, 2]}, {"lr": -1}, {"lr": 1e308, "grad_bias": [1e308]}])
def test_a_wrong_step_changes_nothing(new_layer, fault):
    layer = new_layer()
    refused(layer.post("step", {"grad_weight": [1], "grad_bias": [1], "lr": 0.1, **fault}), 422)
    assert layer.document()["version"] == 0


def test_review_promote_serve_and_undo(http, new_layer):
    layer, x = new_layer(), np.array([[0.3], [7.0]], np.float32)
    ok(layer.post("train", BATCH))
    ok(layer.post("train", BATCH))
    assert ok(layer.put("snapshots/prod", {"version": 1}), 201).json()["version"] == 1
    ok(layer.put("snapshots/prod", {"version": 1}))
    served = layer.output("infer", x, snapshot="prod")

    ok(layer.post("train", [[1e6], [-1e6]]))
    ok(layer.patch(eps=5))
    np.testing.assert_array_equal(layer.output("infer", x, snapshot="prod"), served)
    refused(layer.put("snapshots/prod"), 409, "snapshot_conflict")
    assert ok(layer.post("rollback", {"snapshot": "prod"})).json()["version"] == 5
    np.testing.assert_array_equal(layer.output("infer", x), served)

    ok(layer.put("snapshots/previous", {"snapshot": "prod"}), 201)
    ok(layer.put("snapshots/prod", replace=True))
    assert [(s["tag"], s["version"]) for s in layer.get("snapshots").json()["snapshots"]] == [
        ("previous", 1),
        ("prod", 5),
    ]
    assert layer.get("snapshots/previous").json()["running_mean"] == approx([0.2])
    assert [v["version"] for v in layer.get("versions", limit=2).json()["versions"]] == [5, 4]
    refused(http.delete(layer.path), 409, "has_snapshots")
    ok(http.delete(f"{layer.path}/snapshots/prod"), 204)
    refused(layer.post("infer", x, snapshot="prod"), 404, "snapshot_not_found")
    ok(http.delete(layer.path, params={"force": True}), 204)


def test_wrong_tags_and_targets(new_layer):
    layer = new_layer()
    refused(layer.put("snapshots/123"), 422, "invalid_name")
    refused(layer.put("snapshots/a", {"version": 9}), 404, "version_not_found")
    refused(layer.post("rollback", {}), 422)
    refused(layer.post("rollback", {"snapshot": "none"}), 404, "snapshot_not_found")
    assert layer.document()["version"] == 0


def test_a_foreign_page_may_read_but_not_write(server, new_layer):
    layer = new_layer()
    for origin in ("http://elsewhere.example", "null", f"{server.url}.example"):
        refused(layer.post("train", BATCH, {"Origin": origin}), 403, "origin_not_allowed")
        refused(layer.post("reset", None, {"Origin": origin}), 403, "origin_not_allowed")
        ok(layer.post("infer", BATCH, {"Origin": origin}))
    assert ok(layer.post("train", BATCH, {"Origin": server.url})).json()["version"] == 1
