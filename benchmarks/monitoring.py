"""What monitoring costs at the limits: 10,000 busy layers, and one of 65,536 channels."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from benchmarks import servers
from benchmarks.load import LOAD_CORE, Request, load, loading
from benchmarks.wires import JSON, npy_request, random_batch
from bn_core.arrays import Array
from bn_engine.layers.alarm_settings import DEFAULT_ALARM

MIB = 1 << 20
LAYERS = 10_000
SCRAPE_SECONDS = 15
_SCRAPES = 12  # so that they cover the time in which every layer must be judged again
# Seconds into an alarm's step. That step is then judged under the load, and none ends while reports are timed.
_TRAFFIC_STARTS_AT = 190
HEALTHY_ROWS = np.repeat(np.array([[-1], [1]], np.float32), 64, axis=1)


def create(port: int, name: str, channels: int) -> None:
    Request(port, f"/v1/layers/{name}", json.dumps({"num_features": channels}).encode(), JSON).send("PUT")


def wait_until_idle(server: servers.Running) -> None:
    process = psutil.Process(server.pid)
    while process.cpu_percent(0.2) > 25:
        pass


def cost(server: servers.Running, path: str) -> tuple[float, float, bytes]:
    """The seconds until the answer, and the CPU seconds until the server is done with all that it set off."""
    process, start = psutil.Process(server.pid), time.monotonic()
    before = sum(process.cpu_times()[:2])
    _, answer = Request(server.port, path).send("GET")
    waited = time.monotonic() - start
    wait_until_idle(server)
    return waited, sum(process.cpu_times()[:2]) - before, answer


def drifted_layers() -> Iterator[str]:
    """The same row again and again is a stuck value in every channel."""
    return _many_layers(random_batch((1, 64)) / 2)


def healthy_layers() -> Iterator[str]:
    """Two rows with the mean and the variance of a new layer."""
    return _many_layers(HEALTHY_ROWS)


def layers_with_baselines() -> Iterator[str]:
    """Enough rows for a baseline of the full size."""
    return _many_layers(HEALTHY_ROWS, baseline=np.tile(HEALTHY_ROWS, (500, 1)))


def _many_layers(rows: Array, baseline: Array | None = None) -> Iterator[str]:
    with servers.service() as few, servers.service() as many, ThreadPoolExecutor(16) as pool:
        names = [f"n{index}" for index in range(LAYERS)]
        list(pool.map(lambda name: create(many.port, name, 64), names))
        create(few.port, "n0", 64)
        if baseline is not None:
            list(pool.map(lambda name: npy_request(many.port, name, "baseline", baseline).send("PUT"), names))
            npy_request(few.port, "n0", "baseline", baseline).send("PUT")
        yield f"{LAYERS:,} layers of 64 channels, idle: {psutil.Process(many.pid).memory_info().rss / MIB:.0f} MiB"
        sole = npy_request(few.port, "n0", "infer", rows)
        spread = replace(sole, port=many.port, more_paths=[f"/v1/layers/{name}/infer" for name in names[1:]])
        for name in names[:: LAYERS // 100]:  # these drift, as some always do
            npy_request(many.port, name, "infer", random_batch((1000, 64)) + 3).send()
        time.sleep((_TRAFFIC_STARTS_AT - time.time()) % DEFAULT_ALARM.step)
        load(spread, 16, 60)  # until its history is being thinned as well as written
        before, resident = load(sole, 16, 10).rate, []
        with loading(spread, 16, 120) as results:
            for _ in range(120):
                time.sleep(1)
                resident.append(psutil.Process(many.pid).memory_info().rss)
        rates = [before, results[0].rate, load(sole, 16, 10).rate]
        yield f"under traffic: {statistics.median(resident) / MIB:.0f} MiB, and {max(resident) / MIB:.0f} at most"
        yield f"infer spread evenly over all: {2 * rates[1] / (rates[0] + rates[2]):.2f}× that on a sole layer"
        wait_until_idle(many)  # or the rest of the step's judging would count as the first report's
        for window in ("/v1/drift?window=86400", "/metrics"):
            waited, spent, _ = cost(many, window)
            yield f"the first {window}: answered in {waited:.2f} s, {spent:.2f} CPU seconds"
        scrapes, days = [], []
        for _ in range(_SCRAPES):
            due = time.monotonic() + SCRAPE_SECONDS
            load(spread, 16, 5)
            scrapes.append(cost(many, "/metrics"))
            days.append(cost(many, "/v1/drift?window=86400"))
            time.sleep(max(due - time.monotonic(), 0))
        for what, runs in (("a scrape", scrapes), ("a day's /v1/drift", days)):
            seconds, spent_each, _ = zip(*runs, strict=True)
            yield (
                f"then {what} every {SCRAPE_SECONDS} s: {sum(spent_each) / len(runs):.2f} CPU seconds on average, "
                f"{max(spent_each):.2f} at most; answered within {max(seconds):.2f} s"
            )
        report = pool.submit(Request(many.port, "/v1/drift?window=80000").send, "GET")
        waits = []
        for index in range(LAYERS):
            start = time.monotonic()
            replace(spread, path=f"/v1/layers/n{index}/infer?version=0").send()
            Request(many.port, "/metrics").send("GET")
            waits.append(time.monotonic() - start)
            if report.done():
                break
        yield f"beside a first report on another window, a pinned infer and a scrape take {max(waits):.2f} s at most"
        yield f"at the end: {psutil.Process(many.pid).memory_info().rss / MIB:.0f} MiB"


def wide_layer() -> Iterator[str]:
    with servers.service() as server:
        create(server.port, "wide", 65_536)
        with loading(npy_request(server.port, "wide", "infer", random_batch((4, 65_536))), 1, 60):
            for _ in range(25):  # as a dashboard does, which makes the server store more
                time.sleep(2)
                Request(server.port, "/v1/drift").send("GET")
        for path in ("/metrics", "/v1/layers/wide/drift", "/v1/layers/wide/history"):
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
            before = psutil.Process(server.pid).memory_info().rss
            waited, _, _ = cost(server, path)
            peak = int(Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
            yield f"{path}: {waited:.2f} s, from {before / MIB:.0f} MiB to a peak of {peak / MIB:.0f}"


def main() -> None:
    parts = {part.__name__: part for part in (healthy_layers, drifted_layers, layers_with_baselines, wide_layer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=parts, default=[*parts])
    os.sched_setaffinity(0, {int(LOAD_CORE)})
    for name in parser.parse_args().only:
        print(f"\n{name}")
        for line in parts[name]():
            print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
