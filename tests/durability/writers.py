"""Writers that retry through any fault, and the checks that none of their writes was lost, doubled or torn."""

import asyncio
import contextlib
import http.client
import itertools
import json
import math
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support.api import JSON, NPY, HttpLayer, ok, to_npy

CHANNELS = 4
MODEL_LAYERS = 5
BATCHES = [np.random.default_rng(n).normal(n % 7, 1 + n % 3, (3, CHANNELS)) for n in range(1009)]
BODIES = [*map(to_npy, BATCHES)]
TRAIN = (
    b"POST /v1/layers/hot/train HTTP/1.1\r\nHost: test\r\nContent-Type: application/x-npy\r\n"
    b"Idempotency-Key: write-%d\r\nContent-Length: %d\r\n\r\n%b"
)


class Caller:
    """One thread's connections. Each try goes to the next server."""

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
                time.sleep(0.02)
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
    """Many connections train one layer, beside promotions, reads of that model, a growing baseline and a stream."""

    def __init__(self, servers, trainers=6, allowed=math.inf):
        self.servers, self._trainers = servers, trainers
        self.allowed = allowed  # the writes that may be begun so far
        self.layer = HttpLayer.create(servers[0].http, CHANNELS, "hot")
        self.versions = {}  # by write number
        self.replays = 0
        self.done = dict.fromkeys(["promotions", "reads", "baselines", "stream batches"], 0)
        self._begun = self._position = 0
        for name in ("based", "streamed"):
            HttpLayer.create(servers[0].http, 1, name, averaging="exact")
        jobs = [self._promote, self._read_model, self._extend_baseline, self._consume]
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(len(jobs) + 1)
        self._running = [self._pool.submit(self._until_stopped, job) for job in jobs]
        self._running.append(self._pool.submit(asyncio.run, self._train_together()))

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
            while not self._stop.wait(0.25):
                job(caller)

    async def _train_together(self):
        await asyncio.gather(*(self._keep_training() for _ in range(self._trainers)))

    async def _keep_training(self):
        """On bare streams, since a million writes through any HTTP client would take most of a soak's time."""
        streams = {}
        while not self._stop.is_set():
            if self._begun >= self.allowed:
                await asyncio.sleep(0.1)
                continue
            number, deadline = self._begun, time.monotonic() + 120
            self._begun += 1
            for attempt in itertools.count(number):
                assert time.monotonic() < deadline, f"write {number} never went through"
                if head := await self._try(streams, self.servers[attempt % len(self.servers)].port, number):
                    break
                await asyncio.sleep(0.02)
            self.replays += b"idempotent-replayed" in head
            self.versions[number] = int(re.search(rb"bn-version: (\d+)", head)[1])
        for _, writer in streams.values():
            writer.close()

    async def _try(self, streams, port, number):
        """The answer's head, or None if the write must be sent again."""
        body = BODIES[number % len(BODIES)]
        try:
            async with asyncio.timeout(3):
                reader, writer = streams[port] = streams.get(port) or await asyncio.open_connection("127.0.0.1", port)
                writer.write(TRAIN % (number, len(body), body))
                head = await reader.readuntil(b"\r\n\r\n")
                answer = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        except (OSError, EOFError):
            if port in streams:
                streams.pop(port)[1].close()
            return None
        assert head[9:12] in (b"200", b"503"), answer
        return head if head[9:12] == b"200" else None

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
