"""The forms that batches come in, and where each form holds the model's input."""

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from bn_client import InvalidInput

_MOST_COLOURS = 4
_MOST_COLUMNS = 3  # that a DataLoader gives with the same number of axes, such as an input, a target and a mask


class _OneForEach(list[Any]):
    """A list with an item for each input, unlike one that holds the inputs and then the labels."""


@dataclass(frozen=True)
class Form:
    """Reads one model's batches. Only the model can tell a list of two images from two small batches of signals."""

    takes_images: bool

    def argument(self, batch: Any) -> Any:
        """Return what the model is called with. A DataLoader gives that first, and then the labels."""
        has_labels = isinstance(batch, list | tuple) and len(batch) > 0 and not self.is_list_of_inputs(batch)
        return batch[0] if has_labels else batch

    def is_list_of_inputs(self, batch: Any) -> bool:
        """Say whether each item is one input, as a detector takes them: an image, or a dict that holds one."""
        if not isinstance(batch, list | tuple) or not batch:
            return False
        if isinstance(batch, _OneForEach):
            return True
        if all(isinstance(item, Mapping) for item in batch):
            return all(item.keys() == batch[0].keys() for item in batch)
        if not all(isinstance(item, Tensor) and item.ndim == batch[0].ndim for item in batch):
            return False
        are_images = batch[0].ndim == 3 and all(len(item) == len(batch[0]) <= _MOST_COLOURS for item in batch)
        return (are_images and self.takes_images) or len(batch) > _MOST_COLUMNS

    def inputs(self, batch: Any) -> list[Tensor]:
        """Return the tensors that are the model's input, each with an axis for the batch."""
        found, are_single = self._find(batch)
        return [x[None] for x in found] if are_single else found

    def size(self, batch: Any) -> int:
        """Return the number of inputs. A batch without a tensor or an array counts as one."""
        found, are_single = self._find(batch)
        if not found:
            return next(iter(getattr(self.argument(batch), "shape", ())), 1)
        return len(found) if are_single else len(found[0])

    def changed(self, batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
        """Return a batch of the same form, with its input changed."""
        found, are_single = self._find(batch)
        new = {id(x): change(x[None])[0] if are_single else change(x) for x in found}
        return mapped(batch, lambda x: new.get(id(x), x))

    def _find(self, batch: Any) -> tuple[list[Tensor], bool]:
        argument = self.argument(batch)
        are_single = self.is_list_of_inputs(argument)
        largest = (max(tensors_in(x), key=Tensor.numel, default=None) for x in (argument if are_single else [argument]))
        return [x for x in largest if x is not None and x.ndim], are_single


def each_batch(batches: Iterable[Any]) -> Iterable[Any]:
    """A lone tensor or dict is one batch. Iterating over a tensor would drop the batch's axis."""
    return [batches] if isinstance(batches, Tensor | Mapping) else batches


def require_finite(form: Form, batch: Any) -> None:
    if not all(x.isfinite().all() for x in form.inputs(batch)):
        raise InvalidInput("non_finite_input", "a batch is not finite: it holds NaN or infinity")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping | list | tuple):
        return [x for item in (value.values() if isinstance(value, Mapping) else value) for x in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Return a copy of some nested lists, tuples and dicts, with each tensor changed."""
    return change(value) if isinstance(value, Tensor) else _with_items(value, lambda item: mapped(item, change))


def described(batch: Any) -> str:
    if isinstance(batch, Tensor):
        return f"a {str(batch.dtype).removeprefix('torch.')} tensor {[*batch.shape]}"
    return f"a {type(batch).__name__}" + (
        f" of {len(batch)} items" if isinstance(batch, Mapping | list | tuple) else ""
    )


def taken(form: Form, batch: Any, rows: list[int]) -> Any:
    """Return a batch of these inputs alone. `can_be_cut` must hold."""
    if form.is_list_of_inputs(batch):
        return _OneForEach(batch[row] for row in rows)
    size = form.size(batch)

    def are_columns(items: Sequence[Any]) -> bool:
        is_beside_images = form.is_list_of_inputs(form.argument(batch))
        return not is_beside_images and all(isinstance(x, Tensor) and x.shape[:1] == (size,) for x in items)

    def take(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item[torch.tensor(rows, device=item.device)] if item.ndim else item
        is_one_for_each = isinstance(item, list | tuple) and len(item) == size and not are_columns(item)
        return _OneForEach(item[row] for row in rows) if is_one_for_each else _with_items(item, take)

    return take(batch) if isinstance(batch, Tensor) else _with_items(batch, take)


def joined(batches: Sequence[Any]) -> Any:
    """Return one batch with the inputs of all these, which `taken` has made."""
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.cat(list(batches))
    if isinstance(first, Mapping):
        keys = iter(first)
        return _with_items(first, lambda _: joined([*map(itemgetter(next(keys)), batches)]))
    if isinstance(first, _OneForEach):
        return _OneForEach(item for batch in batches for item in batch)
    if isinstance(first, list | tuple):
        columns = iter(zip(*batches, strict=True))
        return _with_items(first, lambda _: joined(next(columns)))
    raise TypeError(f"a {type(first).__name__} has no rows")


def can_be_cut(form: Form, batch: Any) -> bool:
    """Say whether each input has its own rows. A graph's nodes do not, since its edges join them."""
    if not form.inputs(batch):
        return False
    size = form.size(batch)
    return form.is_list_of_inputs(form.argument(batch)) or all(len(x) == size for x in tensors_in(batch) if x.ndim)


def _with_items(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        other = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        other.update({key: change(item) for key, item in value.items()})
        return other
    if isinstance(value, list | tuple):
        kind = next(kind for kind in (_OneForEach, list, tuple) if isinstance(value, kind))
        return getattr(value, "_make", kind)(map(change, value))
    return value
