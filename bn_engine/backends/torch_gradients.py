"""The backward pass in torch: any device, any pair of floating types, block by block in float64."""

from collections.abc import Iterator

import torch

from bn_core.arrays import Array, Floats
from bn_engine.backends.torch_ops import ALL_BUT_CHANNELS, TorchBackend
from bn_engine.backends.transfer import as_tensor, split


class TorchGradient:
    def __init__(self, backend: TorchBackend, x: Array, grad: Array) -> None:
        self._backend, self._device = backend, backend.device
        self._x, self._grad = (split(as_tensor(each), backend.transfer.block_values) for each in (x, grad))

    def sums(self, statistics: Floats) -> Floats:
        with self._backend.guarded():
            mean, inverse_std = torch.from_numpy(statistics).to(self._device).unsqueeze(2)
            parts = []
            for deviations, upstream in self._blocks(mean):
                ignored = deviations.isnan() & ~upstream.isinf()
                products = (upstream * (deviations * inverse_std)).masked_fill_(ignored, 0.0)
                totals = upstream.masked_fill(ignored, 0.0)
                parts.append(torch.stack([products.sum(ALL_BUT_CHANNELS), totals.sum(ALL_BUT_CHANNELS)]))
            return torch.stack(parts).sum(0).cpu().numpy()

    def write(self, coefficients: Floats) -> bool:
        with self._backend.guarded():
            mean, slope, offset, scale = torch.from_numpy(coefficients).to(self._device).unsqueeze(2)
            fits = []
            for host, (deviations, upstream) in zip(self._x, self._blocks(mean), strict=True):
                result = ((upstream - offset - deviations * slope) * scale).masked_fill_(deviations.isnan(), 0.0)
                fits.append((result := result.to(host.dtype)).isfinite().all())
                host.copy_(result)
            return bool(torch.stack(fits).all())

    def _blocks(self, mean: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for values, upstream in zip(self._x, self._grad, strict=True):
            yield values.to(self._device) - mean, upstream.to(self._device).double()
