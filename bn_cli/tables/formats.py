"""Which reader a file takes. That goes by its content, whatever the file is called."""

import gzip
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from typing import BinaryIO, NamedTuple, cast
from zipfile import BadZipFile, ZipFile, ZipInfo

import pyarrow as pa

from bn_cli.extras import optional
from bn_core.columns import Features
from bn_core.errors import excerpt, listed
from bn_tables.arrow.claims import FILE_MAGIC, STREAM_MAGIC
from bn_tables.csv.reader import CsvTable
from bn_tables.files.npy import NpyFile
from bn_tables.files.stored import StoredFile
from bn_tables.files.workbook import WORKBOOK_ENTRY, write_sheet
from bn_tables.options import CsvOptions, malformed
from bn_tables.source import Table

CSV, PARQUET, ARRAY = "CSV", "Parquet", "an .npy array"

_HEAD_BYTES = 512  # as far as a tar archive's mark
_NPY, _ZIP, _GZIP = rb"\x93NUMPY", rb"PK\x03\x04", rb"\x1f\x8b"
_PARQUET = rb"PAR1.{0,3}[\x00-\x08\x0e-\x1f]"  # without a control character, a column is called PAR1
_ARROW = re.escape(FILE_MAGIC + b"\0\0") + b"|" + re.escape(STREAM_MAGIC)
_ZSTANDARD = rb"\(\xb5/\xfd|[P-_]\*M\x18"  # the second is a frame to skip, which pzstd starts with
_UNREAD_COMPRESSIONS = {rb"BZh[1-9]1AY&": "bzip2", rb"\xfd7zXZ": "xz", rb'\x04"M\x18': "lz4"}
_UNREAD_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an Excel workbook of the old kind (.xls), or one with a password",
    rb"FEA1.{0,4}\0": "a Feather file of version 1",
    rb"ORC[\x00-\x08\x11-\x1f]|ORC\n[\x00-\x1f]": "an ORC file",
    rb"Obj\x01": "an Avro file",
    rb"SQLite format 3\0": "a SQLite database",
    rb"\x89HDF": "an HDF5 file",
    rb"\x80[\x02-\x05]": "a pickle",
    rb".{257}ustar(\x0000|  \0)": "a tar archive",
}
_UNREAD_ARCHIVES = {
    "xl/workbook.bin": "a binary Excel workbook (.xlsb)",
    "META-INF/manifest.xml": "an OpenDocument file",
}
_SAVE_AS = "save it as CSV, Parquet, Arrow, JSON Lines, .xlsx or .npy"


@dataclass(frozen=True)
class Hints:
    """What the caller has said about the file."""

    options: CsvOptions
    features: Features | None  # that its header is expected to have
    sheet: str | None
    has_time: bool  # whether a column says when each row happened


class Opened(NamedTuple):
    data: Table | NpyFile
    kind: str  # its format, as people call it
    share_read: Callable[[], float]


@contextmanager
def opened(file: StoredFile, hints: Hints) -> Iterator[Opened]:
    head = file.rewind().read(_HEAD_BYTES)
    entries = _entries(file) if _starts(head, _ZIP) else []
    if not any(entry.filename == WORKBOOK_ENTRY for entry in entries):
        if hints.sheet is not None:
            raise malformed("--sheet is for an Excel workbook, and this is none")
        yield _packed_text(file, _only_table(entries), hints) if entries else _plain(file, head, hints)
        return
    with tempfile.TemporaryFile() as text:
        openpyxl, archive = optional("openpyxl", "excel"), ZipFile(file.rewind())
        write_sheet(openpyxl, archive, hints.sheet, hints.options, text, rounds_times=hints.has_time)
        size = text.tell()

        def rewind() -> BinaryIO:
            text.seek(0)
            return text

        options = replace(hints.options, separator="comma", encoding="utf-8", decimal=hints.options.decimal or "point")
        table = CsvTable(rewind, options, hints.features)
        yield Opened(table, "an Excel workbook", lambda: 1.0 if text.closed else text.tell() / size)


def _plain(file: StoredFile, head: bytes, hints: Hints) -> Opened:
    if _starts(head, _NPY):
        return Opened(NpyFile(file.rewind(), hints.options.na_numbers), ARRAY, file.share_read)
    if _starts(head, _PARQUET):
        from bn_tables.arrow.parquet import ParquetTable

        parquet = ParquetTable(file.rewind(), hints.options)
        return Opened(parquet, PARQUET, parquet.share_read)
    if _starts(head, _ARROW):
        from bn_tables.arrow.ipc import ArrowTable

        arrow = ArrowTable(file.rewind(), hints.options)
        return Opened(arrow, "Arrow", arrow.share_read)
    if _starts(head, _GZIP):
        return _text(file, lambda: cast(BinaryIO, gzip.GzipFile(fileobj=file.rewind(), mode="rb")), " in gzip", hints)
    if _starts(head, _ZSTANDARD):
        return _text(file, lambda: pa.CompressedInputStream(file.rewind(), "zstd"), " in Zstandard", hints)
    return _text(file, file.rewind, "", hints)


def _entries(file: StoredFile) -> list[ZipInfo]:
    try:
        return ZipFile(file.rewind()).infolist()
    except (BadZipFile, NotImplementedError, OSError, ValueError):
        raise malformed("this starts as an Excel workbook or a zip archive does, but is cut short or damaged") from None


def _only_table(entries: list[ZipInfo]) -> ZipInfo:
    """The one file of a zip archive, apart from the notes that macOS adds."""
    for entry in entries:
        if entry.filename in _UNREAD_ARCHIVES:
            raise malformed(f"this is {_UNREAD_ARCHIVES[entry.filename]}; {_SAVE_AS}")
    files = [entry for entry in entries if not (entry.is_dir() or PurePosixPath(entry.filename).name.startswith("."))]
    if len(files) != 1:
        names = listed([entry.filename for entry in files]) or "none"
        raise malformed(f"a zip archive is read if it holds one file, and this has {names}; unpack it")
    return files[0]


def _packed_text(file: StoredFile, entry: ZipInfo, hints: Hints) -> Opened:
    def rewind() -> BinaryIO:
        try:
            return cast(BinaryIO, ZipFile(file.rewind()).open(entry.filename))
        except RuntimeError as error:  # a password, or a compression that Python lacks
            raise malformed(f"cannot unpack {excerpt(entry.filename)} from the zip archive: {error}") from None

    return _text(file, rewind, " in zip", hints)


def _text(file: StoredFile, rewind: Callable[[], BinaryIO], packing: str, hints: Hints) -> Opened:
    head = rewind().read(_HEAD_BYTES)
    _refuse_binary(head)
    start = head.decode(hints.options.encoding, "ignore").lstrip("\ufeff \t\r\n")
    if re.match(r'\[\s*(\{\s*"|\[\s*[-0-9"])|\{\s*\n\s*"', start):
        raise malformed("this is one JSON document; save it as JSON Lines, with one object on each line")
    if re.match(r'((#|//|/\*|```).*\n\s*)*\{\s*["}]', start):  # its reader names the line of a comment
        from bn_tables.arrow.json_lines import JsonLinesTable

        return Opened(JsonLinesTable(rewind, file.share_read, hints.options), f"JSON Lines{packing}", file.share_read)
    return Opened(CsvTable(rewind, hints.options, hints.features), CSV + packing, file.share_read)


def _refuse_binary(head: bytes) -> None:
    if any(map(partial(_starts, head), (_NPY, _PARQUET, _ARROW, _ZIP, _GZIP, _ZSTANDARD))):
        raise malformed("only CSV and JSON Lines are read from within a compressed file; unpack it")
    for pattern, tool in _UNREAD_COMPRESSIONS.items():
        if _starts(head, pattern):
            raise malformed(f"this is compressed with {tool}, not gzip, Zstandard or zip; unpack it with `{tool} -dk`")
    for pattern, kind in _UNREAD_FORMATS.items():
        if _starts(head, pattern):
            raise malformed(f"this is {kind}; {_SAVE_AS}")


def _starts(head: bytes, pattern: bytes) -> bool:
    return bool(re.match(pattern, head, re.DOTALL))
