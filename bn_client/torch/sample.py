"""A bounded sample of a model's inputs."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bn_client.torch.batches import Form, can_be_cut, mapped, taken, tensors_in
from bn_core.arrays import Floats

MOST_BYTES = 1 << 30
INPUTS_TO_EXAMINE = 128  # twice what naming a bug needs

_THINNING = 0.8  # of a sample that is too large stays, so that it is not cut again for every batch


class _Kept(NamedTuple):
    batch: Any
    lots: Floats  # one for each input, which stays while its lot is below the sample's share
    bytes_an_input: float


class Sample:
    """Copies of the batches that were added. Beyond its limits it keeps each input by chance, whatever their order."""

    def __init__(self, form: Form, most_inputs: int = INPUTS_TO_EXAMINE) -> None:
        self.form, self._most_inputs = form, most_inputs
        self.share = 1.0  # of all the inputs
        self.size = 0
        self._bytes = 0.0
        self._kept: list[_Kept] = []
        self._chance = np.random.default_rng(0)  # the same inputs always get the same answer

    @property
    def batches(self) -> list[Any]:
        return [each.batch for each in self._kept]

    @property
    def inputs(self) -> list[Tensor]:
        """Each batch's input, on the CPU. Empty if some batch has none, or if they differ in their channels."""
        by_batch = [self.form.inputs(batch) for batch in self.batches]
        found = [x.cpu() for own in by_batch for x in own]
        is_uniform = all(by_batch) and len({(x.ndim, x.shape[1:2]) for x in found}) == 1
        return found if is_uniform and found[0].ndim > 1 else []

    @property
    def distinct(self) -> int:
        """The number of inputs, where copies of one count once."""
        rows = (row for x in self.inputs for row in x.to_dense().contiguous().view(torch.uint8).numpy())
        return len({zlib.crc32(row) for row in rows}) or self.size

    def add(self, batch: Any) -> None:
        size = self.form.size(batch)
        if not size:
            return
        lots = self._chance.random(size) if can_be_cut(self.form, batch) else np.full(size, self._chance.random())
        new = _Kept(batch, lots, sum(x.nbytes for x in tensors_in(batch) if not x.is_sparse) / size)
        self._count(new)
        before = self.share
        while self._is_over() and self._can_thin(new):
            self.share, self.size, self._bytes = self.share * _THINNING, 0, 0
            for each in (*self._kept, new):
                self._count(each)
        if self.share < before:
            for place, each in enumerate(self._kept):  # in place, so that only one batch is held twice
                self._kept[place] = self._cut(each)
            self._kept = [each for each in self._kept if len(each.lots)]
        if len((new := self._cut(new)).lots):  # a camera's loop may fill the same buffer again
            self._kept.append(new._replace(batch=mapped(new.batch, lambda x: x.detach().clone())))

    def _count(self, kept: _Kept) -> None:
        staying = int(np.count_nonzero(kept.lots < self.share))
        self.size += staying
        self._bytes += staying * kept.bytes_an_input

    def _is_over(self) -> bool:
        return self.size > self._most_inputs or self._bytes > MOST_BYTES

    def _can_thin(self, new: _Kept) -> bool:
        """A batch that cannot be cut stays whole, if it is the last."""
        return any(each.lots.min() < self.share * _THINNING for each in (*self._kept, new))

    def _cut(self, kept: _Kept) -> _Kept:
        rows = np.flatnonzero(kept.lots < self.share)
        if len(rows) == len(kept.lots):
            return kept
        batch = taken(self.form, kept.batch, rows.tolist()) if len(rows) else None
        return kept._replace(batch=batch, lots=kept.lots[rows])
