"""Restarts behind the shipped proxy, and a host that runs short or changes its clock."""

import http.client
import os
import re
import resource
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import yaml

from bn_engine import Engine
from service.http.access import Guard
from service.settings import Settings
from tests.support.api import NPY, HttpLayer, ok, refused, to_npy
from tests.support.nginx import nginx
from tests.support.programs import eventually, require_program
from tests.support.server import Server

ROOT = Path(__file__).parents[2]
ROWS = np.array([[1.0], [3.0]])


@pytest.mark.slow
def test_a_rolling_restart_behind_our_nginx_drops_and_doubles_nothing(tmp_path, postgres):
    store, stop = postgres.new_database(), threading.Event()

    def keep_sending(route):
        statuses = Counter()
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            while not stop.wait(0.003):
                connection.request("POST", f"{layer.path}/{route}", to_npy(ROWS), NPY)
                response = connection.getresponse()
                response.read()
                statuses[route, response.status] += 1
        return statuses

    with (
        Server(tmp_path, store=store) as a,
        Server(tmp_path, store=store) as b,
        nginx(tmp_path, [a, b]) as port,
        ThreadPoolExecutor(4) as pool,
    ):
        layer = HttpLayer.create(a.http)
        senders = [pool.submit(keep_sending, route) for route in ("infer", "train") * 2]
        try:
            for server in (a, b):
                server.process.terminate()
                server.process.wait(60)
                server.start()
            b.kill()
            time.sleep(0.2)
        finally:
            stop.set()
        statuses = sum((sender.result() for sender in senders), Counter())
        assert statuses.keys() == {("infer", 200), ("train", 200)}
        assert layer.document(min_version=statuses["train", 200])["version"] == statuses["train", 200]
        a.kill()
        nobody = httpx.get(f"http://127.0.0.1:{port}/index.html")
        assert (refused(nobody, 503, "no_replica"), nobody.headers["Retry-After"]) == (
            "no replica answers; try again",
            "1",
        )


def test_a_draining_server_is_not_ready_but_serves_and_sends_its_callers_away(tmp_path):
    with Server(tmp_path, drain_seconds=20) as server:
        layer = HttpLayer.create(server.http)
        server.process.terminate()
        eventually(lambda: server.http.get("/readyz").status_code == 503)
        eventually(lambda: ok(layer.post("infer", ROWS)).headers.get("Connection") == "close")


def test_without_file_descriptors_no_first_use_of_a_route_fails(server, tmp_path):
    paths = server.http.get("/openapi.json").json()["paths"]
    with Server(tmp_path) as starved, ExitStack() as stack:
        client = stack.enter_context(httpx.Client(base_url=starved.url, timeout=60))
        layer, process = HttpLayer.create(client, 3, "features"), psutil.Process(starved.process.pid)
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))  # what is open stays so
        answers = {path: client.get(path) for path in ("/", "/docs", "/openapi.json")}
        for path, methods in paths.items():
            for method, entry in methods.items():
                body = entry.get("requestBody", {}).get("content", {}).get("application/json", {})
                example = body.get("example") or body.get("schema", {}).get("examples", [None])[0]
                url = re.sub(r"\{(tag|version|stream)\}", "prod", re.sub(r"\{(name|model)\}", "features", path))
                answers[method, path] = client.request(
                    method, url.replace("features", "x") if method == "delete" else url, json=example
                )
        answers["csv"] = layer.post("infer", b"1,2,3\n", {"Content-Type": "text/csv"})
        assert {key: answer.text for key, answer in answers.items() if answer.status_code == 500} == {}
        ok(layer.post("infer", [[1, 2, 3]]))
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        ok(layer.post("infer", b"a,b,c\n1,2,3\n", {"Content-Type": "text/csv"}))


def test_a_clock_that_steps_back_hides_no_traffic_and_expires_no_key(tmp_path, monkeypatch, rng):
    real = time.time
    with Engine(tmp_path / "store.db") as engine:
        engine.create("a", num_features=1)
        engine.infer("a", rng.normal(size=(100, 1)))
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: real() - 7200)
            engine.infer("a", rng.normal(size=(100, 1)))
            engine.observe("a", ROWS, key="k")
            engine.housekeeper.tidy()
            assert sum(point.samples for point in engine.reports.history("a").points) == 200
        engine.housekeeper.tidy()
        assert engine.reports.drift("a").samples == 200
        assert engine.observe("a", ROWS, key="k") == 1
        assert engine.layer("a").updated_at >= engine.layer("a").created_at


def test_head_asks_whether_the_open_pages_are_there(http):
    for path in ("/", "/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"):
        head, get = ok(http.head(path)), ok(http.get(path))
        assert (head.content, head.headers["Content-Length"]) == (b"", get.headers["Content-Length"])


def composed(*overrides, settings=os.devnull):
    """The services, as Compose itself makes them of the main file, these overrides and a file of settings."""
    files = ["docker-compose.yml", *(f"deploy/compose/{name}.yml" for name in overrides)]
    program = require_program("docker-compose", f"{ROOT / '.venv/compose/bin'}{os.pathsep}{os.environ['PATH']}")
    command = [program, *(f"--file={file}" for file in files), f"--env-file={settings}", "--profile=demo", "config"]
    done = subprocess.run(command, cwd=ROOT, env={"POSTGRES_PASSWORD": "x"}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return yaml.safe_load(done.stdout)["services"]


@pytest.mark.parametrize("overrides", [(), ("cuda",), ("postgres",), ("cuda", "postgres")])
def test_compose_takes_the_files_and_every_mounted_file_exists(overrides):
    services = composed(*overrides)
    ours = {name: service["image"] for name, service in services.items() if name.startswith(("batchnorm", "demo"))}
    assert set(ours.values()) == {f"batchnorm-service:{'cuda' if 'cuda' in overrides else 'local'}"}
    assert ("batchnorm-2" in ours) == ("ports" not in services["batchnorm"]) == ("postgres" in overrides)
    mounts = [mount for service in services.values() for mount in service.get("volumes", ()) if mount["type"] == "bind"]
    assert mounts
    assert all(Path(mount["source"]).exists() for mount in mounts)


@pytest.mark.parametrize("overrides", [(), ("cuda", "postgres")])
def test_every_setting_reaches_every_replica(tmp_path, overrides):
    names = {f"BN_{name.upper()}" for name, field in Settings.model_fields.items() if not field.exclude}
    given = dict.fromkeys(names, "given") | {"BN_HOST": "127.0.0.2", "BN_PORT": "9000", "BN_API_KEYS_FILE": __file__}
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in given.items()))
    services = composed(*overrides, settings=tmp_path / ".env")
    for name in services.keys() & {"batchnorm", "batchnorm-2"}:
        passed = {variable for variable, value in services[name]["environment"].items() if value == "given"}
        assert names - passed == {"BN_HOST", "BN_PORT", "BN_API_KEYS_FILE", "BN_METRICS_KEY_FILE"}
        assert services[name]["environment"]["BN_API_KEYS_FILE"] == "/run/secrets/api_keys"
    [published] = services["proxy" if overrides else "batchnorm"]["ports"]
    assert (published["host_ip"], published["published"]) == ("127.0.0.2", "9000")
    assert services["prometheus"]["environment"]["BN_URL"] == services["demo"]["command"][-1] == "http://127.0.0.1:9000"


def test_the_example_of_settings_works_once_its_lines_are_switched_on(tmp_path):
    example = (ROOT / ".env.example").read_text().replace("#BN_API_KEY=", "BN_API_KEY=secret")
    (tmp_path / ".env").write_text(re.sub(r"(?m)^#(?=BN_)", "", example))
    environment = composed(settings=tmp_path / ".env")["batchnorm"]["environment"]
    assert (
        Guard(Settings(api_keys=environment["BN_API_KEYS"])).identify({b"authorization": b"Bearer secret"}, None).label
    )
