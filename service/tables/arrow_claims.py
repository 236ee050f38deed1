"""What an Arrow stream would cost to read, from its metadata alone.

PyArrow allocates whatever a compressed buffer claims to hold, and does not tell beforehand. The slots below are
those of Arrow's Message.fbs.
"""

import struct
from typing import NamedTuple

import pyarrow as pa

_MESSAGE_HEADER = 2
_DICTIONARY_DATA = 1
_BATCH_LENGTH, _BATCH_BUFFERS, _BATCH_COMPRESSION = 0, 2, 3
_MESSAGE_VERSION, _METADATA_V5 = 0, 4
_BYTES_PER_METADATA_BYTE = 32  # the objects that describe fields and arrays


class Claims(NamedTuple):
    rows: int
    memory: int


def claims_of(stream: pa.Buffer) -> Claims:
    """Raises ValueError, struct.error or one of PyArrow's errors if the stream is malformed."""
    rows = memory = 0
    source = pa.BufferReader(stream)
    for message in pa.ipc.MessageReader.open_stream(source):
        metadata = memoryview(message.metadata)
        memory += len(metadata) * _BYTES_PER_METADATA_BYTE
        root = _Table(metadata, 0)
        if root.number(_MESSAGE_VERSION, "<h") < _METADATA_V5 and b"experimental_compression" in bytes(metadata):
            raise ValueError("it is compressed as before Arrow 1.0")
        if message.type == "schema":
            continue
        batch = root.child(_MESSAGE_HEADER)
        if message.type == "dictionary":
            batch = batch.child(_DICTIONARY_DATA)
        elif message.type == "record batch":
            rows += max(batch.number(_BATCH_LENGTH, "<q"), 0)
        else:
            raise ValueError(f"it holds a {message.type}")
        body = memoryview(message.body or b"")
        for offset, length in batch.pairs(_BATCH_BUFFERS):  # buffers may overlap, and be copied to align them
            if not 0 <= offset <= offset + length <= len(body):
                raise ValueError("a buffer lies outside its message")
            compressed = length and batch.place(_BATCH_COMPRESSION)
            memory += max(length, struct.unpack_from("<q", body, offset)[0] if compressed else 0)
    if source.tell() < len(stream):
        raise ValueError("more bytes follow its end")
    return Claims(rows, memory)


class _Table:
    """A FlatBuffers table, found through the offset at `pointer`."""

    def __init__(self, memory: memoryview, pointer: int) -> None:
        self._memory = memory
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
            raise ValueError("a message is empty")
        return _Table(self._memory, self.place(slot))

    def pairs(self, slot: int) -> list[tuple[int, int]]:
        if not (place := self.place(slot)):
            return []
        start = place + self._read("<I", place) + 4
        return [*struct.iter_unpack("<qq", self._memory[start : start + 16 * self._read("<I", start - 4)])]

    def _read(self, form: str, place: int) -> int:
        return int(struct.unpack_from(form, self._memory, place)[0])
