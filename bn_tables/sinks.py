"""A table's rows on their way to a file, with some columns replaced by floats."""

import codecs
import json
from dataclasses import replace
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa

from bn_engine.arrays import Array
from bn_engine.errors import InvalidInput, excerpt
from bn_tables.columns import to_column
from bn_tables.csv_layout import Dialect
from bn_tables.csv_reader import CsvTable
from bn_tables.csv_writer import header_text, number_cells, rows_text, text_cells
from bn_tables.names import as_spreadsheet_text
from bn_tables.source import Table

_ROW_GROUP_BYTES = 1 << 25


class Sink(Protocol):
    def encode(self, numbers: dict[int, Array], others: dict[int, pa.Array]) -> Any:
        """A chunk's columns, by place, as `write` takes them. Runs on any thread."""

    def write(self, encoded: Any) -> None: ...

    def finish(self) -> None: ...


class CsvSink:
    """In the source's dialect and encoding, but for a `separator` that is given."""

    def __init__(self, file: BinaryIO, table: Table, features: set[int], encoding: str, separator: str | None) -> None:
        self._file, self._table, self._separator = file, table, separator
        self._names = [as_spreadsheet_text(n) if p in features else n for p, n in enumerate(table.names)]
        self._encoder = None if encoding == "utf-8" else codecs.getincrementalencoder(encoding)()
        self._dialect: Dialect | None = None
        self._started = False

    def encode(self, numbers: dict[int, Array], others: dict[int, pa.Array]) -> memoryview:
        dialect = self._dialect = self._dialect or self._choose_dialect()  # reading has shown the decimal mark by now
        cells: dict[int, pa.Array] = {}
        for dtype in {values.dtype for values in numbers.values()}:
            alike = {place: values for place, values in numbers.items() if values.dtype == dtype}
            cells.update(zip(alike, number_cells(np.array([*alike.values()]), dialect), strict=True))
        for place, column in others.items():
            try:
                cells[place] = text_cells(column, dialect)
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
                name, kind = excerpt(self._names[place]), excerpt(str(column.type))
                raise InvalidInput("unsupported_dtype", f"a CSV cannot hold column {name}, of type {kind}") from None
        return rows_text([cells[place] for place in sorted(cells)], dialect)

    def write(self, encoded: memoryview) -> None:
        if not self._started and self._dialect:
            self._started = True
            self.write(memoryview(header_text(self._names if self._table.has_header else None, self._dialect)))
        self._file.write(self._encoder.encode(str(encoded, "utf-8")) if self._encoder else encoded)

    def finish(self) -> None:
        pass

    def _choose_dialect(self) -> Dialect:
        dialect = self._table.dialect if isinstance(self._table, CsvTable) else Dialect()
        if self._separator is None:
            return dialect
        return replace(dialect, separator=self._separator, decimal="." if self._separator == "," else dialect.decimal)


class ParquetSink:
    def __init__(self, file: BinaryIO, table: Table, schema: pa.Schema | None) -> None:
        """`schema` is the source's, if it has one."""
        self._file, self._names, self._source = file, table.names, schema
        self._writer: Any = None
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0

    def encode(self, numbers: dict[int, Array], others: dict[int, pa.Array]) -> pa.RecordBatch:
        columns = others | {place: to_column(values) for place, values in numbers.items()}
        return pa.RecordBatch.from_arrays([columns[place] for place in sorted(columns)], self._names)

    def write(self, encoded: pa.RecordBatch) -> None:
        if self._writer is None:
            import pyarrow.parquet

            schema = encoded.schema.with_metadata(self._metadata(encoded.schema))
            repetitive = [field.name for field in schema if not pa.types.is_floating(field.type)]
            self._writer = pyarrow.parquet.ParquetWriter(self._file, schema, use_dictionary=repetitive)
        self._waiting.append(encoded)
        self._waiting_bytes += encoded.nbytes
        if self._waiting_bytes > _ROW_GROUP_BYTES:
            self._flush()

    def finish(self) -> None:
        if self._writer is not None:
            self._flush()
            self._writer.close()

    def _flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if waiting:
            self._writer.write_table(pa.Table.from_batches(waiting))

    def _metadata(self, schema: pa.Schema) -> dict[bytes, bytes]:
        """The source's, in which pandas has to learn that its integer columns now hold floats."""
        if self._source is None:
            return {}
        metadata = dict(self._source.metadata or {})
        changed = {new.name for old, new in zip(self._source, schema, strict=True) if old.type != new.type}
        if changed and (pandas := self._source.pandas_metadata):
            for column in (column for column in pandas["columns"] if column["field_name"] in changed):
                kind = f"float{schema.field(column['field_name']).type.bit_width}"
                column |= {"pandas_type": kind, "numpy_type": kind, "metadata": None}
            metadata[b"pandas"] = json.dumps(pandas).encode()
        return metadata
