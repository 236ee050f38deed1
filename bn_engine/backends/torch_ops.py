"""The two passes in torch: any device, any floating type, block by block in float64."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from weakref import WeakKeyDictionary

import torch

from bn_core.arrays import Array, Floats
from bn_core.errors import Unavailable
from bn_core.profile.moments import Moments, merged_tables
from bn_engine.backends.transfer import InPlace, Transfer, as_tensor, selected, split
from bn_engine.layers.baseline import FAR_FENCE, FENCE
from bn_engine.layers.transform import Transform

ALL_BUT_CHANNELS = (0, 2)


class TorchBackend:
    def __init__(self, transfer: Transfer) -> None:
        self.transfer = transfer
        self.device = transfer.device
        self.failure: str | None = None
        self._resident: WeakKeyDictionary[Transform, torch.Tensor] = WeakKeyDictionary()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """After most CUDA errors every later call fails too, so one that is not about memory ends the device's use."""
        try:
            with selected(self.device):
                yield
        except RuntimeError as error:
            if _is_out_of_memory(error):
                raise Unavailable("device_out_of_memory", f"{self.device} has no memory for this batch now") from None
            if isinstance(self.transfer, InPlace):
                raise
            self.failure = f"{self.device} has failed: {str(error).partition(chr(10))[0]}"
            raise Unavailable("device_failed", self.failure) from None

    def load(self, grid: Array) -> "TorchOperand":
        return TorchOperand(self, split(as_tensor(grid), self.transfer.block_values))

    def coefficients(self, transform: Transform, device: torch.device) -> torch.Tensor:
        """[3, C, 1] on `device`, where it stays for as long as its version is served."""
        cached = self._resident.get(transform)
        if cached is None or cached.device != device:
            cached = self._resident[transform] = torch.from_numpy(transform.table).to(device).unsqueeze(2)
        return cached


class TorchOperand:
    """The first pass uploads the blocks, and they stay on the device for the second."""

    def __init__(self, backend: TorchBackend, blocks: list[torch.Tensor]) -> None:
        self._backend = backend
        self._host = blocks
        self._resident: list[torch.Tensor] = []

    def moments(self, skip_missing: bool) -> Moments:
        self._resident, parts = [], []
        uploads = self._backend.transfer.upload(self._host)
        with self._backend.guarded(), closing(uploads):
            for block in uploads:
                self._resident.append(block)
                parts.append(_measure(block, skip_missing))
            tables = torch.stack(parts).cpu().numpy()  # the one wait for the device
        return Moments(merged_tables(tables))

    def survey(self, yardstick: Floats) -> Floats:
        with self._backend.guarded():
            center, sigma = torch.from_numpy(yardstick).to(self._backend.device).unsqueeze(2)
            return torch.stack([_survey(block, center, sigma) for block in self._resident]).sum(0).cpu().numpy()

    def apply(self, transform: Transform, clip: float) -> bool:
        totals: dict[torch.device, torch.Tensor] = {}

        def mapped(block: torch.Tensor) -> torch.Tensor:
            result, overflows = _map(block, self._backend.coefficients(transform, block.device), clip)
            totals[block.device] = overflows + totals.get(block.device, 0)
            return result

        def results() -> Iterator[torch.Tensor]:
            for host, resident in zip(self._host, self._resident or self._host, strict=True):
                try:
                    result = mapped(resident)
                except RuntimeError as error:
                    if not _is_out_of_memory(error):
                        raise
                    result = mapped(host)  # a write is committed by now, so it must get its answer
                yield result

        with self._backend.guarded():
            self._backend.transfer.download(results(), self._host)
            return not any(totals.values())


def _is_out_of_memory(error: RuntimeError) -> bool:
    """torch's allocator raises an error of its own. The driver's comes as any other does, as when it loads a kernel."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).partition("\n")[0]


def _measure(block: torch.Tensor, skip_missing: bool) -> torch.Tensor:
    """Centre on a first mean, then correct it by the deviations' own."""
    values = block.to(torch.float64, copy=True)
    count = values.new_full((block.shape[1],), block.shape[0] * block.shape[2])
    missing = values.isnan() if skip_missing else None
    if missing is not None:
        count -= missing.sum(ALL_BUT_CHANNELS)
        values.masked_fill_(missing, 0.0)
    divisor = count.clamp(min=1)
    mean = values.sum(ALL_BUT_CHANNELS) / divisor
    values -= mean[:, None]
    if missing is not None:
        values.masked_fill_(missing, 0.0)
    sums = values.sum(ALL_BUT_CHANNELS)
    squares = values.square_().sum(ALL_BUT_CHANNELS) - sums * sums / divisor
    return torch.stack([count, mean + sums / divisor, squares.clamp(min=0)])


def _survey(block: torch.Tensor, center: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
    deviations = (block - center).nan_to_num_(0.0)
    below, above, far = deviations < -FENCE * sigma, deviations > FENCE * sigma, deviations.abs() > FAR_FENCE * sigma
    sums = [deviations.masked_fill_(below | above, 0.0).sum(ALL_BUT_CHANNELS)]
    sums += [deviations.square_().sum(ALL_BUT_CHANNELS) for _ in range(2)]
    return torch.stack([*sums, *(flags.sum(ALL_BUT_CHANNELS) for flags in (below, above, far))])


def _map(block: torch.Tensor, coefficients: torch.Tensor, clip: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The block's result, and whether any of it overflowed."""
    center, scale, shift = coefficients
    result = (block - center).mul_(scale).add_(shift).clamp_(-clip, clip).to(block.dtype)
    return result, (result.isfinite() == block.isnan()).any()
