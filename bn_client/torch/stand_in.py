"""What code written for `nn.BatchNorm` does to a module behind its back, and how a remote one can tell."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class ReadOnly(Tensor):
    """A copy of what the service holds. Changing it would change nothing there, so that raises."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        target = kwargs.get("out", next(iter([*args, *kwargs.values()]), None) if in_place else None)
        if isinstance(target, ReadOnly):
            raise TypeError("this is a copy of the layer's statistics; load_state_dict or client.put_state sets them")
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if isinstance(result, ReadOnly) and not (args and isinstance(args[0], Tensor) and result._is_view_of(args[0])):
            return result.as_subclass(Tensor)
        return result

    def _is_view_of(self, other: Tensor) -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            return self.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def is_recomputing() -> bool:
    """Activation checkpointing runs a forward pass again, from within the backward one."""
    return bool(torch._C._current_graph_task_id() != -1)


def refuse_update_bn(name: str) -> None:
    """`swa_utils.update_bn` passes over any module that is not torch's own, and only its caller shows it coming."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "update_bn" and frame.f_globals.get("__name__") == "torch.optim.swa_utils":
            raise TypeError(
                f"update_bn cannot re-estimate the remote layer {name!r}; "
                "run it on a twin of the model that has nn.BatchNorm in that place, and then "
                "model.load_state_dict(twin.state_dict())"
            )


def normalized_by_itself(x: Tensor, axis: int, eps: float | None, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """What `train` answers. Without `eps`, as under standard scaling."""
    values = x.detach().double().movedim(axis, -1)
    rows = [*range(values.ndim - 1)]
    values = values - values.nanmean(rows)
    sigma = (values.square().nanmean(rows) + (eps or 0)).sqrt()
    values = values / sigma.where(sigma > 0, 1)
    if weight is not None and bias is not None:
        values = values * weight.detach() + bias.detach()
    return values.movedim(-1, axis).to(x.dtype).contiguous()
