"""Reporting what a local model's BatchNorm layers see, so that the service can tell drift."""

import logging
import threading
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from bn_client import Client, InvalidInput
from bn_client.torch.hooks import Probe, is_probed
from bn_client.torch.modules import (
    BatchNorm,
    batchnorm_modules,
    forget_if_changed,
    held_version,
    is_compiled,
    refuse_torchscript,
)
from bn_client.torch.passes import purpose
from bn_client.torch.tally import BatchMoments, Tallier
from bn_client.watch.reporting import check_interval
from bn_client.watch.watcher import ModelWatcher, Seen
from bn_core.names import check_source, layer_name

logger = logging.getLogger("bn_client.torch")

_SILENCE_SECONDS = 60.0

_Key = tuple[str | None, str, int | None]  # a source, a layer, and the version that its module held


@dataclass(slots=True)
class _Pass:
    """A forward pass that may be under way.

    It is reported whole. Split between two steps, it would give their layers different inputs, as a fault does.
    """

    measures: dict[str, tuple[_Key, BatchMoments]] = field(default_factory=dict)  # by layer
    is_idle: bool = False  # no layer has run since the last report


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

    def __init__(
        self,
        modules: dict[str, BatchNorm],
        client: Client,
        *,
        snapshot: str | None,
        interval: float,
        prefix: str | None = None,
        source: str | None = None,
    ) -> None:
        super().__init__(client, list(modules), prefix=prefix, snapshot=snapshot, interval=interval, source=source)
        self._modules = modules
        self._gathered = defaultdict[_Key, Tallier](Tallier)
        self._passes = defaultdict[int, _Pass](_Pass)  # by thread
        self._unseen = dict.fromkeys(modules)  # the layers that have had no input, in order
        self._check_at = time.monotonic() + _SILENCE_SECONDS
        self._probes = [Probe(module, partial(self._record, name)) for name, module in modules.items()]
        self._begin()

    def flush(self) -> bool:
        """Report all that the layers have seen, and wait for the answer. Return False if the report was dropped.

        >>> with watch(model, client, "cnn") as watcher:
        ...     output = model(images)
        ...     watcher.flush()
        True
        """
        with self._gathering:
            for thread in list(self._passes):
                self._end_pass(thread)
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
            for probe in self._probes:
                probe.remove()
        super().close(timeout)
        if was_open:
            self._mention_unseen()

    def _record(self, name: str, x: Tensor) -> None:
        try:
            module = self._modules[name]
            if purpose.measuring or x.ndim < 2 or x.shape[1] != module.running_mean.numel() or not x.numel():
                return  # nothing to report, and it would spoil the other layers' report
            measure, key = BatchMoments.of(x), (self._source.get(), name, held_version(module, name))
            with self._gathering:
                self._add_to_pass(name, key, measure)
                self._unseen.pop(name, None)
            self._start()
        except Exception as error:
            self._note(error)

    def _add_to_pass(self, name: str, key: _Key, measure: BatchMoments) -> None:
        """A pass ends once every layer has run, or when one runs again. The model's own hooks can be bypassed."""
        thread = threading.get_ident()
        if name in self._passes[thread].measures:
            self._end_pass(thread)
        current = self._passes[thread]
        current.measures[name] = key, measure
        current.is_idle = False
        if len(current.measures) == len(self._modules):
            self._end_pass(thread)

    def _end_pass(self, thread: int) -> None:
        for key, measure in self._passes.pop(thread).measures.values():
            self._gathered[key].add(measure)

    def _tick(self) -> None:
        with self._gathering:
            for thread, current in list(self._passes.items()):
                if current.is_idle:  # it has left some layers out
                    self._end_pass(thread)
                current.is_idle = True
        super().flush()
        if time.monotonic() >= self._check_at:
            self._mention_unseen()

    def _take(self) -> tuple[list[Seen], dict[str | None, int]]:
        with self._gathering:
            gathered, self._gathered = self._gathered, defaultdict(Tallier)
        tallies = {key: each.tally() for key, each in gathered.items()}
        return [Seen(*key, tally.traffic(), int(tally.skipped)) for key, tally in tallies.items()], {}

    def _forget(self) -> None:
        self._gathered = defaultdict(Tallier)
        self._passes = defaultdict(_Pass)

    def _mention_unseen(self) -> None:
        """Say once which layers have had no input."""
        with self._gathering:
            unseen, self._unseen = list(self._unseen), {}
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
) -> Watcher:
    """Report the moments of each BatchNorm's input as traffic, in the background. The model never waits for that.

    Args:
        model: A published model. Only its passes in `eval()` mode count.
        client, prefix: The service, and the model's name there.
        snapshot: The tag whose versions the traffic counts for, unless `publish`, `load` or `follow` gave others.
        interval: The seconds between two reports.
        source: The sender, such as a camera, that the traffic counts under.
    >>> with watch(model, client, "cnn", snapshot="prod", source="cam7"):
    ...     output = model(images)
    >>> client.model_drift("cnn").samples
    64
    """
    check_interval(interval)
    check_source(source)
    refuse_torchscript(model)
    modules = {layer_name(prefix, path): module for path, module in batchnorm_modules(model).items()}
    if any(map(is_probed, modules.values())):
        raise InvalidInput("invalid_value", "this model is watched already; close that watcher first")
    for module in modules.values():
        forget_if_changed(module)
    if is_compiled(model):
        torch.compiler.reset()  # code that is compiled already would not notice the hooks
    return Watcher(modules, client, snapshot=snapshot, interval=interval, prefix=prefix, source=source)
