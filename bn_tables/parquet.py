"""A Parquet file, a few megabytes of rows at a time."""

from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from bn_engine.errors import excerpt
from bn_tables.columns import copy_column, float_type, is_numeric, is_pandas_index
from bn_tables.source import Chunk, Mapper, T, Wanted, require_finite

_CHUNK_BYTES = 1 << 22
_READ_BUFFER_BYTES = 1 << 16  # without one, a row group's columns are read whole


class ParquetTable:
    has_header = True

    def __init__(self, file: BinaryIO) -> None:
        self._file = pyarrow.parquet.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        self.schema: pa.Schema = self._file.schema_arrow
        self.names: list[str] = self.schema.names
        self._rows_read = 0

    def share_read(self) -> float:
        return self._rows_read / max(int(self._file.metadata.num_rows), 1)

    def non_numeric(self) -> dict[int, str]:
        return {
            place: "pandas' index" if is_pandas_index(field.name) else f"of type {excerpt(str(field.type))}"
            for place, field in enumerate(self.schema)
            if is_pandas_index(field.name) or not is_numeric(field.type)
        }

    def scan(self, wanted: Wanted, process: Callable[[Chunk], T], mapper: Mapper = map) -> Iterator[T]:
        for place in wanted.places:
            float_type(self.schema.field(place))
        others = sorted(set(range(len(self.names))) - set(wanted.places)) if wanted.others else []

        def work(item: tuple[int, dict[int, pa.Array]]) -> T:
            first_row, columns = item
            values = np.empty((len(wanted.places), len(columns[wanted.places[0]])))
            for place, target in zip(wanted.places, values, strict=True):
                copy_column(columns[place], target)
            chunk = Chunk(values, {place: columns[place] for place in others}, lambda row: first_row + row)
            require_finite(chunk, self.names, wanted)
            return process(chunk)

        return mapper(work, self._batches(sorted([*wanted.places, *others])))

    def _batches(self, places: list[int]) -> Iterator[tuple[int, dict[int, pa.Array]]]:
        metadata = self._file.metadata
        stored = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        row_bytes = max(stored // max(metadata.num_rows, 1), 8 * len(self.names))
        # PyArrow selects by name, and reads a dot as a path into a struct.
        by_name = len(set(self.names)) == len(self.names) and not any("." in name for name in self.names)
        read = places if by_name else range(len(self.names))
        names = [self.names[place] for place in places] if by_name else None
        self._rows_read = 0
        for group in range(metadata.num_row_groups):  # one reader for all would keep their memory
            size = min(max(_CHUNK_BYTES // row_bytes, 1), 1 << 16)
            for batch in self._file.iter_batches(size, [group], names, use_threads=False):
                yield self._rows_read + 1, dict(zip(read, batch.columns, strict=True))
                self._rows_read += batch.num_rows
        if not self._rows_read:
            yield 1, {place: pa.nulls(0, self.schema.field(place).type) for place in places}
