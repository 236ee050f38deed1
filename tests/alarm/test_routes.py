"""The routes, the client and the commands, on a store in which incidents have already happened."""

import json
from datetime import UTC, datetime, timedelta

import jsonschema_rs
import numpy as np
import pytest

from bn_cli import main
from bn_client import Client, NotFound
from tests.alarm.moved_clock import World
from tests.alarm.test_live import infer_by_key, sending
from tests.support.api import HttpLayer, ok, refused, scrape, series
from tests.support.server import Server

KEYS = "root:admin label=ops,reader:read,writer:write label=ana,team:write prefix=team."
HOSTILE = "<b>\x1b[31m$(x)"


def key(name):
    return {"Authorization": f"Bearer {name}"}


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """A server, and when things happened: `early` has an ended incident, and the other three an open one."""
    directory, rng, times = tmp_path_factory.mktemp("past"), np.random.default_rng(0), {}
    with pytest.MonkeyPatch.context() as patch, World(str(directory / "store.db"), patch) as world:
        world.now -= 3 * 86_400
        world.stop(world.engine)
        world.engine = world.start()
        for name in ("early", "team.late", "shops"):
            world.create(name)
        world.create("named", feature_names=[HOSTILE, "y"])

        def step(*shifted):
            for name in ("early", "team.late", "named"):
                sending(world, rng, 40 * (name in shifted), name=name)()
            rows = rng.normal([100, 5], [10, 1], (200, 2))
            rows[:100, 0] *= 100 if "shops" in shifted else 1
            infer_by_key(world.engine, "shops", np.repeat(["Zürich/1", "Oslo"], 100), rows)

        world.run(13, step)
        times["early"] = world.run(2, lambda: step("early"))
        times["mended"] = world.run(5, step)
        times["late"] = world.run(2, lambda: step("team.late", "named", "shops"))
        for name in ("early", "team.late", "shops", "named"):
            world.patch(name, paused_until=world.now + 30 * 86_400)
    with Server(directory, api_keys=KEYS, metrics_max_layers=1) as server:
        server.http.headers.update(key("root"))
        server.times = {name: datetime.fromtimestamp(time, UTC) for name, time in times.items()}
        yield server


@pytest.fixture
def client(past):
    with Client(past.url, "root") as opened:
        yield opened


@pytest.fixture
def run(past, capsys, monkeypatch):
    monkeypatch.setenv("BN_API_KEY", "root")

    def run(*arguments, status=0):
        assert main([*arguments, "--url", past.url]) == status
        return "".join(capsys.readouterr())

    return run


def fits_the_document(http, path, method, body):
    document = http.get("/openapi.json").json()
    schema = document["paths"][path][method]["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema_rs.validate({**schema, "components": document["components"]}, body)


def test_an_incident_has_its_fields_words_and_advice(past):
    [incident] = HttpLayer(past.http, "shops").incidents()
    fits_the_document(past.http, "/v1/incidents/{id}", "get", incident)
    assert ok(past.http.get(f"/v1/incidents/{incident['id']}")).json() == incident
    assert incident["summary"].startswith("In key Zürich/1 of shops, x has risen by ")
    assert {"text": "If this is normal now, accept the incident.", "command": f"bnserve accept {incident['id']}"} in (
        incident["advice"]
    )
    [channel] = incident.pop("channels")
    assert (channel["layer"], channel["index"], channel["name"]) == ("shops", 0, "x")
    assert channel["usual"][0] < 100 < channel["usual"][1] < 9000 < channel["seen"]
    assert {field: incident[field] for field in ("key", "source", "snapshot", "state", "start", "end", "kind")} == {
        **dict.fromkeys(("source", "snapshot", "end", "kind")),
        "key": "Zürich/1",
        "state": "open",
        "start": f"{past.times['late']:%Y-%m-%dT%H:%M:%SZ}",
    }


def test_the_list_is_newest_first_and_filters_and_pages(past, client):
    def names(**filters):
        return sorted(incident.name for incident in client.incidents(**filters))

    times, second = past.times, timedelta(seconds=1)
    assert client.incidents()[-1].name == "early"
    assert (client.incidents("ear")[0].end, client.incidents("ear")[0].advice) == (times["mended"], [])
    assert (names(prefix="team"), names(prefix="\0"), names(open=True, prefix="e")) == (["team.late"], [], [])
    assert names(until=times["late"] - second) == names(since=times["early"], until=times["mended"]) == ["early"]
    assert names(since=(times["mended"] + second).replace(tzinfo=None)) == ["named", "shops", "team.late"]
    assert names(until=times["early"].timestamp() - 1) == []
    paged, after = [], ""
    while after is not None:
        page = ok(past.http.get("/v1/incidents", params={"limit": 1, "after": after})).json()
        paged, after = paged + [each["id"] for each in page["incidents"]], page["next"]
    assert paged == [incident.id for incident in client.incidents()]
    for query in ({"after": "x"}, {"since": "yesterday"}, {"state": "open"}):
        refused(past.http.get("/v1/incidents", params=query), 422, "invalid_query")


def test_a_key_with_a_prefix_sees_and_accepts_only_its_own(past):
    http = past.http
    [own] = ok(http.get("/v1/incidents", headers=key("team"))).json()["incidents"]
    [other] = HttpLayer(http, "shops").incidents()
    assert own["name"] == "team.late"
    refused(http.get(f"/v1/incidents/{other['id']}", headers=key("team")), 404, "incident_not_found")
    refused(http.post(f"/v1/incidents/{other['id']}/accept", headers=key("team")), 404, "incident_not_found")
    refused(http.post(f"/v1/incidents/{own['id']}/accept", headers=key("reader")), 403)
    refused(http.patch("/v1/layers/team.late/alarm", json={"step": 5}, headers=key("team")), 403)
    assert "shops" not in ok(http.get("/metrics", headers=key("team"))).text


def test_the_metric_is_outside_the_budget_and_accepting_clears_it(past):
    http, metric = past.http, series("bn_incidents_open", name="team.late")
    assert (scrape(http)[metric], scrape(http)[series("bn_incidents_open", name="early")]) == (1, 0)
    [incident] = HttpLayer(http, "team.late").incidents()
    path = f"/v1/incidents/{incident['id']}/accept"
    refused(http.post(path, json={"reason": "x"}), 422)
    accepted = ok(http.post(path, headers=key("writer"))).json()
    fits_the_document(http, "/v1/incidents/{id}/accept", "post", accepted)
    assert (accepted["state"], accepted["accepted_by"], accepted["note"]) == ("accepted", "ana", None)
    assert ok(http.post(path, json={"note": HOSTILE})).json() == accepted | {"note": HOSTILE}
    assert metric not in scrape(http)


def test_on_an_ended_incident_only_the_note_is_stored(client, run):
    [ended] = client.incidents("early")
    assert "had ended already" in run("accept", ended.id, "--note", "a deploy")
    assert client.incident(ended.id).document == ended.document | {"note": "a deploy"}
    with pytest.raises(NotFound, match="no incident"):
        client.accept("17")


def test_names_stay_text_in_the_commands_output(run):
    printed = run("incidents", "--open", "--prefix", "named")
    assert "In named, <b>\\x1b[31m$(x) has risen by" in printed
    assert "bnserve alarm named --mute=0\n" in printed
    assert json.loads(run("incidents", "--json", "--prefix", "named"))[0]["channels"][0]["name"] == HOSTILE


def test_compare_says_whether_a_batch_is_unusual_once_the_feed_has_learnt(client, rng):
    usual, shifted = (client.compare("early", rng.normal([mean, 5], [10, 1], (200, 2))) for mean in (100, 140))
    assert (usual.unusual, [channel.unusual for channel in usual.channels]) == (False, [[], []])
    assert (shifted.unusual, [channel.unusual for channel in shifted.channels]) == (True, [["mean"], []])
    client.create("new", num_features=2)
    client.infer("new", np.eye(2))
    learning = client.compare("new", np.eye(2)).document
    assert (learning["unusual"], learning["channels"][0]["unusual"]) == (None, None)


def test_of_a_few_rows_compare_cannot_tell_unless_each_is_grossly_wrong(client):
    rows = np.array([[100.0, 5], [100.1, 5], [100.2, 5]])
    assert (client.compare("early", rows).unusual, client.compare("early", rows * 100).unusual) == (None, True)


def test_settings_belong_to_no_version_and_feeds_exist_from_their_first_row(past, client):
    layer = HttpLayer.create(past.http, feature_names=["a", "b", "7"])
    defaults = {"step": 300, "learning": 604_800, "muted": [], "paused_until": None, "feeds": [], "next": None}
    defaults |= {"full": [], "categories": [], "common_values": {}}
    assert ok(layer.get("alarm")).json() == defaults
    ok(layer.put("snapshots/prod"), 201)
    ok(layer.patch(frozen=True))
    changes = {"step": 3600, "muted": ["b", 0], "paused_until": "2031-01-02T03:04:05Z"}
    assert layer.set_alarm(**changes | {"paused_until": "2031-01-02T03:04:05"}) == defaults | changes
    assert layer.document()["version"] == 1
    ok(layer.post("infer", [[1, 2, 3]], snapshot="prod", source="oslo"))
    ok(layer.post("infer", [[1, 2, 3]], version=0))
    feeds = client.alarm(layer.name).feeds
    assert [(feed.source, feed.snapshot, feed.state) for feed in feeds] == [
        (None, None, "learning"),
        (None, "prod", "learning"),
        ("oslo", None, "learning"),
    ]
    first = ok(layer.get("alarm", limit=2)).json()
    assert ok(layer.get("alarm", after=first["next"])).json()["feeds"] == [feeds[2].document]
    assert client.patch_alarm(layer.name, paused_until=None).document["paused_until"] is None


@pytest.mark.parametrize(
    "changes",
    [
        {"step": 1},
        {"step": 604_801},
        {"step": 2.5},
        {"step": "5m"},
        {"step": None},
        {"learning": -1},
        {"step": True},
        {"muted": ["c"]},
        {"muted": [2]},
        {"muted": "x"},
        {"muted": [True]},
        {"paused_until": "soon"},
        {"stepp": 5},
    ],
    ids=str,
)
def test_a_wrong_setting_changes_nothing(past, changes):
    before = ok(past.http.get("/v1/layers/early/alarm")).json()
    refused(past.http.patch("/v1/layers/early/alarm", json={"learning": 5} | changes), 422, "invalid_value")
    assert ok(past.http.get("/v1/layers/early/alarm")).json() == before


def test_a_whole_model_has_one_alarm(past, client, run):
    client.put_model("net", [{"name": name, "config": {"num_features": 2}} for name in ("a", "b")])
    assert "step      10s" in run("alarm", "net", "--step", "10s")
    client.infer("net.a", np.eye(2), source="cam")
    client.put_model("net", [{"name": name, "config": {"num_features": 2}} for name in ("c", "a")])
    assert (client.alarm("net", model=True).step, client.alarm("net.a").feeds) == (10, [])
    assert [feed.source for feed in client.alarm("net", model=True).feeds] == [None, "cam"]
    refused(past.http.patch("/v1/layers/net.a/alarm", json={"step": 5}), 409, "model_conflict")
    refused(past.http.patch("/v1/models/net/alarm", json={"muted": [0]}), 422)
    refused(past.http.get("/v1/models/team/alarm"), 404, "model_not_found")
    refused(past.http.patch("/v1/models/nothing/alarm", json={}), 404, "model_not_found")
    refused(past.http.patch("/v1/layers/nothing/alarm", json={}), 404, "layer_not_found")
    assert [feed.key for feed in client.alarm("shops", model=True).feeds] == [None, "Oslo", "Zürich/1"]


def test_the_alarm_command_mutes_unmutes_and_pauses(client, run):
    client.create("commanded", feature_names=["a", "0", "c"])
    assert "muted     0, c\n" in run("alarm", "commanded", "--mute", "0", "--mute", "2", "--learning", "1.5h")
    assert "paused    until" in run("alarm", "commanded", "--unmute", "c", "--pause", "90s")
    alarm = json.loads(run("alarm", "commanded", "--pause", "0", "--json"))
    assert (alarm["muted"], alarm["learning"]) == (["0"], 5400)
    assert "paused    no" in run("alarm", "commanded")
    assert "'a' is not muted" in run("alarm", "commanded", "--unmute", "a", status=1)
    assert "there is no channel 'z'" in run("alarm", "commanded", "--mute", "z", status=1)


def test_evidence_and_the_list_of_alarms_fit_their_schemas_and_heed_a_prefix(past, client):
    [shop] = client.incidents(name="shops", key="Zürich/1")
    assert client.incidents(name="shops", key="Oslo") == client.incidents(name="shop") == []
    refused(past.http.get("/v1/incidents?key=Oslo"), 422, "invalid_query")
    components = ok(past.http.get("/openapi.json")).json()["components"]
    evidence, lines = client.evidence(shop.id), ok(past.http.get("/v1/alarms")).json()
    for schema, document in (("EvidenceDocument", evidence), ("AlarmList", lines)):
        jsonschema_rs.validate({"$ref": f"#/components/schemas/{schema}", "components": components}, document)
    assert [channel["key"] for channel in evidence["channels"]] == ["Zürich/1"]
    [table] = client.alarms(of="shops")
    assert (table.watches, table.feeds) == ("table", {"learning": 0, "watching": 3})
    assert table.open == len(client.incidents(name="shops", open=True))
    refused(past.http.get(f"/v1/incidents/{shop.id}/evidence", headers=key("team")), 404, "incident_not_found")
    assert [line["name"] for line in past.http.get("/v1/alarms", headers=key("team")).json()["alarms"]] == ["team.late"]


def test_a_patch_with_null_for_muted_keeps_the_muted_channels(new_layer):
    layer = new_layer(2)
    layer.set_alarm(muted=[1])
    assert (layer.set_alarm(muted=None, step=60)["muted"], layer.set_alarm(muted=[])["muted"]) == ([1], [])
