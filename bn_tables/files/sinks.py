"""A table's rows on their way to a file, with some columns replaced by floats."""

import codecs
from collections.abc import Collection
from dataclasses import replace
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa

from bn_core.arrays import Array
from bn_core.arrow import extension_of, retyped_metadata, to_column
from bn_core.columns import as_spreadsheet_text
from bn_core.errors import InvalidInput, excerpt
from bn_tables.arrow.parquet_types import annotate
from bn_tables.csv.writer import header_text, number_cells, rows_text, text_cells
from bn_tables.options import Dialect
from bn_tables.source import Table

_ROW_GROUP_BYTES = 1 << 25
_EXTENSIONS_WITH_TEXT = ("arrow.json", "arrow.uuid")  # any other would show how it is stored, such as a period's count


class Sink(Protocol):
    def encode(self, numbers: dict[int, Array], others: dict[int, pa.Array]) -> Any:
        """A chunk's columns, by place, as `write` takes them. Runs on any thread."""

    def write(self, encoded: Any) -> None: ...

    def finish(self) -> None: ...


class CsvSink:
    """In the source's dialect and encoding, but for a `separator` that is given."""

    def __init__(
        self, file: BinaryIO, table: Table, features: set[int], key: int | None, encoding: str, separator: str | None
    ) -> None:
        self._file, self._table, self._key, self._separator = file, table, key, separator
        self._names = [as_spreadsheet_text(n) if p in features else n for p, n in enumerate(table.names)]
        self._encoder = None if encoding == "utf-8" else codecs.getincrementalencoder(encoding)()
        self._dialect: Dialect | None = None
        self._started = False

    @property
    def assumes_decimal_commas(self) -> bool:
        return self._dialect is not None and self._dialect.decimal == "," and self._dialect.decimal_is_assumed

    def encode(self, numbers: dict[int, Array], others: dict[int, pa.Array]) -> memoryview:
        dialect = self._dialect = self._dialect or self._choose_dialect()  # reading has shown the decimal mark by now
        cells: dict[int, pa.Array] = {}
        for dtype in {values.dtype for values in numbers.values()}:
            alike = {place: values for place, values in numbers.items() if values.dtype == dtype}
            cells.update(zip(alike, number_cells(np.array([*alike.values()]), dialect), strict=True))
        for place, column in others.items():
            extension = self._table.schema and extension_of(self._table.schema.field(place))
            if extension and extension not in _EXTENSIONS_WITH_TEXT:
                raise _cannot_hold("a CSV", self._names[place], extension)
            try:
                cells[place] = text_cells(column, dialect, are_keys=place == self._key)
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
                raise _cannot_hold("a CSV", self._names[place], column.type) from None
        return rows_text([cells[place] for place in sorted(cells)], dialect)

    def write(self, encoded: memoryview) -> None:
        if not self._started and self._dialect:
            self._started = True
            self.write(memoryview(header_text(self._names if self._table.has_header else None, self._dialect)))
        self._file.write(self._encoder.encode(str(encoded, "utf-8")) if self._encoder else encoded)

    def finish(self) -> None:
        pass

    def _choose_dialect(self) -> Dialect:
        dialect = self._table.dialect
        if self._separator is None:
            return dialect
        return replace(dialect, separator=self._separator, decimal="." if self._separator == "," else dialect.decimal)


class ParquetSink:
    def __init__(self, file: BinaryIO, table: Table) -> None:
        self._file, self._table = file, table
        self._schema: pa.Schema | None = None
        self._writer: Any = None
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0

    def encode(self, numbers: dict[int, Array], others: dict[int, pa.Array]) -> pa.RecordBatch:
        columns = others | {place: to_column(values) for place, values in numbers.items()}
        if self._schema is None:
            self._schema = self._schema_for(columns, numbers)
        return pa.RecordBatch.from_arrays([columns[place] for place in sorted(columns)], schema=self._schema)

    def write(self, encoded: pa.RecordBatch) -> None:
        if self._writer is None:
            self._writer = _parquet_writer(self._file, encoded.schema)
        self._waiting.append(encoded)
        self._waiting_bytes += encoded.nbytes
        if self._waiting_bytes > _ROW_GROUP_BYTES:
            self._flush()

    def finish(self) -> None:
        if self._writer is not None:
            self._flush()
            self._writer.close()
            if self._table.annotations:
                annotate(self._file, self._table.annotations)

    def _flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if waiting:
            self._writer.write_table(pa.Table.from_batches(waiting))

    def _schema_for(self, columns: dict[int, pa.Array], features: Collection[int]) -> pa.Schema:
        """The source's fields, whose metadata holds such types as Polars' enums, but for those that now hold floats."""
        source = self._table.schema
        fields = [
            pa.field(name, columns[place].type) if source is None or place in features else source.field(place)
            for place, name in enumerate(self._table.names)
        ]
        return pa.schema(fields, None if source is None else retyped_metadata(source, fields))


def _parquet_writer(file: BinaryIO, schema: pa.Schema) -> Any:
    from pyarrow.parquet import ParquetWriter

    for field in schema:
        try:
            ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
        except pa.ArrowNotImplementedError:
            raise _cannot_hold("Parquet", field.name, field.type) from None
    repetitive = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return ParquetWriter(file, schema, use_dictionary=repetitive)


def _cannot_hold(output: str, column: str, kind: object) -> InvalidInput:
    detail = f"{output} cannot hold column {excerpt(column)}, of type {excerpt(str(kind))}"
    return InvalidInput("unsupported_dtype", detail)
