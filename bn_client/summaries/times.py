"""The column that says when each row happened."""

import math
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from bn_client.arrays import Array
from bn_client.errors import InvalidInput
from bn_client.tables import is_numeric

_FORMS = "write the times as ISO 8601, such as 2013-04-03 or 2013-04-03T14:30:00Z, or as epoch seconds or milliseconds"
_YEAR_LAST = re.compile(r"\d{1,2}[-/. ]\d{1,2}[-/. ]\d{2}(\d{2})?\b.*")
_YEAR_FIRST = re.compile(r"(\d{4})[/.](\d\d)[/.](\d\d)")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY = 86_400
_LATEST = 7e9  # seconds since 1970: the year 2191
_FIRST_MILLISECONDS = 1e11  # 1973. Numbers between that and the latest seconds are neither
_SERIAL_DAYS = (20_000, 80_000)  # what a spreadsheet makes of the dates from 1954 to 2119


class TimeColumn:
    """Reads one column, chunk by chunk, as whole seconds since 1970. Times without a zone are UTC."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._least, self._most = math.inf, -math.inf  # among its plain numbers
        self._all_like_dates = True

    def seconds(self, column: pa.Array, row_number: Callable[[int], int]) -> Array:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        kind = column.type
        if pa.types.is_timestamp(kind):
            values = _ticks(column.view(pa.int64()), _TICKS_A_SECOND[kind.unit])
        elif pa.types.is_date(kind):
            values = _floats(column.cast(pa.date32()).view(pa.int32())) * _DAY
        elif is_numeric(kind) or pa.types.is_null(kind):
            values = self._epochs(_floats(column))
        elif "string" in str(kind).partition("<")[0]:
            values = self._texts(column, row_number)
        else:
            raise self._refusal(f"has the type {str(kind)!r:.60}; {_FORMS}")
        if np.isnan(values).any():
            row = row_number(int(np.isnan(values).argmax()))
            raise self._refusal(f"is empty in row {row}; give every row its time, or remove the rows that have none")
        if (np.abs(values) > _LATEST).any():
            row = row_number(int((np.abs(values) > _LATEST).argmax()))
            raise self._refusal(f"is outside the years 1748 to 2191 in row {row}; correct or remove that row")
        return np.floor(values).astype(np.int64)

    def finish(self) -> None:
        """Refuse plain numbers that, taken all together, are more likely dates than epoch seconds."""
        if self._least <= self._most and self._all_like_dates:
            raise self._refusal(f"holds numbers such as {self._least:.0f}, which look like dates; {_FORMS}")
        if _SERIAL_DAYS[0] <= self._least <= self._most <= _SERIAL_DAYS[1]:
            raise self._refusal(
                f"holds numbers such as {self._least:g}, which look like a spreadsheet's days; {_FORMS}"
            )

    def _texts(self, column: pa.Array, row_number: Callable[[int], int]) -> Array:
        encoded = column.cast(pa.large_string()).fill_null("").dictionary_encode()
        codes = _floats(encoded.indices).astype(np.intp)
        cells: list[str] = [cell.strip() for cell in encoded.dictionary.to_pylist()]
        values, is_number = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
        for place, cell in enumerate(cells):
            is_number[place] = bool(_NUMBER.fullmatch(cell))
            try:
                values[place] = float(cell) if is_number[place] else _iso(cell)
            except ValueError:
                doubt = (
                    "which could have the day or the month first" if _YEAR_LAST.fullmatch(cell) else "which is no time"
                )
                row = row_number(int((codes == place).argmax()))
                raise self._refusal(f"has {cell!r:.60} in row {row}, {doubt}; {_FORMS}") from None
        values[is_number] = self._epochs(values[is_number])
        return values[codes]

    def _epochs(self, numbers: Array) -> Array:
        present = numbers[~np.isnan(numbers)]
        if not len(present):
            return numbers
        self._least, self._most = min(self._least, present.min()), max(self._most, present.max())
        self._all_like_dates &= _look_like_dates(present)
        if self._least >= 0 and self._most <= _LATEST:
            return numbers
        if self._least >= _FIRST_MILLISECONDS and self._most <= 1000 * _LATEST:
            return numbers / 1000
        span = f"{self._least:.0f} to {self._most:.0f}"
        raise self._refusal(f"holds numbers from {span}, which are neither all seconds nor all milliseconds; {_FORMS}")

    def _refusal(self, fault: str) -> InvalidInput:
        return InvalidInput("invalid_value", f"the time column {self._name!r:.60} {fault}")


def step_starts(column: pa.Array | pa.ChunkedArray, name: str, step: int) -> Array:
    """Return the start of each row's step, for a whole column."""
    times = TimeColumn(name)
    seconds = times.seconds(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column, int)
    times.finish()
    return np.asarray(seconds // step * step)


def _iso(cell: str) -> float:
    if not cell:
        return math.nan
    time = datetime.fromisoformat(_YEAR_FIRST.sub(r"\1-\2-\3", cell.upper().replace(" UTC", "Z"), count=1))
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def _look_like_dates(numbers: Array) -> bool:
    """Say whether the numbers all read as 20130403, or as that with the hour after it."""
    days: Any = np.where(numbers >= 1e9, numbers // 100, numbers)
    year, month, day = days // 10_000, days // 100 % 100, days % 100
    is_date = (year >= 1900) & (year <= 2100) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
    return bool((is_date & ((numbers < 1e9) | (numbers % 100 <= 24))).all())


def _floats(column: pa.Array) -> Array:
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _ticks(column: pa.Array, a_second: int) -> Array:
    """Divide first: float64 would round nanoseconds across the end of a step."""
    if column.null_count:
        return _floats(column) / a_second
    return np.asarray(column.to_numpy() // a_second, np.float64)
