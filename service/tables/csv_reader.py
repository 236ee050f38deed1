"""A CSV as numbers, block by block.

PyArrow converts a clean block straight to floats. A block that it refuses is read again as text, which either
makes sense of it or finds the cell to blame.
"""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from bn_engine.errors import InvalidInput, excerpt
from bn_engine.jit import Floats
from service.tables import numbers
from service.tables.columns import copy_column
from service.tables.csv_blocks import Block, Row, cut_blocks, head_of, utf8_chunks
from service.tables.csv_footer import refuse_summary_row, without_footer
from service.tables.csv_layout import Dialect, find_layout
from service.tables.names import Features
from service.tables.options import CsvOptions
from service.tables.source import Chunk, Mapper, T, Wanted, require_finite

_NO_MARK = "\x7f"  # as the decimal mark, it lets whole numbers through and nothing else
_WIDE = 2048  # PyArrow spends kilobytes on each column of each block in flight


class CsvTable:
    def __init__(self, rewind: Callable[[], BinaryIO], options: CsvOptions, features: Features | None = None) -> None:
        """`rewind` gives the file from its start."""
        self._rewind, self._options = rewind, options
        self._layout = layout = find_layout(head_of(utf8_chunks(rewind(), options)), options, features)
        self._separator = layout.dialect.separator
        self._decimal = options.decimal_mark
        self._blank_row = re.compile(rb'(?:\A|[\r\n])[ \t"%b]+(?:[\r\n]|\Z)' % re.escape(self._separator.encode()))
        self.cells_per_row = layout.width + layout.trailing
        # PyArrow indexes these words anew for each column. Those left out here are found when a block is read as text.
        self._nulls = numbers.missing_words(options) if self.cells_per_row <= _WIDE else ["", options.na or ""]
        self.has_header = layout.header is not None
        self.names = layout.header or [str(place) for place in range(layout.width)]

    @property
    def dialect(self) -> Dialect:
        """Until a number has shown its decimal mark, that is the one usual with the separator."""
        return replace(self._layout.dialect, decimal=self._decimal or ("," if self._separator == ";" else "."))

    def non_numeric(self) -> dict[int, str]:
        reasons, unseen = dict[int, str | None](), [*range(len(self.names))]
        for block in self._blocks():
            cells = self._joined(self._cells(block, unseen))
            verdicts = dict(zip(unseen, numbers.judge_columns(cells, len(unseen)), strict=True))
            reasons |= verdicts
            if not (unseen := [place for place, verdict in verdicts.items() if verdict == numbers.EMPTY]):
                break
        return {place: reason for place, reason in reasons.items() if reason}

    def scan(self, wanted: Wanted, process: Callable[[Chunk], T], mapper: Mapper = map) -> Iterator[T]:
        def work(block: Block) -> tuple[Block, Floats, Floats, int, T]:
            chunk = self._read(block, wanted)
            with np.errstate(all="ignore"):
                sums = chunk.values.sum(axis=1)
                gaps = np.isnan(sums)
                sums[gaps] = np.nansum(chunk.values[gaps], axis=1)
            if not np.isfinite(sums).all() or (gaps.any() and not wanted.allow_missing):
                require_finite(chunk, self.names, wanted)
            return block, chunk.values[:, -1:].flatten(), sums, chunk.values.shape[1], process(chunk)

        blocks, totals, rows = self._blocks(), np.zeros(len(wanted.places)), 0
        if self.cells_per_row > _WIDE:
            mapper = map
        # The first block goes alone, so that the others start with its decimal mark.
        for block, last, sums, count, result in chain([work(next(blocks))], mapper(work, blocks)):
            with np.errstate(all="ignore"):
                totals, rows = totals + sums, rows + count
            if block.last and count:
                refuse_summary_row(block, last, totals, rows, self._separator, self._options)
            yield result

    def _blocks(self) -> Iterator[Block]:
        chunks = utf8_chunks(self._rewind(), self._options)
        head = next(chunks, b"").removeprefix(codecs.BOM_UTF8)
        for block in cut_blocks(chain([head], chunks), self._separator):
            if block.first_row < self._layout.first_row:
                block = block.from_row(self._layout.first_row)
            yield without_footer(block, self._separator, self._options) if block.last else block

    def _read(self, block: Block, wanted: Wanted) -> Chunk:
        others = sorted(set(range(len(self.names))) - set(wanted.places)) if wanted.others else []
        plain_commas = self._separator == "," and b'"' not in block.text  # so no number has a comma in it
        mark = self._decimal or ("." if plain_commas else _NO_MARK)
        types = dict.fromkeys(wanted.places, pa.float64()) | dict.fromkeys(others, pa.string())
        columns = self._parse(block.text, types, mark)
        values = _stack([columns[place] for place in wanted.places]) if columns else None
        if columns is None or values is None or self._may_have_blank_rows(block, values):
            columns = self._cells(block, [*types])
            values = self._numbers(block, {place: columns[place] for place in wanted.places})
        return Chunk(values, {place: columns[place] for place in others}, lambda row: self._row_number(block, row))

    def _may_have_blank_rows(self, block: Block, values: Floats) -> bool:
        return bool(np.isnan(values[:, np.isnan(values[0])]).all(axis=0).any() and self._blank_row.search(block.text))

    def _parse(self, text: bytes, types: dict[int, pa.DataType], mark: str = ".") -> dict[int, pa.Array] | None:
        """None if a row has another length, or a cell another type."""
        if not text:
            return {place: pa.nulls(0, kind) for place, kind in types.items()}
        width = self.cells_per_row
        expected = types | dict.fromkeys(range(self._layout.width, width), pa.null())
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(
                    column_names=[*map(str, range(width))], use_threads=False, block_size=len(text) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator,
                    newlines_in_values=b'"' in text,
                    ignore_empty_lines=width > 1 or self._options.empty_rows == "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    column_types={str(place): kind for place, kind in expected.items()},
                    include_columns=[*map(str, expected)],
                    null_values=self._nulls,
                    decimal_point=mark,
                    check_utf8=False,  # done on the way in
                ),
            )
        except pa.ArrowInvalid:
            return None
        return {place: _whole(column) for place, column in zip(types, table.columns, strict=False)}

    def _cells(self, block: Block, places: Sequence[int]) -> dict[int, pa.Array]:
        """As text."""
        types = dict.fromkeys(places, pa.string())
        columns = None if self._blank_row.search(block.text) else self._parse(block.text, types)
        columns = columns or self._parse(self._evened(block), types)
        if columns is None:
            raise InvalidInput("malformed_body", f"the rows from {block.first_row} on are not CSV")
        return columns

    def _evened(self, block: Block) -> bytes:
        """Without blank rows, and with as many trailing separators in each row."""
        width, text = self._layout.width, io.StringIO()
        writer = csv.writer(text, delimiter=self._separator)
        for row in self._data_rows(block):
            if row.filled and (len(row.cells) < width or any(cell.strip() for cell in row.cells[width:])):
                raise self._uneven(row)
            writer.writerow((row.cells if row.filled else [""] * width)[:width] + [""] * self._layout.trailing)
        return text.getvalue().encode()

    def _data_rows(self, block: Block) -> Iterator[Row]:
        keep, single = self._options.empty_rows == "keep", self.cells_per_row == 1
        for row in block.rows(self._separator):
            # "" is how CSV writers mark a missing value in a table of one column.
            if row.filled or (single and row.cells == [""]) or (keep and (single or len(row.cells) > 1)):
                yield row

    def _row_number(self, block: Block, index: int) -> int:
        return next(islice(self._data_rows(block), index, None), Row(block.first_row, [])).number

    def _joined(self, columns: dict[int, pa.Array]) -> pa.Array:
        return numbers.trimmed(pa.concat_arrays([*columns.values()]), self._options)

    def _numbers(self, block: Block, columns: dict[int, pa.Array]) -> Floats:
        cells = self._joined(columns)
        if self._decimal is None:
            names = [self.names[place] for place in columns]
            if found := numbers.decimal_mark_of(cells, names, self._separator, self._options):
                self._decimal = found
        mark, rows = self._decimal or ".", len(cells) // len(columns)
        if (index := numbers.first_unreadable(cells, mark)) is not None:
            raise self._stray(block, index % rows, [*columns][index // rows], cells[index].as_py())
        return _stack([numbers.parse(cells, mark)]).reshape(len(columns), rows)

    def _stray(self, block: Block, index: int, place: int, cell: str) -> InvalidInput:
        row, spell = self._row_number(block, index), self._options.spell
        if not numbers.looks_like_number(cell):
            advice = f"correct it, or if it means missing give {spell('na', 'WORD')}"
            if row == self._layout.first_row:
                advice += f"; {spell('skip_rows', self._options.skip_rows + 1)} leaves out a row of units"
        elif re.search(r"[^-+.,\w\s]|-$", cell):
            advice = "save the column as plain numbers, without currency, percent or accounting formats"
        else:
            advice = f"the decimal mark is {self.dialect.decimal!r} here, which {spell('decimal', 'MARK')} changes"
        return InvalidInput(
            "invalid_value",
            f"row {row}, column {excerpt(self.names[place])}: expected a number, got {excerpt(cell)}; {advice}",
        )

    def _uneven(self, row: Row) -> InvalidInput:
        spell = self._options.spell
        return InvalidInput(
            "shape_mismatch",
            f"row {row.number} has {len(row.cells)} cells separated by {self._separator!r}, and the table has "
            f"{self._layout.width} columns: {excerpt(self._separator.join(row.cells))}; correct it, or give "
            f"{spell('separator', 'NAME')}, {spell('header_row', 'N')} or, for notes at the end, "
            f"{spell('footer_rows', 'N')}",
        )


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _stack(columns: list[pa.Array]) -> Floats:
    values = np.empty((len(columns), len(columns[0])))
    copy_column(pa.concat_arrays(columns), values.reshape(-1))
    return values
