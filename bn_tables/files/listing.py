"""The files that a folder, a glob or a URL stands for."""

import errno
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from bn_core.errors import excerpt
from bn_tables.files.address import Address
from bn_tables.options import malformed

_WILDCARD = re.compile(r"[*?[]")
_NOTES = ("_", ".")  # as Spark and Dask start the names of what is no part, such as _SUCCESS
_ROWLESS_WHEN_EMPTY = (".json", ".jsonl", ".ndjson")  # they have no header, so Spark writes no bytes for no rows
_TABLE_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", ".hoodie_partition_metadata": "Hudi"}
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-.+)(\.gz)?\.metadata\.json(\.gz)?")


class Listing(NamedTuple):
    filesystem: FileSystem
    paths: list[str]
    folder: str | None  # that the paths are parts of; None if the address is one file's


def list_files(address: Address) -> Listing:
    filesystem, path = _resolved(address)
    found = filesystem.get_file_info(path)
    if found.is_file:
        return Listing(filesystem, [path], None)
    wildcard = _WILDCARD.search(path)
    if found.type == FileType.Directory:
        folder, pattern = path, []
    elif wildcard:
        folder = posixpath.dirname(path[: wildcard.start()])
        pattern = path[len(folder) :].strip("/").split("/")
    else:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    _refuse_enclosing_table(filesystem, folder)
    paths = sorted(set(_matches(filesystem, folder, pattern)), key=_natural_order)
    if not paths:
        raise malformed("no file matches" if pattern else "the folder has no files to read")
    return Listing(filesystem, paths, folder)


def _resolved(address: Address) -> tuple[FileSystem, str]:
    if not address.is_url:
        return LocalFileSystem(), Path(os.path.normpath(Path(address.text).absolute())).as_posix()
    try:
        filesystem, path = FileSystem.from_uri(address.text)
    except (pa.ArrowException, ValueError, ImportError) as error:
        raise malformed(f"PyArrow cannot open this URL: {str(error).replace(address.text, str(address))}") from None
    return filesystem, path.rstrip("/")


def _matches(filesystem: FileSystem, folder: str, pattern: list[str]) -> Iterator[str]:
    """The files that match the rest of a glob. With none left, those of the folder and its partitions."""
    entries = _entries(filesystem, folder)
    _refuse_table_format(filesystem, folder, entries)
    wanted, rest = (pattern[0], pattern[1:]) if pattern else ("*", [])
    if wanted == "**":
        yield from _matches(filesystem, folder, rest or ["*"])
        rest = pattern
    for entry in entries:
        name = entry.base_name
        is_folder = entry.type == FileType.Directory
        is_note = name.startswith(_NOTES) and not wanted.startswith(_NOTES) and not (is_folder and _is_partition(name))
        if is_note or not fnmatchcase(name, wanted):
            continue
        if is_folder and not pattern and "=" not in name:
            raise malformed(
                f"the subfolder {excerpt(name)} is no partition, such as shop=a; "
                "to read the files of all subfolders as one table, give a glob such as 'FOLDER/**/*.parquet'"
            )
        if is_folder:
            yield from _matches(filesystem, entry.path, rest)
        elif not rest and not (entry.size == 0 and name.lower().endswith(_ROWLESS_WHEN_EMPTY)):
            yield entry.path


def _is_partition(name: str) -> bool:
    return "=" in name and not name.startswith(".")


def _entries(filesystem: FileSystem, folder: str) -> list[FileInfo]:
    wanted = FileSelector(folder)
    if isinstance(filesystem, LocalFileSystem):  # a selector would pass over a broken link, and so lose a part
        wanted = [entry.as_posix() for entry in Path(folder).iterdir()]
    entries: list[FileInfo] = filesystem.get_file_info(wanted)
    return entries


def _refuse_enclosing_table(filesystem: FileSystem, folder: str) -> None:
    """Look above a partition, and above `data`, where Iceberg keeps its parts."""
    while "/" in folder and (_is_partition(posixpath.basename(folder)) or posixpath.basename(folder) == "data"):
        folder = posixpath.dirname(folder)
        with suppress(OSError):  # the caller may have no right to list what it did not ask for
            _refuse_table_format(filesystem, folder, _entries(filesystem, folder))


def _refuse_table_format(filesystem: FileSystem, folder: str, entries: list[FileInfo]) -> None:
    for entry in entries:
        kind = _TABLE_FORMATS.get(entry.base_name)
        is_metadata = entry.base_name == "metadata" and entry.type == FileType.Directory
        if is_metadata and any(_ICEBERG_METADATA.fullmatch(x.base_name) for x in _entries(filesystem, entry.path)):
            kind = "Iceberg"
        if kind:
            raise malformed(
                f"{excerpt(posixpath.basename(folder))} belongs to a table of {kind}, whose files also hold rows that "
                f"have been deleted or replaced; export the table to plain Parquet with a reader of {kind}"
            )


def _natural_order(path: str) -> tuple[str, str]:
    """part-2 comes before part-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path
