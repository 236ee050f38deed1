"""The column that says whose statistics each row takes."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bn_engine.arrays import Array
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput, excerpt
from bn_tables.names import Features, listed, mismatch

_FRACTION = re.compile(r"[-+]?[0-9]+\.[0-9]+")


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
        if type(cell) not in (str, int) or cell == "":
            fault = "is missing" if cell is None or cell == "" else f"must be text or an integer, got {excerpt(cell)}"
            raise InvalidInput("invalid_value", f"the key {excerpt(name)} in row {row_number(row)} {fault}")
    places: dict[str | int, int] = {}
    codes = np.array([places.setdefault(cell, len(places)) for cell in cells], np.intp)
    return [*places], codes


def from_text(cells: Sequence[str | None]) -> list[str | float | None]:
    """In a CSV, 7.0 is the float that pandas makes of 7 when a key is missing. It must not pass for another key."""
    return [float(cell) if cell and "." in cell and _FRACTION.fullmatch(cell) else cell for cell in cells]
