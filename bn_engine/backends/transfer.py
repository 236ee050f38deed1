"""Moving blocks of a host array to a torch device and back."""

import queue
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from bn_core.arrays import BFLOAT16, Array


def as_tensor(array: Array) -> torch.Tensor:
    """A view of the same memory. NumPy's bfloat16 is an add-on type that torch does not know."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Make a GPU the thread's own for a while. Otherwise streams and pinned memory would also claim memory on GPU 0."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def split(grid: torch.Tensor, most_values: int) -> list[torch.Tensor]:
    """Views that cover a [before, channels, after] tensor, each with every channel."""
    _, channels, after = grid.shape
    if channels * after <= most_values:
        return list(grid.split(most_values // (channels * after)))
    return [part for row in grid.split(1) for part in row.split(max(most_values // channels, 1), dim=2)]


class Transfer(Protocol):
    device: torch.device
    block_values: int

    def upload(self, blocks: Sequence[torch.Tensor]) -> Generator[torch.Tensor]:
        """Each block on the device, ready for the current stream."""

    def download(self, results: Iterable[torch.Tensor], blocks: Sequence[torch.Tensor]) -> None:
        """Write each result over its host block."""


class InPlace:
    """The CPU computes on the host's memory, in blocks whose float64 temporaries stay in cache."""

    device = torch.device("cpu")
    block_values = 1 << 16

    def upload(self, blocks: Sequence[torch.Tensor]) -> Generator[torch.Tensor]:
        yield from blocks

    def download(self, results: Iterable[torch.Tensor], blocks: Sequence[torch.Tensor]) -> None:
        for result, block in zip(results, blocks, strict=True):
            block.copy_(result)


class _Buffer(NamedTuple):
    memory: torch.Tensor
    idle: Any  # an event that fires once the device is done with the memory

    def shaped_like(self, block: torch.Tensor) -> torch.Tensor:
        return self.memory[: block.nbytes].view(block.dtype).view(block.shape)


class Staged:
    """Copies through a pair of pinned buffers on a stream of their own.

    While the device reads one buffer, the host fills the other and the block before is being computed on.
    `torch.cpu` has stand-ins for streams and events, so the same code runs, in order, without a GPU.
    """

    def __init__(self, device: torch.device, block_values: int = 1 << 20, lanes: int = 2) -> None:
        self.device = device
        self.block_values = block_values
        self._api = torch.get_device_module(device)
        self._lanes: queue.SimpleQueue[tuple[Any, list[_Buffer]]] = queue.SimpleQueue()
        with selected(device):
            for _ in range(lanes):
                self._lanes.put((self._api.Stream(), [self._new_buffer(), self._new_buffer()]))

    def upload(self, blocks: Sequence[torch.Tensor]) -> Generator[torch.Tensor]:
        compute = self._api.current_stream(self.device)
        with self._lane() as (copies, buffers):
            for index, block in enumerate(blocks):
                buffer = buffers[index % 2]
                buffer.idle.synchronize()
                staged = buffer.shaped_like(block).copy_(block)
                with self._api.stream(copies):
                    resident = torch.empty_like(staged, device=self.device).copy_(staged, non_blocking=True)
                    buffer.idle.record(copies)
                compute.wait_stream(copies)
                self._keep_until_done(resident, compute)
                yield resident

    def download(self, results: Iterable[torch.Tensor], blocks: Sequence[torch.Tensor]) -> None:
        compute = self._api.current_stream(self.device)
        arriving: deque[tuple[_Buffer, torch.Tensor]] = deque()

        def land_oldest() -> None:
            buffer, block = arriving.popleft()
            buffer.idle.synchronize()
            block.copy_(buffer.shaped_like(block))

        with self._lane() as (copies, buffers):
            for index, (result, block) in enumerate(zip(results, blocks, strict=True)):
                buffer = buffers[index % 2]
                buffer.idle.synchronize()
                copies.wait_stream(compute)
                with self._api.stream(copies):
                    buffer.shaped_like(block).copy_(result, non_blocking=True)
                    buffer.idle.record(copies)
                self._keep_until_done(result, copies)
                arriving.append((buffer, block))
                if len(arriving) == 2:
                    land_oldest()
            while arriving:
                land_oldest()

    def _new_buffer(self) -> _Buffer:
        memory = torch.empty(self.block_values * 8, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        return _Buffer(memory, self._api.Event())

    @contextmanager
    def _lane(self) -> Iterator[tuple[Any, list[_Buffer]]]:
        lane = self._lanes.get()
        try:
            yield lane
        finally:
            self._lanes.put(lane)

    @staticmethod
    def _keep_until_done(tensor: torch.Tensor, stream: Any) -> None:
        """The caching allocator would otherwise reuse the memory while another stream still reads it."""
        if tensor.is_cuda:
            tensor.record_stream(stream)
