"""Reporting what a local model's BatchNorm layers see, so that the service can tell drift."""

import atexit
import logging
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from bn_client import Client, InvalidInput
from bn_client.torch.entries import layer_name
from bn_client.torch.models import batchnorm_modules
from bn_client.torch.tally import Tally

logger = logging.getLogger("bn_client.torch")

# Hooks find their watcher here instead of holding it, so that a watched model can still be copied and saved.
_recorders: "weakref.WeakKeyDictionary[nn.Module, Callable[[Tensor], None]]" = weakref.WeakKeyDictionary()


class Watcher:
    """What `watch` returns. Nothing that goes wrong in here reaches the model; it is counted and logged."""

    def __init__(self, modules: dict[str, nn.Module], client: Client, *, snapshot: str | None, interval: float) -> None:
        self.reports_sent = 0
        self.reports_dropped = 0
        self.rows_skipped = dict.fromkeys(modules, 0)  # by layer, for holding NaN or infinity
        self.last_error: Exception | None = None  # None again after a report has arrived
        self._modules, self._client, self._snapshot = modules, client, snapshot
        self._tallies: dict[str, Tally] = {}
        self._recording = threading.Lock()  # never held across a request
        self._sending = threading.Lock()
        self._closing = threading.Event()
        _recorders.update({module: partial(self._record, name) for name, module in modules.items()})
        self._hooks = [module.register_forward_pre_hook(_on_input, with_kwargs=True) for module in modules.values()]
        self._thread = threading.Thread(target=self._keep_reporting, args=[interval], name="bn-watch", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def flush(self) -> bool:
        """Report now, and wait for the answer. False if the report was dropped."""
        with self._sending:
            with self._recording:
                tallies, self._tallies = self._tallies, {}
            try:
                self._report(tallies)
            except Exception as error:  # kept for later, this traffic would be dated wrongly
                self.reports_dropped += 1
                self._note(error)
                return False
            return True

    def close(self, timeout: float = 5.0) -> None:
        """Remove the hooks, and wait up to `timeout` seconds for the last report."""
        if not self._closing.is_set():
            atexit.unregister(self.close)
            for hook, module in zip(self._hooks, self._modules.values(), strict=True):
                hook.remove()
                del _recorders[module]
            self._closing.set()
        self._thread.join(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _record(self, name: str, x: Tensor) -> None:
        try:
            if x.ndim < 2 or x.shape[1] != self._modules[name].num_features or not x.numel():
                return  # nothing to report, and it would spoil the other layers' report
            tally = Tally.of(x)
            with self._recording:
                earlier = self._tallies.get(name)
                self._tallies[name] = tally if earlier is None else earlier.merged(tally)
        except Exception as error:
            self._note(error)

    def _keep_reporting(self, interval: float) -> None:
        while not self._closing.wait(interval):
            self.flush()
        self.flush()

    def _report(self, tallies: dict[str, Tally]) -> None:
        for name, tally in tallies.items():
            if (skipped := int(tally.skipped)) and not self.rows_skipped[name]:
                logger.warning("watch: the input of %s is not finite; such batches are left out", name)
            self.rows_skipped[name] += skipped
        if shards := {name: [tally.shard()] for name, tally in tallies.items() if tally.values}:
            self._client.model_moments(shards, mode="infer", snapshot=self._snapshot)
            self.reports_sent += 1
            self.last_error = None

    def _note(self, error: Exception) -> None:
        if self.last_error is None:  # once an outage
            logger.warning("watch: traffic goes unreported: %s", error)
        self.last_error = error.with_traceback(None)  # its frames would keep activations alive


def watch(
    model: nn.Module, client: Client, prefix: str, *, snapshot: str | None = None, interval: float = 1.0
) -> Watcher:
    """Report the inputs of the model's BatchNorm layers in `eval()` mode, every `interval` seconds.

    They count as inference traffic of the layers that `publish` made under `prefix`, or of their `snapshot`.
    """
    if not 0 < interval <= threading.TIMEOUT_MAX:
        raise InvalidInput("invalid_value", f"interval must be a finite number of seconds above 0, got {interval}")
    modules: dict[str, nn.Module] = {layer_name(prefix, path): m for path, m in batchnorm_modules(model).items()}
    if any(module in _recorders for module in modules.values()):
        raise InvalidInput("invalid_value", "this model is watched already; close that watcher first")
    return Watcher(modules, client, snapshot=snapshot, interval=interval)


def _on_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    record = _recorders.get(module)
    if record is not None and not module.training and (args or kwargs):
        record(args[0] if args else next(iter(kwargs.values())))
