"""What each form of a request costs beside the quickest form, in one server. Needs Linux, two cores and wrk."""

import argparse
import json
import os
import statistics
import timeit
from collections.abc import Iterator

from benchmarks import monitoring, servers, wires
from benchmarks.load import LOAD_CORE, Request
from benchmarks.paired import ratios

_FIELDS, _CONNECTIONS = 20, 16


def pairs(port: int) -> Iterator[tuple[str, Request, Request]]:
    """Yield each ratio's name, and its two requests."""
    wires.create_layer(port, "narrow", _FIELDS)
    wires.create_layer(port, "wide", 256)
    [row] = wires.random_batch((1, _FIELDS)).tolist()

    def request(path: str, document: object) -> Request:
        return Request(port, path, json.dumps(document, separators=(",", ":")).encode(), wires.JSON)

    array = request("/v1/layers/narrow/infer", {"data": [row]})
    record = {f"feature{channel}": value for channel, value in enumerate(row)}
    yield f"one record of {_FIELDS} fields ÷ the same row as an array", request(array.path, {"data": [record]}), array
    tensor = {"name": "input", "datatype": "FP32", "shape": [1, _FIELDS], "data": row}
    on_v2 = request("/v2/models/narrow/infer", {"id": "request-42", "inputs": [tensor]})
    yield "that row on `/v2`, JSON, with an `id` ÷ the same", on_v2, array
    train, infer = (wires.npy_request(port, "wide", x, wires.random_batch((256, 256))) for x in ("train", "infer"))
    yield "[256,256] train ÷ infer", train, infer


def paging_seconds(port: int) -> float:
    """Return the best time of five to list all the layers, in pages of the default size."""

    def page_through() -> None:
        after = ""
        while after is not None:
            after = json.loads(Request(port, f"/v1/layers?after={after}").send("GET")[1])["next"]

    return min(timeit.repeat(page_through, number=1, repeat=5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--commit", help="to measure instead of this checkout")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {int(LOAD_CORE)})
    checkout = servers.checked_out(arguments.commit) if arguments.commit else servers.WORKSPACE.parent
    print("| requests a second | ratio | its quartiles |\n|---|--:|--:|")
    with servers.service(api_keys=servers.KEYED, checkout=checkout) as server:
        for name, one, other in pairs(server.port):
            low, median, high = statistics.quantiles(ratios(one, other, _CONNECTIONS, arguments.rounds))
            print(f"| {name} | {median:.2f} | {low:.2f} to {high:.2f} |", flush=True)
    with servers.service(checkout=checkout) as server:
        seconds = []
        for first, end in ((0, monitoring.LAYERS // 10), (monitoring.LAYERS // 10, monitoring.LAYERS)):
            for index in range(first, end):
                monitoring.create(server.port, f"n{index}", 1)
            seconds.append(paging_seconds(server.port))
        print(f"\nPaging through {monitoring.LAYERS:,} layers takes {seconds[1] / seconds[0]:.1f}× a tenth of them.")


if __name__ == "__main__":
    main()
