"""JSON Lines: one object a line, one field a column. A first pass finds the columns and their types."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.json

from bn_tables.csv_blocks import LONGEST_ROW, utf8_chunks
from bn_tables.options import CsvOptions, malformed
from bn_tables.typed import Batch, TypedTable


class JsonLinesTable(TypedTable):
    def __init__(self, rewind: Callable[[], BinaryIO], share_read: Callable[[], float], options: CsvOptions) -> None:
        """`rewind` gives the file from its start."""
        self._rewind, self._share_read, self._options = rewind, share_read, options
        schema = pa.schema([])
        for line, text in self._blocks():
            own = _with_times_as_text(_parse(text, line).schema)
            try:
                schema = pa.unify_schemas([schema, own], promote_options="permissive")
            except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
                raise malformed(f"a field changes its type in the lines from {line} on: {error}") from None
        super().__init__(schema, options)

    def share_read(self) -> float:
        return self._share_read()

    def _batches(self, places: list[int]) -> Iterator[Batch]:
        for line, text in self._blocks():
            for batch in _parse(text, line, self.schema).to_batches():
                yield {place: batch.column(place) for place in places}

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        """Whole lines, with the number of the first."""
        rest, line = b"", 1
        for chunk in utf8_chunks(self._rewind(), self._options):
            rest = (rest + chunk).removeprefix(codecs.BOM_UTF8)
            end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
            text, rest = rest[:end], rest[end:]
            if len(rest) > LONGEST_ROW:
                raise malformed(f"line {line} runs on for over 4 MiB; JSON Lines has one object on each line")
            if text.strip():
                yield line, text
            line += text.count(b"\n")
        if rest.strip():
            yield line, rest


def _parse(text: bytes, line: int, schema: pa.Schema | None = None) -> pa.Table:
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )
    except pa.ArrowInvalid as error:
        # PyArrow counts from 0, and within the block.
        fault = re.sub(r" in row (\d+)", lambda row: f" in row {line + int(row[1])}", str(error))
        raise malformed(f"the lines from {line} on are not JSON Lines of one table: {fault[:200]}") from None


def _with_times_as_text(schema: pa.Schema) -> pa.Schema:
    """PyArrow takes text that looks like a time for one, which would change a key and drop a zone."""
    return pa.schema([field.with_type(_as_text(field.type)) for field in schema])


def _as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind
