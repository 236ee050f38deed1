"""What the formats share whose columns have types: Parquet, Arrow and JSON Lines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from bn_core.arrays import FLOAT64
from bn_core.arrow import copy_column, float_type, key_cells, non_numeric_fields
from bn_tables.options import CsvOptions, Dialect, mark_missing
from bn_tables.source import Chunk, Mapper, T, Wanted, require_finite

Batch = dict[int, pa.Array]  # some rows of some columns, by place

_CHUNK_BYTES = 1 << 22  # large enough to hide the cost of a call, and small enough for each thread to hold a few
_MOST_CHUNK_ROWS = 1 << 16  # keys and times become Python objects, one a row


class TypedTable(ABC):
    has_header = True
    dialect = Dialect()

    def __init__(self, schema: pa.Schema, options: CsvOptions) -> None:
        self.schema: Any = schema
        self.names: list[str] = schema.names
        self.annotations: Mapping[str, str] = {}
        self._options = options

    @abstractmethod
    def share_read(self) -> float:
        """How far the scan has come, from 0 to 1."""

    @abstractmethod
    def _batches(self, places: list[int]) -> Iterator[Batch]:
        """At least these columns, a few megabytes of rows at a time."""

    def non_numeric(self) -> dict[int, str]:
        return non_numeric_fields(self.schema)

    def key_cells(self, column: pa.Array, name: str) -> list[Any]:
        return key_cells(column, name)

    def scan(self, wanted: Wanted, process: Callable[[Chunk], T], mapper: Mapper = map) -> Iterator[T]:
        fields = [self.schema.field(place) for place in wanted.places]
        dtypes = [float_type(field) for field in fields]  # which refuses text
        exact = [pa.types.is_integer(field.type) for field in fields]
        na_numbers = self._options.na_numbers

        def work(item: tuple[int, Batch]) -> T:
            first_row, columns = item
            values = np.empty((len(wanted.places), len(next(iter(columns.values())))))
            for place, target, dtype, is_exact in zip(wanted.places, values, dtypes, exact, strict=True):
                copy_column(columns[place], target)
                mark_missing(target, na_numbers, FLOAT64 if is_exact else dtype)
            chunk = Chunk(values, {place: columns[place] for place in wanted.others}, lambda row: first_row + row)
            require_finite(chunk, self.names, wanted, self._options)
            return process(chunk)

        return mapper(work, self._numbered(sorted([*wanted.places, *wanted.others]) or [0]))

    def _numbered(self, places: list[int]) -> Iterator[tuple[int, Batch]]:
        rows = 0
        for batch in self._batches(places):
            yield rows + 1, batch
            rows += len(batch[places[0]])
        if not rows:
            yield 1, {place: pa.nulls(0, self.schema.field(place).type) for place in places}

    def _chunk_rows(self, size: int, rows: int) -> int:
        """The rows for one chunk, where so many rows take so many bytes."""
        row_bytes = max(size // max(rows, 1), FLOAT64.itemsize * len(self.names))
        return min(max(_CHUNK_BYTES // row_bytes, 1), _MOST_CHUNK_ROWS)
