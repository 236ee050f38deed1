import contextlib
import itertools
import threading
import time

import httpx

from tests.support.api import NPY, to_npy


class Feeder:
    """Infers a batch ten times a second, on each of the servers in turn, until it is closed. `make` may be replaced."""

    def __init__(self, servers, name, make, **query):
        self.make = make
        self._urls = [f"{server.url}/v1/layers/{name}/infer" for server in servers]
        self._query, self._stop = query, threading.Event()
        self._thread = threading.Thread(target=self._feed, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _feed(self):
        due = time.monotonic()
        with httpx.Client(trust_env=False, timeout=1) as http:
            for turn in itertools.count():
                due = max(due + 0.1, time.monotonic() - 1)  # it makes up for a slow request, but not for an outage
                if self._stop.wait(max(due - time.monotonic(), 0)):
                    return
                if (rows := self.make()) is not None:
                    self._send(http, turn, to_npy(rows))

    def _send(self, http, turn, body):
        for attempt in range(len(self._urls)):
            with contextlib.suppress(httpx.TransportError):
                http.post(self._urls[(turn + attempt) % len(self._urls)], content=body, headers=NPY, params=self._query)
                return
