"""Running a model on unlabelled batches for our own ends, and leaving it as it was."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bn_client import InvalidInput, Shard
from bn_client.torch.modules import BatchNorm, named_modules, refuse_torchscript, unwrapped
from bn_client.torch.tally import BatchMoments, Tally

OnInput = Callable[[str, Tensor], None]


class _Purpose(threading.local):
    measuring = False  # such passes are not traffic


purpose = _Purpose()


class Tallies(dict[str, Tally]):
    """By module, in the order in which they first ran."""

    def add(self, path: str, x: Tensor) -> None:
        if x.numel():
            tally = Tally.of([BatchMoments.of(x)])
            self[path] = self[path].merged(tally) if path in self else tally

    def shards(self) -> dict[str, list[Shard]]:
        if not self:
            raise InvalidInput("empty_batch", "no batch reached a BatchNorm layer; an iterator may be used up")
        if spoilt := next((path for path, tally in self.items() if tally.skipped), None):
            raise InvalidInput("non_finite_input", f"a batch gave the module {spoilt!r} an input that is not finite")
        return {path: [tally.shard()] for path, tally in self.items()}


@contextmanager
def not_traffic(model: nn.Module) -> Iterator[None]:
    """In eval mode and without gradients, unseen by watchers. Every module gets its own mode back."""
    refuse_torchscript(model)
    modes, was_measuring = {module: module.training for module in model.modules()}, purpose.measuring
    purpose.measuring = True
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        purpose.measuring = was_measuring
        for module, training in modes.items():
            module.training = training


@contextmanager
def order_of_running(model: nn.Module) -> Iterator[dict[str, nn.Module]]:
    """Yield a dict that fills with the model's modules, by path, in the order in which they first run."""
    ran: dict[str, nn.Module] = {}

    def hook(path: str, module: nn.Module, _: object) -> None:
        if purpose.measuring:
            ran.setdefault(path, module)

    with ExitStack() as stack:
        for path, module in named_modules(model).items():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(hook, path)))
        yield ran


def run(model: nn.Module, modules: Mapping[str, BatchNorm], batch: Any, on_input: OnInput) -> None:
    """One forward pass, in which `on_input` sees each module's input just before the module does."""

    def hook(path: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if purpose.measuring:  # and not another thread's pass
            on_input(path, input_of(args, kwargs))

    like = next(iter(modules.values())).running_mean
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # compiled code would not notice the hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for path, module in modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(hook, path), with_kwargs=True))
        if isinstance(batch, Mapping):
            unwrapped(model)(**{key: _moved(value, like) for key, value in batch.items()})
        else:  # a DataLoader gives the input first, and then its labels
            unwrapped(model)(_moved(batch[0] if isinstance(batch, list | tuple) else batch, like))


def each_batch(batches: Iterable[Any]) -> Iterable[Any]:
    """A lone tensor is one batch. Iterating over it would drop the batch's axis."""
    return [batches] if isinstance(batches, Tensor | Mapping) else batches


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else next(iter(kwargs.values()))  # type: ignore[no-any-return]


def _moved(value: Any, like: Tensor) -> Any:
    return value.to(like.device) if isinstance(value, Tensor) else value
