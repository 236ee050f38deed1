"""What the dashboard's figures rest on, over plain HTTP."""

import numpy as np
from pytest import approx

from tests.support.api import HttpLayer, ok, refused, unique_name
from tests.support.programs import eventually
from tests.support.server import Server

ROWS = np.tile([[-1.0], [1.0]], (200, 1))


def test_the_worst_channel_has_its_own_score_and_reasons(http, new_layer):
    model = unique_name("m")
    layer = new_layer(2, name=f"{model}.a", missing="skip")
    ok(layer.post("infer", ROWS + np.array([np.nan, 2]), source="oslo"))
    ranking = ok(http.get("/v1/drift")).json()
    [line] = [line for line in ranking["layers"] if line["name"] == layer.name]
    assert line["worst_channel"] == {"index": 0, "name": None, "score": None, "reasons": ["missing"]}
    assert (line["score"], line["reasons"], line["maybe_earlier"]) == (approx(2, 1e-4), ["missing", "mean"], True)
    [verdict] = [line for line in ranking["models"] if line["name"] == model]
    assert (verdict["drifted"], verdict["kind"], verdict["drifted_sources"]) == (True, None, ["oslo"])


def test_a_pins_own_traffic_can_be_asked_for(new_layer):
    layer = new_layer()
    ok(layer.put("snapshots/prod"), 201)
    for rows, pin in ((10, {}), (20, {"snapshot": "prod"}), (40, {"version": 0})):
        ok(layer.post("infer", ROWS[:rows], **pin))
    asked = {"_none": 10, "prod": 20, "0": 40, "gone": 0}
    assert {pin: layer.drift(pinned_to=pin)["samples"] for pin in asked} == asked
    assert ok(layer.get("history", pinned_to="prod", channels=0)).json()["explanation"]["samples"] == 20
    assert ok(layer.get("history")).json()["explanation"] is None
    refused(layer.get("drift", pinned_to="prod", version=0), 422)
    refused(layer.get("drift", pinned_to="a b"), 422)
    refused(layer.get("drift", pinned_to="9" * 50), 422)


def test_a_rollback_or_a_patch_has_no_batch_shift_in_the_history(new_layer):
    layer = new_layer()

    def latest():
        return ok(layer.get("history")).json()["points"][-1]["batch_shift"]

    ok(layer.post("train", ROWS + 5))
    assert latest() == approx(5, 1e-4)
    ok(layer.post("rollback", {"version": 0}))
    assert latest() is None
    ok(layer.patch(momentum=0.5))
    assert latest() is None


def test_versions_come_in_pages(new_layer):
    layer = new_layer()
    for _ in range(5):
        ok(layer.post("train", ROWS))
    pages = {99: [5, 4], 4: [3, 2], 1: [0], 0: []}
    for before, numbers in pages.items():
        assert [x["version"] for x in ok(layer.get("versions", before=before, limit=2)).json()["versions"]] == numbers


def test_a_key_with_a_prefix_sees_only_its_own_models_and_refusals(tmp_path):
    with Server(tmp_path, api_keys="owner:admin,ours:read prefix=ours.") as server:
        http = server.http
        http.headers["Authorization"] = "Bearer owner"
        for name in ("ours.a", "ours.recreated", "theirs.a"):
            layer = HttpLayer.create(http, name=name)
            ok(layer.post("infer", ROWS))
            refused(layer.post("infer", [[1, 2]]), 422)
            refused(layer.get("drift", window=0), 422)
        ok(http.delete("/v1/layers/ours.recreated"), 204)
        HttpLayer.create(http, name="ours.recreated")
        assert len(ok(http.get("/v1/refusals")).json()["refusals"]) == 2
        assert len(ok(http.get("/v1/refusals?prefix=th")).json()["refusals"]) == 1
        http.headers["Authorization"] = "Bearer ours"
        own = {"layer": "ours.a", "operation": "infer", "status": 422, "batches": 1}
        assert ok(http.get("/v1/refusals")).json() == {"refusals": [own]}
        assert [line["name"] for line in ok(http.get("/v1/drift")).json()["models"]] == ["ours"]
        eventually(lambda: ok(http.get("/v1/refusals?window=1")).json() == {"refusals": []})


def test_bad_statistics_are_no_sources_fault(new_layer, rng):
    layer, rows = new_layer(init="first_batch"), rng.normal(size=(1000, 1))
    ok(layer.post("observe", rows))
    ok(layer.put_baseline(rows))
    ok(layer.post("observe", rows + 100))
    for source in ("a", "b"):
        ok(layer.post("infer", rows, source=source))
    drift = layer.drift()
    assert (drift["channels"][0]["reasons"], [x["drifted"] for x in drift["sources"]]) == (["statistics"], [False] * 2)
