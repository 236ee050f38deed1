"""What an Arrow stream would cost to read, from its metadata alone.

PyArrow allocates whatever a compressed buffer claims to hold, and copies a name for every field that points to it,
without telling beforehand. The slots below are those of Arrow's Message.fbs, Schema.fbs and File.fbs.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

_MESSAGE_KIND, _MESSAGE_HEADER, _MESSAGE_BODY_LENGTH, _MESSAGE_METADATA = 1, 2, 3, 4
_SCHEMA, _DICTIONARY_BATCH, _RECORD_BATCH = 1, 2, 3
_SCHEMA_FIELDS, _SCHEMA_METADATA = 1, 2
_FIELD_NAME, _FIELD_KIND, _FIELD_TYPE, _FIELD_CHILDREN, _FIELD_METADATA = 0, 2, 3, 5, 6
_TYPES_WITH_A_LIST, _TYPE_LIST = (10, 14), 1  # a timestamp's zone, a union's codes
_KEY, _VALUE = 0, 1
_DICTIONARY_DATA = 1
_BATCH_LENGTH, _BATCH_BUFFERS, _BATCH_COMPRESSION = 0, 2, 3
_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
_BLOCK = "<qi4xq"  # where a message starts, and the sizes of its metadata and its body
_FILE_TAIL = "<I6s"  # the footer's size, and the magic

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = _CONTINUATION = b"\xff" * 4
_BYTES_PER_METADATA_BYTE = 32  # the objects that describe fields and arrays
_SMALLEST_TABLE = 8


class Claims(NamedTuple):
    rows: int
    memory: int


def claims_of(stream: memoryview) -> Claims:
    """Raises ValueError or struct.error if the stream is malformed."""
    rows = memory = 0
    for message, size, body in _messages(stream):
        described = 0
        for part in _described_bytes(message):
            if (described := described + part) > 4 * size:
                raise ValueError("its metadata describes more than it holds")
        memory += size * _BYTES_PER_METADATA_BYTE
        kind = message.number(_MESSAGE_KIND, "<B")
        if kind == _SCHEMA:
            continue
        batch = message.child(_MESSAGE_HEADER)
        if kind == _DICTIONARY_BATCH:
            batch = batch.child(_DICTIONARY_DATA)
        elif kind == _RECORD_BATCH:
            rows += max(batch.number(_BATCH_LENGTH, "<q"), 0)
        else:
            raise ValueError("it holds something other than a table")
        compressed = batch.place(_BATCH_COMPRESSION)
        if not compressed and message.length(_MESSAGE_METADATA) and b"_compression" in bytes(message.memory):
            raise ValueError("it is compressed as before Arrow 1.0")
        for offset, length in batch.structs(_BATCH_BUFFERS, "<qq"):  # buffers may overlap, and be copied to align them
            if not 0 <= offset <= offset + length <= len(body):
                raise ValueError("a buffer lies outside its message")
            memory += max(length, struct.unpack_from("<q", body, offset)[0] if compressed and length else 0)
    return Claims(rows, memory)


def message_spans(read_at: Callable[[int, int], bytes], length: int) -> Iterator[tuple[int, int]]:
    """The start and size of each message in a file of either format. `read_at` takes a size and a start."""
    if read_at(len(FILE_MAGIC), 0) == FILE_MAGIC:
        end = length - struct.calcsize(_FILE_TAIL)
        size, _ = struct.unpack(_FILE_TAIL, read_at(length - end, end))
        footer = _Table(memoryview(read_at(size, end - size)), 0)
        for slot in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
            yield from ((start, metadata + body) for start, metadata, body in footer.structs(slot, _BLOCK))
        return
    start, prefix = 0, struct.Struct("<4sI")
    while start < length:
        _, size = prefix.unpack(read_at(prefix.size, start))
        if not size:  # the stream's end
            if start + prefix.size < length:
                raise ValueError("more bytes follow its end")
            return
        if size > length - start:
            raise ValueError("it ends within a message")
        message = _Table(memoryview(read_at(size, start + prefix.size)), 0)
        size += prefix.size + message.number(_MESSAGE_BODY_LENGTH, "<Q")
        yield start, size
        start += size


def _messages(stream: memoryview) -> Iterator[tuple["_Table", int, memoryview]]:
    while stream:
        if stream[:4] == _CONTINUATION:
            stream = stream[4:]
        [size], stream = struct.unpack_from("<I", stream), stream[4:]
        if not size:
            break
        message = _Table(stream[:size], 0)
        end = size + message.number(_MESSAGE_BODY_LENGTH, "<Q")
        if end > len(stream):
            raise ValueError("it ends within a message")
        yield message, size, stream[size:end]
        stream = stream[end:]
    if stream:
        raise ValueError("more bytes follow its end")


def _described_bytes(message: "_Table") -> Iterator[int]:
    """The size of each field and annotation, once for every reference to it."""
    yield from _annotations(message, _MESSAGE_METADATA)
    if message.number(_MESSAGE_KIND, "<B") != _SCHEMA:
        return
    schema = message.child(_MESSAGE_HEADER)
    yield from _annotations(schema, _SCHEMA_METADATA)
    levels = [schema.children(_SCHEMA_FIELDS)]
    while levels:
        if (field := next(levels[-1], None)) is None:
            levels.pop()
            continue
        yield _SMALLEST_TABLE + field.length(_FIELD_NAME)
        if field.number(_FIELD_KIND, "<B") in _TYPES_WITH_A_LIST:
            yield field.child(_FIELD_TYPE).length(_TYPE_LIST)
        yield from _annotations(field, _FIELD_METADATA)
        levels.append(field.children(_FIELD_CHILDREN))


def _annotations(table: "_Table", slot: int) -> Iterator[int]:
    return (_SMALLEST_TABLE + pair.length(_KEY) + pair.length(_VALUE) for pair in table.children(slot))


class _Table:
    """A FlatBuffers table, found through the offset at `pointer`."""

    def __init__(self, memory: memoryview, pointer: int) -> None:
        self.memory = memory
        self._start = pointer + self._read("<I", pointer)
        self._slots = self._start - self._read("<i", self._start)

    def place(self, slot: int) -> int:
        """Where a field is, or 0 if it is absent."""
        entry = 4 + 2 * slot
        offset = self._read("<H", self._slots + entry) if entry < self._read("<H", self._slots) else 0
        return offset and self._start + offset

    def number(self, slot: int, form: str) -> int:
        place = self.place(slot)
        return place and self._read(form, place)

    def child(self, slot: int) -> "_Table":
        if not self.place(slot):
            raise ValueError("a message is incomplete")
        return _Table(self.memory, self.place(slot))

    def length(self, slot: int) -> int:
        """Of a string or a vector."""
        return self._vector(slot)[1]

    def children(self, slot: int) -> Iterator["_Table"]:
        start, length = self._vector(slot)
        return (_Table(self.memory, start + 4 * index) for index in range(length))

    def structs(self, slot: int, form: str) -> Iterator[tuple[int, ...]]:
        start, length = self._vector(slot)
        return struct.iter_unpack(form, self.memory[start : start + struct.calcsize(form) * length])

    def _vector(self, slot: int) -> tuple[int, int]:
        if not (place := self.place(slot)):
            return 0, 0
        place += self._read("<I", place)
        return place + 4, self._read("<I", place)

    def _read(self, form: str, place: int) -> int:
        return int(struct.unpack_from(form, self.memory, place)[0])
