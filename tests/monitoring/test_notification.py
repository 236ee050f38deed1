"""A cycling feed sends no notification, a fault sends one, and its end one more.

All of it goes through the real Prometheus and Alertmanager.
"""

import json
import queue
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from prometheus_client import generate_latest

from bn_engine.operations import incidents
from service.metrics.exposition import Scrape
from service.settings import Settings
from tests.alarm.life import Life, Player
from tests.alarm.moved_clock import World
from tests.monitoring.prometheus import DEPLOY, GRAFANA_DASHBOARD, Prometheus
from tests.support.api import HttpLayer, ok
from tests.support.feeder import Feeder
from tests.support.programs import eventually, free_port, require_program
from tests.support.server import Server


@contextmanager
def serving(answer):
    """Yield the port of a server that answers each request's body with `answer`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = answer(self.rfile.read(int(self.headers["Content-Length"] or 0)))
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(body or b"")

        do_GET = do_POST

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        try:
            yield receiver.server_port
        finally:
            receiver.shutdown()


@contextmanager
def webhook():
    received = queue.Queue()
    with serving(lambda body: received.put(json.loads(body))) as port:
        yield f"http://127.0.0.1:{port}/", received


@contextmanager
def alertmanager(directory, url):
    """The shipped configuration, at a test's pace."""
    config = yaml.safe_load((DEPLOY / "alertmanager/alertmanager.yml").read_text())
    config["route"] |= {"group_wait": "1s", "group_interval": "1s"}
    config["receivers"][0]["webhook_configs"][0]["url"] = url
    (directory / "alertmanager.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={directory}/alertmanager.yml", f"--storage.path={directory}/alerts"]
    flags += [f"--web.listen-address={address}", "--cluster.listen-address="]
    with subprocess.Popen([require_program("prometheus-alertmanager"), *flags]) as process:
        try:
            yield address
        finally:
            process.kill()


@pytest.mark.slow
def test_drift_pages_nobody_and_a_fault_is_notified_once_and_then_resolved(tmp_path, rng):
    with (
        webhook() as (url, received),
        alertmanager(tmp_path, url) as address,
        Server(tmp_path) as server,
        Prometheus(tmp_path / "prometheus", [server], "", address) as prometheus,
    ):
        layer = HttpLayer.create(server.http, name="eta", feature_names=["km", "{{ tip }}", "hour"], missing="skip")
        ok(layer.put_baseline(rng.normal(size=(5000, 3))))
        layer.set_alarm(step=2, learning=12)

        def day_and_night():
            return rng.normal([3 + 2 * np.sin(2 * np.pi * time.time() / 6), 0, 0], 1, (50, 3))

        with Feeder([server], "eta", day_and_night) as feeder:
            eventually(layer.is_watched, timeout=90)
            eventually(lambda: prometheus.get("alerts")["alerts"])
            time.sleep(8)
            [drift] = prometheus.get("alerts")["alerts"]
            assert (drift["state"], drift["labels"]["severity"], received.empty()) == ("firing", "info", True)
            assert drift["annotations"]["summary"].startswith("Layer eta has drifted in km: mean")

            feeder.make = lambda: day_and_night() * [1, np.nan, 1]
            firing = received.get(timeout=90)
            [alert] = firing["alerts"]
            assert (firing["status"], alert["labels"]["alertname"]) == ("firing", "BatchNormIncident")
            [incident] = layer.incidents()
            assert alert["annotations"]["summary"] == "eta: {{ tip }} missing"
            assert alert["annotations"]["link"] == f"http://127.0.0.1:8000/#/incidents/{incident['id']}"
            [table] = (panel for panel in GRAFANA_DASHBOARD["panels"] if panel["title"] == "What is open")
            assert prometheus.values(table["targets"][0]["expr"]) == {(incident["id"], "eta", "{{ tip }} missing"): 1}

            feeder.make = day_and_night
            resolved = received.get(timeout=90)
            assert (resolved["status"], resolved["alerts"][0]["fingerprint"]) == ("resolved", alert["fingerprint"])
            assert received.empty()


@pytest.mark.slow
def test_a_life_sends_one_notification_for_each_incident_and_one_for_its_end(tmp_path, monkeypatch):
    """The server's own metrics are served from the life's engine, since a server's clock cannot be moved."""
    life, scraped, notified = Life.of(21), [b""], Counter()
    with (
        webhook() as (url, received),
        alertmanager(tmp_path, url) as address,
        serving(lambda _: scraped[0]) as port,
        Prometheus(tmp_path / "prometheus", [SimpleNamespace(port=port)], "", address),
        World(str(tmp_path / "store.db"), monkeypatch, life.step) as world,
    ):

        def wait_for_the_notifications():
            found = incidents.open_ones(world.engine)
            scraped[0] = generate_latest(Scrape(world.engine, Settings(), "", [], None, found, 0))
            due = Counter(("firing", f"t: {x.what}", x.id) for x in world.incidents())
            due += Counter(("resolved", f"t: {x.what}", x.id) for x in world.incidents() if x.ends_at)
            while due - notified:
                notification = received.get(timeout=90)
                [alert] = notification["alerts"]
                notified[alert["status"], alert["annotations"]["summary"], alert["labels"].get("id")] += 1
            assert notified == due

        tally = Player(life, world).play(wait_for_the_notifications)
        time.sleep(3)
        assert received.empty()
    assert sum(status == "firing" for status, *_ in notified) == tally["incidents"] > 5
    print(tally, notified.total())
