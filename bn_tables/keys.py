"""The column that says whose statistics each row takes."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bn_core.arrays import Array
from bn_core.names import PADDING, key_text

_FRACTION = re.compile(r"[-+]?[0-9]+\.[0-9]+")
_QUOTED_AFTER_A_SPACE = re.compile(f'[{PADDING}]+"(.*)"[{PADDING}]*')


class KeyColumn(NamedTuple):
    name: str  # as the table spells it
    place: int  # how many features come before it
    distinct: list[str | int]
    codes: Array  # for each row, a place in `distinct`
    original: Any = None  # the Arrow column that they came in, if any

    def cells(self) -> list[str | int]:
        return [self.distinct[code] for code in self.codes.tolist()]


def distinct_keys(
    cells: Sequence[Any], name: str, row_number: Callable[[int], int] = int
) -> tuple[list[str | int], Array]:
    """The keys in the order in which they first come, and each row's place among them."""
    for row, cell in enumerate(cells):
        if type(cell) is not int and not (type(cell) is str and cell.strip(PADDING)):
            key_text(cell, name, row_number(row))  # refuses it
    places: dict[str | int, int] = {}
    codes = np.array([places.setdefault(cell, len(places)) for cell in cells], np.intp)
    return [*places], codes


def from_text(cells: Sequence[str | None]) -> list[str | float | None]:
    """Return a CSV's cells as keys, in their own spelling."""
    keys = {cell: cell and _key_in(cell) for cell in set(cells)}
    return [keys[cell] for cell in cells]


def _key_in(cell: str) -> str | float:
    if quoted := _QUOTED_AFTER_A_SPACE.fullmatch(cell):  # the parser has left these quotes
        cell = quoted[1].replace('""', '"')
    # 7.0 is the float that pandas makes of 7 when a key is missing. It must not pass for another key.
    return float(cell) if _FRACTION.fullmatch(cell.strip(PADDING)) else cell
