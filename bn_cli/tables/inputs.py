"""What a command reads: its file or parts, its progress, and its errors as failures."""

import argparse
import lzma
import os
import posixpath
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

import pyarrow as pa

import bn_client
from bn_cli.display import counted, print_note
from bn_cli.failure import Failure
from bn_cli.tables.formats import Hints, Opened, opened
from bn_core.columns import Features
from bn_core.errors import BatchNormError
from bn_core.options import Caller
from bn_tables.files.address import Address
from bn_tables.files.npy import NpyFile
from bn_tables.files.parts import OpenPart, PartedTable, PartFile
from bn_tables.files.stored import StoredFile
from bn_tables.options import CsvOptions, character_set, decimal_name, malformed, separator_name
from bn_tables.source import Table

T = TypeVar("T")

_THREADS = min(os.cpu_count() or 1, 3)  # each holds a few blocks, so more would cost memory
_UNREADABLE = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, BadZipFile, pa.ArrowException)


@dataclass
class Input:
    data: Table | NpyFile
    kind: str  # its format, as people call it
    share_read: Callable[[], float]
    options: CsvOptions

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
    """Open the command's file. An error within the block names it, and the part that was being read."""
    hints = Hints(_options(arguments), features, arguments.sheet, bool(getattr(arguments, "time", None)))
    opener = _Opener(arguments.file, hints)
    try:
        with opener.open() as found:
            yield Input(*found, hints.options)
    except (BatchNormError, bn_client.InvalidInput) as error:
        raise Failure(f"{opener.place}: {error.detail}") from None
    except _UNREADABLE as error:
        raise Failure(f"cannot read {opener.place}: {getattr(error, 'strerror', None) or error}") from None


def note_empty_rows(count: int) -> None:
    if count:
        print_note(
            f"left out {counted(count, 'empty row')}; if such a row is a sample whose values are all missing, as after "
            "a broken join, give --empty-rows keep, and otherwise --empty-rows skip"
        )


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


class _Opener:
    """Opens an address as one table, and knows which of its parts is being read."""

    def __init__(self, address: Address, hints: Hints) -> None:
        self._address, self._hints = address, hints
        self.place = str(address)

    @contextmanager
    def open(self) -> Iterator[Opened]:
        path = None if self._address.is_url else Path(self._address.text)
        if path and path.is_file():  # the usual case does without loading PyArrow's file systems
            with self._file(partial(pa.OSFile, os.fsencode(path))) as found:
                yield found
            return
        if path and path.exists() and not path.is_dir():
            raise Failure(f"{path} is not a regular file")
        from bn_tables.files.listing import list_files
        from bn_tables.files.partitions import partitions_of

        listing = list_files(self._address)
        openers = [partial(listing.filesystem.open_input_file, each) for each in listing.paths]
        if listing.folder is None:
            with self._file(openers[0]) as found:
                yield found
            return
        names = [posixpath.relpath(each, listing.folder) for each in listing.paths]
        parts = [
            PartFile(name, partial(self._part, name, open_file), partition)
            for name, open_file, partition in zip(names, openers, partitions_of(listing), strict=True)
        ]
        table = PartedTable(parts, self._hints.options)
        yield Opened(table, table.kind, table.share_read)

    @contextmanager
    def _file(self, open_file: Callable[[], pa.NativeFile]) -> Iterator[Opened]:
        with closing(StoredFile(open_file)) as file, opened(file, self._hints) as found:
            yield found

    @contextmanager
    def _part(self, name: str, open_file: Callable[[], pa.NativeFile]) -> Iterator[OpenPart]:
        self.place = f"{self._address}, part {name}"
        with self._file(open_file) as (data, kind, share_read):
            if isinstance(data, NpyFile):
                raise malformed("an .npy array is read alone, and not as a part")
            yield OpenPart(data, kind, share_read)
        self.place = str(self._address)  # not after an error, which is this part's


def _options(arguments: argparse.Namespace) -> CsvOptions:
    def checked(flag: str, check: Callable[[Any], object]) -> Any:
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
        checked("na", lambda words: [*map(_as_text, words)]),
        checked("encoding", character_set),
        arguments.short_rows,
        checked("comment", _as_text),
        caller=Caller.COMMAND,
    )


def _as_text(word: str) -> str:
    """Refuse the bytes that a shell can pass and that are not text."""
    return word.encode().decode()
