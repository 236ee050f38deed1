"""The column that says whose statistics each row takes."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bn_engine.arrays import Array
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput, excerpt
from bn_engine.names import PADDING
from bn_tables.names import Features, listed, mismatch

_FRACTION = re.compile(r"[-+]?[0-9]+\.[0-9]+")
_QUOTED_AFTER_A_SPACE = re.compile(f'[{PADDING}]+"(.*)"[{PADDING}]*')


class Keys(NamedTuple):
    name: str  # as the table spells it
    place: int  # how many features come before it
    distinct: list[str | int]
    codes: Array  # for each row, a place in `distinct`
    original: Any = None  # the Arrow column that they came in, if any

    def cells(self) -> list[str | int]:
        return [self.distinct[code] for code in self.codes.tolist()]


def find_key(config: LayerConfig | None, header: Sequence[str], key: str) -> int:
    """The key column's place."""
    if config and config.feature_names and key in Features(config.feature_names):
        raise mismatch(f"{excerpt(key)} is one of the layer's features, so it cannot be the key")
    for place in Features([key]).match(header):
        return place
    raise mismatch(f"the table has no key column {excerpt(key)}; it has {listed(header) or 'none'}")


def distinct_keys(
    cells: Sequence[Any], name: str, row_number: Callable[[int], int] = int
) -> tuple[list[str | int], Array]:
    """The keys in the order in which they first come, and each row's place among them."""
    for row, cell in enumerate(cells):
        if type(cell) is not int and not (type(cell) is str and cell.strip(PADDING)):
            fault = (
                "is missing"
                if cell is None or type(cell) is str
                else f"must be text or an integer, got {excerpt(cell)}"
            )
            raise InvalidInput("invalid_value", f"the key {excerpt(name)} in row {row_number(row)} {fault}")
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
