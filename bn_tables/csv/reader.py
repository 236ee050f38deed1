"""A CSV as numbers, block by block.

PyArrow converts a clean block straight to floats. A block that it refuses is read again as text, which either
makes sense of it or finds the cell to blame.
"""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bn_core.arrays import FLOAT64, Floats
from bn_core.arrow import copy_column
from bn_core.columns import EMPTY, Features, loosely
from bn_core.errors import InvalidInput, excerpt, listed
from bn_tables.csv import numbers
from bn_tables.csv.blocks import Block, Row, cut_blocks, head_of, utf8_chunks
from bn_tables.csv.footer import refuse_summary_row, without_footer
from bn_tables.csv.layout import find_layout
from bn_tables.csv.parser import BlockParser
from bn_tables.keys import from_text
from bn_tables.options import CsvOptions, Dialect, ambiguous, mark_missing
from bn_tables.source import Chunk, Mapper, T, Wanted, require_finite

_NO_MARK = "\x7f"  # as the decimal mark, it lets whole numbers through and nothing else
_MOST_WORDS_FOR_MISSING = 3  # a survey may have "refused", "unknown" and "n.a."; a column with more holds labels


class CsvTable:
    schema: pa.Schema | None = None

    def __init__(self, rewind: Callable[[], BinaryIO], options: CsvOptions, features: Features | None = None) -> None:
        """`rewind` gives the file from its start."""
        self._rewind, self._options = rewind, options
        head = head_of(utf8_chunks(rewind(), options))
        with self._minding_comments(head):
            self._layout = layout = find_layout(head, options, features)
        if layout.aligned and options.short_rows == "pad":
            raise ambiguous("among aligned columns, a short row does not show which value it lacks; write NA there")
        if options.comment and options.empty_rows == "keep" and layout.width + layout.trailing == 1:
            raise ambiguous("in a table of one column, comments cannot be left out while empty rows are kept")
        self._separator = layout.dialect.separator
        self._decimal = options.decimal_mark
        self._blank_row = re.compile(rb'(?:\A|[\r\n])[ \t"%b]+(?:[\r\n]|\Z)' % re.escape(self._separator.encode()))
        self.cells_per_row = layout.width + layout.trailing
        self._parser = BlockParser(layout, options)
        self.annotations: Mapping[str, str] = {}
        self.has_header = layout.header is not None
        self.names = layout.header or [str(place) for place in range(layout.width)]

    @property
    def dialect(self) -> Dialect:
        """Until a number has shown its decimal mark, that is the one usual with the separator."""
        usual = "," if self._separator == ";" else "."
        return replace(self._layout.dialect, decimal=self._decimal or usual, decimal_is_assumed=not self._decimal)

    def non_numeric(self) -> dict[int, str]:
        reasons, unseen = dict[int, str | None](), [*range(len(self.names))]
        for block in self._blocks():
            with self._minding_comments(block.text):
                cells = numbers.trimmed(self._cells(block, unseen)[0], self._options)
            verdicts = dict(zip(unseen, numbers.judge_columns(cells, len(unseen)), strict=True))
            reasons |= verdicts
            if not (unseen := [place for place, verdict in verdicts.items() if verdict == EMPTY]):
                break
        return {place: reason for place, reason in reasons.items() if reason}

    def key_cells(self, column: pa.Array, name: str) -> list[Any]:
        return from_text(column.to_pylist())

    def scan(self, wanted: Wanted, process: Callable[[Chunk], T], mapper: Mapper = map) -> Iterator[T]:
        def work(block: Block) -> tuple[Block, Floats, Floats, int, T]:
            with self._minding_comments(block.text):
                chunk = self._read(block, wanted)
            with np.errstate(all="ignore"):
                sums = chunk.values.sum(axis=1)
                gaps = np.isnan(sums)
                sums[gaps] = np.nansum(chunk.values[gaps], axis=1)
            if not np.isfinite(sums).all() or (gaps.any() and not wanted.allow_missing):
                require_finite(chunk, self.names, wanted, self._options)
            return block, chunk.values[:, -1:].flatten(), sums, chunk.values.shape[1], process(chunk)

        blocks, totals, rows = self._blocks(), np.zeros(len(wanted.places)), 0
        if self._parser.wide:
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
            block = block.without_comments(self._options.comment)
            block = block.unpadded() if self._layout.aligned else block
            yield without_footer(block, self._separator, self._options) if block.last else block

    @contextmanager
    def _minding_comments(self, text: bytes) -> Iterator[None]:
        try:
            yield
        except InvalidInput as error:
            if self._options.comment or not re.search(rb"(?m)^(\xef\xbb\xbf)?#(?!N/?A\b)", text):
                raise
            advice = f"if the lines that start with # are comments, give {self._options.spell('comment', '#')}"
            raise InvalidInput(error.code, f"{advice}. Otherwise: {error.detail}") from None

    def _read(self, block: Block, wanted: Wanted) -> Chunk:
        others = wanted.others
        plain_commas = self._separator == "," and b'"' not in block.text  # so no number has a comma in it
        mark = self._decimal or ("." if plain_commas else _NO_MARK)
        parsed = self._parser.parse(block.text, [(wanted.places, pa.float64()), (others, pa.string())], mark)
        values = _matrix(parsed[0], len(wanted.places)) if parsed else None
        if parsed is None or values is None or self._may_have_blank_rows(block, values):
            parsed = self._cells(block, wanted.places, others)
            values = self._numbers(block, numbers.trimmed(parsed[0], self._options), wanted)
        mark_missing(values, self._options.na_numbers, FLOAT64)
        rows = values.shape[1]
        texts = {place: parsed[1].slice(index * rows, rows) for index, place in enumerate(others)}
        if wanted.key is not None:
            self._require_keys(block, texts[wanted.key], wanted.key)
        return Chunk(values, texts, lambda row: self._row_number(block, row), self._empty_rows(block, rows))

    def _empty_rows(self, block: Block, samples: int) -> int:
        """Count the rows that `empty_rows=keep` would add to a block's samples, unless the caller has chosen."""
        if self._options.empty_rows or block.lines == samples:
            return 0
        if self.cells_per_row == 1 and not self._options.comment:  # here such a row is an empty line
            return (block.text.rstrip() if block.last else block.text).splitlines().count(b"")
        if not self._blank_row.search(block.text):
            return 0
        return sum(len(row.cells) > 1 and not row.filled for row in block.rows(self._separator))

    def _require_keys(self, block: Block, cells: pa.Array, place: int) -> None:
        """Refuse a key that is a word for missing, such as None, unless it is in quotes."""
        if not pc.any(numbers.are_missing(numbers.unpadded(cells), self._options)).as_py():
            return
        # The parser does not tell which cells were quoted, so those become another word before it sees them again.
        words = b"|".join(re.escape(word.encode()) for word in numbers.missing_words(self._options) if word)
        disguised = block._replace(text=re.sub(rb'(?i)" *(?:%b) *"' % words, b'"key"', block.text))
        keys = numbers.unpadded(self._cells(disguised, [place])[0])
        missing = pc.indices_nonzero(numbers.are_missing(keys, self._options))
        if len(missing):
            index = missing[0].as_py()
            word = keys[index].as_py()
            advice = f"; if {excerpt(word)} is a key, put it in double quotes" if word else ""
            row = self._row_number(block, index)
            raise InvalidInput("invalid_value", f"the key {excerpt(self.names[place])} in row {row} is missing{advice}")

    def _may_have_blank_rows(self, block: Block, values: Floats) -> bool:
        return bool(np.isnan(values[:, np.isnan(values[0])]).all(axis=0).any() and self._blank_row.search(block.text))

    def _cells(self, block: Block, *places: Sequence[int]) -> list[pa.Array]:
        """For each list of places, those columns end to end, as text."""
        groups = [(group, pa.string()) for group in places]
        cells = None if self._blank_row.search(block.text) else self._parser.parse(block.text, groups)
        cells = cells or self._parser.parse(self._evened(block), groups)
        if cells is None:
            raise InvalidInput("malformed_body", f"the rows from {block.first_row} on are not CSV")
        return cells

    def _evened(self, block: Block) -> bytes:
        """Without blank rows, and with as many trailing separators in each row."""
        width, text = self._layout.width, io.StringIO()
        writer = csv.writer(text, delimiter=self._separator)
        for row in self._data_rows(block):
            if self._options.short_rows == "pad":
                row.cells.extend([""] * (width - len(row.cells)))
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

    def _numbers(self, block: Block, cells: pa.Array, wanted: Wanted) -> Floats:
        places = wanted.places
        if not wanted.guessed:
            cells = numbers.booleans_as_digits(cells)
        if self._decimal is None:
            names = [self.names[place] for place in places]
            if found := numbers.decimal_mark_of(cells, names, self._separator, self._options):
                self._decimal = found
        mark, rows = self._decimal or ".", len(cells) // len(places)
        if (index := numbers.first_unreadable(cells, mark)) is not None:
            raise self._stray(block, index % rows, index // rows, cells, wanted)
        return _matrix(numbers.parse(cells, mark), len(places))

    def _stray(self, block: Block, index: int, column: int, cells: pa.Array, wanted: Wanted) -> InvalidInput:
        """The error for one of the block's rows in one of the wanted columns, which `cells` hold end to end."""
        rows, place = len(cells) // len(wanted.places), wanted.places[column]
        cell = cells[column * rows + index].as_py()
        row, spell = self._row_number(block, index), self._options.spell
        if self.has_header and loosely(cell.lstrip('\ufeff"')) == loosely(self.names[place]):
            advice = "the row repeats the header, as when files are joined; remove it"
        elif not numbers.looks_like_number(cell):
            neighbours = [cells[start + index].as_py() or "" for start in range(0, len(cells), rows)]
            may_be_units = row == self._layout.first_row and not any(map(numbers.looks_like_number, neighbours))
            words = numbers.words_among(cells.slice(column * rows, rows))
            advice = self._advice_on_words(words, place, wanted.guessed, may_be_units)
        elif re.search(r"[^-+.,\w\s]|-$", cell):
            advice = "save the column as plain numbers, without currency, percent or accounting formats"
        else:
            advice = f"the decimal mark is {self.dialect.decimal!r} here, which {spell('decimal', 'MARK')} changes"
        return InvalidInput(
            "invalid_value",
            f"row {row}, column {excerpt(self.names[place])}: expected a number, got {excerpt(cell)}; {advice}",
        )

    def _advice_on_words(self, words: list[str], place: int, guessed: bool, may_be_units: bool) -> str:
        spell = self._options.spell
        name = self.names[place].strip()
        exclude = spell("exclude", '"' + name.replace('"', '""') + '"' if re.search('[,"]', name) else name)
        if guessed and len(words) > _MOST_WORDS_FOR_MISSING:
            advice = f"with {listed(words[1:], 3)}, it looks like a column of labels, which {exclude} leaves out"
        else:
            advice = f"correct it, or if it means missing give {spell('na', 'WORD')}"
            advice += f"; if the column holds labels, {exclude} leaves it out" * guessed
        if may_be_units:
            advice += f"; {spell('skip_rows', self._options.skip_rows + 1)} leaves out a row of units"
        return advice

    def _uneven(self, row: Row) -> InvalidInput:
        spell, short = self._options.spell, len(row.cells) < self._layout.width and not self._layout.aligned
        padding = f"{spell('short_rows', 'pad')} if its last values are missing, " * short
        return InvalidInput(
            "shape_mismatch",
            f"row {row.number} has {len(row.cells)} cells separated by {self._separator!r}, and the table has "
            f"{self._layout.width} columns: {excerpt(self._separator.join(row.cells))}; correct it, or give "
            f"{padding}{spell('separator', 'NAME')}, {spell('header_row', 'N')} or, for notes at the end, "
            f"{spell('footer_rows', 'N')}",
        )


def _matrix(cells: pa.Array, columns: int) -> Floats:
    values = np.empty((columns, len(cells) // columns))
    copy_column(cells, values.reshape(-1))
    return values
