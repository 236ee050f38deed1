"""The part of `benchmarks.gpu` that is about networks: what watching costs, and what only a device can show."""

import copy
import time
from statistics import median

import torch
from torch import Tensor, nn

from benchmarks.servers import service
from bn_client import Client
from bn_client.torch import follow, publish, recalibrate, watch
from examples.photos import allow_torchvision

_SECONDS, _PAIRS = 3.0, 5  # a round has to hold several sampled passes and reports


def seconds_a_pass(model: nn.Module, x: Tensor) -> float:
    start, passes = time.perf_counter(), 0
    while time.perf_counter() < start + _SECONDS:
        model(x).sum().item()  # as a caller that reads each answer
        passes += 1
    return (time.perf_counter() - start) / passes


def time_watching(plain: nn.Module, client: Client, device: torch.device) -> None:
    print("| batch | ResNet-50, ms | watched ÷ plain, median | range |\n|--:|--:|--:|--:|")
    watched = copy.deepcopy(plain)
    with watch(watched, client, "resnet") as watcher:
        for size in (1, 64) if device.type == "cuda" else (1,):
            x = torch.randn(size, 3, 224, 224, device=device)
            _, *pairs = [(seconds_a_pass(plain, x), seconds_a_pass(watched, x)) for _ in range(1 + _PAIRS)]
            ratios, ms = [ours / theirs for theirs, ours in pairs], 1e3 * median(theirs for theirs, _ in pairs)
            print(f"| {size} | {ms:.1f} | {median(ratios):.3f} | {min(ratios):.3f} to {max(ratios):.3f} |")
    assert watcher.last_error is None and watcher.reports_sent, watcher.last_error


def check_recalibration(model: nn.Module, device: torch.device) -> None:
    batches, on_host = torch.randn(32, 3, 64, 64).split(2), copy.deepcopy(model).cpu()
    for each in (on_host, model):
        recalibrate(each, batches, force=True)
    torch.testing.assert_close(model.state_dict(), on_host.to(device).state_dict(), rtol=0.05, atol=0.05)


def check_waiting_and_capture(model: nn.Module, client: Client, device: torch.device) -> None:
    x = torch.randn(2, 3, 64, 64, device=device)
    with watch(model, client, "resnet", sample=1, interval=0.01) as watcher, follow(model, client, "resnet"):
        model(x)
        torch.cuda.set_sync_debug_mode("error")  # the watcher would note that error, and raise none
        model(x), model(x)
        torch.cuda.set_sync_debug_mode("default")
        assert watcher.last_error is None, watcher.last_error
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = model(x)
            time.sleep(0.1)  # the reporter runs meanwhile
        graph.replay()
        torch.testing.assert_close(output, model(x), rtol=1e-2, atol=1e-2)
    assert watcher.last_error is None, watcher.last_error


def run(device: torch.device) -> None:
    allow_torchvision()
    from torchvision.models import resnet50

    model = resnet50(zero_init_residual=True).eval().to(device)
    with service() as server, Client(f"http://127.0.0.1:{server.port}") as client, torch.no_grad():
        check_recalibration(model, device)
        publish(model, client, "resnet")
        time_watching(model, client, device)
        if device.type == "cuda":
            check_waiting_and_capture(model, client, device)
