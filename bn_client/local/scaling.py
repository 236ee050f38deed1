"""One version of a layer, or of a keyed table, as the numbers that scale with it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bn_client import names
from bn_client.arrays import FLOAT64, Array
from bn_client.blocks import VALUES_A_BLOCK, blocks
from bn_client.documents import LayerInfo
from bn_client.errors import InvalidInput

_DEFINING = ("num_features", "feature_names", "axis", "missing")  # a layer that agrees on these reads rows alike


@dataclass(frozen=True, eq=False)
class Scaling:
    """The map y = (x − center)·scale + shift. The center stays apart, or it would cancel at a large mean."""

    name: str
    version: int
    config: Mapping[str, Any]  # what defines its channels
    coefficients: Array  # [1 + keys, 3, C]: the layer's own, and then each key's
    by: str | None  # the column that holds the keys
    keys: Mapping[str, int]  # each one's place among the coefficients
    unfitted: int  # channels that have seen no data

    @classmethod
    def of(
        cls, layer: LayerInfo, by: str | None = None, keys: Sequence[LayerInfo] = (), min_count: int = 1
    ) -> "Scaling":
        """A key has its own statistics in the channels with `min_count` values, and always the layer's γ, β and ε."""
        config, own = _defining(layer), _coefficients(layer, layer)
        keys = [key for key in keys if _defining(key) == config]  # a layer with other channels is no key
        tables = [np.where(key.count >= max(min_count, 1), _coefficients(key, layer), own) for key in keys]
        places = {names.key_of(key.name): place for place, key in enumerate(keys, start=1)}
        unfitted = (layer.count == 0) & (layer.running_mean == 0) & (layer.running_var == 1)
        return cls(layer.name, layer.version, config, np.array([own, *tables]), by, places, int(unfitted.sum()))

    @functools.cached_property
    def _own(self) -> tuple[Array, Array, Array | None]:
        """The layer's own coefficients, each as [1, C], which spares one row a broadcast. Most have no shift."""
        center, scale, shift = self.coefficients[0, :, np.newaxis]
        return center, scale, shift if shift.any() else None

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return names.without_padding(self.keys)

    def place_of(self, key: str) -> int:
        """Return the place of a key's coefficients. An unknown key takes the layer's own."""
        place = self._places.get(key)
        if place is None:
            names.key_layer(self.name, key)  # refuses one that the server would
        return place or 0

    @np.errstate(all="ignore")
    def apply(self, rows: Array, dtype: np.dtype[Any] = FLOAT64, places: Array | None = None) -> Array:
        """Return rows [n, C] scaled in float64 and rounded to `dtype`. `places` picks each row's coefficients."""
        if rows.size <= VALUES_A_BLOCK:
            coefficients: Any = self._own if places is None else self.coefficients[places].swapaxes(0, 1)
            return self._checked(rows, _scaled(rows, coefficients).astype(dtype, copy=False))
        output, is_sound = np.empty_like(rows, dtype), True
        tiled = functools.cache(self._tiled)
        for block in blocks(rows):
            if places is None:
                coefficients = [x if x is None else x[block.columns] for x in tiled(block.abreast)]
            else:
                of_rows = self.coefficients[places[block.rows], :, block.columns].swapaxes(0, 1)
                coefficients = of_rows.reshape(3, *block.of(rows).shape)
            scaled = block.of(output)
            if dtype == FLOAT64:
                _scaled(block.of(rows), coefficients, scaled)
            else:
                scaled[...] = _scaled(block.of(rows), coefficients)
            is_sound = is_sound and self._is_surely_sound(scaled)
        return output if is_sound else self._checked(rows, output)

    @np.errstate(all="ignore")
    def undo(self, rows: Array) -> Array:
        center, scale, shift = self.coefficients[0]
        if not scale.all():
            channel = self.describe(int((scale == 0).argmax()))
            raise InvalidInput("not_invertible", f"the weight of {channel} is 0, so its input is lost")
        return self._checked(rows, _scaled(rows, (shift, 1 / scale, center)).astype(rows.dtype, copy=False))

    def describe(self, channel: int) -> str:
        features = self.config["feature_names"]
        return f"channel {channel} ({features[channel]!r})" if features else f"channel {channel}"

    def _tiled(self, times: int) -> list[Array | None]:
        return [each if each is None else np.tile(each[0], times) for each in self._own]

    @functools.cached_property
    def _nan_means_missing(self) -> bool:
        """Whether NaN in the output can only be a missing value that the layer skips, and never 0 × ∞."""
        scales = self.coefficients[:, 1]
        return bool(self.config["missing"] == "skip" and scales.all() and np.isfinite(scales).all())

    def _is_surely_sound(self, output: Array) -> bool:
        if self._nan_means_missing:
            return not np.count_nonzero(np.isinf(output))
        return bool(np.count_nonzero(np.isfinite(output)) == output.size)

    def _checked(self, rows: Array, output: Array) -> Array:
        """Return the output, unless the server would refuse these rows."""
        if self._is_surely_sound(output):
            return output
        wrong = ~np.isfinite(output)
        if self.config["missing"] == "skip":
            wrong &= ~np.isnan(rows)
        if not wrong.any():
            return output
        row, channel = np.argwhere(wrong)[0].tolist()
        value, place = float(rows[row, channel]), f"row {row}, {self.describe(channel)}"
        if math.isfinite(value):
            raise InvalidInput("non_finite_result", f"the output at {place} would overflow {output.dtype.name}")
        if math.isinf(value):
            raise InvalidInput("non_finite_input", f"data must be finite, got {value} at {place}")
        remedy = "a layer with missing: 'skip' accepts those"
        raise InvalidInput("non_finite_input", f"data must be finite, got a missing value at {place}; {remedy}")


def _scaled(rows: Array, coefficients: Sequence[Any], out: Array | None = None) -> Array:
    center, scale, shift = coefficients
    scaled: Array = np.subtract(rows, center, out)
    scaled *= scale
    if shift is not None:
        scaled += shift
    return scaled


def _defining(layer: LayerInfo) -> dict[str, Any]:
    return {field: layer.config[field] for field in _DEFINING}


@np.errstate(over="ignore")
def _coefficients(layer: LayerInfo, table: LayerInfo) -> Array:
    """Return a layer's statistics with the γ, β and ε of `table`, as [3, C]."""
    divisor = np.sqrt(layer.running_var + table.config["eps"]) if layer.sigma is None else layer.sigma
    weight = 1.0 if table.weight is None else table.weight
    bias = np.zeros_like(divisor) if table.bias is None else table.bias
    return np.array([layer.running_mean, weight / divisor, bias])
