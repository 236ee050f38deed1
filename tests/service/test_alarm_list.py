"""What the dashboard reads besides incidents: the list of alarms, past windows, and what a version would do."""

import time

import numpy as np
import pytest

from bn_client import Client
from bn_engine import Engine
from tests.support.api import ok, refused, unique_name


@pytest.fixture
def client(server):
    with Client(server.url) as opened:
        yield opened


def test_each_layer_is_under_one_line(client, http, new_layer):
    team = unique_name("team")
    layers = [{"name": name, "config": {"num_features": 1}} for name in ("stem", "head")]
    ok(http.put(f"/v1/models/{team}.net", json={"layers": layers}), 201)
    shops = new_layer(name=f"{team}.shops", feature_names=["price"], averaging="exact")
    ok(http.post(f"/v1/models/{shops.name}/observe?key=shop", json={"data": [{"shop": "Zürich", "price": 1}]}))
    new_layer(3, name=f"{team}.shops.wider")
    shops.set_alarm(muted=["price"], paused_until=time.time() + 3600)
    lines = [line for line in client.alarms() if line.name.startswith(team)]
    assert [(line.name, line.watches, line.layers, line.state, line.muted) for line in lines] == [
        (f"{team}.net", "model", [f"{team}.net.stem", f"{team}.net.head"], "learning", []),
        (shops.name, "table", [f"{shops.name}.Z_C3_BCrich"], "paused", ["price"]),
        (f"{team}.shops.wider", "layer", [], "learning", []),
    ]
    for line in lines:
        for name in (line.name, *line.layers):
            assert [each.document for each in client.alarms(of=name)] == [line.document]
    assert client.alarms(of=team) == []
    refused(http.get("/v1/alarms?of=a/b"), 422, "invalid_query")


def test_a_window_can_end_in_the_past(client, server, new_layer, rng):
    layer, now = new_layer(name=f"{unique_name()}.a"), time.time()
    with Engine(server.settings["store"], device="cpu") as engine:
        for seconds_ago, mean in ((3000, 0), (1800, 7), (600, 0)):
            engine.clock.now = lambda then=now - seconds_ago: then
            engine.infer(layer.name, rng.normal(mean, size=(500, 1)))
            engine.recorder.flush()
    report = client.drift(layer.name, 600, until=now - 1500)
    assert (report.samples, report.channels[0].mean) == (500, pytest.approx(7, abs=0.2))
    assert client.model_drift(layer.name[:-2], 2400, until=now - 1500).samples == 1000
    points = ok(layer.get("history", window=600, until=now - 1500)).json()["points"]
    assert [(point["samples"], point["band_strengths"][0] > 1) for point in points] == [(500, True)]
    refused(layer.get("drift", until="Tuesday"), 422, "invalid_query")


def test_a_ruined_version_is_named_before_it_is_promoted_and_a_rollback_says_what_it_restored(client, new_layer, rng):
    layer = new_layer(2)
    ok(layer.put("snapshots/prod"), 201)
    ok(layer.post("infer", rng.normal(size=(500, 2)), snapshot="prod"))
    ok(layer.post("train", rng.normal(size=(500, 2))))
    assert layer.drift()["latest_misfit"] is None
    ok(layer.post("train", np.full((2, 2), 9e9)))
    assert (layer.drift()["drifted"], layer.drift()["latest_misfit"] > 1e8) == (False, True)
    client.rollback(layer.name, 1)
    ok(layer.patch(momentum=0.5))
    assert layer.drift()["latest_misfit"] is None
    assert [version.restored for version in client.versions(layer.name)] == [None, 1, None, None, None]
