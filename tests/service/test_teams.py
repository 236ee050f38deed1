"""Keys with a prefix and a label, request IDs and the audit log."""

import json
import re

import httpx
import numpy as np
import pytest

from bn_engine import SetupError
from service.http.keys import read_api_keys
from service.settings import Settings
from tests.support.api import HttpLayer, ok, refused, scrape, series
from tests.support.server import Server

OTHERS = ["rival", "rival.bn1", "fraudulent", "org.rival"]  # the last two begin like ours
NUMBER = 987654  # only in their statistics and their traffic
SHARDS = {"shards": [{"count": NUMBER, "mean": [NUMBER], "var": [1]}]}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    keys = "root:admin, ours:admin prefix=fraud. label=fraud-ci,deep:admin  prefix=org.fraud.\nreader:read label=bi"
    with Server(tmp_path_factory.mktemp("teams"), api_keys=keys, log_level="warning") as server:
        root = client(server, "root")
        part = {"config": {"num_features": 1}, "state": {"running_mean": [-NUMBER]}}
        for model in ("rival", "fraud"):
            state = {} if model == "fraud" else part["state"]
            layers = [part | {"name": name, "state": state} for name in ("", "bn1")]
            ok(root.put(f"/v1/models/{model}", json={"layers": layers, "snapshot": "prod"}), 201)
        for name in (*OTHERS[2:], "org.fraud.a"):
            HttpLayer.create(root, 1, name)
        ok(root.post("/v1/moments?mode=infer&source=rivalcam", json={"layers": dict.fromkeys(OTHERS, SHARDS)}))
        ok(root.post("/v1/layers/fraud.bn1/infer", json={"data": [[1], [2]]}))
        yield server


def client(server, key):
    return httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {key}"}, timeout=60, trust_env=False)


def audit_lines(server):
    return [line for line in map(json.loads, server.log.read_text().splitlines()) if line["logger"] == "service.audit"]


@pytest.mark.parametrize("key", ["ours", "deep"])
def test_no_route_shows_a_prefixed_key_anything_of_another_team(shared, key):
    http, walked = client(shared, key), 0
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            named = bool(re.search(r"\{(name|model)\}", path))
            query = "?key=k" * bool(re.match(r"/v1/models/.*/(observe|infer)", path))
            query += "?source=s" * (path == "/v1/models/{model}/moments")
            for name in [*OTHERS, "org", "absent"] if named else [""]:
                url = re.sub(r"\{\w+\}", "prod", re.sub(r"\{(name|model)\}", name, path)) + query
                response = http.request(method, url, json={"layers": {"rival": SHARDS}} if method != "get" else None)
                walked += 1
                assert "BN-Version" not in response.headers, url
                if named or path == "/v1/moments":
                    assert response.status_code == 403, url
                elif "{id}" in path:
                    assert response.status_code in (404, 422), url  # tests/alarm tries another team's incident
                else:
                    assert not re.search(rf"rival|fraudulent|\"org\"|(?<![.\d]){NUMBER}", ok(response).text), url
    assert walked > 200
    assert HttpLayer(client(shared, "root"), "rival").document()["version"] == 1


def test_a_prefixed_key_finds_its_own(shared):
    http = client(shared, "ours")
    assert [x["name"] for x in http.get("/v1/layers").json()["layers"]] == ["fraud", "fraud.bn1"]
    assert http.get("/v1/layers", params={"limit": 2}).json()["next"] is None
    assert http.get("/v1/layers", params={"prefix": "r"}).json()["layers"] == []
    assert [x["name"] for x in http.post("/v2/repository/index").json()] == ["fraud", "fraud.bn1"]
    assert http.get("/v1/models").json()["models"] == [{"name": "fraud", "layers": 2, "whole": True}]
    assert [x["name"] for x in http.get("/v1/drift").json()["layers"]] == ["fraud.bn1"]
    ok(http.get("/v1/models/fraud"))
    metrics = scrape(http)
    assert (metrics[series("bn_layers")], metrics[series("bn_samples_total", layer="fraud.bn1", mode="infer")]) == (
        2,
        2,
    )
    unlabelled = {name for name, labels in metrics if not {"layer", "model", "name"} & dict(labels).keys()}
    assert {name.removesuffix("_seconds") for name in unlabelled} <= {
        *("bn_layers", "bn_drifted_layers", "bn_metrics_omitted"),  # which count its own
        *("bn_store_up", "bn_monitor_blind", "bn_cache_age", "bn_drift_age", "bn_device_info"),
    }
    assert metrics.get(series("bn_drifted_layers"), 0) == 0


def test_one_foreign_name_refuses_the_whole_call(shared):
    http = client(shared, "ours")
    before = HttpLayer(http, "fraud").document()["version"]
    for foreign in ("rival", "absent"):
        response = http.post("/v1/moments", json={"layers": {"fraud": SHARDS, foreign: SHARDS}})
        assert "fraud." in refused(response, 403, "insufficient_scope")
    assert HttpLayer(http, "fraud").document()["version"] == before


def test_each_version_has_its_kind_and_author(shared):
    layer = HttpLayer.create(client(shared, "ours"), 1, "fraud.story")
    ok(layer.post("train", [[1], [3]]))
    ok(layer.put("snapshots/good"), 201)
    ok(layer.post("observe", [[100], [300]]))
    ok(layer.post("rollback", {"snapshot": "good"}))
    ok(layer.patch(momentum=0.5))
    ok(layer.put("state", {"bias": [1]}))
    ok(layer.put_baseline(np.arange(30.0)[:, None]))
    ok(layer.post("moments", {"shards": [{"count": 2, "mean": [0], "var": [1]}]}))
    ok(HttpLayer(client(shared, "root"), layer.name).post("reset"))
    versions = ok(layer.get("versions")).json()["versions"][::-1]
    kinds = ["create", "train", "observe", "rollback", "patch", "import", "baseline", "moments", "reset"]
    assert [(x["kind"], x["by"]) for x in versions] == [*((kind, "fraud-ci") for kind in kinds[:-1]), ("reset", None)]
    assert [x["kind"] for x in versions if x["batch_shift"] is not None] == ["train", "observe", "moments"]
    snapshot = ok(layer.get("snapshots/good")).json()
    assert (snapshot["kind"], snapshot["by"]) == ("train", "fraud-ci")
    ok(layer.http.delete(layer.path, params={"force": True}), 204)


def test_admin_calls_and_imports_are_audited_once_at_any_log_level(shared):
    layer, before = HttpLayer.create(client(shared, "ours"), 1, "fraud.audited"), len(audit_lines(shared))
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    ok(layer.post("train", [[1], [3]]))
    ok(layer.put("snapshots/a"), 201)
    imported = ok(layer.put("state", {"bias": [1]}))
    ok(layer.put("snapshots/a", replace=True))
    reset = ok(layer.post("reset", headers={"X-Request-ID": 'job "7"', "traceparent": trace}))
    refused(client(shared, "reader").delete(layer.path), 403)
    ok(layer.http.delete(layer.path, params={"force": True}), 204)
    lines = audit_lines(shared)[before:]
    assert [(line["operation"], line["by"], line["status"]) for line in lines] == [
        ("put_state", "fraud-ci", 200),
        ("put_snapshot", "fraud-ci", 200),
        ("reset", "fraud-ci", 200),
        ("delete_layer", "bi", 403),
        ("delete_layer", "fraud-ci", 204),
    ]
    assert (lines[0]["request_id"], lines[0]["version"]) == (imported.headers["X-Request-ID"], 2)
    assert (
        (lines[2]["request_id"], lines[2]["traceparent"])
        == (reset.headers["X-Request-ID"], trace)
        == ('job "7"', trace)
    )


def test_every_answer_has_a_request_id_of_its_own(http):
    answers = [http.get("/healthz"), http.get("/nowhere"), http.get("/v2", headers={"X-Request-ID": "x" * 201})]
    assert len({re.fullmatch("[0-9a-f]{32}", each.headers["X-Request-ID"])[0] for each in answers}) == 3


@pytest.mark.parametrize(
    "rest", ["prefix=", "prefix=a prefix=b", "prefx=a", "label=two words", "prefix=a/", "other-secret:read"]
)
def test_a_wrong_option_stops_the_start_without_being_quoted(rest):
    with pytest.raises(SetupError, match="prefix=") as refusal:
        read_api_keys(Settings(api_keys=f"secret:read {rest}"))
    assert "secret" not in str(refusal.value)


def test_a_nesting_conflict_names_no_model_outside_the_prefix(shared):
    layers = [{"name": "bn", "config": {"num_features": 1}, "state": {}}]
    ok(client(shared, "root").put("/v1/models/org", json={"layers": layers}))
    detail = refused(client(shared, "deep").put("/v1/models/org.fraud.net", json={"layers": layers}), 409)
    assert "'org'" not in detail
