"""The public tables that the alarm is replayed on, in their own order, and the faults that are put into them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bn_core.arrays import Array, Floats
from bn_core.steps import DAY, HOUR

Rng = np.random.Generator

_MOSTLY = 0.5  # a column that is mostly one value, or mostly missing, cannot show a fault that makes it so
_CONSTANT = 0.85  # nor can one show that it is stuck if one value has had this share of an ordinary step
_SATURDAY = 2  # days since 1970, modulo 7
_FROZEN_ROWS = 6  # hours for which every sensor repeats its reading


def _never(start: int, rows: Floats) -> bool:
    return False


def _has_frozen(start: int, rows: Floats) -> bool:
    return bool((np.diff(rows, axis=0) == 0).all(axis=1).sum() >= _FROZEN_ROWS)


def _transformer_is_stuck(start: int, rows: Floats) -> bool:
    """On the 31st of each month all of its readings are stuck, and in two longer spells some are."""
    spells = (("2016-12-05", "2016-12-07"), ("2017-07-24", "2017-07-29"))
    return _has_frozen(start, rows) or any(moment(first) <= start <= moment(last) for first, last in spells)


def _air_sensor_is_out(start: int, rows: Floats) -> bool:
    """Its particle sensor is out for a quarter of the day, or its weather readings stand still."""
    return bool(np.isnan(rows[:, 0]).mean() > 0.25 or (np.ptp(rows[:, 2:4], axis=0) <= 1).all())


def _shop_is_closed(start: int, table: "Table") -> bool:
    """It has no sales on Saturdays, which is usual, and none on bank holidays."""
    day = start // DAY
    return day % 7 != _SATURDAY and not len(table.between(day * DAY, (day + 1) * DAY))


def _logger_is_off(start: int, table: "Table") -> bool:
    """It takes a reading every minute, but for two gaps."""
    return len(table.between(start, start + HOUR)) < 45


class Case(NamedTuple):
    title: str
    table: str
    step: int
    learn_until: str
    end: str = "2100-01-01"
    has_own_fault: Callable[[int, Floats], bool] = _never  # given a step's start and rows
    has_stopped: Callable[[int, "Table"], bool] = lambda *_: False  # the feed, at a time when it usually runs


CASES = (
    Case("flights, by day", "flights", DAY, "2013-05-01"),
    Case("flights, by hour", "flights", HOUR, "2013-05-01", "2013-06-12"),
    Case("airport weather, by day", "weather", DAY, "2013-08-01"),
    Case("ETTh1, by day", "transformer", DAY, "2017-07-01", has_own_fault=_transformer_is_stuck),
    Case("taxis, by day", "taxis", DAY, "2019-03-18"),
    Case("retail sales, by day", "retail", DAY, "2011-04-01", has_stopped=_shop_is_closed),
    Case("retail sales, by hour", "retail", HOUR, "2011-02-01", "2011-06-01", has_stopped=_shop_is_closed),
    Case("Beijing air, by day", "air", DAY, "2011-01-01", "2013-01-01", _air_sensor_is_out),
    Case("office sensors, by hour", "office", HOUR, "2015-02-10", has_stopped=_logger_is_off),
)
UNSEEN = (Case("house sensors, by day", "house", DAY, "2016-02-26"),)  # no number was set on these


class Table(NamedTuple):
    times: Array  # ascending
    values: Floats
    columns: list[str]
    codes: Array  # of each category's cells among the words. The first word is empty
    categories: list[str]
    words: list[str]

    @classmethod
    def read(cls, folder: Path, case: Case) -> "Table":
        arrays = np.load(folder / f"{case.table}.npz")
        kept = arrays["times"] < moment(case.end)
        times, values, codes = (arrays[name][kept] for name in ("times", "values", "codes"))
        columns, categories, words = (arrays[name].tolist() for name in ("columns", "categories", "words"))
        return cls(times, values, columns, codes, categories, words)

    def between(self, start: int, end: int) -> Floats:
        return self.values[np.searchsorted(self.times, start) : np.searchsorted(self.times, end)]


class Column(NamedTuple):
    """What a fault needs to know of a column's history."""

    mean: float
    decimals: int
    is_mostly_one_value: bool
    is_sometimes_constant: bool

    @classmethod
    def of(cls, steps: list[Floats]) -> "Column":
        values = np.concatenate(steps)
        values = values[~np.isnan(values)]
        decimals = next((n for n in range(7) if np.isclose(values, values.round(n), 1e-7, 0).mean() > 0.8), 7)
        constant = any(_commonest_share(step) >= _CONSTANT for step in steps)
        return cls(values.mean(), decimals, _commonest_share(values) > _MOSTLY, constant)


def moment(day: str) -> int:
    return int(np.datetime64(day, "s").astype(np.int64))


def _commonest_share(values: Floats) -> float:
    return float(np.unique(values, return_counts=True, equal_nan=False)[1].max() / len(values))


def _set(values: Floats, share: float, value: float, rng: Rng) -> Floats:
    values = values.copy()
    values[rng.permutation(len(values))[: round(share * len(values))]] = value
    return values


class Fault(NamedTuple):
    spoil: Callable[[Floats, Floats, Column, Rng], Floats]  # given a column's values and those of the next column
    can_show: Callable[[Column], bool] = lambda _: True


def _varies(column: Column) -> bool:
    return not column.is_mostly_one_value


FAULTS = {
    "×100": Fault(lambda x, *_: x * 100, _varies),
    "÷60": Fault(lambda x, *_: x / 60, _varies),
    "×1.6": Fault(lambda x, *_: x * 1.6, _varies),
    "all null": Fault(lambda x, *_: x * np.nan),
    "a third null": Fault(lambda x, _, column, rng: _set(x, 1 / 3, np.nan, rng)),
    "a fifth -999": Fault(lambda x, _, column, rng: _set(x, 1 / 5, -999, rng)),
    "a third the mean": Fault(lambda x, _, column, rng: _set(x, 1 / 3, column.mean, rng)),
    "half zero": Fault(lambda x, _, column, rng: _set(x, 1 / 2, 0, rng), _varies),
    "stuck": Fault(
        lambda x, *_: np.full_like(x, x[~np.isnan(x)][0]),
        lambda column: _varies(column) and not column.is_sometimes_constant,
    ),
    "swapped": Fault(lambda x, other, *_: other),
}
# The same, rounded as the column is. Then the new decimals give nothing away. They are reported apart.
ROUNDED_FAULTS = {
    "×1.6, rounded": Fault(lambda x, _, column, rng: (x * 1.6).round(column.decimals), _varies),
    "a third the mean, rounded": Fault(
        lambda x, _, column, rng: _set(x, 1 / 3, round(column.mean, column.decimals), rng)
    ),
}


def spoilt(rows: Floats, fault: Fault, columns: list[Column], rng: Rng) -> tuple[Floats, list[int]]:
    """Return a step's rows with the fault in every column that can show it, and those columns.

    Both alarms judge each column by itself, so this gives the verdicts of spoiling one column at a time.
    """
    result, places = rows.copy(), []
    for place, column in enumerate(columns):
        if fault.can_show(column) and np.isnan(rows[:, place]).mean() <= _MOSTLY:
            result[:, place] = fault.spoil(rows[:, place], rows[:, (place + 1) % len(columns)], column, rng)
            places.append(place)
    return result, places
