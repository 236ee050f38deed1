"""Sums over the ranks of a process group. Without a group there is one rank."""

from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import distributed

from bn_client import InvalidInput
from bn_core.arrays import Floats


class Ranks:
    """Within its `with` block, an error on one rank raises on all, so that none waits for ever."""

    def __init__(self, group: Any = None, device: torch.device | None = None) -> None:
        self._group = group
        self.count = 1 if group is None else distributed.get_world_size(group)
        has_host = group is None or "gloo" in distributed.get_backend(group)
        self._device = "cpu" if has_host else device
        self._is_told = False

    def sum(self, values: ArrayLike) -> Floats:
        """Return the sum of each rank's values. A rank that has fewer, in one row, adds zeros."""
        own = np.array(values, np.float64)
        if self.count == 1:
            return own
        size = self._meet(own.size)
        total = self._reduced(np.pad(own.ravel(), (0, size - own.size)), distributed.ReduceOp.SUM)
        return total.reshape(own.shape) if size == own.size else total

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self.count > 1 and not self._is_told and (error is None or isinstance(error, Exception)):
            self._meet(0, has_failed=error is not None)

    def _meet(self, size: int, has_failed: bool = False) -> int:
        """Return the largest size that any rank has to send, unless a rank has failed."""
        own = [size, has_failed * (1 + distributed.get_rank(self._group))]
        largest, failed = self._reduced(np.array(own, np.float64), distributed.ReduceOp.MAX)
        self._is_told = bool(failed)
        if failed and not has_failed:
            raise InvalidInput("invalid_value", f"rank {failed - 1:.0f} has failed; its own error names the cause")
        return int(largest)

    def _reduced(self, values: Floats, operation: Any) -> Floats:
        tensor = torch.from_numpy(values).to(self._device)
        distributed.all_reduce(tensor, operation, self._group)
        return tensor.cpu().numpy()
