"""Autograd through the service's `backward`."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bn_client import BatchNormError, Client, Gradients, LayerInfo

NOT_FINITE = ("non_finite_input", "non_finite_result")


@dataclass(frozen=True)
class Forward:
    """One call to a layer. Its gradients are those of the version that answered it, whatever came since."""

    client: Client
    layer: LayerInfo  # has the γ and eps of `version` and, after inference, its statistics
    version: int
    training: bool
    snapshot: str | None

    def gradients(self, x: Tensor, grad_output: Tensor) -> Gradients[Tensor]:
        name = self.layer.name
        mode: Literal["train", "infer"] = "train" if self.training else "infer"
        try:
            return self.client.backward(name, x, grad_output, mode=mode, version=self.version)
        except BatchNormError as error:
            if error.code in NOT_FINITE:  # as torch would pass it on, so that a GradScaler skips the step
                per_channel = torch.full([self.layer.config["num_features"]], torch.nan)
                return Gradients(torch.full_like(x, torch.nan), per_channel, per_channel.clone())
            if error.code != "version_gone":
                raise
            # A long unrolled graph or an old snapshot outlives its version. Checking afterwards leaves no
            # gap for an unnoticed write, short of one that is also undone.
            gradients = self.client.backward(name, x, grad_output, mode=mode, snapshot=self.snapshot)
            if not self._has_same_gradients(self.client.get(name, snapshot=self.snapshot)):
                raise
            return gradients

    def _has_same_gradients(self, other: LayerInfo) -> bool:
        fields = ["weight"] if self.training else ["weight", "running_mean", "running_var"]
        return other.config["eps"] == self.layer.config["eps"] and all(
            np.array_equal(getattr(other, field), getattr(self.layer, field)) for field in fields
        )


class ServerBackward(torch.autograd.Function):
    """Puts an output that the service has computed into the graph."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, call: Forward, output: list[Tensor]
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = call
        return output[0].to(x.device)  # boxed: as an input, it could not be changed by an in-place ReLU

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        gradients = zip(ctx.call.gradients(x.detach(), grad_output), ctx.needs_input_grad, strict=False)
        return *(torch.as_tensor(grad, device=x.device) if needed else None for grad, needed in gradients), None, None
