"""The model that every peer serves: torch's own BatchNorm, in memory. It runs in the peers' environments."""

from typing import Any

import numpy as np
import torch

SHAPES = {"row": (1, 64), "matrix": (256, 256), "images": (32, 64, 56, 56)}


def state(channels: int) -> dict[str, Any]:
    """Far enough from the identity that an answer which only repeats the input fails the check."""
    rng = np.random.default_rng(channels)
    names = ("running_mean", "running_var", "weight", "bias")
    return dict(zip(names, rng.uniform(0.5, 2, (4, channels)).astype(np.float32), strict=True))


class Model:
    def __init__(self, name: str) -> None:
        self._state = [torch.from_numpy(vector) for vector in state(SHAPES[name][1]).values()]

    def __call__(self, x: Any, training: bool = False) -> Any:
        mean, var, weight, bias = self._state
        return torch.nn.functional.batch_norm(torch.from_numpy(x), mean, var, weight, bias, training).numpy()
