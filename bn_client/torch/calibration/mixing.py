"""Mixing a sample's inputs into large batches, each of which is like the whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bn_client import InvalidInput
from bn_client.torch.batches import Form, can_be_cut, joined, taken, tensors_in
from bn_client.torch.passes import Runner
from bn_client.torch.sample import Sample

_LAYER_BYTES = 1 << 28  # of the largest layer's input, for one batch. A pass holds about three such tensors
_PROBED_INPUTS = 5  # a size that no batch or signal is likely to have


def mixed_batches(runner: Runner, sample: Sample) -> list[Callable[[], Any]]:
    """Return a function for each batch, so that only one exists at a time.

    Batches whose rows cannot be joined stay as they are, and only their order changes.
    """
    form, chance = runner.form, np.random.default_rng(0)
    batches = [batch if runner.forward else _without_labels(form, batch) for batch in sample.batches]
    size = _largest_batch(runner, batches[0]) if len(batches) > 1 and _can_be_joined(form, batches) else None
    if size is None:
        return [partial(batches.__getitem__, place) for place in chance.permutation(len(batches))]
    sizes = [*map(form.size, batches)]
    count = -(-sum(sizes) // max(size, *sizes))
    lots = np.split(chance.permutation(sum(sizes)) % count, np.cumsum(sizes)[:-1])

    def mixed(number: int) -> Any:
        rows = (np.flatnonzero(own == number).tolist() for own in lots)
        return joined([taken(form, batch, own) for batch, own in zip(batches, rows, strict=True) if own])

    return [partial(mixed, number) for number in range(count)]


def _without_labels(form: Form, batch: Any) -> Any:
    argument = form.argument(batch)
    return batch if argument is batch else (argument,)


def _can_be_joined(form: Form, batches: list[Any]) -> bool:
    if not all(can_be_cut(form, batch) for batch in batches):
        return False
    try:
        joined([taken(form, batch, [0]) for batch in batches])
    except (RuntimeError, TypeError, ValueError, KeyError):  # they differ in shape, or hold other objects
        return False
    return True


def _largest_batch(runner: Runner, batch: Any) -> int | None:
    """Return how many inputs a batch may have. None if the model takes only one size, or if time comes first."""
    batch = joined([taken(runner.form, batch, [0] * _PROBED_INPUTS)])
    inputs, seen = _PROBED_INPUTS, list[tuple[int, int]]()
    try:
        runner.run(batch, lambda _, x: seen.append((len(x), x.nbytes)))
    except InvalidInput:
        return None
    if not seen or seen[0][0] != inputs:
        return None
    return _LAYER_BYTES * inputs // max(sum(x.nbytes for x in tensors_in(batch)), *(size for _, size in seen))
