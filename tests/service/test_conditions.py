"""If-Match and If-None-Match, on every route of a layer or a model."""

import pytest

from tests.support.api import HttpLayer, ok, refused, unique_name

BATCH = {"data": [[1], [3]]}


@pytest.mark.parametrize(
    ("method", "route", "body"),
    [
        ("DELETE", "", None),
        ("GET", "", None),
        ("PUT", "", {"num_features": 1}),
        ("PATCH", "", {"eps": 1}),
        ("POST", "/train", BATCH),
        ("POST", "/infer", BATCH),
        ("POST", "/reset", None),
        ("PUT", "/state", {"bias": [1]}),
        ("PUT", "/snapshots/prod", None),
        ("POST", "/rollback", {"version": 0}),
        ("PATCH", "/alarm", {"step": 60}),
    ],
)
def test_a_false_condition_changes_nothing_and_a_true_one_lets_the_request_through(
    http, new_layer, method, route, body
):
    layer = new_layer()
    etag, before = ok(layer.get()).headers["etag"], layer.document()

    def send(header, value):
        return http.request(method, layer.path + route, json=body, headers={header: value})

    assert 'has the ETag "0"' in refused(send("If-Match", '"999"'), 412, "precondition_failed")
    ok(send("If-None-Match", etag), 304 if method == "GET" else 412)
    assert (layer.document(), ok(layer.get("snapshots")).json()["snapshots"]) == (before, [])
    assert send("If-Match", f'"999", {etag}').is_success


def test_a_star_asks_whether_the_layer_exists(http):
    layer, config = HttpLayer(http, unique_name()), {"num_features": 1}
    refused(http.put(layer.path, json=config, headers={"If-Match": "*"}), 412)
    ok(http.put(layer.path, json=config, headers={"If-None-Match": "*"}), 201)
    refused(http.put(layer.path, json=config, headers={"If-None-Match": "*"}), 412)


def test_a_retry_need_not_meet_its_condition_again(new_layer):
    layer, headers = new_layer(), {"If-Match": '"0"', "Idempotency-Key": "once"}
    assert [ok(layer.post("observe", BATCH, headers)).json() for _ in range(2)] == [{"version": 1}] * 2


def test_a_keyed_write_goes_by_the_etag_of_its_model(http, new_layer):
    path = f"/v1/models/{new_layer(feature_names=['x']).name}"
    etag = ok(http.get(path)).headers["etag"]
    for status in (200, 412):
        rows = {"data": [{"k": "a", "x": 1}, {"k": "a", "x": 3}]}
        ok(http.post(f"{path}/observe?key=k", json=rows, headers={"If-Match": etag}), status)
