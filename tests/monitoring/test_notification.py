"""A cycling feed sends no notification, a fault sends one, and its end one more.

All of it goes through the real Prometheus and Alertmanager.
"""

import json
import queue
import re
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import yaml

from tests.monitoring.prometheus import DEPLOY, Prometheus
from tests.support.api import HttpLayer, ok
from tests.support.feeder import Feeder
from tests.support.programs import eventually, free_port, require_program
from tests.support.server import Server


@contextmanager
def webhook():
    received = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{receiver.server_port}/", received
        finally:
            receiver.shutdown()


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
            assert (alert["labels"]["name"], alert["annotations"]["summary"]) == ("eta", "eta has an open incident")
            at = re.fullmatch(r"http://127.0.0.1:8000/#/incidents\?of=eta&at=(\d+)", alert["annotations"]["link"])[1]
            assert len(layer.incidents(since=at, until=at)) == 1

            feeder.make = day_and_night
            resolved = received.get(timeout=90)
            assert (resolved["status"], resolved["alerts"][0]["fingerprint"]) == ("resolved", alert["fingerprint"])
            assert received.empty()
