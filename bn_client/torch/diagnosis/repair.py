"""A bug that inputs may have, with the change that undoes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bn_client import InvalidInput
from bn_client.torch.batches import Form

Cause = Literal["channel_order", "rotation", "scaling", "frozen", "statistics", "unknown"]


@dataclass(frozen=True, repr=False)
class Repair:
    """Maps a spoiled batch to a mended copy. It takes any form of batch that `diagnose` does, or a NumPy array."""

    cause: Cause
    bug: str  # a clause that says what is wrong
    steps: tuple[Callable[[Tensor], Tensor], ...]
    layout: tuple[int, int] | None = None  # the axes and the channels of the batches that were diagnosed

    def __call__(self, batch: Any) -> Any:
        if isinstance(batch, np.ndarray):  # as an ONNX session is fed
            return self(torch.from_numpy(batch.copy())).contiguous().numpy()
        self._check(batch)
        for step in self.steps:
            batch = self._form.changed(batch, step)
        return batch

    def __repr__(self) -> str:
        return f"<the repair for: {self.bug}>"

    def then(self, later: "Repair") -> "Repair":
        return Repair(self.cause, f"{self.bug}, and {later.bug}", self.steps + later.steps)

    @property
    def _form(self) -> Form:
        return Form(takes_images=self.layout is not None and self.layout[0] == 4)

    def _check(self, batch: Any) -> None:
        """Refuse a batch that would come back unmended, or changed along the wrong axis."""
        x = next(iter(self._form.inputs(batch)), None)
        if x is None:
            detail = f"a repair takes an array, or a batch that holds a tensor; this {type(batch).__name__} has none"
            raise InvalidInput("invalid_value", detail)
        if self.layout and (x.ndim, *x.shape[1:2]) != self.layout:
            axes, channels = self.layout
            detail = f"this repair takes batches of {axes} axes, with {channels} channels on axis 1; got {[*x.shape]}"
            raise InvalidInput("shape_mismatch", detail)


def affine(gain: Tensor, offset: Tensor, x: Tensor) -> Tensor:
    """Return x · gain + offset, each of which has one number for each channel."""
    shape = (-1, *[1] * (x.ndim - 2))
    precise = x if x.element_size() >= 4 else x.float()
    return (precise * gain.to(precise).view(shape) + offset.to(precise).view(shape)).to(x.dtype)
