"""JSON Lines: one object a line, one field a column. A first pass finds the columns and their types."""

import codecs
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from bn_core.errors import excerpt
from bn_tables.arrow.typed import Batch, TypedTable
from bn_tables.csv.blocks import LONGEST_ROW, utf8_chunks
from bn_tables.options import CsvOptions, malformed

_TEXT_OR_NAN = re.compile(rb'("(?:[^"\\]++|\\.)*+")|NaN')
_HUGE_INTEGERS = pa.decimal128(38, 0)


class JsonLinesTable(TypedTable):
    def __init__(self, rewind: Callable[[], BinaryIO], share_read: Callable[[], float], options: CsvOptions) -> None:
        """`rewind` gives the file from its start."""
        self._rewind, self._share_read, self._options = rewind, share_read, options
        schema = pa.schema([])
        for line, text in self._blocks():
            own = _schema_of(text, line)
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
    table = _read(text, schema)
    if not isinstance(table, str):
        return table
    # PyArrow seldom says where the fault is, so the first line is sought with which the block fails.
    lines = text.splitlines(keepends=True)
    at = bisect_left(range(len(lines) - 1), True, key=lambda last: _fails(b"".join(lines[: last + 1]), schema))
    raise malformed(f"line {line + at} is not JSON Lines of this table: {_fault(lines[at]) or table[:200]}")


def _read(text: bytes, schema: pa.Schema | None) -> pa.Table | str:
    """Return the table, or what is wrong. NaN is a missing value, as Python writes it."""
    if b"NaN" in text:
        text = _TEXT_OR_NAN.sub(lambda found: found[1] or b"null", text)
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )
    except pa.ArrowInvalid as error:
        return re.sub(r" in row \d+", "", str(error))


def _fails(text: bytes, schema: pa.Schema | None) -> bool:
    return bool(text.strip()) and isinstance(_read(text, schema), str)


def _fault(line: bytes) -> str | None:
    """Return why one line is not JSON, or None if it is."""
    shown = excerpt(line.decode().strip())
    constants: list[str] = []
    try:
        json.loads(line, parse_constant=constants.append)
    except json.JSONDecodeError as error:
        return f"{error.msg.lower()} at column {error.colno} of {shown}. JSON has no comments, and no trailing commas"
    except (ValueError, RecursionError):
        return None
    return f"JSON has no Infinity, so write null in {shown}" if set(constants) - {"NaN"} else None


def _schema_of(text: bytes, line: int) -> pa.Schema:
    """PyArrow would change two kinds of value: text that looks like a time, and whole numbers beyond int64."""
    table, fields = _parse(text, line), []
    for field, column in zip(table.schema, table.columns, strict=True):
        if field.type == pa.float64() and (pc.max(pc.abs(column)).as_py() or 0) >= 2**63:
            whole = field.with_type(_HUGE_INTEGERS)
            field = field if _fails(text, pa.schema([whole])) else whole
        fields.append(field.with_type(_as_text(field.type)))
    return pa.schema(fields)


def _as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind
