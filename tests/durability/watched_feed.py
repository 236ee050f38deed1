"""A steady feed that breaks now and then, and the check that each fault has opened exactly one incident."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bn_client import Client
from tests.support.programs import eventually

STEP = 2
LEARNING = 30
CALM, BROKEN = 50, 16  # seconds. Both outlast the longest hang by some steps
CALLS_A_SECOND = 10


class WatchedFeed:
    """It sends to one server, which stays up. Any of the servers may be the one that judges."""

    def __init__(self, server):
        self.faults = []  # when each began and ended
        self._client = Client(server.url)
        self._client.fit("watched", np.random.default_rng(0).normal(size=(1000, 2)))
        self._client.patch_alarm("watched", step=STEP, learning=LEARNING)
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        self._rng = np.random.default_rng(1)
        while [feed.state for feed in self._client.alarm("watched").feeds] != ["watching"]:
            self._send_for(STEP, 0)  # before any kill, since the steps around a server's death teach nothing
        self._sending = self._pool.submit(self._send)

    def finish_and_check(self):
        """Returns the reasons of each incident that was about anything but these faults."""
        self._stop.set()
        self._sending.result()
        eventually(lambda: not [x for x in self._client.incidents("watched", open=True) if "mean" in x.reasons])
        incidents = self._client.incidents("watched")
        of_values = [each for each in incidents if "mean" in each.reasons]
        for start, end in self.faults:
            found = [each for each in of_values if each.start.timestamp() < end and each.end.timestamp() > start]
            assert len(found) == 1, (start, end, found)
        assert len(of_values) == len(self.faults), (self.faults, of_values)
        return [each.reasons for each in incidents if each not in of_values]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        self._client.close()

    def _send(self):
        while not self._stop.is_set():
            start = time.time()
            self._send_for(BROKEN, 10)
            self.faults.append((start, time.time()))
            self._send_for(CALM, 0)

    def _send_for(self, seconds, shift):
        start = time.monotonic()
        for call in range(seconds * CALLS_A_SECOND):
            time.sleep(max(start + call / CALLS_A_SECOND - time.monotonic(), 0))
            self._client.infer("watched", self._rng.normal(shift, 1, (20, 2)))
