"""The tensor that a BatchNorm module normalizes. A subclass may first move the channels of its input to axis 1."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

_PLAIN_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward)
_takes_input_as_it_is = weakref.WeakSet[nn.Module]()


class _Reached(Exception):
    pass


class _UpToBatchNorm(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.batch_norm or func is torch.batch_norm:
            raise _Reached(first_argument(args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def normalized_input(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return it with its channels on axis 1, for a module in eval mode. None if it is empty, or has them elsewhere."""
    x = first_argument(args, kwargs)
    is_plain = type(module).forward in _PLAIN_FORWARDS or not isinstance(module, _BatchNorm)
    if x is not None and not is_plain and module not in _takes_input_as_it_is:
        x = _traced(module, x, args, kwargs)
    held = module.running_mean
    if x is None or x.ndim < 2 or not x.numel():
        return None
    return x if nn.parameter.is_lazy(held) or x.shape[1] == held.shape[0] else None


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    x = args[0] if args else next(iter(kwargs.values()), None)
    return x if isinstance(x, Tensor) else None


def _traced(module: nn.Module, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Run a subclass's own code, up to its call of torch's BatchNorm."""
    try:
        with torch._C._EnableTorchFunction(), _UpToBatchNorm():
            module.forward(*args, **kwargs)
    except _Reached as reached:
        if reached.args[0] is not x:
            return reached.args[0]  # type: ignore[no-any-return]
    else:
        if x.ndim > 2 and x.shape[-1] == x.shape[1] and not isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            warnings.warn(
                f"{type(module).__name__} normalizes by code of its own, and two axes of its input could be the "
                "channels; axis 1 is taken for them",
                stacklevel=2,
            )
    _takes_input_as_it_is.add(module)
    return x
