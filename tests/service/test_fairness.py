"""One caller cannot stall the rest, or silence an alarm."""

import asyncio
import math
import threading

import numpy as np
import pytest

from bn_engine import Engine, Unavailable
from service.async_engine import AsyncEngine
from tests.support.api import JSON, HttpLayer, ok, refused
from tests.support.stores import send_from_sources


def test_cheap_reports_pass_dear_ones_and_too_many_dear_ones_are_refused(tmp_path):
    release = threading.Event()

    async def ask(engine, wide, idle):
        dear = [asyncio.ensure_future(engine.report_on([wide], 300, lambda: release.wait(30))) for _ in range(9)]
        [refusal], waiting = await asyncio.wait(dear, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refusal.exception(), Unavailable)
        assert await engine.report_on([idle], 300, lambda: engine.reports.drift("idle").samples) == 0
        assert not any(report.done() for report in waiting)
        release.set()
        assert all(await asyncio.gather(*waiting))
        assert await engine.report(math.inf, lambda: "room again")

    with Engine(tmp_path / "store.db") as setup:
        wide, idle = setup.create("wide", num_features=1024), setup.create("idle", num_features=8)
        send_from_sources(setup, wide, range(int(setup.clock.now()) - 9, int(setup.clock.now())))
    with AsyncEngine(tmp_path / "store.db") as engine:
        asyncio.run(ask(engine, wide, idle))


def test_a_prefix_ranks_only_its_own_layers_whatever_the_window(tmp_path, monkeypatch):
    with Engine(tmp_path / "store.db") as engine:
        for name in ("ours.a", "ours", "theirs.a", "oursx"):
            engine.create(name, num_features=1)
            engine.infer(name, [[1.0], [2.0]])
        read, original = set(), engine.reports._read
        monkeypatch.setattr(
            engine.reports,
            "_read",
            lambda session, layer, *rest: read.add(layer.name) or original(session, layer, *rest),
        )
        for window in range(290, 600):
            assert {entry.layer.name for entry in engine.ranking.rank(window, "ours.").layers} == {"ours", "ours.a"}
        assert read == {"ours", "ours.a"}
        assert len(engine.ranking._others) < 20


def test_a_keyed_write_past_the_limit_is_413_and_changes_nothing(http):
    layer = HttpLayer.create(http, feature_names=[f"c{i}" for i in range(1024)], averaging="exact")
    header = ",".join(["shop", *layer.document()["config"]["feature_names"]])
    body = "\n".join([header, *(f"s{key}" + ",1" * 1024 for key in range(513))])
    answer = http.post(f"/v1/models/{layer.name}/observe?key=shop", content=body, headers={"Content-Type": "text/csv"})
    assert "up to 512 keys" in refused(answer, 413)
    assert layer.document()["version"] == 0


@pytest.mark.parametrize("has_baseline", [True, False])
@pytest.mark.parametrize(("count", "mean", "var"), [(1, 1e30, 0), (1, -1e30, 0), (2, 0, 1e160), (3, 1e6, 1e12)])
def test_one_wild_shard_does_not_clear_an_alarm(new_layer, rng, has_baseline, count, mean, var):
    layer = new_layer(averaging="exact")
    ok(layer.post("observe", normal := rng.normal(size=(2000, 1))))
    if has_baseline:
        ok(layer.put_baseline(normal))
    ok(layer.post("infer", rng.normal(5, 1, (2000, 1))))
    ok(layer.post("moments", {"shards": [{"count": count, "mean": [mean], "var": [var]}]}, mode="infer"))
    assert "mean" in layer.drift()["channels"][0]["reasons"]


@pytest.mark.parametrize("route", ["infer", "observe"])
def test_a_key_that_is_no_text_is_422(new_layer, http, route):
    layer = new_layer(feature_names=["x"], averaging="exact")
    body = rb'{"data": [{"shop": "\ud800", "x": 1}]}'
    assert "surrogate" in refused(
        http.post(f"/v1/models/{layer.name}/{route}?key=shop", content=body, headers=JSON), 422
    )


def test_tritons_raw_binary_request_is_refused_by_name(new_layer, http):
    headers = {"Inference-Header-Content-Length": "0", "Content-Type": "application/octet-stream"}
    answer = http.post(f"/v2/models/{new_layer().name}/infer", content=np.ones(1, "f4").tobytes(), headers=headers)
    assert (answer.status_code, "raw binary request" in answer.json()["error"]) == (400, True)
