"""A Parquet file, a few megabytes of rows at a time."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet

from bn_tables.options import CsvOptions
from bn_tables.parquet_types import annotations_of
from bn_tables.typed import Batch, TypedTable

_READ_BUFFER_BYTES = 1 << 16  # without one, a row group's columns are read whole


class ParquetTable(TypedTable):
    def __init__(self, file: pa.NativeFile, options: CsvOptions) -> None:
        self._file = pyarrow.parquet.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        self._rows_read = 0
        super().__init__(self._file.schema_arrow, options)
        self.annotations = annotations_of(self._file.schema)

    def share_read(self) -> float:
        return self._rows_read / max(int(self._file.metadata.num_rows), 1)

    def _batches(self, places: list[int]) -> Iterator[Batch]:
        # PyArrow selects by name, and reads a dot as a path into a struct.
        by_name = len(set(self.names)) == len(self.names) and not any("." in name for name in self.names)
        read = places if by_name else range(len(self.names))
        names = [self.names[place] for place in places] if by_name else None
        metadata, self._rows_read = self._file.metadata, 0
        groups = range(metadata.num_row_groups)
        size = self._chunk_rows(sum(metadata.row_group(group).total_byte_size for group in groups), metadata.num_rows)
        for group in groups:  # one reader for all would keep their memory
            for batch in self._file.iter_batches(size, [group], names, use_threads=False):
                yield dict(zip(read, batch.columns, strict=True))
                self._rows_read += batch.num_rows
