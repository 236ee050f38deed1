"""Hooks that survive what happens to models: copying, saving, replication and compiling."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bn_client.torch.passes import input_of

_recorders: dict[int, Callable[[Tensor], None]] = {}
_numbers = itertools.count()


class Hook:
    """A copy of the model, or one saved to a file, gets a hook that does nothing."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action

    def __call__(self, *arguments: Any) -> None:
        if self._action:
            self._action(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class Probe(Hook):
    """Passes a module's inputs in eval mode to `record`, also from within a compiled graph."""

    def __init__(self, module: nn.Module, record: Callable[[Tensor], None]) -> None:
        self._number = next(_numbers)
        _recorders[self._number] = self._record = record
        # As a tensor, it is an input of compiled code. A number would be fixed in code that several layers share.
        with torch.inference_mode(False):
            self._token = torch.tensor([self._number], device="cpu")
        self._handle = module.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not module.training and (args or kwargs):
            if torch.compiler.is_compiling():
                _record(input_of(args, kwargs).detach(), self._token)
            else:
                self._record(input_of(args, kwargs))

    def remove(self) -> None:
        self._handle.remove()
        del _recorders[self._number]


def is_probed(module: nn.Module) -> bool:
    return any(isinstance(hook, Probe) for hook in module._forward_pre_hooks.values())


@torch.library.custom_op("bn_client::record", mutates_args=["token"])  # or the compiler would drop it as unused
def _record(x: Tensor, token: Tensor) -> None:
    if record := _recorders.get(int(token)):
        record(x)
