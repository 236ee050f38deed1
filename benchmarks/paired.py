"""This checkout's serving rate beside another's, such as the last release's. Needs Linux, two cores and wrk."""

import argparse
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks import monitoring, servers, wires
from benchmarks.load import LOAD_CORE, Request, load, loading
from benchmarks.peers.reference import SHAPES
from benchmarks.serving import WORKLOADS
from bn_engine.alarm_settings import DEFAULT_ALARM

_CONNECTIONS = 16


def ratios(ours: Request, theirs: Request, connections: int, rounds: int) -> list[float]:
    """Return our rate over theirs, for each pair of one-second turns. Who goes first alternates."""
    found = []
    for turn in range(rounds + 1):
        order = (ours, theirs) if turn % 2 else (theirs, ours)
        rates = {request.port: load(request, connections, 1).rate for request in order}
        found.append(rates[ours.port] / rates[theirs.port])
    return found[1:]  # the first pair warms up


def many_layers(pair: list[servers.Running]) -> float:
    """Return the ratio of requests for each CPU second, with 10,000 layers busy through a whole step.

    Both servers run at once on one core, so that the machine's changes of speed hit them alike.
    """
    names = [f"n{index}" for index in range(monitoring.LAYERS)]
    requests = []
    for server in pair:
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(monitoring.create, [server.port] * len(names), names, [64] * len(names)))
        first = wires.npy_request(server.port, names[0], "infer", wires.random_batch((1, 64)))
        requests.append(replace(first, more_paths=[f"/v1/layers/{name}/infer" for name in names[1:]]))
    for _ in ("warming up", "measured"):
        before = [_cpu_seconds(server) for server in pair]
        with ExitStack() as stack:
            results = [stack.enter_context(loading(each, _CONNECTIONS, DEFAULT_ALARM.step)) for each in requests]
        spent = [_cpu_seconds(server) - start for server, start in zip(pair, before, strict=True)]
    ours, theirs = (result.rate / seconds for [result], seconds in zip(results, spent, strict=True))
    return ours / theirs


def _cpu_seconds(server: servers.Running) -> float:
    return float(sum(psutil.Process(server.pid).cpu_times()[:2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, metavar="CHECKOUT", help="it runs in this checkout's environment")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--only", default="", help="the workloads whose name contains this, such as 'layers'")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {int(LOAD_CORE)})
    other, many = arguments.other.resolve(), f"[1,64] infer over {monitoring.LAYERS:,} layers"
    print("| workload | this ÷ the other | its quartiles |\n|---|--:|--:|")
    with servers.service() as ours, servers.service(checkout=other) as theirs:
        for server in (ours, theirs):
            for name, shape in SHAPES.items():
                wires.create_layer(server.port, name, shape[1])
        for workload in (workload for workload in WORKLOADS if arguments.only in str(workload)):
            own, peer = (wires.native(server.port, workload) for server in (ours, theirs))
            low, median, high = statistics.quantiles(ratios(own, peer, workload.connections, arguments.rounds))
            print(f"| {workload} | {median:.2f} | {low:.2f} to {high:.2f} |", flush=True)
    if arguments.only in many:
        with servers.service() as ours, servers.service(checkout=other) as theirs:
            print(f"| {many} | {many_layers([ours, theirs]):.2f} | |")


if __name__ == "__main__":
    main()
