"""Sending one request to check it, and then many with wrk, on loopback."""

import http.client
import json
import statistics
import subprocess
import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)

SERVER_CORE, LOAD_CORE, BOTH_CORES = "0", "1", "0,1"
API_KEY = "benchmark"  # every request carries it, whether its server asks for one or not
_TRACES = 50_000  # more than a server sees in a round


@dataclass(frozen=True)
class Request:
    port: int
    path: str
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    more_paths: Sequence[str] = ()  # under load, taken in turn

    @property
    def all_headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {API_KEY}", **self.headers}

    def traced(self) -> "Request":
        """Return it as a real client sends it: under load, each has a request ID and a trace of its own."""
        own = {"X-Request-ID": "##", "traceparent": "00-##-#-01"}
        return replace(self, headers={**self.headers, **own}, more_paths=[self.path] * _TRACES)

    def send(self, method: str = "POST") -> tuple[http.client.HTTPMessage, bytes]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, self.path, self.body, self.all_headers)
            response = connection.getresponse()
            answer = response.read()
        if response.status >= 300:
            raise RuntimeError(f"{self.path} answered {response.status}: {answer[:300]!r}")
        return response.headers, answer


class Result(NamedTuple):
    rate: float
    p99_ms: float


@contextmanager
def loading(request: Request, connections: int, seconds: int) -> Iterator[list[Result]]:
    """wrk runs during the block and to its own end; then the list holds its result."""
    results: list[Result] = []
    with tempfile.NamedTemporaryFile(buffering=0) as body, tempfile.NamedTemporaryFile(buffering=0) as paths:
        body.write(request.body)
        paths.write("\n".join([request.path, *request.more_paths]).encode())
        command = ["taskset", "-c", LOAD_CORE, "wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s"]
        command += ["-s", str(Path(__file__).with_name("load.lua")), f"http://127.0.0.1:{request.port}"]
        command += ["--", body.name, paths.name, *(part for header in request.all_headers.items() for part in header)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            yield results
            summary = json.loads(wrk.communicate()[0].splitlines()[-1])
    if summary["failures"]:
        raise RuntimeError(f"{summary['failures']} requests to {request.path} failed")
    request.send()  # queues behind whatever wrk left unanswered, so that the next run starts clean
    results.append(Result(summary["rate"], summary["p99_ms"]))


def load(request: Request, connections: int, seconds: int) -> Result:
    with loading(request, connections, seconds) as results:
        pass
    return results[0]


def interleaved(requests: Mapping[Key, Request], connections: int, rounds: int, seconds: int) -> dict[Key, float]:
    """Each contender's median rate. They take turns, so that a slow minute of the machine hits them all."""
    for request in requests.values():
        load(request, connections, 1)
    runs = [{key: load(one, connections, seconds).rate for key, one in requests.items()} for _ in range(rounds)]
    return {key: statistics.median(run[key] for run in runs) for key in requests}
