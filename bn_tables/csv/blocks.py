"""CSV text cut into blocks of whole rows, which parse on their own and know their place in the file."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from functools import cache
from typing import BinaryIO, NamedTuple

import numpy as np

from bn_tables.options import CsvOptions, malformed

BLOCK_BYTES = 1 << 20
LONGEST_ROW = 1 << 22
_HEAD_ROWS = 8

csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_ROW))


class Row(NamedTuple):
    number: int  # its line in the file, from 1
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


class Block(NamedTuple):
    text: bytes  # UTF-8
    first_row: int
    last: bool = False

    @property
    def lines(self) -> int:
        return _count_lines(self.text) + (self.text[-1:] not in b"\r\n")

    def rows(self, separator: str) -> Iterator[Row]:
        """Slowly, for a look at a few rows or at what PyArrow refused."""
        lines = io.TextIOWrapper(io.BytesIO(self.text), "utf-8", errors="surrogateescape", newline="")
        reader, number = csv.reader(lines, delimiter=separator), self.first_row
        for cells in reader:
            yield Row(number, cells)
            number = self.first_row + reader.line_num

    def from_row(self, number: int) -> "Block":
        lines = io.TextIOWrapper(io.BytesIO(self.text), "latin-1", newline="")
        skipped = sum(len(line) for _, line in zip(range(self.first_row, number), lines, strict=False))
        return Block(self.text[skipped:], number, self.last)

    def without_comments(self, mark: str | None) -> "Block":
        """Their lines stay, empty, so that rows keep their numbers."""
        return self._outside_quotes(rb"(?<![^\r\n])[ \t]*%b[^\r\n]*" % re.escape(mark.encode())) if mark else self

    def unpadded(self) -> "Block":
        """With one space between aligned columns, and none around them."""
        return self._outside_quotes(rb"(?<![^\r\n]) ++| ++(?![^\r\n])|(?<= ) ++")

    def _outside_quotes(self, dropped: bytes) -> "Block":
        quoted = rb'(?<![^\t;|, \r\n])"(?:[^"]++|"")*+"'
        return self._replace(text=re.sub(rb"(%b)|%b" % (quoted, dropped), rb"\1", self.text))

    def before_row(self, number: int) -> "Block":
        return self._replace(text=self.text[: len(self.text) - len(self.from_row(number).text)])


def utf8_chunks(file: BinaryIO, options: CsvOptions) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(options.encoding)()
    try:
        while chunk := file.read(BLOCK_BYTES):
            text = decoder.decode(chunk).encode()
            if b"\0" in text:
                raise UnicodeError("it has NUL characters")
            yield text
        decoder.decode(b"", True)
    except UnicodeError as error:
        raise malformed(
            f"the table is not {options.encoding} text ({error}); save it as CSV in UTF-8, or name the encoding that "
            "it was saved in, since another would garble its names. Excel's depends on the language of Windows: cp932 "
            "for Japanese, gbk for Chinese, cp949 for Korean, cp1251 for Cyrillic, cp1250 for Central Europe, and "
            f"for Western Europe {options.spell('encoding', 'cp1252')}. "
            f"Its Unicode Text is {options.spell('encoding', 'utf-16')}"
        ) from None


def head_of(chunks: Iterator[bytes]) -> bytes:
    """Enough of the text to hold the header and a few rows, however wide."""
    head = b""
    for chunk in chunks:
        head += chunk
        if _count_lines(head) > _HEAD_ROWS or len(head) > LONGEST_ROW:
            break
    return head


def cut_blocks(chunks: Iterator[bytes], separator: str) -> Iterator[Block]:
    """The last block is never a sliver, so that it holds the whole of any footer."""
    held, rest, row = b"", b"", 1
    for chunk in chunks:
        rest += chunk
        if len(rest) < BLOCK_BYTES:
            continue
        end = _end_of_rows(rest, separator)
        if end:
            if held:
                yield Block(held, row)
                row += _count_lines(held)
            held, rest = rest[:end], rest[end:]
        elif len(rest) > LONGEST_ROW:
            raise malformed(f"row {row + _count_lines(held)} runs on for over 4 MiB; is a quote left open?")
    closed = _closed_length(rest, len(rest), separator)
    if closed < len(rest):
        raise malformed(f"row {row + _count_lines(held + rest[:closed])} opens a quote that is never closed")
    yield Block(held + rest, row, last=True)


def _end_of_rows(text: bytes, separator: str) -> int:
    """Just after the last line break that is outside quotes."""
    end = text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1  # a CR at the very end may be half of a CRLF
    return _closed_length(text, end, separator)


def _closed_length(text: bytes, end: int, separator: str) -> int:
    """How far the text runs before a row whose quote stays open."""
    if text.find(b'"', 0, end) < 0:
        return end
    match = _closed_rows(separator).match(text, 0, end)
    assert match
    return match.end()


@cache
def _closed_rows(separator: str) -> re.Pattern[bytes]:
    # A quote opens only at the start of a cell. One that spans lines must also close at the end of a cell:
    # otherwise two stray quotes would swallow the rows between them.
    inside = b"[^%b\r\n]" % re.escape(separator.encode())
    quoted = rb'"(?:[^"\r\n]++|"")*+"|"(?:[^"]++|"")*+"(?!%b)' % inside
    return re.compile(rb'(?:(?:[^"\r\n]++|(?<=%b)"|%b)*+(?:[\r\n]|\Z))*+' % (inside, quoted))


def _count_lines(text: bytes) -> int:
    feeds = np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n"))
    return int(feeds) or text.count(b"\r")
