"""The service against itself and the machine: its start, synced writes, latency, size, keys and processes."""

import argparse
import http.client
import json
import math
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import psutil

from benchmarks import servers
from benchmarks.load import BOTH_CORES, LOAD_CORE, Request, interleaved, load, loading
from benchmarks.peers.reference import SHAPES
from benchmarks.wires import JSON, create_layer, npy_request, random_batch
from bn_engine.backends.normalizer import MeasuredBatch

MIB = 1 << 20


def request_to(port: int, mode: str, shape: tuple[int, ...]) -> Request:
    create_layer(port, f"c{shape[1]}", shape[1])
    return npy_request(port, f"c{shape[1]}", mode, random_batch(shape))


def start() -> Iterator[str]:
    """With the kernels compiled. `preload` loads what every start would otherwise have to."""
    for preload in (False, True):
        samples = []
        for _ in range(5):
            with servers.service(preload=preload) as server:
                process = psutil.Process(server.pid)
                samples.append((sum(process.cpu_times()[:2]), process.memory_info().rss / MIB))
        seconds, idle = map(statistics.median, zip(*samples, strict=True))
        yield f"{'with' if preload else 'without'} torch and PyArrow: {seconds:.2f} CPU seconds, {idle:.0f} MiB idle"


def writes() -> Iterator[str]:
    with servers.service() as server:
        request = request_to(server.port, "train", (32, 64))
        many, one = load(request, 64, 5).rate, load(request, 1, 3).rate
    with tempfile.TemporaryFile(dir=servers.WORKSPACE, buffering=0) as file:
        start = time.perf_counter()
        for _ in range(500):
            file.write(bytes(4096))
            os.fdatasync(file)
        syncs = 500 / (time.perf_counter() - start)
    yield f"[32,64] train on one layer: {many:,.0f}/s from 64 connections, {one:,.0f}/s from 1"
    yield f"the disk appends and syncs {syncs:,.0f} times a second: {many / syncs:.1f} writes for each"


def latency() -> Iterator[str]:
    with servers.service() as server:
        row = request_to(server.port, "infer", SHAPES["row"])
        yield f"a one-row request's p99 alone: {load(row, 1, 2).p99_ms:.2f} ms"
        for mode in ("infer", "train"):
            with loading(request_to(server.port, mode, SHAPES["images"]), 2, 6):
                time.sleep(0.5)
                beside = load(row, 1, 5).p99_ms
            yield f"and beside two connections of 26 MB {mode} requests: {beside:.1f} ms"


def size() -> Iterator[str]:
    """A fresh server for each, since a peak cannot be taken back."""
    for shape in (SHAPES["matrix"], (2560, 256), SHAPES["images"], (320, 64, 56, 56)):
        with servers.service(max_binary_bytes=1024 * MIB) as server:
            requests = [request_to(server.port, mode, shape) for mode in ("infer", "train")]
            idle, body = psutil.Process(server.pid).memory_info().rss, len(requests[0].body)
            times = [
                min(timeit.repeat(request.send, number=1, repeat=9)) * 1e9 / math.prod(shape) for request in requests
            ]
            status = Path(f"/proc/{server.pid}/status").read_text()
            growth = int(status.partition("VmHWM:")[2].split()[0]) * 1024 - idle
        yield (
            f"{[*shape]}, {body / MIB:.1f} MiB: {times[0]:.1f} ns a value to infer, {times[1]:.1f} to train; "
            f"idle {idle / MIB:.0f} MiB, peak {growth / MIB:.1f} MiB more ({growth / body:.2f}× the body)"
        )


def keys() -> Iterator[str]:
    """Server CPU time for JSON records, with the keys' layers already made."""
    rows, count = random_batch((10_000, 8)).tolist(), 1000
    names = [f"f{index}" for index in range(8)]
    records = [{"sensor": f"s{i % count}", **dict(zip(names, row, strict=True))} for i, row in enumerate(rows)]
    with servers.service() as server:
        config = json.dumps({"feature_names": names, "averaging": "exact"}).encode()
        Request(server.port, "/v1/layers/m", config, JSON).send("PUT")
        process, table = psutil.Process(server.pid), json.dumps({"data": records}).encode()
        own = [[dict(zip(names, row, strict=True)) for row in rows[key::count]] for key in range(count)]
        bodies = [json.dumps({"data": each}).encode() for each in own]

        def cpu_seconds(requests: list[Request], repeats: int) -> float:
            before = sum(process.cpu_times()[:2])
            with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
                for request in requests * repeats:
                    connection.request("POST", request.path, request.body, JSON)
                    if (response := connection.getresponse()).read() and response.status != 200:
                        raise RuntimeError(f"{request.path} answered {response.status}")
            return float(sum(process.cpu_times()[:2]) - before) / repeats

        for mode in ("observe", "infer"):
            together = Request(server.port, f"/v1/models/m/{mode}?key=sensor", table, JSON)
            apart = [Request(server.port, f"/v1/layers/m.s{key}/{mode}", body) for key, body in enumerate(bodies)]
            together.send()
            one, many = cpu_seconds([together], 20), cpu_seconds(apart, 3)
            yield f"{mode}: {one * 1e3:.0f} ms for one call, {many * 1e3:.0f} ms for {count}: {one / many:.3f}×"


def drift() -> Iterator[str]:
    """What inference could skip if nothing watched it, as a share of a request's whole time."""
    from bn_engine import Engine
    from bn_engine.layers.batch import Batch
    from bn_engine.layers.layer import Layer
    from bn_engine.monitor.record.series import PLAIN

    def record(layer: Layer, measured: MeasuredBatch) -> None:
        engine.recorder.count(layer, PLAIN, measured.batch, engine.recorder.look_at(layer, PLAIN, measured))

    with servers.service() as server, tempfile.TemporaryDirectory() as home, Engine(f"{home}/db") as engine:
        for name, shape in SHAPES.items():
            layer = engine.create(name, num_features=shape[1])
            batch = Batch(random_batch(shape), layer.config)
            check = partial(engine.normalizer.measure, batch)
            recording, measuring = (
                min(timeit.repeat(step, number=20, repeat=10)) / 20 for step in (partial(record, layer, check()), check)
            )
            rate = load(request_to(server.port, "infer", shape), 2 if name == "images" else 16, 3).rate
            yield f"{[*shape]}: recording {recording * rate:.1%}, validating moments {measuring * rate:.1%}"


def processes() -> Iterator[str]:
    """Here wrk shares the two cores with the servers."""
    for shape, mode in ((SHAPES["row"], "infer"), ((32, 64), "train")):
        with servers.service(BOTH_CORES) as one, servers.service(BOTH_CORES, workers=2) as two:
            time.sleep(3)  # for the second worker
            rates = interleaved({s: request_to(s.port, mode, shape) for s in (one, two)}, 64, 3, 2)
        yield f"{[*shape]} {mode} on SQLite: {rates[one]:,.0f}/s, and {rates[two] / rates[one]:.2f}× with two workers"


def replicas(url: str) -> Iterator[str]:
    with ExitStack() as stack:
        ports = [stack.enter_context(servers.service(BOTH_CORES, store=url)).port for _ in range(2)]
        for shape, mode in ((SHAPES["row"], "infer"), ((32, 64), "train")):
            first, second = (request_to(port, mode, shape) for port in ports)
            alone = load(first, 64, 4).rate
            with loading(first, 32, 4) as beside:
                together = load(second, 32, 4).rate
            ratio = (together + beside[0].rate) / alone
            yield f"{[*shape]} {mode} on PostgreSQL: {alone:,.0f}/s with one replica, {ratio:.2f}× with two"
        yield f"[32,64] train on PostgreSQL from 1 connection: {load(first, 1, 3).rate:,.0f}/s"


def main() -> None:
    parts: dict[str, Callable[[], Iterator[str]]] = {
        part.__name__: part for part in (start, writes, latency, size, keys, drift, processes)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=parts, default=[*parts])
    parser.add_argument("--postgres", metavar="URL", help="also measure replicas on this empty database")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {int(LOAD_CORE)})
    chosen = {name: parts[name]() for name in arguments.only}
    if arguments.postgres:
        chosen["replicas"] = replicas(arguments.postgres)
    for name, lines in chosen.items():
        print(f"\n{name}")
        for line in lines:
            print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
