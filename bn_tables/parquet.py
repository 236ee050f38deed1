"""A Parquet file or a folder of them, a few megabytes of rows at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from bn_engine.errors import excerpt
from bn_tables.columns import copy_column, float_type, is_numeric, key_cells, pandas_indices
from bn_tables.options import malformed
from bn_tables.source import Chunk, Mapper, T, Wanted, require_finite

_CHUNK_BYTES = 1 << 22
_READ_BUFFER_BYTES = 1 << 16  # without one, a row group's columns are read whole


class ParquetTable:
    has_header = True

    def __init__(self, parts: Sequence[Path]) -> None:
        """One file, or the parts of one table."""
        self._parts, self._rows, self._rows_read = parts, 0, 0
        self.schema: pa.Schema = pyarrow.parquet.read_schema(parts[0])
        self.names: list[str] = self.schema.names
        for part in parts:
            with pyarrow.parquet.ParquetFile(part) as file:
                self._rows += file.metadata.num_rows
                if [(x.name, x.type) for x in file.schema_arrow] != [(x.name, x.type) for x in self.schema]:
                    raise malformed(f"{part.name} has other columns or types than {parts[0].name}")

    def share_read(self) -> float:
        return self._rows_read / max(self._rows, 1)

    def non_numeric(self) -> dict[int, str]:
        indices = pandas_indices(self.schema)
        return {
            place: "pandas' index" if field.name in indices else f"of type {excerpt(str(field.type))}"
            for place, field in enumerate(self.schema)
            if field.name in indices or not is_numeric(field.type)
        }

    def key_cells(self, column: pa.Array, name: str) -> list[Any]:
        return key_cells(column, name)

    def scan(self, wanted: Wanted, process: Callable[[Chunk], T], mapper: Mapper = map) -> Iterator[T]:
        for place in wanted.places:
            float_type(self.schema.field(place))
        others = wanted.others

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
        # PyArrow selects by name, and reads a dot as a path into a struct.
        by_name = len(set(self.names)) == len(self.names) and not any("." in name for name in self.names)
        read = places if by_name else range(len(self.names))
        names = [self.names[place] for place in places] if by_name else None
        self._rows_read = 0
        for part in self._parts:
            with pyarrow.parquet.ParquetFile(part, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False) as file:
                groups = range(file.metadata.num_row_groups)
                stored = sum(file.metadata.row_group(group).total_byte_size for group in groups)
                row_bytes = max(stored // max(file.metadata.num_rows, 1), 8 * len(self.names))
                size = min(max(_CHUNK_BYTES // row_bytes, 1), 1 << 16)
                for group in groups:  # one reader for all would keep their memory
                    for batch in file.iter_batches(size, [group], names, use_threads=False):
                        yield self._rows_read + 1, dict(zip(read, batch.columns, strict=True))
                        self._rows_read += batch.num_rows
        if not self._rows_read:
            yield 1, {place: pa.nulls(0, self.schema.field(place).type) for place in places}


def parts_in(folder: Path) -> list[Path]:
    """As Spark and Dask write them. Names that start with _ or . are their notes, such as _SUCCESS."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(("_", "."))]
    for entry in entries:
        if entry.is_dir():
            raise malformed(
                f"it has the subfolder {excerpt(entry.name)}, and a partitioned table is read a folder at a time, "
                "without the columns that the folders' names hold. To use one of those, as --by would, save the table "
                "as one file, such as with pandas.read_parquet(FOLDER).to_parquet(FILE)"
            )
        if entry.suffix.lower() not in (".parquet", ".pq"):
            raise malformed(f"a folder is read as the parts of one Parquet table, and {excerpt(entry.name)} is not one")
    if not entries:
        raise malformed("the folder has no Parquet files")
    return sorted(entries, key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name))
