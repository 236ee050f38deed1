"""Rows at the end of a table that are not samples."""

import re
from collections import deque

import numpy as np

from bn_core.arrays import Floats
from bn_core.errors import InvalidInput, excerpt
from bn_tables.csv.blocks import Block, Row
from bn_tables.options import CsvOptions, ambiguous

_TOTAL = re.compile(
    r"\s*((grand|sub)[ -]?)?(totals?|sum|summe|gesamt(summe)?|totale|totaal|somme|suma|итого|合计|合計)"
    r"\s*(:|\(.*\))?\s*",
    re.IGNORECASE,
)
_AVERAGE = re.compile(r"\s*(average|mean|avg):?\s*", re.IGNORECASE)
_ROWS_SEARCHED = 3
_TAIL_BYTES = 1 << 14
_FEWEST_TERMS = 4  # fewer rows add up to the next one by chance


def without_footer(block: Block, separator: str, options: CsvOptions) -> Block:
    """The last block, less the rows that the caller calls a footer. Unless told, a row labelled Total is refused."""
    if options.footer_rows is not None:
        footer = _last_rows(block, separator, options.footer_rows)
        return block.before_row(footer[0].number) if footer else block
    if any(map(_TOTAL.fullmatch, _last_cells(block, separator))):
        rows = _last_rows(block, separator, _ROWS_SEARCHED)
        for index, row in enumerate(rows):
            if label := next(filter(_TOTAL.fullmatch, row.cells), None):
                raise _doubt(row, f"is labelled {excerpt(label)}", len(rows) - index, options)
    return block


def refuse_summary_row(
    block: Block, last: Floats, sums: Floats, rows: int, separator: str, options: CsvOptions
) -> None:
    """Refuse a `last` row that is the sum, or the labelled average, of the others. `sums` and `rows` include it."""
    telling = ~np.isnan(last) & (last != 0)
    if options.footer_rows is not None or rows < 3 or not telling.any():
        return
    has_gaps = np.isnan(last).any()  # then an empty first cell may be a missing value, and not a missing label
    with np.errstate(all="ignore"):
        last, others = last[telling], (sums - last)[telling]
        is_sum = np.allclose(last, others, rtol=1e-6, atol=0)
        is_average = np.allclose(last, others / (rows - 1), rtol=1e-2, atol=0)
    if is_sum or (is_average and any(map(_AVERAGE.fullmatch, _last_cells(block, separator)))):
        for row in _last_rows(block, separator, 1):
            unlabelled = not row.cells[0].strip() and not has_gaps
            if is_sum and (unlabelled or (rows > _FEWEST_TERMS and len(set(last)) > 1)):
                raise _doubt(row, "is the sum of the rows above it", 1, options)
            if is_average and any(map(_AVERAGE.fullmatch, row.cells)):
                raise _doubt(row, "is the average of the rows above it", 1, options)


def _last_cells(block: Block, separator: str) -> list[str]:
    """Roughly, but without parsing the whole block."""
    lines = block.text[-_TAIL_BYTES:].decode(errors="replace").replace('"', "").splitlines()
    filled = [line for line in lines if line.strip(separator + " ")]
    return [cell for line in filled[-_ROWS_SEARCHED:] for cell in line.split(separator) if len(cell) < 80]


def _last_rows(block: Block, separator: str, count: int) -> list[Row]:
    return [*deque((row for row in block.rows(separator) if row.filled), count)]


def _doubt(row: Row, reason: str, footer_rows: int, options: CsvOptions) -> InvalidInput:
    return ambiguous(
        f"row {row.number} {reason}, so it looks like a totals row; {options.spell('footer_rows', footer_rows)} "
        f"leaves it out, and {options.spell('footer_rows', 0)} reads it as data"
    )
