"""Numbers as people write them: either decimal mark, grouped thousands, and the words for a missing value."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bn_core.arrays import Array
from bn_core.arrow import copy_column, text_array
from bn_core.columns import BOOLEANS, EMPTY
from bn_core.errors import excerpt
from bn_core.names import MISSING_WORDS
from bn_tables.options import CsvOptions, ambiguous

_BOOLEANS = ["false", "true"]
_SPACES = " \t\xa0\u2009\u202f"
_GROUPING = {".": ",", ",": "."}
_OTHER_GROUPING = " \xa0\u2009\u202f'\u2019"


def _grammar(mark: str) -> str:
    group = f"[{_GROUPING[mark]}{_OTHER_GROUPING}]"
    grouped = rf"[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:{group}[0-9]{{2}})+{group}[0-9]{{3}}"  # or lakhs
    digits = rf"(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    return rf"[-+−]?(?:{digits}|(?i:inf|infinity))"


_NUMBER = {mark: f"^{_grammar(mark)}$" for mark in _GROUPING}
_ORNAMENT = f"[-+(){_SPACES}$€£¥₹%]*"
# Meant as a number, even if it cannot be read as one: 12%, $5 or (3.50).
_NUMBER_LIKE = f"^{_ORNAMENT}(?:{_grammar('.')}|{_grammar(',')}){_ORNAMENT}$"
_is_number_like = re.compile(_NUMBER_LIKE).match


def looks_like_number(cell: str) -> bool:
    return len(cell) < 400 and bool(_is_number_like(cell.strip().strip('"')))


def missing_words(options: CsvOptions) -> list[str]:
    return [*MISSING_WORDS, *options.na_words]


def unpadded(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(cells, _SPACES + '"')  # quotes are still there if a space came before them


def are_missing(cells: pa.Array, options: CsvOptions) -> pa.Array:
    return pc.is_in(pc.ascii_lower(cells), text_array([word.lower() for word in missing_words(options)]))


def trimmed(cells: pa.Array, options: CsvOptions) -> pa.Array:
    """Without surrounding spaces, and with null for what is missing."""
    cells = unpadded(cells)
    return pc.if_else(are_missing(cells, options), pa.nulls(1, pa.string())[0], cells)


def booleans_as_digits(cells: pa.Array) -> pa.Array:
    """Trimmed cells with 0 for false and 1 for true, in any letter case."""
    digits = pc.index_in(pc.ascii_lower(cells), text_array(_BOOLEANS))
    return cells if digits.null_count == len(digits) else pc.coalesce(digits.cast(pa.string()), cells)


def words_among(cells: pa.Array) -> list[str]:
    """The distinct trimmed cells that are not meant as numbers."""
    words: list[str] = cells.filter(pc.invert(pc.match_substring_regex(cells, _NUMBER_LIKE))).unique().to_pylist()
    return words


def first_unreadable(cells: pa.Array, mark: str) -> int | None:
    places = pc.indices_nonzero(pc.invert(pc.match_substring_regex(cells, _NUMBER[mark])))
    return int(places[0].as_py()) if len(places) else None


def parse(cells: pa.Array, mark: str) -> pa.Array:
    """Trimmed cells, all of them readable, as float64."""
    cells = pc.replace_substring_regex(cells, f"[{_GROUPING[mark]}{_OTHER_GROUPING}]", "")
    return pc.replace_substring(pc.replace_substring(cells, mark, "."), "−", "-").cast(pa.float64())


def decimal_mark_of(cells: pa.Array, names: list[str], separator: str, options: CsvOptions) -> str | None:
    """The mark that trimmed cells prove, or None if they have none. Cells such as 1,234 alone prove nothing.

    `cells` hold the named columns end to end.
    """
    marked = cells.filter(pc.match_substring_regex(cells, "[.,]"))
    point, comma = (pc.match_substring_regex(marked, _NUMBER[mark]) for mark in ".,")
    points, commas = _count(pc.and_not(point, comma)), _count(pc.and_not(comma, point))
    doubtful = marked.filter(pc.and_(point, comma))
    if points or commas:
        mark = "." if points >= commas else ","
        doubtful = doubtful.filter(pc.match_substring(doubtful, _GROUPING[mark]))
        # One stray 2,5 must not turn every 3.125 into thousands. A number such as 1.234,5 does show that they are.
        shown = _count(pc.match_substring_regex(marked, "[.,].*[.,]"))
        quoted = separator == "," and mark == "."  # a comma within a cell was put there on purpose
        if shown or quoted or len(doubtful) < max(points, commas):
            return mark
    elif not len(doubtful):
        return None
    elif _count(pc.match_substring(doubtful, ".")) and _points_are_decimal(cells, len(names), separator):
        return "."
    example = doubtful[0].as_py()
    name = names[_flags(pc.equal(cells, doubtful[0]), len(names)).any(axis=1).argmax()]
    raise ambiguous(
        f"{excerpt(example)} in column {excerpt(name)} may have a decimal mark or a thousands separator, and the other "
        f"numbers do not settle which; give {options.spell('decimal', 'point')} or {options.spell('decimal', 'comma')}"
    )


def judge_columns(cells: pa.Array, count: int) -> list[str | None]:
    """Why each column is not numeric: EMPTY, another reason, or None. A few words among numbers leave it numeric.

    `cells` are trimmed, and hold `count` columns end to end, so that a wide table takes no more calls than a narrow.
    """
    present = _flags(cells.is_valid(), count)
    words = present & ~_matching(cells, _NUMBER_LIKE, count)
    codes = _matching(cells, "^0[0-9]+$", count) & ~_matching(cells, "[.,]", count).any(axis=1, keepdims=True)
    rows = present.shape[1]

    def judge(column: int) -> str | None:
        own, values, wordy = cells.slice(column * rows, rows), present[column].sum(), words[column].sum()
        if not values:
            return EMPTY
        if 2 * wordy > values:
            distinct = own.filter(pa.Array.from_buffers(pa.bool_(), rows, [None, _bits(words[column])])).unique()
            if wordy == values and not words_among(booleans_as_digits(distinct)):
                return BOOLEANS
            if wordy == values or len(distinct) > 1:
                return f"text, such as {excerpt(distinct[0].as_py(), 30)}"
        if codes[column].any():
            return f"codes with leading zeros, such as {excerpt(own[int(codes[column].argmax())].as_py(), 30)}"
        return None

    return [*map(judge, range(count))]


def _points_are_decimal(cells: pa.Array, count: int, separator: str) -> bool:
    """Whether 1.234 is safely below 2. Where thousands are grouped by points, cells are not separated by commas,
    and a column of whole numbers has some without a point: 950, 1.234."""
    if separator in ",;":
        return separator == ","
    pointed, whole = (_matching(cells, pattern, count).any(axis=1) for pattern in ("[.]", "^[^.]+$"))
    return not (pointed & whole).any()


def _count(flags: pa.Array) -> int:
    return int(pc.sum(flags).as_py() or 0)


def _matching(cells: pa.Array, pattern: str, count: int) -> Array:
    return _flags(pc.match_substring_regex(cells, pattern), count)


def _flags(flags: pa.Array, count: int) -> Array:
    """As [columns, rows], with False for null."""
    numbers = np.empty(len(flags), np.float32)
    copy_column(flags, numbers)
    found: Array = numbers.reshape(count, len(flags) // count) == 1
    return found


def _bits(flags: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
