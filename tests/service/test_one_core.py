"""The same scenarios through the library, `/v1` and `/v2`, on one store: equal results, and equal refusals."""

import math
from functools import partial

import numpy as np
import pytest
import xxhash

from bn_engine import BatchNormError, Engine, Pin, Shard, writes
from tests.support.api import NPY, ok, refused, scrape, to_npy, unique_name

BATCH = np.array([[1.0, 10.0], [3.0, 30.0], [8.0, 20.0]])
SHARD = {"count": 4, "mean": [1.0, 2.0], "var": [3.0, 4.0]}
STEP = {"grad_weight": [1.0, 2.0], "grad_bias": [3.0, 4.0], "lr": 0.5}


@pytest.fixture(scope="module")
def engine(server):
    with Engine(server.settings["store"], device="cpu") as opened:
        yield opened


@pytest.fixture
def layer(new_layer):
    """At version 2, with version 1 as `prod`."""
    made = new_layer(2)
    ok(made.post("observe", BATCH))
    ok(made.put("snapshots/prod"), 201)
    ok(made.post("observe", BATCH * 2))
    return made


def outcome_of(call):
    try:
        return call()
    except BatchNormError as error:
        return error.code, error.detail


def over_v1(http, name, x, pin, clip):
    query = {field: value for field, value in (pin._asdict() | {"clip": clip}).items() if value is not None}
    answer = http.post(f"/v1/layers/{name}/infer", json={"data": x}, params=query).json()
    return answer.get("data") or (answer["code"], answer["detail"])


def over_v2(http, name, x, pin, clip):
    """The protocol's errors carry no code, so it is read from the counter that rose."""
    version = "" if pin == Pin() else f"/versions/{pin.snapshot or pin.version}"
    tensor = {"name": "x", "datatype": "FP64", "shape": np.shape(x), "data": x}
    before = scrape(http)
    query = {"clip": clip} if clip else {}
    answer = http.post(f"/v2/models/{name}{version}/infer", json={"inputs": [tensor]}, params=query).json()
    if "outputs" in answer:
        return np.reshape(answer["outputs"][0]["data"], np.shape(x)).tolist()
    rose = [
        labels for (metric, labels), n in scrape(http).items() if "rejected" in metric and n > before[metric, labels]
    ]
    [((_, code),)] = rose
    return code, answer["error"]


@pytest.mark.parametrize(
    ("scenario", "code"),
    [
        ({}, None),
        ({"x": [5.0, 6.0]}, None),
        ({"x": [[[1.0, 2.0], [3.0, 4.0]]]}, None),
        ({"clip": 0.5}, None),
        ({"pin": Pin("prod")}, None),
        ({"pin": Pin(version=0)}, None),
        ({"pin": Pin("canary")}, "snapshot_not_found"),
        ({"pin": Pin(version=9)}, "version_not_found"),
        ({"name": "nope"}, "layer_not_found"),
        ({"name": "-bad"}, "invalid_name"),
        ({"x": [[1.0, 2.0, 3.0]]}, "shape_mismatch"),
        ({"x": [[1.0, None]]}, "non_finite_input"),
    ],
    ids=str,
)
def test_inference_is_the_same_on_every_way_in(engine, http, layer, scenario, code):
    name, x, pin, clip = ({"name": layer.name, "x": BATCH.tolist(), "pin": Pin(), "clip": None} | scenario).values()
    engine.cache.get(layer.name, min_version=2)
    expected = outcome_of(lambda: engine.infer(name, np.array(x, float), pin, clip=clip or math.inf).tolist())
    assert (expected[0] if isinstance(expected, tuple) else None) == code
    assert over_v1(http, name, x, pin, clip) == expected
    assert over_v2(http, name, x, pin, clip) == expected


def updating(change):
    return lambda engine, name, key: engine.commit(writes.update(name, change, writes.Conditions(key=key)))


WRITES = {
    "observe": (lambda engine, name, key: engine.observe(name, BATCH, key=key), "POST", {"data": BATCH.tolist()}),
    "train": (lambda engine, name, key: engine.train(name, BATCH, key=key), "POST", {"data": BATCH.tolist()}),
    "moments": (lambda engine, name, key: engine.merge(name, [Shard(**SHARD)], key=key), "POST", {"shards": [SHARD]}),
    "step": (updating(writes.stepping(**STEP)), "POST", STEP),
    "state": (updating(writes.importing({"bias": [1, 2]})), "PUT", {"bias": [1.0, 2.0]}),
    "reset": (updating(writes.resetting), "POST", None),
    "rollback": (updating(writes.rolling_back(Pin("prod"))), "POST", {"snapshot": "prod"}),
}


def send(layer, route, key):
    _, method, body = WRITES[route]
    return layer.http.request(method, f"{layer.path}/{route}", json=body, headers={"Idempotency-Key": f'"{key}"'})


@pytest.mark.parametrize("route", WRITES)
def test_a_write_under_one_key_counts_once_whichever_way_it_comes(engine, layer, route):
    write = WRITES[route][0]
    write(engine, layer.name, "library first")
    repeat = ok(send(layer, route, "library first"))
    assert (repeat.headers["Idempotent-Replayed"], repeat.headers["BN-Version"]) == ("true", "3")
    assert ok(send(layer, route, "http first")).headers["BN-Version"] == "4"
    write(engine, layer.name, "http first")
    assert engine.layer(layer.name).version == 4
    for other in WRITES.keys() - {route}:
        refused(send(layer, other, "library first"), 422, "idempotency_key_reused")
        assert outcome_of(partial(WRITES[other][0], engine, layer.name, "http first"))[0] == "idempotency_key_reused"


def test_a_repeat_may_come_in_another_format_but_not_with_other_options(layer):
    key = {"Idempotency-Key": "k"}
    ok(layer.post("observe", BATCH, key, normalize=True))
    as_csv = layer.post("observe", b"1,10\n3,30\n8,20\n", key | {"Content-Type": "text/csv"}, normalize=True)
    assert "Idempotent-Replayed" in ok(as_csv).headers
    for options in ({"clip": 1}, {"if_version": 2}):
        refused(layer.post("observe", BATCH, key, normalize=True, **options), 422, "idempotency_key_reused")


@pytest.mark.parametrize("route", WRITES)
def test_an_empty_key_is_refused_alike(engine, layer, route):
    refused(send(layer, route, ""), 400, "malformed_header")
    for key in ("", 7):
        assert outcome_of(partial(WRITES[route][0], engine, layer.name, key))[0] == "malformed_header"
    assert layer.document()["version"] == 2


@pytest.mark.parametrize("version", [True, 1.0, -1, "1", 2**63], ids=repr)
def test_only_a_whole_number_names_a_version(engine, layer, version):
    refused(layer.post("rollback", {"version": version}), 422, "invalid_value")
    engine.layer(layer.name, Pin(version=np.int64(1)))  # so that it is cached
    for call in (
        lambda: engine.commit(writes.update(layer.name, writes.rolling_back(Pin(version=version)))),
        lambda: engine.commit(writes.snapshot(layer.name, "t", Pin(version=version))),
        lambda: engine.commit(writes.delete(layer.name, force=True, if_version=version)),
        lambda: engine.layer(layer.name, Pin(version=version)),
    ):
        assert outcome_of(call)[0] == "invalid_value"
    assert layer.document()["version"] == 2


def test_other_refusals_are_alike(engine, http, layer):
    absent = unique_name()
    for call, answer in [
        (lambda: engine.versions(absent), http.get(f"/v1/layers/{absent}/versions")),
        (lambda: engine.infer(layer.name, [[1, 2], [3]]), layer.post("infer", [[1, 2], [3]])),
        (lambda: engine.train(layer.name, BATCH[:1]), layer.post("train", to_npy(BATCH[:1]), NPY)),
        (
            lambda: engine.merge(layer.name, [Shard(**SHARD, samples=0)]),
            layer.post("moments", {"shards": [SHARD | {"samples": 0}]}),
        ),
    ]:
        assert outcome_of(call)[0] == answer.json()["code"]


def test_a_key_that_the_first_release_stored_is_still_a_replay(engine, layer):
    """That release digested the request's bytes, and gave the library's changes no digest."""
    body = to_npy(BATCH)
    stored = xxhash.xxh3_128(f"{layer.path}/observe?\n".encode() + body).digest()
    engine.commit(writes.update(layer.name, writes.resetting, writes.Conditions(None, "old", stored)))
    assert "Idempotent-Replayed" in ok(layer.post("observe", body, NPY | {"Idempotency-Key": "old"})).headers
    with engine.database.writing() as session:
        session.run("UPDATE bn_receipts SET fingerprint = ? WHERE name = ?", [b"", layer.name])
    assert WRITES["reset"][0](engine, layer.name, "old").replayed
