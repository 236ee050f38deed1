"""Reporting what a local model's BatchNorm layers see, so that the service can tell drift."""

import logging
import sys
import threading
import time
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from bn_client import Client, InvalidInput, NotFound
from bn_client.reporting import Reporter, check_interval
from bn_client.torch.entries import NAME, layer_name
from bn_client.torch.hooks import Probe, is_probed
from bn_client.torch.modules import (
    BatchNorm,
    batchnorm_modules,
    forget_if_changed,
    held_version,
    is_compiled,
    is_frozen,
)
from bn_client.torch.passes import purpose
from bn_client.torch.tally import Gathering, Measure, Tally

logger = logging.getLogger("bn_client.torch")

_START_SECONDS = 2.0  # that `watch` waits to learn the versions
_SILENCE_SECONDS = 60.0

_Key = tuple[str, int | None]  # a layer, and the version that its module held
_Tallies = dict[_Key, Tally]


class Watcher(Reporter):
    """What `watch` returns. Nothing that goes wrong in here reaches the model; it is counted and logged."""

    _logger = logger
    _label = "watch"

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
        super().__init__(client, interval)
        self.reports_sent = 0
        self.reports_dropped = 0
        self.rows_skipped = dict.fromkeys(modules, 0)  # by layer, for holding NaN or infinity
        self._modules, self._prefix = modules, prefix
        self._snapshot, self._source = snapshot, source
        self._at_start: dict[str, int] = {}  # the versions of modules that neither `load` nor `publish` has set
        self._gathered = defaultdict[_Key, Gathering](Gathering)
        self._silent_since: float | None = time.monotonic()
        self._started = threading.Event()
        self._probes = [Probe(module, partial(self._record, name)) for name, module in modules.items()]
        self._start()
        self._started.wait(_START_SECONDS)

    def close(self, timeout: float = 5.0) -> None:
        """Remove the hooks, and wait up to `timeout` seconds for the last report."""
        if not self._closing.is_set():
            for probe in self._probes:
                probe.remove()
            self._mention_silence(0)
        super().close(timeout)

    def _record(self, name: str, x: Tensor) -> None:
        try:
            module = self._modules[name]
            if purpose.measuring or x.ndim < 2 or x.shape[1] != module.running_mean.numel() or not x.numel():
                return  # nothing to report, and it would spoil the other layers' report
            measure, key = Measure.of(x), (name, held_version(module, name))
            with self._gathering:
                self._gathered[key].add(measure)
                self._silent_since = None
            self._start()
        except Exception as error:
            self._note(error)

    def _run(self) -> None:
        with suppress(Exception):  # the first report tries again, and says why it cannot
            self._leave_inherited_connections()
            self._resolve()
        self._started.set()
        super()._run()

    def _tick(self) -> None:
        self.flush()
        self._mention_silence(_SILENCE_SECONDS)

    def _send(self) -> None:
        with self._gathering:
            gathered, self._gathered = self._gathered, defaultdict(Gathering)
        try:
            self._report({key: each.tally() for key, each in gathered.items()})
        except Exception:
            self.reports_dropped += 1
            raise

    def _forget(self) -> None:
        self._gathered = defaultdict(Gathering)

    def _resolve(self) -> None:
        if self._prefix and not self._at_start:
            with suppress(NotFound):
                model = self._client.get_model(self._prefix, snapshot=self._snapshot, partial=True)
                self._at_start = {layer.name: layer.version for layer in model.layers}
                if unknown := [
                    name for name, x in self._modules.items() if name not in self._at_start and is_frozen(x)
                ]:
                    logger.warning("watch: the frozen layer %s is not published, and goes unwatched", unknown[0])

    def _report(self, tallies: _Tallies) -> None:
        if tallies:
            self._resolve()
        rounds: defaultdict[int, _Tallies] = defaultdict(dict)  # a call takes one version of each layer
        seen: defaultdict[str, int] = defaultdict(int)
        for (name, version), tally in tallies.items():
            if (skipped := int(tally.skipped)) and not self.rows_skipped[name]:
                logger.warning("watch: the input of %s is not finite; such batches count as missing", name)
            self.rows_skipped[name] += skipped
            unpublished = self._at_start and name not in self._at_start and is_frozen(self._modules[name])
            if not unpublished:
                rounds[seen[name]][name, self._at_start.get(name) if version is None else version] = tally
                seen[name] += 1
        for some in rounds.values():
            self._client.model_moments(
                {name: [tally.traffic()] for (name, _), tally in some.items()},
                mode="infer",
                snapshot=self._snapshot,
                source=self._source,
                versions={name: version for name, version in some if version is not None},
            )
            self.reports_sent += 1
            self.last_error = None

    def _mention_silence(self, seconds: float) -> None:
        if self._silent_since and time.monotonic() - self._silent_since >= seconds and "torch._dynamo" in sys.modules:
            self._silent_since = None
            warnings.warn(
                "watch has seen no input in eval mode. If the model runs through torch.compile, pass watch the "
                "compiled model: code that was compiled earlier does not notice new hooks",
                stacklevel=3,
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
    """Report the inputs of the model's BatchNorm layers in `eval()` mode, every `interval` seconds.

    They count as inference traffic, from `source`, of the versions that the model holds: those that `publish`, `load`
    or `follow` gave it, or else those that the layers under `prefix`, or their `snapshot`, have now.
    """
    check_interval(interval)
    if source is not None and not NAME.fullmatch(source):
        raise InvalidInput("invalid_name", f"a source is named as a layer is; got {source[:200]!r}")
    modules = {layer_name(prefix, path): module for path, module in batchnorm_modules(model).items()}
    if any(map(is_probed, modules.values())):
        raise InvalidInput("invalid_value", "this model is watched already; close that watcher first")
    for module in modules.values():
        forget_if_changed(module)
    if is_compiled(model):
        torch.compiler.reset()  # code that is compiled already would not notice the hooks
    return Watcher(modules, client, snapshot=snapshot, interval=interval, prefix=prefix, source=source)
