"""A layer's statistics and parameters. A state never changes: each operation returns the next one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from bn_core.arrays import Array, Floats, as_array
from bn_core.errors import InvalidInput, excerpt
from bn_engine.layers.config import LayerConfig

RUNNING_MEAN, RUNNING_VAR, WEIGHT, BIAS, SEEN, BATCHES = range(6)
MAX_COUNT = 2**53  # counters share the float64 table, which holds whole numbers exactly up to here

_ROWS = {
    "running_mean": RUNNING_MEAN,
    "running_var": RUNNING_VAR,
    "weight": WEIGHT,
    "bias": BIAS,
    "count": SEEN,
    "batches": BATCHES,
}
STATE_FIELDS = (*_ROWS, "num_batches_tracked")


@dataclass(frozen=True, slots=True, eq=False)
class State:
    """One [6, C] table, so that the next state is one copy and a stored state is one blob.

    A layer without `affine` holds γ = 1 and β = 0 for good.
    """

    table: Floats
    num_batches_tracked: int = 0

    def __post_init__(self) -> None:
        self.table.setflags(write=False)

    @classmethod
    def initial(cls, channels: int) -> Self:
        table = np.zeros((len(_ROWS), channels))
        table[RUNNING_VAR] = table[WEIGHT] = 1.0
        return cls(table)

    @property
    def running_mean(self) -> Floats:
        return self.table[RUNNING_MEAN, :]

    @property
    def running_var(self) -> Floats:
        return self.table[RUNNING_VAR, :]

    @property
    def weight(self) -> Floats:
        return self.table[WEIGHT, :]

    @property
    def bias(self) -> Floats:
        return self.table[BIAS, :]

    @property
    def count(self) -> Floats:
        return self.table[SEEN, :]

    def unfitted(self, config: LayerConfig) -> Array:
        """The channels that have been neither observed nor imported."""
        untouched = (self.running_mean == 0) & (self.running_var == 1)
        return np.flatnonzero(untouched & (self.table[SEEN if config.weighs_values else BATCHES] == 0))

    def fields(self, config: LayerConfig) -> dict[str, Array | int | None]:
        return {
            "running_mean": self.running_mean,
            "running_var": self.running_var,
            "weight": self.weight if config.affine else None,
            "bias": self.bias if config.affine else None,
            "num_batches_tracked": self.num_batches_tracked,
            "count": self.table[SEEN].astype(np.int64),
            "batches": self.table[BATCHES].astype(np.int64),
        }

    def reset(self) -> "State":
        """Statistics and counters as at the start; γ and β stay."""
        table = State.initial(self.table.shape[1]).table.copy()
        table[WEIGHT], table[BIAS] = self.weight, self.bias
        return State(table)

    def stepped(self, config: LayerConfig, grad_weight: ArrayLike, grad_bias: ArrayLike, lr: ArrayLike) -> "State":
        """After one step of plain SGD on γ and β."""
        if not config.affine:
            raise InvalidInput("not_affine", "this layer has affine: false, so there is no γ or β to train")
        rate = _single_number("lr", lr)
        if not 0 <= rate < np.inf:
            raise InvalidInput("invalid_value", f"lr must be finite and not negative, got {rate}")
        table = self.table.copy()
        for row, name, gradient in ((WEIGHT, "weight", grad_weight), (BIAS, "bias", grad_bias)):
            with np.errstate(over="ignore"):
                table[row] -= rate * channel_vector(config, f"grad_{name}", gradient)
            require_finite_result(config, name, table[row])
        return State(table, self.num_batches_tracked)

    def imported(self, config: LayerConfig, fields: Mapping[str, ArrayLike | None]) -> "State":
        """With any of the state's fields replaced."""
        given = {name: value for name, value in fields.items() if _is_given(config, name, value)}
        table, tracked = self.table.copy(), self.num_batches_tracked
        if "num_batches_tracked" in given:
            tracked = _single_counter("num_batches_tracked", given.pop("num_batches_tracked"))
        if "running_mean" in given or "running_var" in given:
            if config.weighs_values and "count" not in given:
                raise InvalidInput(
                    "invalid_value",
                    f"under averaging {config.averaging!r}, imported statistics need `count`, the number of values "
                    "behind them: without it the next row would erase them",
                )
            table[BATCHES] = max(tracked, 1)  # at 0, the next batch would replace the import
        for name, value in given.items():
            if name in ("count", "batches"):
                table[_ROWS[name]] = channel_counter(config, name, value)
            else:
                table[_ROWS[name]] = channel_vector(config, name, value, signed=name != "running_var")
        if config.weighs_values:
            baseless = (table[SEEN] == 0) & ((table[RUNNING_MEAN] != 0) | (table[RUNNING_VAR] != 1))
            _refuse_where(
                config,
                baseless,
                table[SEEN],
                "invalid_value",
                f"under {config.averaging!r}, statistics need a count above 0",
            )
        return State(table, tracked)


def channel_vector(config: LayerConfig, name: str, value: ArrayLike | None, *, signed: bool = True) -> Floats:
    """`value` as one finite float64 a channel, or an error that names the offending channel."""
    vector = as_array(value, name)
    if vector.shape != (config.num_features,):
        raise InvalidInput(
            "shape_mismatch",
            f"{name} needs one number a channel, shape [{config.num_features}]; got shape {[*vector.shape]}",
        )
    vector = vector.astype(np.float64)
    _refuse_where(config, ~np.isfinite(vector), vector, "non_finite_input", f"{name} must be finite")
    if not signed:
        _refuse_where(config, vector < 0, vector, "invalid_value", f"{name} must not be negative")
    return vector


def channel_counter(config: LayerConfig, name: str, value: ArrayLike | None) -> Floats:
    """`value`, one whole number or one a channel, as a vector."""
    if np.ndim(value) == 0:  # type: ignore[arg-type]
        return np.full(config.num_features, float(_single_counter(name, value)))
    vector = channel_vector(config, name, value, signed=False)
    unfit = (vector % 1 != 0) | (vector >= MAX_COUNT)
    _refuse_where(config, unfit, vector, "invalid_value", f"{name} must be a whole number below 2**53")
    return vector


def require_finite_result(config: LayerConfig, name: str, vector: Floats) -> None:
    _refuse_where(config, ~np.isfinite(vector), vector, "non_finite_result", f"{name} would overflow float64")


def _refuse_where(config: LayerConfig, wrong: Array, vector: Floats, code: str, rule: str) -> None:
    if wrong.any():
        channel = int(wrong.argmax())
        raise InvalidInput(code, f"{rule}: got {vector[channel]} at {config.describe_channel(channel)}")


def _single_number(name: str, value: ArrayLike | None) -> float:
    number = np.asarray(value)
    if number.size != 1:
        raise InvalidInput("shape_mismatch", f"{name} must be one number, got shape {[*number.shape]}")
    return float(number.item())


def _single_counter(name: str, value: ArrayLike | None) -> int:
    number = _single_number(name, value)
    if not 0 <= number < MAX_COUNT or number % 1:
        raise InvalidInput("invalid_value", f"{name} must be a whole number from 0 to 2**53 - 1, got {number}")
    return int(number)


def _is_given(config: LayerConfig, name: str, value: ArrayLike | None) -> bool:
    if name not in STATE_FIELDS:
        raise InvalidInput("invalid_value", f"unknown field {excerpt(name)}; a state has {[*STATE_FIELDS]}")
    if name in ("weight", "bias") and not config.affine:
        if value is not None:
            raise InvalidInput("not_affine", f"this layer has affine: false, so it takes no {name}")
        return False
    if value is None:
        raise InvalidInput("invalid_value", f"{name} cannot be null; leave it out to keep its value")
    return True
