"""The moments of a layer's inputs, gathered on their own device in constant memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from bn_client import Shard


class Tally(NamedTuple):
    """All float64 tensors, so that neither measuring nor merging has to wait for a GPU."""

    values: Tensor  # how many each channel had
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
            values=weight * (x.numel() // x.shape[1]),
            samples=weight * len(x),
            skipped=(1 - weight) * len(x),
            mean=center.flatten().double().where(finite, 0),
            squares=squares.where(finite, 0),
        )

    def merged(self, newer: "Tally") -> "Tally":
        older = Tally(*(field.to(newer.mean.device) for field in self))
        values, gap = older.values + newer.values, newer.mean - older.mean
        step = gap * (newer.values / values.clamp(min=1))
        return Tally(
            values=values,
            samples=older.samples + newer.samples,
            skipped=older.skipped + newer.skipped,
            mean=older.mean + step,
            squares=older.squares + newer.squares + step * older.values * gap,
        )

    def shard(self) -> Shard:
        var = self.squares / self.values
        return Shard(int(self.values), self.mean.cpu().numpy(), var.cpu().numpy(), int(self.samples))
