"""Batch Normalization's maths on arrays. Nothing here stores or changes a layer."""

import math
from typing import NamedTuple

import numpy as np

from bn_core.arrays import LARGEST, Array, Floats
from bn_core.errors import InvalidInput, Unavailable
from bn_core.profile.accumulator import WHOLE_ROOM
from bn_core.profile.moments import Missing, Moments
from bn_core.profile.profile import Profile
from bn_core.profile.quantiles import Quantiles
from bn_engine.backends import Operand
from bn_engine.backends.devices import Backends
from bn_engine.backends.sampling import pick
from bn_engine.jit import all_finite
from bn_engine.layers.batch import Batch
from bn_engine.layers.layer import Layer
from bn_engine.layers.scaling import divisor
from bn_engine.layers.state import require_finite_result
from bn_engine.layers.transform import Transform


class Gradients(NamedTuple):
    grad_input: Array
    grad_weight: Floats | None  # None without `affine`
    grad_bias: Floats | None


class MeasuredBatch:
    """A batch after its first pass: known to be valid, and waiting on its device for the second."""

    __slots__ = ("_finite", "batch", "moments", "operand")

    def __init__(self, batch: Batch, operand: Operand) -> None:
        self.batch = batch
        self.operand = operand
        self.moments = operand.moments(batch.config.missing == "skip")
        self._finite = all_finite(self.moments.table)
        if not self._finite:  # finite moments prove finite values, so only now is a search needed
            batch.require_valid()

    def apply(self, transform: Transform, clip: float = math.inf) -> None:
        """Write the output over the batch's values."""
        if not self.operand.apply(transform, clip):
            raise self.batch.overflow()
        self.batch.require_narrower_fit()

    def require_finite(self) -> Moments:
        """The moments, unless valid values were too large to square."""
        if not self._finite:
            require_finite_result(self.batch.config, "the batch's mean", self.moments.mean)
            require_finite_result(self.batch.config, "the batch's variance", self.moments.var)
        return self.moments

    def profile(self) -> Profile:
        before, channels, after = self.batch.grid.shape
        profile = Profile.of(self.batch.samples, self.moments, Missing(before * after - self.moments.count))
        room = WHOLE_ROOM.shared(np.array([before * after]), channels).rows
        picked = pick(self.batch.grid, min(room / (before * after), 1))
        return profile if picked is None else profile.with_sample(picked, Quantiles)


class Normalizer:
    def __init__(self, device: str = "auto", *, fused_kernels: bool = True) -> None:
        self.backends = Backends(device, fused_kernels=fused_kernels)

    def measure(self, batch: Batch) -> MeasuredBatch:
        try:
            return MeasuredBatch(batch, self.backends.load(batch.grid))
        except Unavailable as error:
            if error.code != "device_failed":
                raise
        return MeasuredBatch(
            batch, self.backends.load(batch.grid)
        )  # it is untouched so far, and `auto` takes the CPU now

    def apply_to_few(self, batch: Batch, transform: Transform, clip: float) -> None:
        """Write the output over a few rows. They are measured only if that is needed to name a fault."""
        if batch.narrower or not self.backends.apply_if_sound(
            batch.grid, transform, clip, batch.config.missing == "skip"
        ):
            self.measure(batch).apply(transform, clip)

    def require_fit(self, measured: MeasuredBatch, transform: Transform, clip: float) -> None:
        """Raise what `apply` would, but leave the batch as it is. The moments alone nearly always settle it."""
        largest = min(LARGEST[dtype] for dtype in (measured.batch.values.dtype, *measured.batch.narrower.values()))
        if not transform.keeps_within(largest, measured.moments):
            self.measure(measured.batch.copy()).apply(transform, clip)

    def inverse(self, layer: Layer, batch: Batch) -> Array:
        transform = Transform.inverse(layer.config, layer.state)
        if batch.grid.size:
            self.measure(batch).apply(transform)
        return batch.values

    def backward(self, layer: Layer, batch: Batch, grad_output: Batch, *, training: bool) -> Gradients:
        """The gradients of `train`, or of `infer`. The input's is written over the batch."""
        config, state = layer.config, layer.state
        if grad_output.values.shape != batch.values.shape:
            raise InvalidInput(
                "shape_mismatch",
                f"grad_output needs the shape of data, {[*batch.values.shape]}; got {[*grad_output.values.shape]}",
            )
        if training:
            batch.require_values(2)
        grad_weight, grad_bias = np.zeros((2, config.num_features))
        if batch.grid.size:
            operand, gradient = self.backends.load_gradient(batch.grid, grad_output.grid)
            measured, (mean, sigma), count = MeasuredBatch(batch, operand), layer.yardstick, np.ones_like(grad_bias)
            if training:
                moments = measured.require_finite()
                mean, sigma, count = moments.mean, divisor(config, moments), np.maximum(moments.count, 1)
            grad_weight, grad_bias = sums = gradient.sums(np.array([mean, 1 / sigma]))
            if not np.isfinite(sums).all():  # finite sums prove a finite gradient, so only now is a search needed
                _require_gradient_where_present(batch, grad_output)
            # In train mode the mean and σ are functions of x too: ∂L/∂x = γ/σ · (g - mean(g) - x̂·mean(g·x̂)).
            with np.errstate(all="ignore"):
                slope, offset = (grad_weight / count / sigma, grad_bias / count) if training else np.zeros_like(sums)
                coefficients = np.array([mean, slope, offset, state.weight / sigma])
            if not gradient.write(coefficients):
                raise batch.overflow("grad_input")
        if not config.affine:
            return Gradients(batch.values, None, None)
        require_finite_result(config, "grad_weight", grad_weight)
        require_finite_result(config, "grad_bias", grad_bias)
        return Gradients(batch.values, grad_weight, grad_bias)


def _require_gradient_where_present(batch: Batch, grad_output: Batch) -> None:
    grad_output.require_valid("grad_output")
    if batch.config.missing == "skip":
        orphans = np.isnan(grad_output.values) & ~np.isnan(batch.values)
        if orphans.any():
            place = batch.describe(int(orphans.argmax()))
            raise InvalidInput("non_finite_input", f"grad_output is missing at {place}, where data is not")
