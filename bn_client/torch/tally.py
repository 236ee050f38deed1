"""The moments of a layer's inputs, gathered on their own device in constant memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bn_client import Shard
from bn_core.profile.moments import pooled

_VALUES_AT_ONCE = 1 << 18  # a thread, on the CPU: a larger temporary leaves the cache, and needs fresh pages
_MOST_WAITING = 32


class BatchMoments(NamedTuple):
    """One batch's count, mean and squared deviations. At one row, the number of calls to torch is much of the cost."""

    values: int
    rows: int
    mean: Tensor  # [1, C]
    squares: Tensor  # [1, C]

    @classmethod
    def of(cls, x: Tensor) -> "BatchMoments":
        """The batch has its channels on axis 1."""
        x = x.detach() if x.dtype in (torch.float32, torch.float64) else x.detach().float()
        rows, channels, size = x.shape[0], x.shape[1], x.numel()
        values = size // channels
        if rows == 1 and x.is_cpu and x.is_contiguous():  # then this is Welford's method, in one call
            _, mean, inverse_sigma = torch.native_group_norm(x, None, None, 1, channels, values, channels, 0.0)
            return cls(values, rows, mean, inverse_sigma.pow_(-2).mul_(values))
        axes, limit = [0, *range(2, x.ndim)], _VALUES_AT_ONCE * torch.get_num_threads()
        center = x.mean(axes, keepdim=True)
        parts = x.split(max(limit * rows // size, 1)) if x.is_cpu and size > limit else [x]
        sums = [(part - center).square_().sum(axes) for part in parts]  # E[x²] - E[x]² would cancel
        return cls(values, rows, center.reshape(1, channels), torch.stack(sums).sum(0, keepdim=True))


class Tally(NamedTuple):
    """All float64 tensors, so that neither measuring nor merging has to wait for a GPU."""

    values: Tensor  # how many each channel had
    samples: Tensor  # the rows behind them
    skipped: Tensor  # the rows of batches that were not finite
    missing: Tensor  # the values in those batches
    mean: Tensor
    squares: Tensor  # the sum of squared deviations from the mean

    @classmethod
    def of(cls, measures: Sequence[BatchMoments]) -> "Tally":
        """A batch that is not finite counts only as skipped."""
        device = measures[-1].mean.device
        means = torch.cat([each.mean.to(device) for each in measures]).double()
        squares = torch.cat([each.squares.to(device) for each in measures]).double()
        counts = torch.tensor([(each.values, each.rows) for each in measures], dtype=torch.float64, device="cpu")
        values, rows = counts.to(device, non_blocking=True).split(1, dim=1)
        finite = squares.isfinite().all(1, keepdim=True)
        missing = (values * ~finite).sum()
        values, means, squares = (each.where(finite, 0) for each in (values, means, squares))
        total = values.sum()
        mean = (values / total.clamp(min=1) * means).sum(0)
        squares = (squares + values * (means - mean) * (means - mean)).sum(0)
        return cls(total, (rows * finite).sum(), (rows * ~finite).sum(), missing, mean, squares)

    def merged(self, newer: "Tally") -> "Tally":
        older = Tally(*(field.to(newer.mean.device) for field in self))
        values, mean, squares = pooled(*((each.values, each.mean, each.squares) for each in (older, newer)))
        return Tally(
            values=values,
            samples=older.samples + newer.samples,
            skipped=older.skipped + newer.skipped,
            missing=older.missing + newer.missing,
            mean=mean,
            squares=squares,
        )

    def shard(self) -> Shard:
        var = self.squares / self.values
        return Shard(int(self.values), self.mean.cpu().numpy(), var.cpu().numpy(), int(self.samples))

    def traffic(self) -> Shard:
        """The shard, with the batches that were not finite as missing values."""
        var = self.squares / self.values.clamp(min=1)
        rows, missing = int(self.samples + self.skipped), int(self.missing)
        return Shard(int(self.values), self.mean.cpu().numpy(), var.cpu().numpy(), rows, missing or None)


class Tallier:
    """Batches wait, a few at a time, since merging many takes hardly more calls than merging one."""

    def __init__(self) -> None:
        self._merged: Tally | None = None
        self._waiting: list[BatchMoments] = []

    def add(self, measure: BatchMoments) -> None:
        if len(self._waiting) == _MOST_WAITING:
            self._merged, self._waiting = self.tally(), []
        self._waiting.append(measure)

    def tally(self) -> Tally:
        newer = Tally.of(self._waiting)
        return newer if self._merged is None else self._merged.merged(newer)
