"""The bytes around the values of a small body. A caller's next body nearly always has the same."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from bn_core.arrays import Array, result_dtype
from service.codecs.json_arrays import dump_few, flat_numbers
from service.reply import Buffer

LONGEST_BODY = 16 << 10  # bodies that are read through a frame bypass the memory budget, so they must be small
_LONGEST_FRAME = 512  # bytes. Frames are remembered, and a caller can pad a body


class Frame(Protocol):
    """Bodies with the same frame differ only in their values."""

    def values_in(self, body: Buffer) -> Buffer | None:
        """Return the bytes of the values, however many there are, or None if the body does not have this frame."""

    def around(self, values: Array) -> bytes:
        """Return the body that has these values."""


@dataclass(frozen=True, slots=True)
class BinaryFrame:
    """A header, and then the values as they lie in memory."""

    header: bytes

    @classmethod
    def of(cls, header: Buffer, dtype: np.dtype[Any]) -> Self | None:
        """Return the frame of values of this type, unless they have to be converted."""
        return cls(bytes(header)) if len(header) < _LONGEST_FRAME and result_dtype(dtype) == dtype else None

    def values_in(self, body: Buffer) -> Buffer | None:
        size = len(self.header)
        return body[size:] if body[:size] == self.header else None

    def around(self, values: Array) -> bytes:
        return self.header + values.tobytes()


@dataclass(frozen=True, slots=True)
class JsonFrame:
    """The text before and after a list of numbers. They are read as float64, and only from a flat list."""

    before: bytes
    after: bytes

    @classmethod
    def of(cls, body: Buffer) -> Self | None:
        """Return the frame around the last list of a short body. The caller knows that this holds all the values."""
        if len(body) > LONGEST_BODY:
            return None
        text = bytes(body)
        start = text.rindex(b"[")
        before, after = text[:start], text[text.index(b"]", start) + 1 :]
        return cls(before, after) if len(before) + len(after) < _LONGEST_FRAME else None

    def values_in(self, body: Buffer) -> Buffer | None:
        start, end = len(self.before), len(body) - len(self.after)
        if body[:start] != self.before or body[end:] != self.after:
            return None
        return flat_numbers(bytes(body[start:end]))

    def around(self, values: Array) -> bytes:
        return self.before + dump_few(values) + self.after
