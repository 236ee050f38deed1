"""What the server tells the pages: states, searches, and the commands that it offers or withholds."""

import shlex

import pytest

from bn_cli import main
from bn_engine import Pin, writes
from tests.dashboard.pages import bell, serve
from tests.dashboard.stage import Shops, Stage
from tests.dashboard.test_overview import publish
from tests.support.api import HttpLayer, ok, refused, unique_name
from tests.support.server import Server


def view(http, path, **query):
    return ok(http.get(f"/v1/dashboard/{path}", params=query)).json()


def offered(http, kind, name, first, second=None, **query):
    """Return the verbs of a comparison's commands, and its warnings."""
    found = view(http, f"{kind}/{name}/comparison", **{"from": first} | ({"to": second} if second else {}), **query)
    return [each["command"].split()[1] for each in found["advice"]], " ".join(x["text"] for x in found["notes"])


@pytest.fixture
def shops(http):
    name = HttpLayer.create(http, name=unique_name("shops"), feature_names=["x"], averaging="exact").name
    records = [{"shop": shop, "x": row} for shop in ("a", "os") for row in range(40)]
    ok(http.post(f"/v1/models/{name}/observe?key=shop", json={"data": records}))
    ok(http.put(f"/v1/models/{name}/snapshots/prod"), 201)
    return name


def test_a_bad_canary_is_not_offered_although_it_has_traffic_of_its_own(http, new_layer):
    layer = new_layer()
    ok(layer.put("snapshots/prod"), 201)
    ok(layer.put("state", {"running_mean": [50]}))
    ok(layer.put("snapshots/canary"), 201)
    for tag in ("prod", "canary"):
        serve(layer, [0], snapshot=tag)
    commands, warnings = offered(http, "layers", layer.name, "prod", "canary", window=1)
    assert (commands, "Do not promote canary" in warnings) == (["rollback"], True)
    assert view(http, f"layers/{layer.name}")["state"] == "unfit"


@pytest.mark.parametrize(("mean", "commands"), [(19.6, ["snapshot", "rollback"]), (5000, ["rollback"])])
def test_a_table_with_a_ruined_key_is_not_offered(http, shops, mean, commands):
    ok(HttpLayer(http, f"{shops}.a").put("state", {"running_mean": [mean], "count": 40}))
    assert offered(http, "models", shops, "prod")[0] == commands


def test_a_tag_that_some_layers_lack_gets_no_command(http):
    publish(http, model := unique_name("net"))
    stem = HttpLayer(http, f"{model}.stem")
    ok(stem.put("state", {"weight": [1, 2]}))
    ok(stem.put("snapshots/part"), 201)
    commands, warnings = offered(http, "models", model, "prod", "part")
    assert (commands, "No command can use part" in warnings) == (["rollback"], True)


def test_a_bad_tag_is_offered_the_way_back_and_never_as_a_rollback(http, new_layer, past):
    layer = new_layer()
    for seconds_ago, mean in ((120, 0), (60, 50)):
        ok(layer.put("state", {"running_mean": [mean]}))
        ok(layer.put("snapshots/prod", replace=True), 200 if mean else 201)
        past.engine.cache.catch_up()
        past.at(seconds_ago).infer(layer.name, bell([0]), Pin("prod"))
    past.engine.recorder.flush()
    assert [x["drifted"] for x in ok(layer.get("history")).json()["points"] if x["samples"]] == [False, True]
    assert offered(http, "layers", layer.name, "prod", "1") == (["snapshot", "rollback"], "")
    ok(layer.put("state", {"running_mean": [0]}))
    assert offered(http, "layers", layer.name, "prod")[0] == ["snapshot"]
    assert view(http, "overview", q=layer.name, status="watching")["rows"] == []


def test_a_layer_above_a_model_is_no_part_of_it(http, new_layer):
    layer = new_layer()
    publish(http, f"{layer.name}.net")
    ok(layer.put("state", {"running_mean": [0.1]}))
    assert offered(http, "layers", layer.name, "0") == (["rollback"], "")


def test_a_mended_model_stays_mended_and_a_quiet_tag_stays_in_its_drift(http, past):
    publish(http, model := unique_name("net"))
    stem = HttpLayer(http, f"{model}.stem")
    past.engine.cache.catch_up()
    past.at(120).infer(stem.name, bell([0, 0]), Pin("prod"))
    past.serve(stem, 100, bell([9, 9]))
    past.at(80).commit(writes.update(stem.name, writes.rolling_back(Pin("prod"))))
    past.serve(stem, 60, bell([0, 0]))
    ok(stem.patch(momentum=0.5))
    report = stem.drift()
    assert (report["drifted"], [each["samples"] for each in report["pins"]]) == (False, [400, 400])


def test_a_key_with_an_alarm_of_its_own_has_one_state_and_is_found_by_its_own_name(http, shops):
    HttpLayer(http, f"{shops}.a").set_alarm(step=60)
    HttpLayer(http, shops).set_alarm(paused_until="2200-01-01T00:00:00Z")
    assert [(x["title"], x["state"]) for x in view(http, "overview", q=f"{shops}.a")["rows"]] == [
        (f"{shops}.a", "paused")
    ]
    assert view(http, f"layers/{shops}.a")["state"] == "paused"
    assert [x["title"] for x in view(http, f"layers/{shops}", q="s")["keys"]["rows"]] == ["os"]


def test_a_refusal_marks_a_models_own_layer_and_not_its_siblings(http):
    publish(http, model := unique_name("net"))
    refused(HttpLayer(http, f"{model}.stem").post("infer", [[1]]), 422)
    views = [view(http, f"layers/{model}{part}") for part in ("", ".stem", ".head")]
    assert [(x["state"], len(x["notes"])) for x in views] == [("refused", 1), ("refused", 1), ("idle", 0)]


@pytest.mark.slow
@pytest.mark.parametrize("keeps_a_snapshot", [True, False])
def test_a_spoilt_key_under_a_tag_gets_a_command_that_moves_the_whole_tables_tag(tmp_path, keeps_a_snapshot):
    with Server(tmp_path) as server, Stage(server) as stage:
        table, http = Shops(stage, "prod"), server.http
        for tag in ("prod", "good")[: 1 + keeps_a_snapshot]:
            ok(http.put(f"/v1/models/{table.name}/snapshots/{tag}"), 201)
        table.run(13)
        ok(HttpLayer(http, f"{table.name}.Rome").put("state", {"running_mean": [9e3, 5], "count": 80}))
        ok(http.put(f"/v1/models/{table.name}/snapshots/prod?replace=true"))
        table.run(2)
        [advice] = table.incidents[0]["advice"]
        assert ("--from good" in advice["command"]) == keeps_a_snapshot
        for command in advice["command"].split(" && "):
            assert main([*shlex.split(command)[1:], "--url", server.url]) == 0
        table.run(4)
        assert [each["state"] for each in table.incidents] == ["ended"]
        assert stage.read(f"layers/{table.name}.Rome", snapshot="prod")["running_mean"][0] < 200
