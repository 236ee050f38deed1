"""What goes wrong with a column in practice, and what only looks as if it had."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bn_core.arrays import Floats

Rng = np.random.Generator
MOVED = {"shape", "mean", "spread"}


def is_flag(column: Floats) -> bool:
    return len(np.unique(column[~np.isnan(column)])) <= 2


def is_amount(column: Floats) -> bool:
    return not is_flag(column)


def is_rare_flag(column: Floats) -> bool:
    return is_flag(column) and bool(np.nanmean(column) < 0.05)


def has_few_zeros(column: Floats) -> bool:
    return bool(np.mean(column == 0) < 0.1)


class Fault(NamedTuple):
    applies_to: Callable[[Floats], bool]  # given the column's normal values
    spoil: Callable[[Floats, Floats, Rng], Floats]  # a window's values, given the normal ones
    reasons: set[str]  # any of these is a right one


def _set(x: Floats, share: float, value: float, rng: Rng) -> Floats:
    return np.where(rng.random(len(x)) < share, value, x)


def _two_populations(x: Floats, normal: Floats, rng: Rng) -> Floats:
    """With the same mean and variance as before."""
    humps = rng.choice([-0.95, 0.95], len(x)) + rng.normal(0, (1 - 0.95**2) ** 0.5, len(x))
    return np.where(np.isnan(x), np.nan, np.nanmean(normal) + np.nanstd(normal) * humps)


FAULTS = {
    "a changed unit, ×1.6": Fault(is_amount, lambda x, normal, rng: x * 1.6, MOVED),
    "an offset of 0.5 σ": Fault(is_amount, lambda x, normal, rng: x + np.nanstd(normal) / 2, {"mean"}),
    "all null": Fault(lambda _: True, lambda x, normal, rng: x * np.nan, {"missing"}),
    "a fifth null": Fault(lambda _: True, lambda x, normal, rng: _set(x, 0.2, np.nan, rng), {"missing"}),
    "a fifth set to 0": Fault(has_few_zeros, lambda x, normal, rng: _set(x, 0.2, 0, rng), {"shape"}),
    "a quarter set to the mean": Fault(
        is_amount, lambda x, normal, rng: _set(x, 0.25, float(np.nanmean(normal)), rng), {"shape"}
    ),
    "clipped at the 75th percentile": Fault(
        is_amount, lambda x, normal, rng: np.minimum(x, np.nanquantile(normal, 0.75)), {"shape", "spread"}
    ),
    "stuck at the median": Fault(
        lambda column: not is_rare_flag(column),
        lambda x, normal, rng: np.full_like(x, np.nanmedian(normal)),
        {"spread"},
    ),
    "two populations": Fault(is_amount, _two_populations, {"shape"}),
    "a rare flag set in a tenth more rows": Fault(is_rare_flag, lambda x, normal, rng: _set(x, 0.1, 1, rng), MOVED),
}


def with_wild_value(window: Floats, column: int, rng: Rng) -> Floats:
    window = window.copy()
    window[rng.integers(len(window)), column] = rng.choice([-9999, 999_999, 2**31 - 1, 1e100])
    return window


HARMLESS: dict[str, Callable[[Floats, Rng], Floats]] = {
    "other rows": lambda window, rng: window,
    "10 rows": lambda window, rng: window[:10],
    "100 rows": lambda window, rng: window[:100],
    "rounded to float32": lambda window, rng: window.astype(np.float32).astype(np.float64),
    "1% more nulls": lambda window, rng: np.where(rng.random(window.shape) < 0.01, np.nan, window),
    "every row twice": lambda window, rng: np.repeat(window[: len(window) // 2], 2, axis=0),
    "one wild value": lambda window, rng: with_wild_value(window, int(rng.integers(window.shape[1])), rng),
}

# Columns whose tails are hardest on an alarm.
DISTRIBUTIONS: dict[str, Callable[[Rng, tuple[int, int]], Floats]] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "lognormal, σ = 2": lambda rng, shape: rng.lognormal(0, 2, shape),
    "Pareto, index 1.5": lambda rng, shape: rng.pareto(1.5, shape),
    "Cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "Poisson, mean 0.3": lambda rng, shape: rng.poisson(0.3, shape) * 1.0,
    "flag, 0.01%": lambda rng, shape: (rng.random(shape) < 1e-4) * 1.0,
    "flag, 0.1%": lambda rng, shape: (rng.random(shape) < 1e-3) * 1.0,
    "flag, 2%": lambda rng, shape: (rng.random(shape) < 0.02) * 1.0,
    "timestamps, 40% null": lambda rng, shape: np.where(
        rng.random(shape) < 0.4, np.nan, 1.7e9 + rng.integers(0, 600, shape)
    ),
}
