"""One version of a layer, or of a keyed table, as the numbers that scale with it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bn_client.documents import LayerInfo
from bn_core.arrays import FLOAT64, Array, Floats
from bn_core.coefficients import coefficients, require_invertible, scaled, serving_keys
from bn_core.columns import describe_channel
from bn_core.errors import InvalidInput
from bn_core.names import by_plain_key, key_layer, key_of
from bn_core.tiles import VALUES_A_TILE, tiles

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
        cls,
        layer: LayerInfo,
        by: str | None = None,
        keys: Sequence[LayerInfo] = (),
        min_count: int = 1,
        inverse: bool = False,
    ) -> "Scaling":
        """A key has its own statistics in the channels with `min_count` values, and always the layer's γ, β and ε."""
        config, own = _defining(layer), np.array([layer.running_mean, divisor_of(layer, layer)])
        keys = [key for key in keys if _defining(key) == config]  # a layer with other channels is no key
        of_keys = np.array([own, *([key.running_mean, divisor_of(key, layer)] for key in keys)])
        mean, sigma = serving_keys(of_keys, np.array([layer.count, *(key.count for key in keys)]), own, min_count)
        weight = np.ones_like(own[0]) if layer.weight is None else layer.weight
        if inverse:
            require_invertible(weight, config["feature_names"])
        tables = coefficients(mean, sigma, weight, 0 * weight if layer.bias is None else layer.bias, inverse)
        places = {key_of(key.name): place for place, key in enumerate(keys, start=1)}
        return cls(
            layer.name, layer.version, config, tables.swapaxes(0, 1).copy(), by, places, len(unfitted_channels(layer))
        )

    @functools.cached_property
    def _own(self) -> tuple[Array, Array, Array | None]:
        """The layer's own coefficients, each as [1, C], which spares one row a broadcast. Most have no shift."""
        center, scale, shift = self.coefficients[0, :, np.newaxis]
        return center, scale, shift if shift.any() else None

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return by_plain_key(self.keys)

    def place_of(self, key: str) -> int:
        """Return the place of a key's coefficients. An unknown key takes the layer's own."""
        place = self._places.get(key)
        if place is None:
            key_layer(self.name, key)  # refuses one that the server would
        return place or 0

    @np.errstate(all="ignore")
    def apply(self, rows: Array, dtype: np.dtype[Any] = FLOAT64, places: Array | None = None) -> Array:
        """Return rows [n, C] scaled in float64 and rounded to `dtype`. `places` picks each row's coefficients."""
        if rows.size <= VALUES_A_TILE:
            table: Any = self._own if places is None else self.coefficients[places].swapaxes(0, 1)
            return self._checked(rows, scaled(rows, table).astype(dtype, copy=False))
        output, is_sound = np.empty_like(rows, dtype), True
        tiled = functools.cache(self._tiled)
        for tile in tiles(rows):
            if places is None:
                table = [x if x is None else x[tile.columns] for x in tiled(tile.abreast)]
            else:
                table = self._of_keys(places[tile.rows], tile.columns, tile.of(rows))
            part = tile.of(output)
            if dtype == FLOAT64:
                scaled(tile.of(rows), table, part)
            else:
                part[...] = scaled(tile.of(rows), table)
            is_sound = is_sound and self._is_surely_sound(part)
        return output if is_sound else self._checked(rows, output)

    @np.errstate(all="ignore")
    def undo(self, rows: Array) -> Array:
        center, scale, shift = self.coefficients[0]
        require_invertible(scale, self.config["feature_names"])
        return self._checked(rows, scaled(rows, (shift, 1 / scale, center)).astype(rows.dtype, copy=False))

    def describe(self, channel: int) -> str:
        return describe_channel(self.config["feature_names"], channel)

    def _of_keys(self, places: Array, columns: slice, tile: Array) -> list[Array]:
        """Return each row's coefficients, laid out as the tile is, so that both are read in the order of memory."""
        tables = self.coefficients[:, :, columns].swapaxes(0, 1)
        if tile.flags.c_contiguous:
            return [table[places].reshape(tile.shape) for table in tables]
        return [table.T.take(places, axis=1).T for table in tables]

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


def _defining(layer: LayerInfo) -> dict[str, Any]:
    return {field: layer.config[field] for field in _DEFINING}


def divisor_of(layer: LayerInfo, table: LayerInfo) -> Floats:
    """Return what a layer divides each channel by, with the ε of `table`."""
    return np.sqrt(layer.running_var + table.config["eps"]) if layer.sigma is None else layer.sigma


def unfitted_channels(layer: LayerInfo) -> list[int]:
    """Return the channels that have been neither observed nor imported."""
    seen = layer.count if layer.config["averaging"] in ("exact", "decay") else layer.batches
    return list(np.flatnonzero((seen == 0) & (layer.running_mean == 0) & (layer.running_var == 1)).tolist())
