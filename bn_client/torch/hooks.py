"""Hooks that survive what happens to models: copying, saving, fusing, replication and compiling."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bn_client.torch.layer_input import first_argument

OnCall = Callable[[bool, tuple[Any, ...], dict[str, Any]], None]  # whether it is in train mode, and its arguments

_probes: dict[int, "Probe"] = {}
_probed = weakref.WeakSet[nn.Module]()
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
    """Tells of each call of a module while it is attached, also from within a compiled graph."""

    def __init__(self, module: nn.Module, on_call: OnCall) -> None:
        self.on_call: OnCall | None = on_call
        self.is_compiled = False
        self._module, self._number = module, next(_numbers)
        self._handle: RemovableHandle | None = None
        # As a tensor, it is an input of compiled code. A number would be fixed in code that several layers share.
        with torch.inference_mode(False):
            self._token = torch.tensor([self._number], device="cpu")
        _probes[self._number] = self
        _probed.add(module)
        self.attach()

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        """`fuse_modules` moves a hook to another module, which then passes it no `kwargs`."""
        if torch.compiler.is_compiling():
            if (x := first_argument(args, kwargs or {})) is not None:
                _record(x.detach(), module.training, self._token)
        elif self.on_call:
            self.on_call(module.training, args, kwargs or {})

    def attach(self) -> None:
        if self._handle is None and self.on_call:
            self._handle = self._module.register_forward_pre_hook(self, with_kwargs=True)

    def detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def close(self) -> None:
        self.on_call = None  # a hook that was moved cannot be removed
        self.detach()
        _probed.discard(self._module)
        del _probes[self._number]


def is_probed(module: nn.Module) -> bool:
    return module in _probed


# It claims to change its token, or the compiler would drop it as unused. A CUDA graph would not replay its Python.
@torch.library.custom_op("bn_client::record", mutates_args=["token"], tags=[torch.Tag.cudagraph_unsafe])
def _record(x: Tensor, is_training: bool, token: Tensor) -> None:
    probe = _probes.get(int(token))
    if probe and probe.on_call:
        probe.is_compiled = True
        probe.on_call(is_training, (x,), {})
