"""Shifted traffic in, one notification out, and then its resolution: through Prometheus and Alertmanager."""

import json
import queue
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import yaml

from tests.monitoring.prometheus import DEPLOY, Prometheus
from tests.support.api import HttpLayer, ok
from tests.support.programs import free_port, require_program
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


def test_a_fault_is_notified_once_with_its_reasons_and_channels_and_then_resolved(tmp_path, rng):
    with (
        webhook() as (url, received),
        alertmanager(tmp_path, url) as address,
        Server(tmp_path) as server,
        Prometheus(tmp_path / "prometheus", [server], "", address),
    ):
        layer = HttpLayer.create(server.http, name="eta", feature_names=["km", "{{ tip }}", "hour"], missing="skip")
        ok(layer.put_baseline(rng.normal(size=(5000, 3))))
        ok(layer.post("infer", rng.normal(size=(500, 3)) * [1, np.nan, 1] + [3, 0, 0], source="oslo"))
        firing = received.get(timeout=90)
        [alert] = firing["alerts"]
        assert (firing["status"], alert["labels"]["alertname"]) == ("firing", "BatchNormDrift")
        assert alert["annotations"]["summary"] == "Layer eta has drifted in km, {{ tip }}: mean, missing, shape"

        ok(layer.post("infer", rng.normal(size=(100_000, 3)), source="oslo"))
        resolved = received.get(timeout=90)
        assert (resolved["status"], resolved["alerts"][0]["fingerprint"]) == ("resolved", alert["fingerprint"])
        assert received.empty()
