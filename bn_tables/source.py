"""What a table file has to provide, whatever its format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from bn_core.arrays import Floats
from bn_core.errors import InvalidInput, excerpt
from bn_core.options import Caller
from bn_tables.options import CsvOptions, Dialect

INFINITY_REMEDY = "; --na=inf --na=-inf takes infinities for missing values"

T = TypeVar("T")
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # `map`, perhaps on threads


class Wanted(NamedTuple):
    places: Sequence[int]  # the columns to read as numbers
    allow_missing: bool = True
    others: Sequence[int] = ()  # the columns to read as the file has them
    key: int | None = None  # which of those holds keys
    guessed: bool = False  # whether `places` were picked for looking numeric, and not by name


class Chunk(NamedTuple):
    values: Floats  # [wanted columns, rows]
    others: dict[int, pa.Array]  # by place, as the file has them
    row_number: Callable[[int], int]  # where one of its rows is in the file
    empty_rows: int = 0  # that it leaves out, though they may be samples whose every value is missing


class Table(Protocol):
    names: list[str]  # positions, where there is no header
    has_header: bool
    schema: pa.Schema | None  # text has none
    annotations: Mapping[str, str]  # by column, the Parquet types that the schema cannot express

    @property
    def dialect(self) -> Dialect:
        """The form of CSV that is closest to the file's own."""

    def non_numeric(self) -> dict[int, str]:
        """The columns that do not hold numbers, each with the reason."""

    def key_cells(self, column: pa.Array, name: str) -> list[Any]:
        """One of a chunk's `others` as keys, with None for those that are missing."""

    def scan(self, wanted: Wanted, process: Callable[[Chunk], T], mapper: Mapper = map) -> Iterator[T]:
        """Process each chunk of rows, of which there is at least one. The results come in order."""


def require_finite(chunk: Chunk, names: Sequence[str], wanted: Wanted, options: CsvOptions) -> None:
    wrong = np.isinf(chunk.values) if wanted.allow_missing else ~np.isfinite(chunk.values)
    if wrong.any():
        row, column = np.argwhere(wrong.T)[0]
        place = f"row {chunk.row_number(int(row))}, column {excerpt(names[wanted.places[column]])}"
        if np.isinf(chunk.values[column, row]):
            remedy = INFINITY_REMEDY if options.caller is Caller.COMMAND else ""
            raise InvalidInput("non_finite_input", f"{place} is infinite, or too large for float64{remedy}")
        raise InvalidInput("non_finite_input", f"{place} is missing; only a layer with missing: 'skip' accepts that")
