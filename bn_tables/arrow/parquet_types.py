"""Parquet's types that Arrow lacks, such as INTERVAL. PyArrow reads them as bytes, and would write them as bytes."""

import io
import re
import struct
from collections import Counter
from collections.abc import Mapping
from typing import Any, BinaryIO

_CONVERTED_TYPES = {"ENUM": 4, "BSON": 20, "INTERVAL": 21}  # their numbers in parquet.thrift
_TAIL = struct.Struct("<I4s")  # the footer's length, and PAR1
# In Thrift's compact protocol, a field starts with its distance from the previous field, and its type.
_NAME, _CONVERTED_TYPE, _END = b"\x18", b"\x25", b"\x00"
_ID_AFTER_NAME, _ID_AFTER_CONVERTED_TYPE = b"\x55", b"\x35"


def annotations_of(schema: Any) -> dict[str, str]:
    """The columns of a Parquet schema that have such a type. Those whose own name is not unique are left out."""
    columns = [schema.column(place) for place in range(len(schema))]
    uses = Counter(column.name for column in columns)
    return {
        column.name: column.converted_type
        for column in columns
        if column.converted_type in _CONVERTED_TYPES and uses[column.name] == 1
    }


def annotate(file: BinaryIO, annotations: Mapping[str, str]) -> None:
    """Give these types back to the columns of bytes in a finished file. Only its footer changes."""
    file.seek(-_TAIL.size, io.SEEK_END)
    length, magic = _TAIL.unpack(file.read(_TAIL.size))
    start = file.seek(-_TAIL.size - length, io.SEEK_END)
    footer = file.read(length)
    for name, kind in annotations.items():
        field = _NAME + _varint(len(name.encode())) + name.encode()
        # The schema comes first, and in it only a column without a type goes on from its name to its id or its end.
        found = re.search(rb"(?<=%b)[%b%b]" % (re.escape(field), _END, _ID_AFTER_NAME), footer)
        if found:
            following = _END if found[0] == _END else _ID_AFTER_CONVERTED_TYPE
            added = _CONVERTED_TYPE + _varint(2 * _CONVERTED_TYPES[kind])  # doubled, as signed numbers are
            footer = footer[: found.start()] + added + following + footer[found.end() :]
    file.seek(start)
    file.write(footer + _TAIL.pack(len(footer), magic))


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
