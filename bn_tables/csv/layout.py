"""Where a CSV's table is: its separator, its header, and the row at which the data starts."""

import codecs
import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

from bn_core.arrays import MAX_FEATURES
from bn_core.columns import Features
from bn_core.errors import excerpt
from bn_core.names import MISSING_WORDS
from bn_tables.csv.blocks import Block, Row
from bn_tables.csv.numbers import looks_like_number
from bn_tables.options import CsvOptions, Dialect, ambiguous, malformed

_SEPARATORS = "\t;|,"  # on equal evidence the rarer one wins: commas also come in numbers and in prose
_SEPARATOR_LINE = re.compile(rb'"?sep=([\t;|, ])"?[\t;|,]*(?:\r|\n|\Z)', re.IGNORECASE)
_SPACED = re.compile(r"[0-9] +[-+]?[0-9]")
_SAMPLE_ROWS = 60
_SAMPLE_CELLS = 1 << 12
_MOST_COLUMNS = 2 * MAX_FEATURES
_YEARS = range(1900, 2100)
_FEWEST_STEPS = 8  # fewer whole numbers rise by chance


class Layout(NamedTuple):
    dialect: Dialect  # its decimal mark is for the numbers to settle
    header: list[str] | None
    width: int
    trailing: int  # separators after the last column
    first_row: int
    aligned: bool = False  # its columns are padded with spaces


def find_layout(head: bytes, options: CsvOptions, features: Features | None) -> Layout:
    """From the text's head. Known features make the header easy to find."""
    text = head.removeprefix(codecs.BOM_UTF8)
    declared = _SEPARATOR_LINE.match(text)
    block = Block(text, 1).from_row(2) if declared else Block(text, 1)
    block = block.without_comments(options.comment)
    if options.header_row:
        block = block.from_row(max(options.header_row, block.first_row))
    given = options.separator_character or (declared and declared[1].decode())
    candidates = given or [s for s in _SEPARATORS if s.encode() in text] or ","
    sample = max((_Sample(block, separator, features) for separator in candidates), key=_Sample.evidence)
    if not sample.rows:
        raise malformed(f"there is no row {options.header_row}" if options.header_row else "the table is empty")

    aligned = sample.separator == " " and _is_aligned(block, options, features)
    if aligned:
        sample = _Sample(block := block.unpadded(), " ", features)
    header = sample.header(options)
    below = header.number + options.skip_rows if header else 0
    body = [row for row in sample.rows if row.number > below]
    if header and _has_row_names(block, header, body):
        header = header._replace(cells=["", *header.cells])
    first_row = sample.row_after(header) + options.skip_rows if header else body[0].number + options.skip_rows
    width = _used(header) if header else max(map(_used, body))
    if header and width < len(header.cells):  # columns without names count if they have values
        width = min(max([width, *map(_used, body)]), len(header.cells))
    elif not header:  # a longer row further down is an error, not a wider table
        width = min(width, len(body[0].cells))
    trailing = max(len(body[0].cells) - width, 0) if body else 0
    if width + trailing > _MOST_COLUMNS:
        raise malformed(f"the table has {width + trailing} columns; at most {_MOST_COLUMNS} are read")
    if width == 1 and not given and (spaced := next((row for row in body if _SPACED.search(row.cells[0])), None)):
        raise ambiguous(
            f"the space in row {spaced.number} ({_quote(spaced)}) may separate columns or thousands; give "
            f"{options.spell('separator', 'space')}, or {options.spell('separator', 'semicolon')} for one column"
        )
    line_break = re.search(rb"\r\n?|\n", text)
    dialect = Dialect(
        sample.separator,
        newline=line_break[0].decode() if line_break else "\n",
        byte_order_mark=len(text) < len(head),
        separator_line=bool(declared),
    )
    return Layout(
        dialect, header and [_unquoted(cell) for cell in header.cells[:width]], width, trailing, first_row, aligned
    )


class _Sample:
    """The first rows that are not blank, as one separator splits them."""

    def __init__(self, block: Block, separator: str, features: Features | None) -> None:
        self.separator = separator
        self.rows: list[Row] = []
        self._starts: list[int] = []
        cells = 0
        for row in islice(block.rows(separator), 100 * _SAMPLE_ROWS):
            self._starts.append(row.number)
            if len(self.rows) == _SAMPLE_ROWS or (cells > _SAMPLE_CELLS and len(self.rows) > 7):
                break
            if row.filled:
                self.rows.append(row)
                cells += len(row.cells)
        self._known = [sum(_unquoted(cell) in features for cell in row.cells) for row in self.rows] if features else []
        for index, known in enumerate(self._known):  # a stray number that is also a feature's name makes no header
            if (
                features
                and known < len(features.names)
                and all(map(looks_like_number, filter(None, self.rows[index].cells)))
            ):
                self._known[index] = known * (index == 0 and 2 * known > len(self.rows[index].cells))

    def evidence(self) -> tuple[int, bool, bool, int]:
        """How much this looks like the right separator."""
        widths = Counter(len(row.cells) for row in self.rows)
        agreeing, width = max(((count, width) for width, count in widths.items()), default=(0, 0))
        first = next((row for row in self.rows if _used(row) > 1 and len(row.cells) >= width - 1), None)
        named = width > 1 and first is not None and not any(map(looks_like_number, first.cells))
        whole = sum(any(map(looks_like_number, row.cells)) for row in self.rows)  # a wrong split leaves none
        return max(self._known, default=0), width > 1 and whole > 0, named, agreeing if width > 1 else 0

    def row_after(self, row: Row) -> int:
        beyond = row.number + 1 + sum(cell.count("\n") for cell in row.cells)
        return next((start for start in self._starts if start > row.number), beyond)

    def header(self, options: CsvOptions) -> Row | None:
        if options.header_row is not None:
            return self.rows[0] if options.header_row else None
        if any(self._known):
            return self.rows[self._known.index(max(self._known))]
        above = self.rows[: self._first_data()]
        if not above:
            self._require_data(self.rows[0], options)
            return None
        header = max(reversed(above), key=lambda row: row.filled)
        # pandas and R leave the first name empty, so a row of units can be fuller than the header above it.
        others = [
            row for row in above[: above.index(header)] if row.filled + (not row.cells[0].strip()) >= header.filled
        ]
        if others and self.row_after(others[-1]) == header.number:  # a blank row would set a title apart
            raise ambiguous(
                f"the header may be row {others[-1].number} ({_quote(others[-1])}) or row {header.number} "
                f"({_quote(header)}); give {options.spell('header_row', 'N')}, and {options.spell('skip_rows', 1)} "
                "if a row of units follows it"
            )
        return header

    def _first_data(self) -> int:
        """The first row that has numbers, or gaps, in the columns where the later rows have numbers."""
        later = self.rows[len(self.rows) // 2 :]
        numbers = Counter(place for row in later for place, cell in enumerate(row.cells) if looks_like_number(cell))
        most = max(numbers.values(), default=0)
        numeric = [place for place, count in numbers.items() if 2 * count >= most]
        if not numeric:
            return 1
        for index, row in enumerate(self.rows):
            cells = [row.cells[place].strip() if place < len(row.cells) else "?" for place in numeric]
            found = sum(map(looks_like_number, cells))
            gaps = sum(cell in MISSING_WORDS for cell in cells)
            marked_missing = gaps == len(cells) and any(cells)
            if marked_missing or (found and 2 * (found + gaps) >= len(cells) and not self._is_title(index)):
                return index
        return 1

    def _is_title(self, index: int) -> bool:
        """Whether a row with a number in it, such as 'Year:,2024', stands above a fuller row of names."""
        row = self.rows[index]
        return not looks_like_number(row.cells[0]) and any(
            later.filled > row.filled
            and not any(looks_like_number(c) or c in MISSING_WORDS for c in later.cells[: _used(later)])
            for later in self.rows[index + 1 : index + 8]
        )

    def _require_data(self, row: Row, options: CsvOptions) -> None:
        """Refuse a first row whose numbers may be names: years, pandas' 0, 1, 2, wavelengths, or any among words."""
        cells = [cell.strip() for cell in row.cells[: _used(row)]]
        words = any(not looks_like_number(cell) and cell not in MISSING_WORDS for cell in cells)
        years = len(cells) > 1 and all(c.isdecimal() and len(c) == 4 and int(c) in _YEARS for c in cells)
        fractions = any("." in cell for later in self.rows[1:] for cell in later.cells)
        counted = fractions and [cell for cell in cells if cell] == [str(i) for i in range(row.filled)]
        steps = [float(cell) for cell in cells if cell.isdecimal()]
        rising = fractions and len(steps) == row.filled >= _FEWEST_STEPS and steps == sorted(set(steps))
        if words or years or counted or rising:
            raise ambiguous(
                f"row {row.number} ({_quote(row)}) may be names or data; give "
                f"{options.spell('header_row', row.number)} for names, or {options.spell('header_row', 0)} for data"
            )


def _is_aligned(block: Block, options: CsvOptions, features: Features | None) -> bool:
    """Two spaces may also stand around an empty cell. But then no name has them, and the rows need them to be even."""
    unpadded = _Sample(block.unpadded(), " ", features)
    header = unpadded.header(options)
    if header and b"  " in block.from_row(header.number).before_row(header.number + 1).text:
        return True
    widths = {len(row.cells) for row in unpadded.rows if not header or row.number >= header.number}
    return len(widths) == 1 and block.unpadded() != block


def _has_row_names(block: Block, header: Row, body: list[Row]) -> bool:
    """R's write.table quotes them, and gives their column no place in the header."""
    return bool(body) and all(
        _used(row) == len(row.cells) == len(header.cells) + (row is not header)
        and block.from_row(row.number).text.startswith(b'"')
        for row in (header, *body[:8])
    )


def _used(row: Row) -> int:
    """The cells up to the last that holds something."""
    return next((place + 1 for place in reversed(range(len(row.cells))) if row.cells[place].strip()), 0)


def _unquoted(name: str) -> str:
    """In `a, "b"` the space keeps the quotes from being read as quotes."""
    inner = name.strip()
    return inner[1:-1] if name[:1] == " " and len(inner) > 1 and inner[0] == inner[-1] == '"' else name


def _quote(row: Row) -> str:
    return excerpt(", ".join(row.cells[:8]))
