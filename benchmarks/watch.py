"""What `watch` adds to a pretrained model's forward pass, in this process's CPU time."""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import nn

from benchmarks.servers import service
from bn_client import Client
from bn_client.torch import Watcher, publish, watch
from examples.photos import pretrained

BATCH_SHARES = {1: 0.4, 8: 0.3, 32: 0.3}  # of the time: a large batch needs more of it for a few pairs
_NEVER = 3600  # the reporting thread would charge whichever pass was running, so reports are timed apart


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(plain: nn.Module, watched: nn.Module, watcher: Watcher, size: int, seconds: float) -> str:
    """A row of the table. The two models take turns to go first."""
    x, deadline = torch.randn(size, 3, 224, 224), time.monotonic() + seconds
    passes, ratios, reports, unreported = list[float](), list[float](), list[float](), 0.0
    plain(x)  # the first pass at a size chooses its kernels
    while len(ratios) < 2 or not reports or time.monotonic() < deadline:
        order = (watched, plain) if len(ratios) % 2 else (plain, watched)
        times = {model: cpu_seconds(partial(model, x)) for model in order}
        passes.append(times[plain])
        ratios.append(times[watched] / times[plain])
        if (unreported := unreported + times[watched]) >= 1:
            reports.append(cpu_seconds(watcher.flush) / unreported)
            unreported = 0.0
    if watcher.last_error:
        raise watcher.last_error
    ratio = median(ratios)
    return (
        f"| {size} | {len(ratios)} | {1000 * median(passes):.0f} | {ratio:.3f} "
        f"| {min(ratios):.2f} to {max(ratios):.2f} | {ratio * (1 + median(reports)):.3f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm/resnet18.tv_in1k")
    parser.add_argument("--seconds", type=float, default=12, help="For all the passes. More gives steadier ratios.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # idle threads spin, which would count as CPU time
    plain = pretrained(arguments.model)
    watched = copy.deepcopy(plain)
    watched.load_state_dict(plain.state_dict(), assign=True)  # the same memory, so that neither has a warmer cache
    print("| batch | pairs | pass, ms | watched ÷ plain, median | range | with its reports |")
    print("|---:|---:|---:|---:|---:|---:|")
    with service() as server, Client(f"http://127.0.0.1:{server.port}") as client:
        publish(watched, client, "model")
        with watch(watched, client, "model", interval=_NEVER) as watcher, torch.inference_mode():
            for size, share in BATCH_SHARES.items():
                print(measure(plain, watched, watcher, size, share * arguments.seconds))


if __name__ == "__main__":
    main()
