"""CSV in a given dialect, with the shortest digits that read back as the same float."""

import csv
import io
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bn_core.arrays import Array
from bn_core.arrow import text_scalar, to_column
from bn_tables.csv.numbers import are_missing, unpadded
from bn_tables.options import CsvOptions, Dialect


def header_text(names: Sequence[str] | None, dialect: Dialect) -> bytes:
    """All that comes before the first row of data."""
    text = "\ufeff" if dialect.byte_order_mark else ""
    if dialect.separator_line:
        text += f"sep={dialect.separator}{dialect.newline}"
    if names is not None:
        line = io.StringIO()
        # A spreadsheet may split at any of the separators, and so find a formula inside a name.
        splittable = any(re.search(r"[,;\t]", name) for name in names)
        writer = csv.writer(
            line, delimiter=dialect.separator, quoting=csv.QUOTE_ALL if splittable else csv.QUOTE_MINIMAL
        )
        writer.writerow(names)
        text += line.getvalue().removesuffix("\r\n") + dialect.newline
    return text.encode()


def number_cells(values: Array, dialect: Dialect) -> list[pa.Array]:
    """[columns, rows] of floats, as a column of cells each."""
    count, rows = values.shape
    cells = to_column((values.astype(np.float32) if values.itemsize == 2 else values).reshape(-1)).cast(pa.string())
    if dialect.decimal != ".":
        cells = pc.replace_substring(cells, ".", dialect.decimal)
    if dialect.decimal == dialect.separator:
        cells = text_cells(cells, dialect)
    return [cells.slice(column * rows, rows) for column in range(count)]


def text_cells(column: pa.Array, dialect: Dialect, *, are_keys: bool = False) -> pa.Array:
    """Quoted where they need it, which a key such as None does, or it would be read back as missing."""
    cells = _as_text(column)
    special = pc.match_substring_regex(cells, f'["\r\n{dialect.separator}]')
    if are_keys:
        special = pc.or_(special, are_missing(unpadded(cells), CsvOptions()))
    if not pc.any(special).as_py():
        return cells
    quote = text_scalar('"')
    quoted = pc.binary_join_element_wise(quote, pc.replace_substring(cells, '"', '""'), quote, text_scalar(""))
    return pc.if_else(special, quoted, cells)


def _as_text(column: pa.Array) -> pa.Array:
    kind = column.type
    if isinstance(kind, pa.UuidType):
        return pa.array([cell and str(cell) for cell in column.to_pylist()], pa.string())
    cells = column.cast(pa.string())
    if pa.types.is_timestamp(kind) and kind.tz:
        # Arrow writes an offset without its seconds, which zones had before standard time.
        in_utc, local = column.cast(pa.timestamp(kind.unit, "UTC")), pc.local_timestamp(column)
        is_exact = pc.and_(pc.equal(pc.second(local), pc.second(in_utc)), pc.less(pc.year(local), 10_000))
        return cells if pc.all(is_exact).as_py() else pc.if_else(is_exact, cells, in_utc.cast(pa.string()))
    return cells


def rows_text(cells: Sequence[pa.Array], dialect: Dialect) -> memoryview:
    """A missing value is an empty cell, but a row of nothing else says NA, or it would be taken for a blank row."""
    if not len(cells[0]):
        return memoryview(b"")
    separator = dialect.separator
    rows = pc.binary_join_element_wise(*cells, text_scalar(separator), null_handling="replace")
    if all(column.null_count for column in cells):
        blank = pc.equal(rows, text_scalar(separator * (len(cells) - 1)))
        rows = pc.if_else(blank, text_scalar(separator.join(["NA"] * len(cells))), rows)
    lines = pc.binary_join_element_wise(rows, text_scalar(""), text_scalar(dialect.newline))
    _, offsets, data = lines.buffers()
    return memoryview(data).cast("B")[: np.frombuffer(offsets, np.int32, len(lines) + 1)[-1]]
