"""Keeping a running model at a tag."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from torch import nn

from bn_client import Client, Conflict, InvalidInput, LayerInfo, ModelInfo
from bn_client.torch.hooks import Hook
from bn_client.torch.models import assign, check_weights, fitting
from bn_client.torch.modules import batchnorm_modules, is_compiled, missing_from, refuse_torchscript
from bn_client.torch.moments import is_capturing
from bn_client.torch.passes import purpose
from bn_client.watch.reporting import check_interval
from bn_core.names import relative

logger = logging.getLogger("bn_client.torch")

_LONGEST_WAIT_SECONDS = 10.0  # of a pass, for other threads' passes to end; then the change waits instead


class _Gate:
    """Lets a change in only while no thread is within a forward pass.

    A device's tensors are changed only by a thread that runs the model, so that the copy goes into its stream.
    """

    def __init__(self, is_on_host: Callable[[], bool]) -> None:
        self._is_on_host = is_on_host
        self._condition = threading.Condition()
        self._within: dict[int, str] = {}  # by thread: where it came in, so that it leaves by the same way
        self._change: Callable[[], None] | None = None

    def offer(self, change: Callable[[], None] | None) -> None:
        with self._condition:
            self._change = change
            if change is None or self._is_on_host():
                self._admit()

    def enter(self, way: str, module: nn.Module) -> None:
        with self._condition:
            if way == "model" or self._within.get(threading.get_ident()) != "model":
                self._within.pop(threading.get_ident(), None)  # a pass that was cut short never left
                self._admit()
                # Another thread's pass may be waiting for this one, as DataParallel's does for its replicas.
                is_part = getattr(module, "_is_replica", False) or (
                    way == "layers" and "model" in self._within.values()
                )
                if not (is_part or self._condition.wait_for(self._is_open, _LONGEST_WAIT_SECONDS)):
                    alive = {thread.ident for thread in threading.enumerate()}
                    self._within = {thread: how for thread, how in self._within.items() if thread in alive}
                self._within[threading.get_ident()] = way

    def leave(self, way: str) -> None:
        with self._condition:
            if self._within.get(threading.get_ident()) == way:
                del self._within[threading.get_ident()]
                self._admit()

    def _is_open(self) -> bool:
        return not self._change or purpose.measuring or is_capturing()

    def _admit(self) -> None:
        if self._change and not self._within and not self._is_open():
            change, self._change = self._change, None
            change()
        self._condition.notify_all()


class Follower:
    """Keeps a model at a tag. `follow` makes it. An error after the first load is logged, and never raised.

    Attributes:
        updates: The changes since the first load.
        last_error: Why the latest check failed, or None if it worked.
    >>> with follow(model, client, "cnn") as follower:
    ...     follower.updates, follower.last_error
    (0, None)
    """

    def __init__(
        self, model: nn.Module, client: Client, prefix: str, snapshot: str | None, interval: float, strict: bool = False
    ) -> None:
        self._model, self._strict = model, strict
        self.updates = 0
        self.last_error: Exception | None = None
        self._modules, self._client, self._prefix, self._snapshot = batchnorm_modules(model), client, prefix, snapshot
        self._known: ModelInfo | None = client.get_model(prefix, snapshot=snapshot, partial=True)
        layers = fitting(self._modules, prefix, snapshot, self._known.layers)
        check_weights(model, prefix, layers, strict)
        assign(self._modules, layers)
        self._gate = _Gate(lambda: all(module.running_mean.is_cpu for module in self._modules.values()))
        self._closing, self._is_behind = threading.Event(), False
        self._hooks = self._guard(model, model, "model")
        if not is_compiled(model):  # for callers that go round the model's own hooks, as `model.forward(x)` does
            paths = [path for layer in self._known.layers if (path := relative(prefix, layer.name)) in self._modules]
            self._hooks += self._guard(self._modules[paths[0]], self._modules[paths[-1]], "layers")
        self._thread = threading.Thread(target=self._keep_asking, args=[interval], name="bn-follow", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop following, as a `with` block does at its end. The model keeps the statistics that it has.

        >>> follow(model, client, "cnn").close()
        """
        self._closing.set()
        self._gate.offer(None)
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _guard(self, first: nn.Module, last: nn.Module, way: str) -> list[Any]:
        return [
            first.register_forward_pre_hook(Hook(lambda module, _: self._gate.enter(way, module)), prepend=True),
            last.register_forward_hook(Hook(lambda *_: self._gate.leave(way)), always_call=True),
        ]

    def _keep_asking(self, interval: float) -> None:
        while not self._closing.wait(interval):
            try:
                self._ask()
                self.last_error = self.last_error if self._is_behind else None
            except Exception as error:
                self._note(error)

    def _note(self, error: Exception) -> None:
        if self.last_error is None and not self._closing.is_set():
            logger.warning("follow: the model serves on with the statistics that it has: %s", error)
        self.last_error = error

    def _ask(self) -> None:
        known = self._known
        latest = self._client.get_model(self._prefix, snapshot=self._snapshot, partial=True, known=known)
        if latest is known:
            return
        if gone := missing_from(self._model, self._modules):
            raise Conflict("config_conflict", f"the model has lost its module {gone[0]!r}, as in fusing")
        layers = fitting(self._modules, self._prefix, self._snapshot, latest.layers)
        mismatch = check_weights(self._model, self._prefix, layers, self._strict)
        if mismatch:  # Python shows a warning only once, and this can happen at each promotion
            logger.warning("follow: %s", mismatch)
        self._known = latest
        self._gate.offer(partial(self._change, layers))

    def _change(self, layers: dict[str, LayerInfo]) -> None:
        """This may run within the caller's pass, so it raises nothing. After an error, the next check tries again."""
        if self._closing.is_set():
            return
        try:
            assign(self._modules, layers)
            self.updates, self._is_behind = self.updates + 1, False
        except Exception as error:
            self._known, self._is_behind = None, True
            self._note(error)


def follow(
    model: nn.Module,
    client: Client,
    prefix: str,
    *,
    snapshot: str | None = None,
    interval: float = 1.0,
    strict: bool = False,
) -> Follower:
    """Run `load` now, and again between two forward passes whenever the tag has moved.

    Args:
        model: The model to keep up to date, for inference only.
        client, prefix: The service, and the model's name there.
        snapshot: The tag to follow. The default is the current versions.
        interval: The seconds between two checks.
        strict: Refuse statistics that were published with other weights. By default they only warn.
    >>> with follow(model, client, "cnn", snapshot="prod", strict=True):
    ...     output = model(images)
    """
    check_interval(interval)
    refuse_torchscript(model)
    if model._compiled_call_impl:
        raise InvalidInput(
            "invalid_value", "after model.compile(), a pass's start cannot be seen; follow torch.compile(model) instead"
        )
    return Follower(model, client, prefix, snapshot, interval, strict)
