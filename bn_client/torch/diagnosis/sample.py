"""A bounded sample of some batches, and the tensor in each that is the model's input."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

_MOST_INPUTS = 128  # twice what naming a bug needs, since thinning halves the sample
_INPUTS_A_PART = 16  # of a batch that is too large to keep, so that the sample can spread over it


class Sample:
    """Copies of batches, evenly spread over however many were added."""

    def __init__(self) -> None:
        self.batches: list[Any] = []
        self._offered = 0
        self._stride = 1

    def add(self, batch: Any) -> None:
        for part in _parts(batch):
            if self._offered % self._stride == 0:
                self.batches.append(changed(part, Tensor.clone))  # a camera's loop may fill the same buffer again
            self._offered += 1
            if len(self.batches) > 2 and sum(map(_size, self.batches)) > _MOST_INPUTS:
                self.batches = self.batches[::2]
                self._stride *= 2

    @property
    def inputs(self) -> list[Tensor]:
        """Each batch's input, on the CPU. Empty if the batches have no tensor, or differ in their channels."""
        found = [x.detach().cpu() for x in map(input_in, self.batches) if x is not None and x.ndim > 1]
        is_uniform = len(found) == len(self.batches) and len({(x.ndim, x.shape[1]) for x in found}) == 1
        return found if is_uniform else []


def input_in(batch: Any) -> Tensor | None:
    """Return the batch itself, a tuple's first item, or a mapping's largest tensor."""
    if isinstance(batch, Mapping):
        tensors = (value for value in batch.values() if isinstance(value, Tensor))
        return max(tensors, key=Tensor.numel, default=None)
    first = batch[0] if isinstance(batch, list | tuple) else batch
    return first if isinstance(first, Tensor) else None


def changed(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return a batch of the same form, with its input changed."""
    x = input_in(batch)
    if x is None:
        return batch
    if isinstance(batch, Mapping):
        return {key: change(x) if value is x else value for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [change(x), *batch[1:]]
        return items if isinstance(batch, list) else tuple(items)
    return change(x)


def _parts(batch: Any) -> Iterator[Any]:
    x = input_in(batch)
    if x is None or isinstance(batch, Mapping):
        yield batch
    elif len(x):
        yield from x.split(_INPUTS_A_PART) if len(x) > _MOST_INPUTS else [x]


def _size(batch: Any) -> int:
    x = input_in(batch)
    return 1 if x is None or not x.ndim else len(x)
