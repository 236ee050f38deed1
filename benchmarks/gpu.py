"""Run the engine's tests on a GPU, then time inference from host memory to host memory, and a watched network."""

import argparse
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.models import on_device
from bn_engine import Layer, LayerConfig, SetupError
from bn_engine.backends.devices import resolve
from bn_engine.backends.normalizer import Normalizer
from bn_engine.layers.batch import Batch

SHAPES = [(1, 64), (256, 256), (4, 64, 56, 56), (32, 64, 56, 56), (320, 64, 56, 56)]


def contenders(shape: tuple[int, ...], device: torch.device) -> dict[str, Callable[[], object]]:
    """Each starts from a host array and ends with the result in one."""
    layer = Layer.new("timed", LayerConfig(num_features=shape[1]))
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    mean, var = torch.zeros(shape[1], device=device), torch.ones(shape[1], device=device)
    pinned = torch.empty(shape, pin_memory=device.type == "cuda")
    resident = torch.empty(shape, device=device)

    def ours(normalizer: Normalizer) -> Callable[[], object]:
        return lambda: normalizer.measure(Batch(x, layer.config, overwrite=True)).apply(layer.transform)

    return {
        "CPU": ours(Normalizer("cpu")),
        "naive": lambda: torch.nn.functional.batch_norm(torch.from_numpy(x).to(device), mean, var).cpu(),
        "ours": ours(Normalizer(str(device), fused_kernels=False)),
        "floor": lambda: pinned.copy_(resident.copy_(pinned, non_blocking=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only shows that the script runs")
    parser.add_argument("--skip-tests", action="store_true")
    arguments = parser.parse_args()
    try:
        device = torch.device(resolve(arguments.device))
    except SetupError as error:
        sys.exit(str(error))
    if not arguments.skip_tests:
        tests = [sys.executable, "-m", "pytest", "-q", "tests/engine", "-k", "not postgres"]
        subprocess.run(tests, cwd=Path(__file__).parent.parent, check=True)
    torch.set_num_threads(1)  # as in the server
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU", "torch", torch.__version__)
    print("| float32 | CPU, ms | naive round trip | ours | pinned copies | naive ÷ ours | ours ÷ copies |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for shape in SHAPES:
        ms = {
            name: min(timeit.repeat(run, number=1, repeat=9)) * 1e3 for name, run in contenders(shape, device).items()
        }
        times = " | ".join(f"{value:.3f}" for value in ms.values())
        print(f"| {[*shape]} | {times} | {ms['naive'] / ms['ours']:.2f} | {ms['ours'] / ms['floor']:.2f} |")
    print(f"`auto` uses the GPU from {Normalizer('auto').backends.gpu_from_values} values")
    on_device.run(device)


if __name__ == "__main__":
    main()
