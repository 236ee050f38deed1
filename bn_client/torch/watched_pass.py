"""One forward pass of a watched model, and its way from the device to the host."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bn_client.torch.held import Held, held
from bn_client.torch.modules import BatchNorm
from bn_client.torch.moments import DeviceMoments
from bn_client.watch.tally import BatchMoments

# As a share of the running σ. A sensor's noise gives 0.02 to 0.03, and scenes at an eighth of their light 0.04 or more,
# except bare asphalt.
_BLANK_CONTRAST = 0.03


@dataclass(slots=True)
class Pass:
    """A pass that may be under way.

    It is reported whole. Split between two steps, it would give their layers different inputs, as a fault does.
    """

    source: str | None
    rows: int
    is_measured: bool
    layers: dict[str, DeviceMoments | None] = field(default_factory=dict)  # those that have run
    contrast: Tensor | None = None  # at the first layer
    is_idle: bool = False  # no layer has run since the last report
    began_at: float = field(default_factory=time.perf_counter)
    measuring_seconds: float = 0

    @property
    def is_on_host(self) -> bool:
        return all(each.mean.is_cpu for each in self.layers.values() if each)


class LayerReading(NamedTuple):
    layer: str
    moments: BatchMoments
    statistics: NDArray[Any]  # that the module had, [2, C]
    held: Held | None  # what it should have had. None while this library was changing it


class Parcel:
    """A measured pass on its way to the host. Making it does not wait for the device."""

    def __init__(self, finished: Pass, modules: Mapping[str, BatchNorm]) -> None:
        self.source = finished.source
        measured = {name: each for name, each in finished.layers.items() if each}
        self._counts = {name: (each.values, each.rows, each.mean.shape[1]) for name, each in measured.items()}
        own, device = [modules[name] for name in measured], next(iter(measured.values())).mean.device
        before = [*map(held.get, own)]
        moments = [x.mean for x in measured.values()] + [x.var for x in measured.values()]
        self._moments = _to_host(moments, 1, device).reshape(2, -1)
        statistics = [x.running_mean for x in own] + [x.running_var for x in own]
        self.statistics = _to_host(statistics, 0, device).reshape(2, -1)
        self.held = [one if one is held.get(module) else None for one, module in zip(before, own, strict=True)]
        self._contrast = None if finished.contrast is None else _to_host([finished.contrast], 0, device)
        self._arrival = arrival_marker(device)

    def has_arrived(self, wait: bool = False) -> bool:
        """Only a thread that runs the model may ask. From another, even a query would break a CUDA graph's capture."""
        if self._arrival is not None and wait:
            self._arrival.synchronize()
        return self._arrival is None or bool(self._arrival.query())

    def is_blank(self) -> bool:
        """Say whether the pass's images show nothing, as under a cover."""
        if self._contrast is None:
            return False
        is_flat = self._contrast < _BLANK_CONTRAST**2 * self.statistics[1, : len(self._contrast)]
        return bool(2 * np.count_nonzero(is_flat) > len(is_flat))

    def readings(self) -> Iterator[LayerReading]:
        """Yield copies, so that the pinned memory is freed by this thread."""
        (means, variances), statistics, start = self._moments.copy(), self.statistics.copy(), 0
        for (name, (values, rows, channels)), own in zip(self._counts.items(), self.held, strict=True):
            place = slice(start, start := start + channels)
            yield LayerReading(
                name, BatchMoments(values, rows, means[place], variances[place]), statistics[:, place], own
            )


def arrival_marker(device: torch.device) -> Any:
    """Return an event that follows this thread's copies from the device. The host needs none."""
    if device.type == "cpu":
        return None
    event = torch.Event(device)
    event.record(torch.accelerator.current_stream(device))
    return event


def _to_host(tensors: Sequence[Tensor], axis: int, device: torch.device) -> NDArray[np.floating]:
    """Return the tensors joined, as an array. It is filled once the device gets to the copy."""
    if device.type != "cpu":  # a model may span several devices
        tensors = [x.to(device, non_blocking=True) for x in tensors]
    joined = torch.cat(list(tensors), axis).detach()
    joined = joined if joined.element_size() >= 4 else joined.float()
    return joined.to("cpu", non_blocking=True).numpy()
