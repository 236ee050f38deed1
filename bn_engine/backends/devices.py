"""Choosing the device, and the backend for each batch."""

import ctypes
import logging
import math
import os
import re
import timeit
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bn_core.arrays import LARGEST, Array
from bn_core.errors import Unavailable
from bn_engine.backends import Gradient, Operand
from bn_engine.backends.fused import FusedOperand, apply_if_sound
from bn_engine.backends.fused_gradients import FusedGradient
from bn_engine.errors import SetupError
from bn_engine.layers.transform import Transform

if TYPE_CHECKING:
    from bn_engine.backends.torch_ops import TorchBackend

log = logging.getLogger(__name__)

FORWARD, BACKWARD = "forward", "backward"
Work = tuple[np.dtype[Any], str]
ALL_WORK: list[Work] = [(dtype, direction) for dtype in LARGEST for direction in (FORWARD, BACKWARD)]

_PROBE_CHANNELS = 64
_PROBE_SIZES = (1 << 23, 1 << 21, 1 << 19, 1 << 17)


class Backends:
    """`cpu` and `cuda` always use that device. `auto` uses a GPU for the work at which it is faster, while it lasts."""

    def __init__(self, device: str = "auto", *, fused_kernels: bool = True) -> None:
        self._fused, self._gpu_required = fused_kernels, device.startswith("cuda")
        self._gpu: TorchBackend | None = None
        self.gpu_from: dict[Work, float] = {}  # in values
        self.batches: defaultdict[str, int] = defaultdict(int)  # by the device that took them
        self.before_torch: Callable[[], None] = lambda: None  # a caller that cannot wait for the import raises here
        if (found := resolve(device)) != "cpu":
            self._start(found)
            _free_unused_gpu_memory()

    @property
    def device(self) -> str:
        return str(self._gpu.device) if self._gpu and (self._gpu_required or not self._gpu.failure) else "cpu"

    @property
    def failure(self) -> str | None:
        """Why no batch can be served, if the GPU that was asked for has failed."""
        return self._gpu.failure if self._gpu and self._gpu_required else None

    @property
    def gpu_from_values(self) -> float:
        return min(self.gpu_from.values(), default=math.inf)

    def use_gpu(self, gpu: "TorchBackend", from_values: float | dict[Work, float]) -> None:
        self._gpu = gpu
        self.gpu_from = from_values if isinstance(from_values, dict) else dict.fromkeys(ALL_WORK, from_values)

    def load(self, grid: Array) -> Operand:
        gpu = self._gpu and self._gpu_for(grid, FORWARD)
        operand = self._load(grid, gpu)
        self.batches[str(gpu.device) if gpu else "cpu"] += 1
        return operand

    def apply_if_sound(self, grid: Array, transform: Transform, clip: float, skip_missing: bool) -> bool:
        """Transform a few rows if they are sound and the fused kernels may take them. Otherwise they stay untouched."""
        is_fused = self._fused and not (self._gpu and self._gpu_for(grid, FORWARD))
        if not (is_fused and apply_if_sound(grid, transform, clip, skip_missing)):
            return False
        self.batches["cpu"] += 1
        return True

    def load_gradient(self, x: Array, grad: Array) -> tuple[Operand, Gradient]:
        gpu = self._gpu_for(x, BACKWARD)
        loaded = self._load(x, gpu), self._load_gradient(x, grad, gpu)
        self.batches[str(gpu.device) if gpu else "cpu"] += 1
        return loaded

    def crossover(self, gpu: "TorchBackend", work: Work) -> float:
        """The smallest probed size from which `gpu` beats the CPU, host to host. Measured on this machine."""
        smallest = math.inf
        for size in _PROBE_SIZES:
            probe = partial(self._probe, np.ones((size // (_PROBE_CHANNELS * 1024), _PROBE_CHANNELS, 1024), work[0]))
            on_cpu, on_gpu = (min(timeit.repeat(partial(probe, work[1], x), number=1, repeat=3)) for x in (None, gpu))
            if on_gpu >= on_cpu:
                break
            smallest = size
        return smallest

    def _start(self, device: str) -> None:
        try:
            gpu = _torch_backend(device)
            self._probe(np.ones((2, _PROBE_CHANNELS, 1), np.float32), FORWARD, gpu)
            sizes = {work: 0 if self._gpu_required else self.crossover(gpu, work) for work in ALL_WORK}
        except Exception as error:  # torch's DeferredCudaCallError is no RuntimeError
            reason = f"{device} is visible, but cannot be used: {str(error).partition(chr(10))[0]}"
            if self._gpu_required:
                raise SetupError("invalid_device", f"{reason}; use cpu or auto") from None
            log.warning("%s; serving on the CPU", reason)
            return
        if min(sizes.values()) < math.inf:
            self.use_gpu(gpu, sizes)
            log.info("using %s", device, extra={"from_values": {f"{t} {way}": str(n) for (t, way), n in sizes.items()}})
        else:
            log.info("%s is slower than the CPU for every batch, with the copies; serving on the CPU", device)

    def _gpu_for(self, grid: Array, direction: str) -> "TorchBackend | None":
        gpu = self._gpu
        if gpu and gpu.failure:
            if self._gpu_required:
                raise Unavailable("device_failed", f"{gpu.failure}; restart the server")
            self._gpu = None
            log.error("%s; serving on the CPU from now on", gpu.failure)
            return None
        return gpu if gpu and grid.size >= self.gpu_from.get((grid.dtype, direction), math.inf) else None

    def _load(self, grid: Array, gpu: "TorchBackend | None") -> Operand:
        return FusedOperand(grid) if self._fused and not gpu else (gpu or self._host).load(grid)

    def _load_gradient(self, x: Array, grad: Array, gpu: "TorchBackend | None") -> Gradient:
        if self._fused and not gpu and x.dtype == grad.dtype:
            return FusedGradient(x, grad)
        backend = gpu or self._host
        from bn_engine.backends.torch_gradients import TorchGradient  # only now may torch load

        return TorchGradient(backend, x, grad)

    def _probe(self, grid: Array, direction: str, gpu: "TorchBackend | None") -> None:
        ones, operand = np.ones((4, _PROBE_CHANNELS)), self._load(grid, gpu)
        operand.moments(False)
        if direction == FORWARD:
            operand.survey(ones[:2])
            operand.apply(Transform(ones[:3]), math.inf)
        else:
            gradient = self._load_gradient(grid, grid, gpu)
            gradient.sums(ones[:2])
            gradient.write(ones)

    @cached_property
    def _host(self) -> "TorchBackend":
        self.before_torch()
        return _torch_backend("cpu")


def _torch_backend(device: str) -> "TorchBackend":
    import torch

    from bn_engine.backends.torch_ops import TorchBackend
    from bn_engine.backends.transfer import InPlace, Staged

    return TorchBackend(InPlace() if device == "cpu" else Staged(torch.device(device)))


def _free_unused_gpu_memory() -> None:
    """Give back what the probes took, which torch would keep for reuse even if the GPU is never used again."""
    import torch

    with suppress(RuntimeError):  # a GPU that has failed refuses this too
        torch.cuda.empty_cache()


def resolve(device: str) -> str:
    """`cpu` or `cuda:N`. It loads torch only if a GPU is visible or asked for."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", device):
        raise SetupError("invalid_device", f"the device is auto, cpu, cuda or cuda:N; got {device!r}")
    if not wants_gpu(device):
        return "cpu"
    import torch

    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index, build = int(device.partition(":")[2] or 0), f"is built for CUDA {torch.version.cuda}"
    if index >= present:
        build = f"torch {torch.__version__} {build if torch.version.cuda else 'is built without CUDA'}"
        if device == "auto":
            log.warning("the driver has a GPU that torch cannot use (%s); serving on the CPU", build)
            return "cpu"
        raise SetupError(
            "invalid_device",
            f"device {device} was asked for, but {present} CUDA GPUs are visible ({build}); use cpu or auto",
        )
    return f"cuda:{index}"


def wants_gpu(device: str) -> bool:
    return device.startswith("cuda") or (device == "auto" and _driver_sees_a_gpu())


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
