"""An operator's life, by the commands in docs/guides/deploying.md, on whatever engine `docker compose` finds."""

import http.client
import socket
import subprocess
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.compose.deployment import EXPORTED_KEY, RELEASED, SHELL, Deployment, webhook
from tests.support.api import HttpLayer, ok, refused
from tests.support.programs import eventually

BATCH = b'{"data": [[1], [3]]}'
CALLERS, REQUESTS, RESTARTS = 5, 50_000, 10
DEMO_LEARNS, DEMO_FALLS_SILENT = 25, 15  # seconds. Its faults begin after 35


@pytest.fixture(scope="module", autouse=True)
def _engine():
    found = subprocess.run("docker compose ls", shell=True, env=SHELL, capture_output=True, text=True)
    if found.returncode:
        pytest.exit(f"`docker compose` finds no engine, so nothing was tested: {found.stderr.strip()}", 1)
    for port in (8000, 9090, 9093, 3000):
        with socket.socket() as probe:
            try:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(("127.0.0.1", port))
            except OSError:
                pytest.exit(f"the port {port} is in use, so nothing was tested; stop what listens there", 1)


@pytest.fixture(params=["sqlite", "postgres"])
def replicas(request):
    return ["batchnorm", "batchnorm-2"] if request.param == "postgres" else ["batchnorm"]


@pytest.fixture
def deployment(request, tmp_path, replicas):
    deployment = Deployment(tmp_path, request.config.getoption("--offline"))
    if len(replicas) > 1:
        deployment.paste("Two replicas")
    yield deployment
    print(deployment.run("docker compose logs --tail 15", check=False))
    deployment.run("docker compose --profile demo down -v --remove-orphans")


def wait_until_scraped(deployment, replicas):
    """Each replica is a target that is up, and no other is scraped."""
    since = time.time()

    def are_up():
        try:
            return [value for _, value in deployment.query(f"up and timestamp(up) > {since}")] == [1] * len(replicas)
        except (httpx.TransportError, ValueError):
            return False

    eventually(are_up, timeout=60)


def served(deployment):
    """The layer's batches, once the proxy has found a replica."""
    layer = HttpLayer(deployment.http, "orders")
    eventually(lambda: layer.get().status_code < 500)
    return layer.document()["num_batches_tracked"]


def call_until(stop, key, statuses, retries):
    """Train and infer in turn. Behind the proxy a caller needs neither retries nor an idempotency key."""
    connection = http.client.HTTPConnection("127.0.0.1", 8000, timeout=90)
    while not stop.is_set():
        for route in ("train", "infer", "infer"):
            headers = {"Authorization": f"Bearer {key}"} | ({"Idempotency-Key": uuid.uuid4().hex} if retries else {})
            while True:
                try:
                    connection.request("POST", f"/v1/layers/orders/{route}", BATCH, headers)
                    answer = connection.getresponse()
                    answer.read()
                    break
                except (OSError, http.client.HTTPException):
                    connection.close()
                    if not retries:
                        raise
                    time.sleep(0.2)
            statuses[route, answer.status] += 1


def restart_under_load(deployment, replicas):
    stop, tallies, before = threading.Event(), [Counter() for _ in range(CALLERS)], served(deployment)
    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(call_until, stop, deployment.key, tally, len(replicas) == 1) for tally in tallies]
        try:
            restarts = 0
            if len(replicas) > 1:
                deployment.paste("Restart one at a time")
            while restarts < RESTARTS:
                for act in ("restart", "kill"):
                    for replica in replicas:
                        deployment.run(
                            f"docker compose {act} {replica}; docker compose up -d --wait --no-deps {replica}"
                        )
                        restarts += 1
            eventually(
                lambda: sum(map(Counter.total, tallies)) > REQUESTS or any(x.done() for x in callers), timeout=900
            )
        finally:
            stop.set()
    statuses = sum(tallies, Counter())
    print(f"{statuses.total():,} requests over {restarts} restarts and kills: {statuses}")
    assert [caller.exception() for caller in callers] == [None] * CALLERS
    assert statuses.keys() == {("train", 200), ("infer", 200)}
    time.sleep(1)  # until both replicas have seen the last write
    assert served(deployment) == before + statuses["train", 200]


def test_a_life(deployment, replicas):
    layer = HttpLayer(deployment.http, "orders")
    deployment.check_out()
    deployment.run("docker compose build")
    with webhook() as notifications:
        deployment.paste("Start")
        HttpLayer.create(deployment.http, name=layer.name)
        ok(layer.post("train", BATCH))
        wait_until_scraped(deployment, replicas)

        assert layer.name in deployment.paste("Add keys")
        assert "No open incidents" in deployment.run("docker compose exec batchnorm bnserve incidents --open")
        wait_until_scraped(deployment, replicas)
        deployment.run("docker compose down")
        deployment.paste("Start")
        refused(httpx.get("http://127.0.0.1:8000/v1/layers", trust_env=False), 401)
        wait_until_scraped(deployment, replicas)
        assert "--allow-no-keys" in deployment.run("BN_API_KEYS= docker compose run --rm batchnorm", check=False)

        deployment.paste("Change a setting")
        for replica in replicas:
            assert deployment.run(f"docker compose exec {replica} printenv BN_MAX_LAYERS") == "20000\n"

        deployment.paste("Run the demo")
        eventually(lambda: "Watch them at http://127.0.0.1:8000/" in deployment.run("docker compose logs demo"), 120)
        time.sleep(DEMO_LEARNS)
        deployment.paste("Run the demo", block=1)
        assert deployment.state_of("demo")["ExitCode"] == 130
        time.sleep(DEMO_FALLS_SILENT)
        assert ok(deployment.http.get("/v1/incidents")).json()["incidents"] == []

        deployment.paste("Back up")
        ok(layer.post("train", BATCH))
        deployment.paste("Restore", block=len(replicas) - 1)
        assert served(deployment) == 1

        restart_under_load(deployment, replicas)
        wait_until_scraped(deployment, replicas)
        assert deployment.query('count_over_time(ALERTS{alertstate="firing", severity!="info"}[1d])') == []
        assert notifications == []

        deployment.run(f"docker compose stop {replicas[-1]}")
        assert deployment.state_of(replicas[-1])["ExitCode"] == 143
        eventually(lambda: notifications, timeout=150)
        [[alert]] = [notification["alerts"] for notification in notifications]
        assert alert["annotations"]["summary"] == f"Prometheus cannot scrape {replicas[-1]}:8000"
        assert alert["generatorURL"].startswith("http://127.0.0.1:9090/")
        assert notifications[0]["externalURL"] == "http://127.0.0.1:9093"


def test_an_upgrade_from_the_released_image_and_the_way_back(deployment, replicas):
    layer = HttpLayer(deployment.http, "orders")
    deployment.check_out(RELEASED)
    deployment.run(f"BN_API_KEYS={EXPORTED_KEY}:admin docker compose up -d --wait")  # as that release's manual says
    eventually(lambda: deployment.http.get("/readyz").is_success)
    HttpLayer.create(deployment.http, name=layer.name)
    ok(layer.post("train", BATCH))

    deployment.check_out()
    deployment.paste("Upgrade")
    assert served(deployment) == 1
    refused(httpx.get("http://127.0.0.1:8000/v1/layers", trust_env=False), 401)
    wait_until_scraped(deployment, replicas)
    ok(layer.post("train", BATCH))

    deployment.check_out(RELEASED)
    deployment.paste("Go back")
    assert served(deployment) == 1


@pytest.mark.parametrize("replicas", [["batchnorm"]])
def test_a_move_from_sqlite_to_two_replicas(deployment):
    deployment.check_out()
    deployment.paste("Start")
    ok(HttpLayer.create(deployment.http, name="orders").post("train", BATCH))
    deployment.run("docker compose stop batchnorm")
    deployment.paste("Back up")
    deployment.paste("Two replicas")
    deployment.run("docker compose up -d --wait postgres")
    deployment.paste("Restore", block=1)
    assert served(deployment) == 1
    deployment.run("docker compose stop batchnorm batchnorm-2")
    refused(deployment.http.get("/readyz"), 503, "no_replica")
