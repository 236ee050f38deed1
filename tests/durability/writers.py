"""Writers that retry through any fault, and the checks that none of their writes was lost, doubled or torn."""

import contextlib
import http.client
import itertools
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support.api import JSON, NPY, HttpLayer, ok, to_npy

CHANNELS = 4
MODEL_LAYERS = 5
BATCHES = [np.random.default_rng(n).normal(n % 7, 1 + n % 3, (3, CHANNELS)) for n in range(1009)]
BODIES = [*map(to_npy, BATCHES)]


class Caller:
    """One thread's connections. Each try goes to the next server. httpx would take most of a soak's time."""

    def __init__(self, servers):
        self._connections = [http.client.HTTPConnection("127.0.0.1", server.port, timeout=3) for server in servers]
        self._turns = itertools.count(random.randrange(len(servers)))

    def send(self, method, path, body=None, headers=JSON):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            connection = self._connections[next(self._turns) % len(self._connections)]
            try:
                connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
                response = connection.getresponse()
                response.content = response.read()
                if response.status != 503:
                    return response
                time.sleep(0.05)
            except ConnectionRefusedError:
                connection.close()
                time.sleep(0.002)
            except (OSError, http.client.HTTPException):
                connection.close()
        raise AssertionError(f"{path} never went through")

    def document(self, method, path, body=None, key=None):
        response = self.send(method, path, body, JSON | ({"Idempotency-Key": key} if key else {}))
        assert response.status in (200, 201), response.content
        return json.loads(response.content)

    def close(self):
        for connection in self._connections:
            connection.close()


class RetryingWriters:
    """Many threads train one layer. One each promotes a model, reads it, extends a baseline and consumes a stream."""

    def __init__(self, servers, threads=6, pause=0):
        self.servers, self._pause = servers, pause
        self.layer = HttpLayer.create(servers[0].http, CHANNELS, "hot")
        self.versions = {}  # by write number
        self.replays = 0
        self.done = dict.fromkeys(["promotions", "reads", "baselines", "stream batches"], 0)
        self._numbers, self._position = itertools.count(), 0
        for name in ("based", "streamed"):
            HttpLayer.create(servers[0].http, 1, name, averaging="exact")
        jobs = [*[self._train] * threads, self._promote, self._read_model, self._extend_baseline, self._consume]
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(len(jobs))
        self._running = [self._pool.submit(self._until_stopped, job) for job in jobs]

    def wait_for(self, more_writes):
        goal, deadline = len(self.versions) + more_writes, time.monotonic() + 120
        while len(self.versions) < goal:
            assert time.monotonic() < deadline, "the writers make no progress"
            for writer in self._running:
                if writer.done():
                    writer.result()
            time.sleep(0.01)

    def finish_and_check(self):
        """A moving average depends on the order, so this also proves that each write got the version it was told."""
        self._stop.set()
        for writer in self._running:
            writer.result()
        total = len(self.versions)
        assert sorted(self.versions.values()) == list(range(1, total + 1))
        expected = np.array([np.zeros(CHANNELS), np.ones(CHANNELS)])
        moments = [np.array([rows.mean(0), rows.var(0, ddof=1)]) for rows in BATCHES]
        for number in sorted(self.versions, key=self.versions.get):
            expected = 0.9 * expected + 0.1 * moments[number % len(BATCHES)]
        for server in self.servers:
            with contextlib.closing(Caller([server])) as caller:
                document = caller.document("GET", f"{self.layer.path}?min_version={total}")
                assert (document["version"], document["count"]) == (total, [3 * total] * CHANNELS)
                np.testing.assert_allclose([document["running_mean"], document["running_var"]], expected, rtol=1e-12)
            self._check_the_others(server.http)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown(wait=False)

    def _check_the_others(self, http):
        promotions, _, baselines, batches = self.done.values()
        assert ok(http.get("/v1/layers/based/baseline", params={"min_version": baselines})).json()["samples"] == (
            30 * baselines
        )
        for index in range(MODEL_LAYERS):
            layer = HttpLayer(http, f"net.bn{index}")
            assert layer.document(min_version=promotions)["version"] == promotions
            assert ok(layer.get("baseline", snapshot="prod")).json()["channels"][0]["mean"] == promotions
        streamed = HttpLayer(http, "streamed")
        position = ok(streamed.get("streams")).json()["streams"]["log"]
        document = streamed.document(min_version=batches)
        assert (position, document["count"]) == (self._position, [position])
        np.testing.assert_allclose(document["running_mean"], (position - 1) / 2, rtol=1e-11)

    def _until_stopped(self, job):
        with contextlib.closing(Caller(self.servers)) as caller:
            job(caller)
            while not self._stop.wait(self._pause if job == self._train else 0.25):
                job(caller)

    def _train(self, caller):
        number = next(self._numbers)
        headers = NPY | {"Idempotency-Key": f"write-{number}"}
        response = caller.send("POST", f"{self.layer.path}/train", BODIES[number % len(BODIES)], headers)
        assert response.status == 200, response.content
        self.replays += "Idempotent-Replayed" in response.headers
        self.versions[number] = int(response.headers["BN-Version"])

    def _promote(self, caller):
        number = self.done["promotions"] + 1
        baseline = {"shards": [{"count": 30, "mean": [number], "var": [1]}]}
        part = {"config": {"num_features": 1}, "state": {"running_mean": [number]}, "baseline": baseline}
        model = {"layers": [part | {"name": f"bn{index}"} for index in range(MODEL_LAYERS)], "snapshot": "prod"}
        caller.document("PUT", "/v1/models/net?replace=true", model, f"promotion-{number}")
        self.done["promotions"] = number

    def _read_model(self, caller):
        if self.done["promotions"]:
            pin = "?snapshot=prod" * (self.done["reads"] % 2)
            layers = caller.document("GET", f"/v1/models/net{pin}")["layers"]
            assert [[layer["version"], *layer["running_mean"]] for layer in layers] == (
                [[layers[0]["version"]] * 2] * MODEL_LAYERS
            )
            self.done["reads"] += 1

    def _extend_baseline(self, caller):
        shards = {"shards": [{"count": 30, "mean": [1], "var": [1]}]}
        caller.document("POST", "/v1/layers/based/moments?baseline=true", shards, f"more-{self.done['baselines']}")
        self.done["baselines"] += 1

    def _consume(self, caller):
        """Record n has the value n. It sends no key, so only the offsets keep a retry from counting twice."""
        start, end = self._position, self._position + random.randint(1, 20)
        path = f"/v1/layers/streamed/observe?stream=log&from={start}&to={end}"
        response = caller.send("POST", path, to_npy(np.arange(start, end, dtype=float)[:, None]), NPY)
        assert response.status in (200, 409), response.content
        self._position = end if response.status == 200 else json.loads(response.content)["position"]
        self.done["stream batches"] += 1
