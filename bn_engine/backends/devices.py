"""Choosing the device, and the backend for each batch."""

import ctypes
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bn_engine.arrays import Array
from bn_engine.backends import Operand, fused
from bn_engine.errors import SetupError, Unavailable
from bn_engine.transform import Transform

if TYPE_CHECKING:
    from bn_engine.backends.torch_ops import TorchBackend

_PROBE_CHANNELS = 64
_PROBE_SIZES = (1 << 24, 1 << 22, 1 << 20, 1 << 18)


class Backends:
    """`cpu` and `cuda` always use that device; `auto` uses the GPU from the size at which it is faster."""

    def __init__(self, device: str = "auto", *, fused_kernels: bool = True) -> None:
        self.device = resolve(device)
        self._fused_dtypes = fused.DTYPES if fused_kernels else frozenset()
        self._gpu: TorchBackend | None = None
        self.gpu_from_values = math.inf
        self.before_torch: Callable[[], None] = lambda: None  # a caller that cannot wait for the import raises here
        if self.device != "cpu":
            gpu = _torch_backend(self.device)
            self.use_gpu(gpu, self.crossover(gpu) if device == "auto" else 0)

    def use_gpu(self, gpu: "TorchBackend", from_values: float) -> None:
        self._gpu, self.gpu_from_values = gpu, from_values

    def load(self, grid: Array) -> Operand:
        if grid.size < self.gpu_from_values and grid.dtype in self._fused_dtypes:
            return fused.FusedOperand(grid)
        return self.torch_for(grid).load(grid)

    def torch_for(self, grid: Array) -> "TorchBackend":
        return self._gpu if self._gpu and grid.size >= self.gpu_from_values else self._host

    @cached_property
    def _host(self) -> "TorchBackend":
        self.before_torch()
        return _torch_backend("cpu")

    def crossover(self, gpu: "TorchBackend") -> float:
        """The smallest probed size from which `gpu` beats the CPU, host to host. Measured on this machine."""
        identity = Transform(np.repeat([[0.0], [1.0], [0.0]], _PROBE_CHANNELS, axis=1))

        def seconds(operand: Operand) -> float:
            start = time.perf_counter()
            operand.moments(False)
            operand.apply(identity, math.inf)
            return time.perf_counter() - start

        smallest = math.inf
        with suppress(Unavailable):
            for size in _PROBE_SIZES:
                grid = np.ones((size // (_PROBE_CHANNELS * 1024), _PROBE_CHANNELS, 1024), np.float32)
                on_cpu, on_gpu = (min(seconds(load(grid)) for _ in range(3)) for load in (self.load, gpu.load))
                if on_gpu >= on_cpu:
                    break
                smallest = size
        return smallest


def _torch_backend(device: str) -> "TorchBackend":
    import torch

    from bn_engine.backends.torch_ops import TorchBackend
    from bn_engine.backends.transfer import InPlace, Staged

    return TorchBackend(InPlace() if device == "cpu" else Staged(torch.device(device)))


def resolve(device: str) -> str:
    """`cpu` or `cuda:N`. It loads torch only if a GPU is visible or asked for."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", device):
        raise SetupError("invalid_device", f"the device is auto, cpu, cuda or cuda:N; got {device!r}")
    if device == "cpu" or (device == "auto" and not _driver_sees_a_gpu()):
        return "cpu"
    import torch

    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto" and not present:
        return "cpu"
    index = int(device.partition(":")[2] or 0)
    if index >= present:
        build = "" if torch.version.cuda else f" (torch {torch.__version__} is built without CUDA)"
        raise SetupError(
            "invalid_device",
            f"device {device} was asked for, but {present} CUDA GPUs are visible{build}; use cpu or auto",
        )
    return f"cuda:{index}"


def _driver_sees_a_gpu() -> bool:
    try:
        return bool(ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return Path("/dev/kfd").exists()  # AMD's, which torch's ROCm build also calls cuda


def usable_cores() -> int:
    """The cores that this process may run on, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup v2, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
