"""This checkout's serving rate beside a commit's, such as the last release's. Needs Linux, two cores and wrk."""

import argparse
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import psutil

from benchmarks import monitoring, servers, wires
from benchmarks.load import LOAD_CORE, Request, load, loading
from benchmarks.peers.reference import SHAPES
from benchmarks.serving import WORKLOADS
from bn_engine.layers.alarm_settings import DEFAULT_ALARM

_CONNECTIONS = 16


def cases() -> Iterator[tuple[str, Callable[[int], Request], int]]:
    """Yield each one's name, its request to a given port, and its connections."""
    binary, text = WORKLOADS[:2]
    yield f"{binary}, `/v2`", partial(wires.open_inference, workload=binary), _CONNECTIONS
    yield f"{binary}, traced", lambda port: wires.native(port, binary).traced(), _CONNECTIONS
    yield f"{text}, traced", lambda port: wires.native(port, text).traced(), _CONNECTIONS
    yield f"{text}, as a record", partial(wires.record, workload=text), _CONNECTIONS
    for workload in WORKLOADS:
        yield str(workload), partial(wires.native, workload=workload), workload.connections
    small = wires.random_batch((32, 64))
    yield "[32,64] train, binary", lambda port: wires.npy_request(port, "row", "train", small), 64


def ratios(ours: Request, theirs: Request, connections: int, rounds: int) -> list[float]:
    """Return our rate over theirs, for each pair of one-second turns. Who goes first alternates."""
    found = []
    for turn in range(rounds + 1):
        order = (ours, theirs) if turn % 2 else (theirs, ours)
        rates = {request is ours: load(request, connections, 1).rate for request in order}
        found.append(rates[True] / rates[False])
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
    parser.add_argument("commit", help="it runs in this checkout's environment")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--their-protocol", default="builtin", choices=["builtin", "uvicorn"])
    parser.add_argument("--only", default="", help="the workloads whose name contains this, such as 'layers'")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {int(LOAD_CORE)})
    start_ours = partial(servers.service, api_keys=servers.KEYED)
    start_theirs = partial(
        start_ours, checkout=servers.checked_out(arguments.commit), http_protocol=arguments.their_protocol
    )
    print(f"| workload | this ÷ {arguments.commit} | its quartiles |\n|---|--:|--:|")
    with start_ours() as ours, start_theirs() as theirs:
        for server in (ours, theirs):
            for name, shape in SHAPES.items():
                wires.create_layer(server.port, name, shape[1])
        for name, request_to, connections in cases():
            if arguments.only in name:
                found = ratios(request_to(ours.port), request_to(theirs.port), connections, arguments.rounds)
                low, median, high = statistics.quantiles(found)
                print(f"| {name} | {median:.2f} | {low:.2f} to {high:.2f} |", flush=True)
    many = f"[1,64] infer over {monitoring.LAYERS:,} layers"
    if arguments.only in many:
        with start_ours() as ours, start_theirs() as theirs:
            print(f"| {many} | {many_layers([ours, theirs]):.2f} | |")


if __name__ == "__main__":
    main()
