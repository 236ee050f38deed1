"""The file that `fit` or `transform` reads: its format, its progress, and its errors as failures."""

import argparse
import gzip
import os
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import pyarrow as pa

from bn_cli.failure import Failure
from bn_engine.errors import BatchNormError
from bn_tables.csv_reader import CsvTable
from bn_tables.names import Features
from bn_tables.npy_file import NpyFile
from bn_tables.options import CsvOptions, character_set, decimal_name, malformed, separator_name
from bn_tables.source import Table

T = TypeVar("T")

_THREADS = min(os.cpu_count() or 1, 3)  # each holds a few blocks, so more would cost memory
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"ARROW1": "an Arrow file",
    b'[{"': "JSON",
    b'{"': "JSON",
}
_COMPRESSIONS = {rb"BZh[1-9]1AY&": "bzip2", rb"\xfd7zXZ": "xz", rb"\(\xb5/\xfd": "zstd", rb'\x04"M\x18': "lz4"}


@dataclass
class Input:
    data: Table | NpyFile
    options: CsvOptions
    share_read: Callable[[], float]

    def tracked(self, results: Iterable[T]) -> Iterator[T]:
        """The same results, under a progress bar if someone is watching."""
        if not sys.stderr.isatty():
            yield from results
            return
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            task = progress.add_task("Reading", total=1)
            for result in results:
                progress.update(task, completed=self.share_read())
                yield result


@contextmanager
def open_input(arguments: argparse.Namespace, features: Features | None) -> Iterator[Input]:
    path, options = cast(Path, arguments.file), _options(arguments)
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise Failure(f"{path} is not a regular file")
    try:
        if path.is_dir():
            from bn_tables.parquet import ParquetTable, parts_in

            table = ParquetTable(parts_in(path))
            yield Input(table, options, table.share_read)
            return
        with path.open("rb") as file:
            yield _recognize(file, options, features)
    except BatchNormError as error:
        raise Failure(f"{path}: {error.detail}") from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise Failure(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def in_threads(work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """`map`, a few items ahead."""
    with ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _recognize(file: BinaryIO, options: CsvOptions, features: Features | None) -> Input:
    """By content, whatever the file is called."""
    magic, size = file.read(8), os.fstat(file.fileno()).st_size
    file.seek(0)

    def share_read() -> float:
        return file.tell() / max(size, 1)

    def rewind() -> BinaryIO:
        file.seek(0)
        return cast(BinaryIO, gzip.GzipFile(fileobj=file)) if magic.startswith(b"\x1f\x8b") else file

    if magic.startswith(b"\x93NUMPY"):
        return Input(NpyFile(file), options, share_read)
    if magic.startswith(b"PAR1") and not magic.decode("latin-1").isprintable():  # or a column is called PAR1
        from bn_tables.parquet import ParquetTable

        table = ParquetTable([Path(file.name)])
        return Input(table, options, table.share_read)
    for pattern, tool in _COMPRESSIONS.items():
        if re.match(pattern, magic):
            raise malformed(f"this is compressed with {tool}, and only gzip is read; unpack it with `{tool} -dk`")
    for start, kind in _OTHER_FORMATS.items():
        if magic.startswith(start):
            raise malformed(f"this is {kind}; save it as CSV, TSV, Parquet or .npy")
    return Input(CsvTable(rewind, options, features), options, share_read)


def _options(arguments: argparse.Namespace) -> CsvOptions:
    def checked(flag: str, check: Callable[[str], str]) -> Any:
        value = getattr(arguments, flag)
        try:
            return None if value is None else check(value)
        except ValueError as error:
            raise Failure(f"--{flag}: {error}; got {value!r}") from None

    return CsvOptions(
        checked("separator", separator_name),
        checked("decimal", decimal_name),
        arguments.header_row,
        arguments.skip_rows,
        arguments.footer_rows,
        arguments.empty_rows,
        checked("na", lambda word: word.encode().decode()),  # a shell can pass bytes that are not text
        checked("encoding", character_set),
        arguments.short_rows,
        checked("comment", lambda word: word.encode().decode()),
        as_flags=True,
    )
