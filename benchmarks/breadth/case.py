"""A pair of calls to time, and the table that most of them work on."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from bn_core.steps import DAY

FEATURES = [f"x{index}" for index in range(12)]
DAYS = 60
_SHOPS = 300
_LEAST_SECONDS = 0.3  # a quick call is repeated for this long


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    alternative: str  # what a user would pick instead, or the floor
    theirs: Callable[[], object]


def best_seconds(call: Callable[[], object]) -> float:
    """Return the shortest time of two calls or more. The first one may pay for imports and caches."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < _LEAST_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def sales(rows: int) -> pd.DataFrame:
    """Return made-up sales: prices, counts and readings with gaps, a shop, a category and a time."""
    rng = np.random.default_rng(rows)
    kinds = (
        lambda: rng.lognormal(3, 1, rows).round(2),
        lambda: rng.poisson(4, rows),
        lambda: np.where(rng.random(rows) < 0.03, np.nan, rng.normal(20, 5, rows).round(4)),
    )
    table = pd.DataFrame({name: kinds[place % len(kinds)]() for place, name in enumerate(FEATURES)})
    return table.assign(
        shop=np.char.add("shop", rng.integers(min(_SHOPS, rows // 10), size=rows).astype(str)),
        paid_by=rng.choice(["card", "cash", "invoice"], rows),
        when=pd.to_datetime(1_700_000_000 + np.arange(rows) * DAYS * DAY // rows, unit="s"),
    )
