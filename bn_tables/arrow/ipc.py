"""An Arrow file, which is what Feather is, or an Arrow stream in a file, one record batch at a time."""

import struct
from collections.abc import Iterator

import pyarrow as pa

from bn_tables.arrow.claims import FILE_MAGIC, claims_of, message_spans
from bn_tables.arrow.typed import Batch, TypedTable
from bn_tables.options import CsvOptions, malformed

# A batch is unpacked whole, while the last rows of the one before it are still in use. pandas and Polars write batches
# of about 100,000 rows, so this leaves room for 500 columns of float64.
_LARGEST_BATCH_BYTES = 1 << 29


class ArrowTable(TypedTable):
    def __init__(self, file: pa.NativeFile, options: CsvOptions) -> None:
        self._file, self._is_stream = file, file.read_at(len(FILE_MAGIC), 0) != FILE_MAGIC
        self._share = 0.0
        super().__init__(self._reader().schema, options)

    def share_read(self) -> float:
        return self._share

    def _batches(self, places: list[int]) -> Iterator[Batch]:
        try:
            messages = self._checked_messages()
        except (ValueError, struct.error) as error:
            raise malformed(f"the Arrow file is damaged: {str(error)[:200]}") from None
        reader = self._reader()
        stored = reader if self._is_stream else map(reader.get_batch, range(reader.num_record_batches))
        for count, whole in enumerate(stored, 1):
            batch = whole.select(places)
            batch.validate(full=True)
            size = self._chunk_rows(batch.nbytes, batch.num_rows)
            for start in range(0, batch.num_rows, size):
                yield dict(zip(places, batch.slice(start, size).columns, strict=True))
            self._share = count / messages

    def _reader(self) -> pa.ipc.RecordBatchStreamReader | pa.ipc.RecordBatchFileReader:
        self._file.seek(0)
        read = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        return read(self._file, options=pa.ipc.IpcReadOptions(use_threads=False))

    def _checked_messages(self) -> int:
        """Count the file's messages, and refuse one that would take too much memory before it does."""
        count = 0
        for start, size in message_spans(self._file.read_at, self._file.size()):
            count += 1
            if size <= _LARGEST_BATCH_BYTES:
                size = claims_of(memoryview(self._file.read_at(size, start))).memory
            if size > _LARGEST_BATCH_BYTES:
                raise malformed(
                    f"one of its record batches takes {size >> 20:,} MiB, and the limit is "
                    f"{_LARGEST_BATCH_BYTES >> 20} MiB; save it in smaller batches, or as Parquet"
                )
        return count
