"""Writers that retry through any fault, and the check that none of their writes was lost or doubled."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from tests.support.api import NPY, HttpLayer, ok, to_npy

CHANNELS = 4


def batch(number):
    return np.random.default_rng(number).normal(number % 7, 1 + number % 3, (3, CHANNELS))


class RetryingWriters:
    """Write number n always has the same batch and key. Each try goes to the next server."""

    def __init__(self, servers, name="hot", threads=6):
        self.servers = servers
        self.layer = HttpLayer.create(servers[0].http, CHANNELS, name)
        self.versions = {}  # by write number
        self.replays = 0
        self._numbers = itertools.count()
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(threads)
        self._running = [self._pool.submit(self._write_until_stopped) for _ in range(threads)]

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
        mean, var = np.zeros(CHANNELS), np.ones(CHANNELS)
        for number in sorted(self.versions, key=self.versions.get):
            rows = batch(number)
            mean, var = 0.9 * mean + 0.1 * rows.mean(0), 0.9 * var + 0.1 * rows.var(0, ddof=1)
        for server in self.servers:
            document = HttpLayer(server.http, self.layer.name).document(min_version=total)
            assert (document["version"], document["count"]) == (total, [3 * total] * CHANNELS)
            np.testing.assert_allclose([document["running_mean"], document["running_var"]], [mean, var], rtol=1e-12)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown(wait=False)

    def _write_until_stopped(self):
        with httpx.Client(timeout=60, trust_env=False) as client:
            while not self._stop.is_set():
                number = next(self._numbers)
                self.versions[number] = self._write(client, number)

    def _write(self, client, number):
        body, headers = to_npy(batch(number)), NPY | {"Idempotency-Key": f"write-{number}"}
        for attempt in range(3000):
            url = self.servers[(number + attempt) % len(self.servers)].url
            try:
                response = client.post(f"{url}{self.layer.path}/train", content=body, headers=headers)
                if response.status_code != 503:
                    self.replays += "Idempotent-Replayed" in response.headers
                    return int(ok(response).headers["BN-Version"])
            except httpx.TransportError:
                pass
            time.sleep(0.02)
        raise AssertionError(f"write {number} never went through")
