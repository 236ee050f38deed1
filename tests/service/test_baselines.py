"""Baselines, `compare`, sources and pins over HTTP."""

import numpy as np
import pytest
from pytest import approx

from tests.support.api import HttpLayer, ok, refused, scrape, series
from tests.support.programs import eventually
from tests.support.server import Server


@pytest.fixture
def normal(rng):
    return rng.normal(50, 5, (5000, 2))


@pytest.fixture
def layer(new_layer, normal):
    """Fitted, with a baseline, at version 2."""
    made = new_layer(feature_names=["a", "b"], averaging="exact", missing="skip")
    ok(made.post("observe", normal))
    ok(made.put_baseline(normal))
    return made


def shard_of(rows, k=256):
    points = np.nanquantile(rows, (np.arange(k) + 0.5) / k, axis=0, method="inverted_cdf").T
    fields = {"count": (~np.isnan(rows)).sum(0), "missing": np.isnan(rows).sum(0), "points": points}
    fields |= {"mean": np.nanmean(rows, 0), "var": np.nanvar(rows, 0)}
    return {"shards": [{name: value.tolist() for name, value in fields.items()}]}


def reasons(document):
    return [channel["reasons"] for channel in document["channels"]]


def test_a_baseline_describes_its_rows_from_a_tensor_a_table_shards_or_traffic(new_layer, normal):
    layer, rows = new_layer(feature_names=["a", "b"], missing="skip"), normal[:2000].copy()
    rows[:500, 1] = np.nan
    csv = "b;a\n" + "\n".join(f"{b};{a}" for a, b in rows.tolist())
    ok(layer.post("infer", rows[:900], source="x"))
    ok(layer.post("infer", rows[900:], version=0))
    answers = [
        layer.put_baseline(rows),
        layer.http.put(f"{layer.path}/baseline", content=csv, headers={"Content-Type": "text/csv"}),
        layer.put_baseline(shard_of(rows)),
        layer.put_baseline({"window": 60}),
    ]
    for version, answer in enumerate(answers, 1):
        document = ok(answer).json()
        assert (document["version"], document["samples"]) == (version, 2000)
        assert document == ok(layer.get("baseline", version=version)).json()
        for channel, column in zip(document["channels"], rows.T, strict=True):
            present = np.sort(column[~np.isnan(column)])
            assert (channel["count"], channel["missing_rate"]) == (len(present), np.isnan(column).mean())
            assert (channel["mean"], channel["var"]) == approx((present.mean(), present.var()))
            k, ranks = len(channel["quantiles"]), np.searchsorted(present, channel["quantiles"]) / len(present)
            assert ranks == approx((np.arange(k) + 0.5) / k, abs=0.025 if version == 4 else 0.001)
    assert layer.document()["running_mean"] == [0, 0]


def test_a_baseline_passes_from_version_to_version_and_snapshots_and_rollback_carry_it(layer, normal):
    def mean(**pin):
        return ok(layer.get("baseline", **pin)).json()["channels"][0]["mean"]

    first = mean()
    ok(layer.put("snapshots/prod"), 201)
    ok(layer.post("observe", normal))
    ok(layer.post("reset"))
    assert mean() == first
    ok(layer.patch(frozen=True))
    ok(layer.put_baseline(normal + 7))
    assert (mean(), mean(snapshot="prod")) == approx((first + 7, first))
    refused(layer.get("baseline", version=1), 404, "baseline_not_found")
    assert ok(layer.post("compare", normal + 7, version=1)).json()["against"] == "baseline"
    ok(layer.http.delete(f"{layer.path}/baseline"), 204)
    refused(layer.http.delete(f"{layer.path}/baseline"), 404, "baseline_not_found")
    assert layer.drift()["against"] == "statistics"
    ok(layer.patch(frozen=False))
    ok(layer.post("rollback", {"snapshot": "prod"}))
    assert mean() == first


def test_a_baseline_takes_an_idempotency_key_and_a_version(layer, normal):
    ok(layer.post("infer", normal))
    for number, body in enumerate([normal, shard_of(normal), {"window": 60}]):
        key = {"Idempotency-Key": f"k{number}"}
        first, again = (ok(layer.put_baseline(body, key)) for _ in range(2))
        assert (again.json(), again.headers["Idempotent-Replayed"]) == (first.json(), "true")
        refused(layer.put_baseline(normal[1:], key), 422, "idempotency_key_reused")
    refused(layer.put_baseline(normal, if_version=2), 409, "version_conflict")
    assert layer.document()["version"] == 5


def test_moments_merge_into_the_baseline_in_the_version_that_learns_them(new_layer, normal):
    layer = new_layer(2, averaging="exact")
    refused(layer.post("moments", shard_of(normal[:20], 20), baseline=True), 422, "batch_too_small")
    for part in (normal[:1000], normal[1000:] + 1):
        ok(layer.post("moments", shard_of(part), baseline=True))
    baseline, both = ok(layer.get("baseline")).json(), np.concatenate([normal[:1000], normal[1000:] + 1])
    assert (baseline["version"], baseline["samples"]) == (2, 5000)
    assert [channel["mean"] for channel in baseline["channels"]] == approx(layer.document()["running_mean"])
    assert baseline["channels"][0]["quantiles"][128] == approx(np.median(both[:, 0]), abs=0.1)
    refused(layer.post("moments", shard_of(normal), baseline=True, mode="infer"), 422, "invalid_query")


SHARD = {"count": 100, "mean": [0, 0], "var": [1, 1]}


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (np.zeros((0, 2)), "empty_batch"),
        (np.full((40, 2), np.nan), "empty_batch"),
        (np.ones((29, 2)), "batch_too_small"),
        (np.ones((8, 2, 16, 16)), "batch_too_small"),
        (np.ones((40, 3)), "shape_mismatch"),
        (np.full((40, 2), np.inf), "non_finite_input"),
        (np.resize([1e308, 1, -1e308], (40, 2)), "non_finite_result"),
        ({"window": 60}, "empty_batch"),
        ({"window": 0}, "invalid_value"),
        ({"window": 60, "data": [[1, 2]]}, "invalid_value"),
        ({"shards": [SHARD | {"points": [[1, 2]]}]}, "shape_mismatch"),
        ({"shards": [SHARD | {"points": [[1, 2], [2, 1]]}]}, "invalid_value"),
        ({"shards": [SHARD | {"points": [[1], [*range(257)]]}]}, "invalid_value"),
        ({"shards": [SHARD | {"missing": [-1, 0]}]}, "invalid_value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfit_baseline_is_refused_and_changes_nothing(layer, body, code):
    before = ok(layer.get("baseline")).json()
    refused(layer.put_baseline(body), 422, code)
    assert ok(layer.get("baseline")).json() == before


def test_compare_judges_rows_or_shards_and_like_record_false_leaves_no_trace(layer, rng):
    rows = rng.normal([50, 54], 5, (1000, 2))
    rows[0] = -9999
    for body in (rows, rows.tolist(), shard_of(rows)):
        document = ok(layer.post("compare", body)).json()
        assert (document["samples"], document["drifted"], reasons(document)) == (1000, True, [[], ["shape", "mean"]])
        assert document["channels"][1]["mean"] == approx(rows[:, 1].mean())
    state = layer.document()
    expected = (rows - state["running_mean"]) / np.sqrt(np.add(state["running_var"], 1e-5))
    assert layer.output("infer", rows, record=False) == approx(expected)
    ok(layer.post("observe", rows, normalize=True))
    assert (layer.drift()["samples"], layer.drift()["pins"]) == (0, [])
    for _ in range(2):
        ok(layer.post("observe", rows[:40], {"Idempotency-Key": "k"}, normalize=True, record=True, source="rl"))
    assert [(each["source"], each["samples"]) for each in layer.drift()["sources"]] == [("rl", 40)]
    refused(layer.post("observe", rows, record=True), 422, "invalid_query")
    refused(layer.post("infer", rows, record=False, source="x"), 422, "invalid_value")
    refused(layer.post("compare", np.zeros((0, 2))), 422, "empty_batch")


def test_a_refused_batch_is_not_recorded(new_layer):
    layer = new_layer(eps=1e-30)
    ok(layer.put("state", {"running_var": [0]}))
    refused(layer.post("infer", np.full((50, 1), 1e30, np.float32)), 422, "non_finite_result")
    assert layer.drift()["samples"] == 0


def test_bad_statistics_are_not_hidden_by_the_baseline(layer, rng):
    ok(layer.put("snapshots/prod"), 201)
    ok(layer.post("observe", rng.normal([50, 5000], 5, (100, 2))))
    for pin in ({}, {"snapshot": "prod"}):
        ok(layer.post("infer", rng.normal(50, 5, (1000, 2)), **pin))
    document = layer.drift()
    assert (document["drifted"], document["reference_version"], reasons(document)) == (True, 3, [[], ["statistics"]])
    assert {(pin["snapshot"], pin["version"]): pin["drifted"] for pin in document["pins"]} == {
        (None, None): True,
        ("prod", 2): False,
    }
    assert (layer.drift(snapshot="prod")["samples"], layer.drift(snapshot="prod")["drifted"]) == (2000, False)
    ok(layer.post("rollback", {"snapshot": "prod"}))
    assert not layer.drift()["drifted"]


@pytest.mark.parametrize("with_baseline", [True, False])
def test_a_canary_cannot_flip_the_verdict(layer, rng, with_baseline):
    if not with_baseline:
        ok(layer.http.delete(f"{layer.path}/baseline"), 204)
    ok(layer.put("snapshots/prod"), 201)
    ok(layer.post("infer", rng.normal(50, 5, (1000, 2)), snapshot="prod"))
    ok(layer.post("infer", rng.normal(50, 5, (50, 2)), version=0))
    document = layer.drift()
    assert (document["drifted"], document["samples"]) == (False, 1000)
    assert [(pin["samples"], pin["drifted"]) for pin in document["pins"]] == [(1000, False), (50, True)]


def test_a_few_sources_of_twenty_are_named_whichever_way_they_report(layer, http, rng):
    for number in range(20):
        rows, source = rng.normal(50 + 5 * (number in (3, 4)), 5, (300, 2)), f"s{number}"
        if number % 3 == 0:
            ok(layer.post("infer", rows, source=source))
        elif number % 3 == 1:
            ok(layer.post("moments", shard_of(rows), mode="infer", source=source))
        else:
            tensor = {"name": "x", "datatype": "FP64", "shape": [300, 2], "data": rows.tolist()}
            ok(http.post(f"/v2/models/{layer.name}/infer", json={"inputs": [tensor], "parameters": {"source": source}}))
    document = layer.drift()
    assert (document["samples"], document["drifted"], len(document["sources"])) == (6000, False, 20)
    assert [each["source"] for each in document["sources"] if each["drifted"]] == ["s3", "s4"]
    own = layer.drift(source="s3")
    assert (own["samples"], own["drifted"], own["since"] is None) == (300, True, False)
    assert sum(point["samples"] for point in ok(layer.get("history", source="s3")).json()["points"]) == 300
    assert layer.drift(source="absent")["samples"] == 0
    for name in ("<b>", "_other", "", "a b"):
        refused(layer.post("infer", [[1, 2]], source=name), 422, "invalid_name")


def test_sources_and_pins_beyond_their_limits_are_pooled_and_no_row_is_lost(new_layer):
    layer = new_layer()
    for number in range(130):
        if number < 20:
            ok(layer.post("observe", [[1], [3]]))
        ok(layer.post("infer", [[1]], source=f"s{number}", version=number % 20))
    document = layer.drift()
    assert (len(document["sources"]), len(document["pins"])) == (101, 17)
    for part, pooled in (("sources", "source"), ("pins", "snapshot")):
        assert sum(each["samples"] for each in document[part]) == 130
        assert "_other" in [each[pooled] for each in document[part]]
    assert layer.drift(source="_other", version=1)["samples"] == 30


@pytest.mark.parametrize("with_baseline", [True, False])
def test_a_layer_whose_traffic_is_all_missing_is_ranked_and_exported(layer, http, with_baseline):
    if not with_baseline:
        ok(http.delete(f"{layer.path}/baseline"), 204)
    ok(layer.post("infer", np.full((100, 2), np.nan), source="cam"))
    assert (layer.drift()["score"], reasons(layer.drift())) == (None, [["missing"]] * 2)
    assert ok(layer.get("history", window=30 * 86_400)).json()["points"][-1]["drifted"]
    [line] = eventually(lambda: [x for x in ok(http.get("/v1/drift")).json()["layers"] if x["name"] == layer.name])
    assert (line["drifted"], line["reasons"], line["drifted_sources"]) == (True, ["missing"], ["cam"])
    refused(layer.get("drift", window=30 * 86_400 + 1), 422, "invalid_query")


def test_the_metrics_name_reasons_and_sources_within_their_budget(tmp_path, rng):
    with Server(tmp_path, metrics_max_channel_series=3) as server:
        layer = HttpLayer.create(server.http, name="a", missing="skip")
        ok(layer.put_baseline(rng.normal(size=(1000, 1))))
        for source in "abcd":
            ok(layer.post("infer", rng.normal(size=(300, 1)) * (np.nan if source == "d" else 1), source=source))
        metrics = scrape(server.http)
    assert [metrics[series("bn_drifted_channels", layer="a", reason=x)] for x in ("missing", "mean")] == [1, 0]
    assert metrics[series("bn_source_drifted", layer="a", source="d")] == 1
    assert sum(bool({"channel", "source"} & dict(labels).keys()) for _, labels in metrics) == 3
