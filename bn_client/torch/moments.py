"""Measuring a BatchNorm's input on its own device, without waiting for that device."""

from typing import NamedTuple

import torch
from torch import Tensor

from bn_client.watch.tally import BatchMoments

_VALUES_AT_ONCE = 1 << 18  # a thread, on the CPU: a larger temporary leaves the cache, and needs fresh pages
_SPOTS = 16  # along each side of an image, at which its contrast is measured
_BORDER = 3  # pixels that a first convolution's padding reaches


class DeviceMoments(NamedTuple):
    """One batch's count, mean and biased variance. At one row, the number of calls to torch is much of the cost."""

    values: int
    rows: int
    mean: Tensor  # [1, C]
    var: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "DeviceMoments":
        """The batch has its channels on axis 1."""
        x = x.detach() if x.dtype in (torch.float32, torch.float64) else x.detach().float()
        rows, channels, size = x.shape[0], x.shape[1], x.numel()
        values = size // channels
        if rows == 1 and x.is_cpu and x.is_contiguous():  # then this is Welford's method, in one call
            _, mean, inverse_sigma = torch.native_group_norm(x, None, None, 1, channels, values, channels, 0.0)
            return cls(values, rows, mean, inverse_sigma.pow_(-2))
        axes, limit = [0, *range(2, x.ndim)], _VALUES_AT_ONCE * torch.get_num_threads()
        center = x.mean(axes, keepdim=True)
        parts = x.split(max(limit * rows // size, 1)) if x.is_cpu and size > limit else [x]
        squares, *others = ((part - center).square_().sum(axes) for part in parts)  # E[x²] - E[x]² would cancel
        return cls(values, rows, center.reshape(1, channels), sum(others, squares).div_(values).reshape(1, channels))


def contrast_of(x: Tensor) -> Tensor | None:
    """Return each channel's variance within an image, [C], if these are images. Padding would give a blank one some."""
    if x.ndim != 4 or min(x.shape[2:]) < _SPOTS:
        return None
    down, across = (max(side // _SPOTS, 1) for side in x.shape[2:])
    return x.detach()[:, :, _BORDER:-_BORDER:down, _BORDER:-_BORDER:across].float().var((2, 3)).mean(0)


def moments_of(x: Tensor) -> BatchMoments:
    """Return a batch's moments on the host. This waits for the device."""
    values, rows, mean, var = DeviceMoments.of(x)
    return BatchMoments(values, rows, *torch.cat([mean, var]).cpu().numpy())


def is_capturing() -> bool:
    """Say whether this thread's kernels are going into a CUDA graph, where they do not run."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
