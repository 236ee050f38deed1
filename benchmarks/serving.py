"""Requests a second, beside Triton, ONNX Runtime, MLServer and FastAPI. Needs Linux, two cores, wrk and Python 3.11."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

from benchmarks import servers, wires
from benchmarks.load import LOAD_CORE, Request, interleaved
from benchmarks.peers.reference import SHAPES
from benchmarks.wires import Workload

# Training comes last, because it moves the statistics that inference is checked against.
WORKLOADS = [
    Workload("row", "infer", True, 16),
    Workload("row", "infer", False, 16),
    Workload("matrix", "infer", True, 16),
    Workload("matrix", "infer", False, 16),
    Workload("images", "infer", True, 2),
    Workload("matrix", "train", True, 16),
    Workload("images", "train", True, 2),
]
CONTENDERS = ["/v1", "/v2", "Triton", "ONNX Runtime", "MLServer", "FastAPI + pydantic", "FastAPI, raw bytes", "echo"]

Rates = dict[Workload, dict[str, float]]


def requests_for(workload: Workload, ports: dict[str, int]) -> dict[str, Request]:
    """Every contender that speaks the workload's format."""
    requests = {
        "/v1": wires.native(ports["service"], workload),
        "Triton": wires.open_inference(ports["triton"], workload),
        "echo": wires.echoed(ports["echo"], workload),
    }
    if workload.mode == "infer":
        requests["/v2"] = wires.open_inference(ports["service"], workload)
    if workload.binary:
        requests["FastAPI, raw bytes"] = wires.raw_bytes(ports["fastapi"], workload)
        requests["ONNX Runtime"] = wires.raw_bytes(ports["onnxruntime"], workload)
    else:
        requests["ONNX Runtime"] = wires.native(ports["onnxruntime"], workload, "/json")
        requests["MLServer"] = wires.open_inference(ports["mlserver"], workload)
        requests["FastAPI + pydantic"] = wires.native(ports["fastapi"], workload, "/pydantic")
    return requests


def table_row(workload: Workload, rates: dict[str, float]) -> str:
    cells = [f"{rates[name]:,.{int(rates[name] < 100)}f}" if name in rates else "" for name in CONTENDERS]
    cells += [f"**{rates['/v1'] / rates[peer]:.1f}×**" for peer in ("Triton", "ONNX Runtime")]
    return f"| {workload} | {' | '.join(cells)} |"


def draw(results: Rates, file: Path) -> None:
    from matplotlib.figure import Figure

    colours = ["#1d4ed8", "#7aa2f7", "#76b900", "#e8590c", "#c08457", "#d9a5c4", "#8b8f98"]
    figure = Figure(figsize=(9, 8), layout="constrained")
    axes, ticks, position = figure.subplots(), [], 0.0
    for rates in results.values():
        shown = [(name, colour) for name, colour in zip(CONTENDERS, colours, strict=False) if name in rates]
        ticks.append(position + (len(shown) - 1) / 2)
        for name, colour in shown:
            ratio = rates[name] / rates["Triton"]
            label = f"batchnorm-service {name}" if name.startswith("/") else name
            axes.bar_label(axes.barh(position, ratio, 0.9, color=colour, label=label), [f"{ratio:.1f}×"], padding=3)
            position += 1
        position += 1
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=3, frameon=False)
    axes.set_yticks(ticks, [str(workload) for workload in results])
    axes.set(xlabel="requests a second on one core, relative to Triton's Python backend", ylim=(position - 1, -1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="of each contender in each round")
    parser.add_argument("--only", default="", help="the workloads whose name contains this, such as 'train'")
    parser.add_argument("--chart", type=Path, help="also draw the result into this image")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {int(LOAD_CORE)})
    with ExitStack() as stack:
        launchers = {
            "service": servers.service(api_keys=servers.KEYED),
            "triton": servers.triton(SHAPES),
            "onnxruntime": servers.onnxruntime(),
            "mlserver": servers.mlserver(SHAPES),
            "fastapi": servers.web_app("fastapi"),
            "echo": servers.web_app("echo"),
        }
        ports = {name: stack.enter_context(launcher).port for name, launcher in launchers.items()}
        for name, shape in SHAPES.items():
            wires.create_layer(ports["service"], name, shape[1])
        columns = [*CONTENDERS, "/v1 ÷ Triton", "/v1 ÷ ONNX Runtime"]
        print(f"| workload, float32 | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
        results: Rates = {}
        for workload in (workload for workload in WORKLOADS if arguments.only in str(workload)):
            requests = requests_for(workload, ports)
            results[workload] = interleaved(requests, workload.connections, arguments.rounds, arguments.seconds)
            print(table_row(workload, results[workload]), flush=True)
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
