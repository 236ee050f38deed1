"""The backward pass, in torch and in float64."""

from collections.abc import Iterator

import torch

from bn_engine.arrays import Array, Floats
from bn_engine.backends.torch_ops import ALL_BUT_CHANNELS, TorchBackend, refusing_when_out_of_memory
from bn_engine.backends.transfer import as_tensor, split


def backpropagate(
    backend: TorchBackend, x: Array, grad: Array, statistics: Floats, batch_count: Floats | None
) -> tuple[Floats, Floats]:
    """Write ∂L/∂x over `x`, and return ∂L/∂γ and ∂L/∂β. A missing x gives and gets no gradient.

    `statistics` has the rows mean, 1/σ and γ. `batch_count` is given in train mode, where the mean and σ are
    themselves functions of x:  ∂L/∂x = γ/σ · (g - mean(g) - x̂·mean(g·x̂)).
    """
    device, size = backend.device, backend.transfer.block_values

    def blocks() -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]]:
        for host, upstream in zip(split(as_tensor(x), size), split(as_tensor(grad), size), strict=True):
            values = host.to(device)
            missing = values.isnan()
            normalized = ((values - mean) * inverse_std).masked_fill_(missing, 0.0)
            yield host, missing, normalized, upstream.to(device, torch.float64).masked_fill(missing, 0.0)

    with refusing_when_out_of_memory(device):
        mean, inverse_std, weight = torch.from_numpy(statistics).to(device).unsqueeze(2)
        grad_weight, grad_bias = torch.zeros_like(mean), torch.zeros_like(mean)
        for _, _, normalized, upstream in blocks():
            grad_weight += (upstream * normalized).sum(ALL_BUT_CHANNELS)[:, None]
            grad_bias += upstream.sum(ALL_BUT_CHANNELS)[:, None]
        count = None if batch_count is None else torch.from_numpy(batch_count).to(device).clamp(min=1)[:, None]
        for host, missing, normalized, upstream in blocks():
            if count is not None:
                upstream -= grad_bias / count + normalized * (grad_weight / count)
            host.copy_((upstream * (weight * inverse_std)).masked_fill_(missing, 0.0))
        return grad_weight[:, 0].cpu().numpy(), grad_bias[:, 0].cpu().numpy()
