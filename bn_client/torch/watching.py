"""Reporting what a local model's BatchNorm layers see, so that the service can tell drift."""

import logging
import threading
import time
import warnings
from collections import deque
from functools import partial
from typing import Any

import torch
from torch import nn

from bn_client import Client, InvalidInput
from bn_client.torch.alterations import Alterations
from bn_client.torch.held import take_as_it_is
from bn_client.torch.hooks import Probe, is_probed
from bn_client.torch.layer_input import first_argument, normalized_input
from bn_client.torch.modules import (
    BatchNorm,
    batchnorm_modules,
    is_compiled,
    is_frozen,
    missing_from,
    refuse_torchscript,
)
from bn_client.torch.moments import DeviceMoments, contrast_of, is_capturing
from bn_client.torch.passes import purpose
from bn_client.torch.watched_pass import Parcel, Pass
from bn_client.watch.reporting import check_interval
from bn_client.watch.sampling import Sampler, check_sample
from bn_client.watch.watcher import Altered, ModelWatcher
from bn_core.names import check_source, layer_name

logger = logging.getLogger("bn_client.torch")

_CHECK_SECONDS = 60.0  # between two looks for layers that go unwatched
_TIME_SHARE = 0.02  # that measuring may take on a device. The first layer's hook and the reports take the rest of 3%
_FIRST_COST = 2.0  # of measuring a pass, in times its serving, until that has been timed
_LEAST_COST = 1.0  # the host's clock does not see a device's own time, and measuring reads each input three times


class Watcher(ModelWatcher):
    """Reports what a model's layers see. `watch` makes it. Its errors are counted and logged, and never raised.

    Attributes:
        reports_sent, reports_dropped: The reports that arrived, and those that did not.
        rows_skipped: For each layer, the rows of batches that held NaN or infinity.
        last_error: Why the latest report failed, or None if it arrived.
    >>> with watch(model, client, "cnn") as watcher:
    ...     output = model(images)
    >>> watcher.reports_sent, watcher.reports_dropped
    (1, 0)
    """

    _logger = logger
    _passes: dict[int, Pass]  # by thread

    def __init__(
        self,
        model: nn.Module,
        modules: dict[str, BatchNorm],
        client: Client,
        *,
        snapshot: str | None,
        interval: float,
        prefix: str,
        source: str | None,
        sample: float | None,
    ) -> None:
        super().__init__(client, list(modules), prefix=prefix, snapshot=snapshot, interval=interval, source=source)
        self._model, self._modules = model, modules
        self._sampler, self._alterations = Sampler(sample, _TIME_SHARE, _FIRST_COST), Alterations()
        self._unseen = dict.fromkeys(modules)  # the layers that have had no input, in order
        self._gates: set[str] = set()  # the layers that begin a pass, or that one leaves out. They keep their hooks
        self._keeps_hooks = is_compiled(model)  # compiled code would not notice that they come and go
        self._has_all_hooks = True
        self._gone: set[str] = set()
        self._check_at = time.monotonic() + _CHECK_SECONDS
        self._forget()
        self._probes = {name: Probe(module, partial(self._on_call, name)) for name, module in modules.items()}
        self._begin()

    def flush(self) -> bool:
        """Report all that the layers have seen, and wait for the answer. Return False if the report was dropped.

        >>> with watch(model, client, "cnn") as watcher:
        ...     output = model(images)
        ...     watcher.flush()
        True
        """
        self._bring_all_home()
        return super().flush()

    def close(self, timeout: float = 5.0) -> None:
        """Remove the hooks and stop reporting, as a `with` block does at its end.

        Args:
            timeout: The most seconds to wait for the last report.
        >>> watcher = watch(model, client, "cnn")
        >>> output = model(images)
        >>> watcher.close(timeout=1)
        """
        was_open = not self._closing.is_set()
        if was_open:
            with self._gathering:
                for probe in self._probes.values():
                    probe.close()
            self._bring_all_home()
        super().close(timeout)
        if was_open:
            self._mention_unseen()

    def _on_call(self, name: str, is_training: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if purpose.measuring:
            return
        try:
            if is_capturing():
                warnings.warn("watch cannot see the replays of a CUDA graph; run some passes without it", stacklevel=2)
                return
            with self._gathering:
                current = self._pass_at(name, args, kwargs)
                if current and is_training and not is_frozen(self._modules[name]):
                    self._note_training(name, current)
            if current:
                self._measure(name, current, args, kwargs)
                self._start()
        except Exception as error:
            self._note(error)

    def _pass_at(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pass | None:
        """A pass ends once every layer has run, or when one runs again. The model's own hooks can be bypassed."""
        thread = threading.get_ident()
        current = self._passes.get(thread)
        source = self._source.get()
        if current and name not in current.layers and current.source == source:
            return current
        x = first_argument(args, kwargs)
        if x is None or x.ndim < 2 or not x.numel():
            return None
        self._end_passes([other for other, each in self._passes.items() if other == thread or each.is_idle])
        is_measured = self._sampler.takes(source, by_default=x.is_cpu)
        self._gates.add(name)
        self._passes[thread] = current = Pass(source, x.shape[0], is_measured)
        if not is_measured:
            self._unmeasured[source] += current.rows
        self._set_hooks(any(each.is_measured for each in self._passes.values()))
        return current

    def _set_hooks(self, on_all: bool) -> None:
        """Between measured passes only the gates have hooks. On a GPU, idle ones would cost a few percent."""
        if on_all != self._has_all_hooks:
            self._has_all_hooks = on_all
            self._keeps_hooks |= any(probe.is_compiled for probe in self._probes.values())
            for name, probe in self._probes.items():
                is_needed = on_all or self._keeps_hooks or name in self._gates or name in self._unseen
                probe.attach() if is_needed else probe.detach()

    def _note_training(self, name: str, current: Pass) -> None:
        """A pass in train mode counts for its volume alone."""
        if current.is_measured:
            current.is_measured = False
            self._unmeasured[current.source] += current.rows
        self._alterations.warn(self._altered.setdefault(current.source, Altered(name, "training")))

    def _measure(self, name: str, current: Pass, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        start = time.perf_counter()
        x = normalized_input(self._modules[name], args, kwargs) if current.is_measured else None
        moments = None if x is None else DeviceMoments.of(x)
        if x is not None and not current.layers:
            current.contrast = contrast_of(x)
        with self._gathering:
            current.layers[name], current.is_idle = moments, False
            current.measuring_seconds += time.perf_counter() - start
            if moments:
                self._unseen.pop(name, None)
            if len(current.layers) == len(self._modules) and self._passes.get(threading.get_ident()) is current:
                self._end_passes([threading.get_ident()], is_timed=True)

    def _end_passes(self, threads: list[int], is_timed: bool = False) -> None:
        """Send these threads' passes to the host, and take in those that have arrived."""
        for finished in map(self._passes.pop, threads):
            if finished.is_measured and any(finished.layers.values()):
                self._gates |= self._modules.keys() - finished.layers.keys()
                start = time.perf_counter()
                self._parcels.append(Parcel(finished, self._modules))
                if is_timed:
                    serving = start - finished.began_at - finished.measuring_seconds
                    measuring = finished.measuring_seconds + time.perf_counter() - start
                    self._sampler.note_cost(max(measuring / serving, _LEAST_COST))
        while self._parcels and self._parcels[0].has_arrived():
            self._take_in(self._parcels.popleft())

    def _take_in(self, parcel: Parcel) -> None:
        readings = list(parcel.readings())
        for layer, moments, _, own in readings:
            self._tallies[parcel.source, layer, own.version_of(layer) if own else None].add(moments)
        if parcel.is_blank():
            self._blank[parcel.source] += readings[0].moments.rows
        if altered := self._alterations.of(parcel, readings, self._sampler.sources):
            self._altered.setdefault(parcel.source, altered)
            self._alterations.warn(altered)

    def _bring_all_home(self) -> None:
        """This waits for the device, so only a caller's own thread does it."""
        try:
            with self._gathering:
                self._end_passes(list(self._passes))
                waiting = list(self._parcels)
            for parcel in waiting:
                parcel.has_arrived(wait=True)
            with self._gathering:
                self._end_passes([])
        except Exception as error:
            self._note(error)

    def _tick(self) -> None:
        try:
            with self._gathering:
                self._end_idle_passes()
            if time.monotonic() >= self._check_at:
                self._check_at = time.monotonic() + _CHECK_SECONDS
                self._mention_unseen()
        except Exception as error:
            self._note(error)
        super()._tick()

    def _end_idle_passes(self) -> None:
        """An idle pass has left some layers out. On a device, the next pass ends it."""
        measured = {thread: each for thread, each in self._passes.items() if each.is_measured}
        ended = [thread for thread, each in measured.items() if each.is_idle and each.is_on_host]
        if ended and not self._parcels:
            self._end_passes(ended)
        for each in measured.values():
            each.is_idle = True
        alive = {thread.ident for thread in threading.enumerate()}
        self._passes = {thread: x for thread, x in self._passes.items() if x.is_measured or thread in alive}

    def _forget(self) -> None:
        super()._forget()
        self._inherited = vars(self).get("_parcels")  # freeing them in a forked process would call the device
        self._passes = {}
        self._parcels: deque[Parcel] = deque()

    def _mention_unseen(self) -> None:
        """Say once which layers have had no input, or have left the model."""
        with self._gathering:
            unseen, self._unseen = list(self._unseen), {}
        gone = [name for name in missing_from(self._model, self._modules) if name not in self._gone]
        self._gone.update(gone)
        if gone:
            logger.warning("watch: the model has lost %d of its layers, such as %s, as in fusing", len(gone), gone[0])
        if len(unseen) == len(self._modules):
            warnings.warn(
                "watch has seen no input in eval mode. Call eval() on the model. If it runs through torch.compile, "
                "pass watch the compiled model. A traced or exported copy calls no hooks: run the model itself, or "
                "export it to ONNX and use bn_client.onnx",
                stacklevel=3,
            )
        elif unseen:
            logger.warning(
                "watch: %d of %d layers go unwatched, such as %s: none has run in eval mode with channels on axis 1",
                len(unseen),
                len(self._modules),
                unseen[0],
            )


def watch(
    model: nn.Module,
    client: Client,
    prefix: str,
    *,
    snapshot: str | None = None,
    interval: float = 1.0,
    source: str | None = None,
    sample: float | None = None,
) -> Watcher:
    """Report the moments of each BatchNorm's input as traffic, in the background. The model never waits for that.

    Args:
        model: A published model, in `eval()` mode. Train mode warns, and so does any other change of its statistics.
        client, prefix: The service, and the model's name there.
        snapshot: The tag whose versions the traffic counts for, unless `publish`, `load` or `follow` gave others.
        interval: The seconds between two reports.
        source: The sender, such as a camera, that the traffic counts under.
        sample: The share of the passes to measure. By default all on the CPU, and elsewhere those that cost 3%.
    >>> with watch(model, client, "cnn", snapshot="prod", source="cam7"):
    ...     output = model(images)
    >>> client.model_drift("cnn").samples
    64
    """
    check_interval(interval)
    check_source(source)
    check_sample(sample)
    refuse_torchscript(model)
    modules = {layer_name(prefix, path): module for path, module in batchnorm_modules(model).items()}
    if any(map(is_probed, modules.values())):
        raise InvalidInput("invalid_value", "this model is watched already; close that watcher first")
    for module in modules.values():
        take_as_it_is(module)
    if is_compiled(model):
        torch.compiler.reset()  # code that is compiled already would not notice the hooks
    return Watcher(
        model, modules, client, snapshot=snapshot, interval=interval, prefix=prefix, source=source, sample=sample
    )
