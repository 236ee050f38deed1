"""A bug that inputs may have, with the change that undoes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from bn_client.torch.diagnosis.sample import changed

Cause = Literal["channel_order", "rotation", "scaling", "frozen", "unknown"]


@dataclass(frozen=True, repr=False)
class Repair:
    """Call it on a batch of any form that `diagnose` takes. It leaves that batch as it is."""

    cause: Cause
    bug: str  # a clause that says what is wrong
    steps: tuple[Callable[[Tensor], Tensor], ...]

    def __call__(self, batch: Any) -> Any:
        for step in self.steps:
            batch = changed(batch, step)
        return batch

    def __repr__(self) -> str:
        return f"<the repair for: {self.bug}>"

    def then(self, later: "Repair") -> "Repair":
        return Repair(self.cause, f"{self.bug}, and {later.bug}", self.steps + later.steps)


def affine(gain: Tensor, offset: Tensor, x: Tensor) -> Tensor:
    """Return x · gain + offset, each of which has one number for each channel."""
    shape = (-1, *[1] * (x.ndim - 2))
    precise = x if x.element_size() >= 4 else x.float()
    return (precise * gain.to(precise).view(shape) + offset.to(precise).view(shape)).to(x.dtype)
