"""One version of a layer, or of a keyed table, as the numbers that scale with it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bn_client import names
from bn_client.arrays import FLOAT64, Array
from bn_client.documents import LayerInfo
from bn_client.errors import Conflict, InvalidInput

_DEFINING = ("num_features", "feature_names", "axis", "missing")  # a layer that agrees on these reads rows alike
_VALUES_A_BLOCK = 1 << 15  # the input, the output and the coefficients then stay in the cache through all passes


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
        """A key's channel with fewer than `min_count` values takes the coefficients of the layer itself."""
        config, own = _defining(layer), _coefficients(layer)
        for key in keys:
            if _defining(key) != config:
                raise Conflict("config_conflict", f"layer {key.name!r} has other channels than {layer.name!r}")
        tables = [np.where(key.count >= max(min_count, 1), _coefficients(key), own) for key in keys]
        places = {names.key_of(key.name): place for place, key in enumerate(keys, start=1)}
        unfitted = (layer.count == 0) & (layer.running_mean == 0) & (layer.running_var == 1)
        return cls(layer.name, layer.version, config, np.array([own, *tables]), by, places, int(unfitted.sum()))

    @cached_property
    def _own(self) -> tuple[Array, Array, Array | None]:
        """The layer's own coefficients, each as [1, C], which spares one row a broadcast. Most have no shift."""
        center, scale, shift = self.coefficients[0, :, np.newaxis]
        return center, scale, shift if shift.any() else None

    def place_of(self, key: str) -> int:
        """Return the place of a key's coefficients. An unknown key takes the layer's own."""
        place = self.keys.get(key)
        if place is None:
            names.key_layer(self.name, key)  # refuses one that the server would
        return place or 0

    @np.errstate(all="ignore")
    def apply(self, rows: Array, dtype: np.dtype[Any] = FLOAT64, places: Array | None = None) -> Array:
        """Return rows [n, C] scaled in float64 and rounded to `dtype`. `places` picks each row's coefficients."""
        center, scale, shift = self._own
        if rows.size <= _VALUES_A_BLOCK and places is None:
            return self._checked(rows, _scaled(rows, center, scale, shift).astype(dtype, copy=False), 0)
        output = np.empty_like(rows, dtype)
        step = max(_VALUES_A_BLOCK // rows.shape[1], 1)
        for first in range(0, len(rows), step):
            block = slice(first, first + step)
            if places is not None:
                center, scale, shift = self.coefficients[places[block]].transpose(1, 0, 2)
            scaled = _scaled(rows[block], center, scale, shift, output[block] if dtype == FLOAT64 else None)
            if dtype != FLOAT64:
                output[block] = scaled
            self._checked(rows[block], output[block], first)
        return output

    @np.errstate(all="ignore")
    def undo(self, rows: Array) -> Array:
        center, scale, shift = self.coefficients[0]
        if not scale.all():
            channel = self.describe(int((scale == 0).argmax()))
            raise InvalidInput("not_invertible", f"the weight of {channel} is 0, so its input is lost")
        return self._checked(rows, _scaled(rows, shift, 1 / scale, center).astype(rows.dtype, copy=False), 0)

    def describe(self, channel: int) -> str:
        features = self.config["feature_names"]
        return f"channel {channel} ({features[channel]!r})" if features else f"channel {channel}"

    def _checked(self, rows: Array, output: Array, first_row: int) -> Array:
        """Return the output, unless the server would refuse these rows."""
        if math.isfinite(_total(output, None)):
            return output
        wrong = ~np.isfinite(output)
        if self.config["missing"] == "skip":
            wrong &= ~np.isnan(rows)
        if not wrong.any():
            return output
        row, channel = np.argwhere(wrong)[0].tolist()
        value, place = float(rows[row, channel]), f"row {first_row + row}, {self.describe(channel)}"
        if math.isfinite(value):
            raise InvalidInput("non_finite_result", f"the output at {place} would overflow {output.dtype.name}")
        if math.isinf(value):
            raise InvalidInput("non_finite_input", f"data must be finite, got {value} at {place}")
        remedy = "a layer with missing: 'skip' accepts those"
        raise InvalidInput("non_finite_input", f"data must be finite, got a missing value at {place}; {remedy}")


_total: Callable[[Array, None], float] = np.add.reduce  # `sum`, without the wrapper that costs one row a microsecond


def _scaled(rows: Array, center: Array, scale: Array, shift: Array | None, out: Array | None = None) -> Array:
    scaled: Array = np.subtract(rows, center, out)
    scaled *= scale
    if shift is not None:
        scaled += shift
    return scaled


def _defining(layer: LayerInfo) -> dict[str, Any]:
    return {field: layer.config[field] for field in _DEFINING}


@np.errstate(over="ignore")
def _coefficients(layer: LayerInfo) -> Array:
    divisor = np.sqrt(layer.running_var + layer.config["eps"]) if layer.sigma is None else layer.sigma
    weight = 1.0 if layer.weight is None else layer.weight
    bias = np.zeros_like(divisor) if layer.bias is None else layer.bias
    return np.array([layer.running_mean, weight / divisor, bias])
