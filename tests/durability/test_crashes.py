"""Processes that are killed or stopped, and what their clients see."""

import errno
import json
import signal
import socket
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from starlette.testclient import TestClient

from bn_engine import Engine
from bn_engine.monitor.record import bucket_rows
from service.app import create_app
from service.settings import Settings
from tests.durability.writers import RetryingWriters
from tests.support.api import HttpLayer, ok, refused, scrape, series, to_npy
from tests.support.postgres import PASSWORD, Postgres, is_alive
from tests.support.programs import eventually
from tests.support.server import Server
from tests.support.sockets import begin_request, read_answer


def test_kill_9_loses_and_doubles_no_write_and_changes_no_answer(tmp_path, rng):
    with Server(tmp_path) as server, RetryingWriters([server]) as writers:
        steady, x = HttpLayer.create(server.http, 3), rng.normal(size=(9, 3)).astype(np.float32)
        ok(steady.post("train", x))
        ok(steady.put("snapshots/prod"), 201)
        ok(steady.post("train", x + 1))
        before = [ok(steady.post("infer", x, **pin)).content for pin in ({}, {"snapshot": "prod"}, {"version": 0})]
        for _ in range(3):
            writers.wait_for(100)
            server.restart()
        writers.finish_and_check()
        assert before == [
            ok(steady.post("infer", x, **pin)).content for pin in ({}, {"snapshot": "prod"}, {"version": 0})
        ]


def test_sigterm_finishes_the_request_in_flight_and_saves_its_traffic(tmp_path):
    with Server(tmp_path) as server:
        layer, body = HttpLayer.create(server.http), to_npy(np.array([[1.0], [3.0]]))
        ok(layer.post("infer", [[1], [2]]))
        with begin_request(server, f"{layer.path}/train", len(body)) as connection:
            connection.sendall(body[:50])
            eventually(lambda: scrape(server.http)[series("bn_inflight_bytes")])
            server.process.terminate()
            eventually(lambda: "Shutting down" in server.log.read_text())
            connection.sendall(body[50:])
            assert read_answer(connection)[0] == 200
        assert server.process.wait(30) in (0, -signal.SIGTERM)
        assert all(json.loads(line)["level"] == "info" for line in server.log.read_text().splitlines())
        server.start()
        assert (layer.document()["version"], layer.get("drift").json()["samples"]) == (1, 2)


def test_stopping_waits_for_as_long_as_the_store_takes_traffic(tmp_path, monkeypatch, caplog):
    store, insert, names = str(tmp_path / "store.db"), bucket_rows.insert, [f"n{i}" for i in range(20)]
    monkeypatch.setattr("service.runtime._CLOSING_SECONDS", 2)
    monkeypatch.setattr("bn_engine.monitor.record.recorder._LAYERS_A_TRANSACTION", 1)
    gateway = create_app(Settings(store=store))
    http = TestClient(gateway, base_url="http://localhost")
    for name in names:
        ok(http.put(f"/v1/layers/{name}", json={"num_features": 1}), 201)
    monkeypatch.setattr(bucket_rows, "insert", lambda *given: time.sleep(0.2) or insert(*given))
    for name in names:
        ok(http.post(f"/v1/layers/{name}/infer", json={"data": [[1], [2]]}))
    gateway._runtime.close()
    assert "stopping without the store" not in caplog.text
    with Engine(store) as engine:
        assert [engine.reports.drift(name).samples for name in names] == [2] * len(names)


@pytest.mark.slow
def test_workers_that_finish_their_last_request_refuse_new_connections(tmp_path):
    def is_refused():
        with socket.socket() as probe:
            probe.settimeout(5)
            return probe.connect_ex(("127.0.0.1", server.port)) == errno.ECONNREFUSED

    with Server(tmp_path, workers=2) as server:
        eventually(lambda: server.log.read_text().count('"ready"') == 2)
        layer, body = HttpLayer.create(server.http), to_npy(np.array([[1.0], [3.0]]))
        with begin_request(server, f"{layer.path}/train", len(body)) as connection:
            connection.sendall(body[:50])
            server.process.terminate()
            eventually(is_refused)
            connection.sendall(body[50:])
            assert read_answer(connection)[0] == 200


@pytest.mark.slow
def test_workers_share_a_file_their_metrics_and_their_fate(tmp_path):
    with Server(tmp_path, workers=2) as server:
        eventually(lambda: server.log.read_text().count('"ready"') == 2)
        watched, workers = HttpLayer.create(server.http), server.workers()
        for paused in workers:  # so that the other one has to answer
            paused.suspend()
            with httpx.Client(base_url=server.url) as fresh:
                ok(HttpLayer(fresh, watched.name).post("infer", [[1], [2], [3]]))
            paused.resume()
        eventually(lambda: watched.get("drift").json()["samples"] == 6)
        served = series("bn_samples_total", layer=watched.name, mode="infer")
        eventually(lambda: scrape(server.http).get(served) == 6)

        with RetryingWriters([server]) as writers:
            for victim in workers:
                writers.wait_for(150)
                victim.kill()
            writers.wait_for(150)
            writers.finish_and_check()
        assert scrape(server.http)[served] == 6
        tallies = Path(eventually(server.workers)[0].environ()["BN_WORKER_DIRECTORY"]).glob("*.json")
        assert len([*tallies]) == 2, "each successor goes on in a dead worker's file"

        workers = server.workers()
        server.process.kill()
        eventually(lambda: not any(map(is_alive, workers)))


@pytest.mark.slow
def test_replicas_ride_out_each_others_and_the_databases_death(tmp_path):
    with (
        Postgres() as database,
        Server(tmp_path, store=database.url()) as a,
        Server(tmp_path, store=database.url()) as b,
    ):
        on_a = HttpLayer.create(a.http)
        on_b = HttpLayer(b.http, on_a.name)
        ok(on_a.post("train", [[1], [3]]))
        eventually(lambda: on_b.document()["version"] == 1)
        with RetryingWriters([a, b]) as writers:
            writers.wait_for(100)
            b.restart()
            writers.wait_for(100)
            served = on_a.output("infer", [5])

            database.kill()
            eventually(lambda: b.http.get("/readyz").status_code == 503)
            assert on_b.output("infer", [5]) == served
            response = on_b.post("train", [[1], [3]])
            refused(response, 503, "store_unavailable")
            assert response.headers["Retry-After"]
            assert scrape(b.http)[series("bn_store_up")] == 0

            b.process.send_signal(signal.SIGSTOP)  # it will miss the next notification
            database.start()
            eventually(lambda: on_a.post("observe", [[1], [3]], {"Idempotency-Key": "k"}).status_code == 200)
            b.process.send_signal(signal.SIGCONT)
            eventually(lambda: on_b.document()["version"] == 2)
            writers.wait_for(100)
            writers.finish_and_check()
        ok(b.http.get("/readyz"))
        eventually(lambda: on_a.get("drift").json().get("samples") == 2)  # one of them from during the outage
        assert PASSWORD not in a.log.read_text() + b.log.read_text()


def test_a_process_that_is_behind_takes_a_write_to_a_layer_that_was_made_again(tmp_path):
    with Server(tmp_path) as first, Server(tmp_path) as second:
        for width in range(1, 30):
            layer = HttpLayer.create(first.http, width, name="again")
            ok(HttpLayer(second.http, "again").post("observe", np.eye(2, width)))
            ok(first.http.delete(layer.path), 204)
