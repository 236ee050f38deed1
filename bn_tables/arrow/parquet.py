"""A Parquet file, a few megabytes of rows at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from bn_core.arrays import Array
from bn_core.errors import listed
from bn_tables.arrow.parquet_types import annotations_of
from bn_tables.arrow.typed import Batch, TypedTable
from bn_tables.options import CsvOptions, malformed

_READ_BUFFER_BYTES = 1 << 16  # without one, a row group's columns are read whole


class ParquetTable(TypedTable):
    def __init__(self, file: pa.NativeFile, options: CsvOptions) -> None:
        self._file = _with_exact_times(file)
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


def _with_exact_times(file: pa.NativeFile) -> Any:
    """Open a file in the unit that holds its INT96 times, which Spark, Hive and Impala write.

    They may have nanoseconds, and years such as 9999. Arrow's units have one or the other, and overflow in silence.
    """
    open_in = partial(pyarrow.parquet.ParquetFile, file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
    coarse = open_in(coerce_int96_timestamp_unit="us")
    paths = [column.path for column in coarse.schema if column.physical_type == "INT96"]
    if not paths:
        return coarse
    fine = open_in(coerce_int96_timestamp_unit="ns", metadata=coarse.metadata)
    has_nanoseconds = has_far_years = False
    for micro, nano in zip(_times(coarse, paths), _times(fine, paths), strict=True):
        has_nanoseconds |= bool((micro * 1000 != nano).any())  # both overflow alike
        has_far_years |= bool((micro != nano // 1000).any())
    if has_nanoseconds and has_far_years:
        raise malformed(
            f"the INT96 times in {listed(paths)} have both nanoseconds and years outside 1678 to 2261, "
            "which no Arrow type can hold; write them in microseconds"
        )
    return fine if has_nanoseconds else coarse


def _times(file: Any, paths: list[str]) -> Iterator[Array]:
    """Yield the ticks of these leaves of the schema, a batch at a time."""
    for group in range(file.metadata.num_row_groups):
        for batch in file.iter_batches(row_groups=[group], columns=paths, use_threads=False):
            columns = list(batch.columns)
            while columns:
                column = columns.pop()
                if pa.types.is_timestamp(column.type):
                    ticks = column.drop_null()
                    yield np.frombuffer(ticks.buffers()[1], np.int64, len(ticks), 8 * ticks.offset)
                elif pa.types.is_nested(column.type):
                    columns += column.flatten() if pa.types.is_struct(column.type) else [column.values]
