"""The moments of a layer's inputs, gathered on their own device in constant memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from bn_client import Shard


class Tally(NamedTuple):
    """All float64 tensors, so that neither measuring nor merging has to wait for a GPU."""

    count: Tensor  # values a channel
    samples: Tensor  # the rows behind them
    skipped: Tensor  # the rows of batches that were not finite
    mean: Tensor
    squares: Tensor  # the sum of squared deviations from the mean

    @classmethod
    def of(cls, x: Tensor) -> "Tally":
        """Of a batch with its channels on axis 1. One that is not finite counts only as skipped."""
        x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        axes = [0, *range(2, x.ndim)]
        center = x.mean(axes, keepdim=True)
        squares = (x - center).square_().sum(axes).double()  # E[x²] - E[x]² would cancel
        finite = squares.isfinite().all()
        weight = finite.double()
        return cls(
            count=weight * (x.numel() // x.shape[1]),
            samples=weight * len(x),
            skipped=(1 - weight) * len(x),
            mean=center.flatten().double().where(finite, 0),
            squares=squares.where(finite, 0),
        )

    def merged(self, newer: "Tally") -> "Tally":
        older = Tally(*(field.to(newer.mean.device) for field in self))
        count, gap = older.count + newer.count, newer.mean - older.mean
        step = gap * (newer.count / count.clamp(min=1))
        return Tally(
            count=count,
            samples=older.samples + newer.samples,
            skipped=older.skipped + newer.skipped,
            mean=older.mean + step,
            squares=older.squares + newer.squares + step * older.count * gap,
        )

    def shard(self) -> Shard:
        var = self.squares / self.count
        return Shard(int(self.count), self.mean.cpu().numpy(), var.cpu().numpy(), int(self.samples))
