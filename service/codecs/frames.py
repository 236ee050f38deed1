"""What stays the same around the values of a small body. A caller's next body nearly always has the same."""

import re
import struct
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from bn_core.arrays import Array, result_dtype
from bn_core.profile.categories import Carried
from service.codecs.json_arrays import dump_few, flat_numbers
from service.reply import Buffer

LONGEST_BODY = 16 << 10  # bodies that are read through a frame bypass the memory budget, so they must be small
_LONGEST_FRAME = 512  # bytes. Frames are remembered, and a caller can pad a body
_DATA = re.compile(rb'"data"\s*:\s*(?:\[\s*)*(\[[^]]*])')
_ID = re.compile(rb'"id"\s*:\s*"([ !#-\[\]-~]*)"')  # only text that JSON writes as it is

# The bytes of a body's values, however many there are; what its answer has to repeat; and its categories.
Reading = tuple[Buffer, Any, Carried | None]


class Frame(Protocol):
    """Bodies with the same frame differ only in what is read from them."""

    def read(self, body: Buffer) -> Reading | None:
        """Return None if the body does not have this frame."""

    def around(self, values: Array, echo: Any) -> bytes:
        """Return the body that has these values."""

    def of_answer(self, before: bytes, after: bytes) -> "Frame":
        """Return the frame of a request's answer, given the bytes around that answer's values."""


@dataclass(frozen=True, slots=True)
class BinaryFrame:
    """A header, and then the values as they lie in memory."""

    header: bytes

    @classmethod
    def of(cls, header: Buffer, dtype: np.dtype[Any]) -> Self | None:
        """Return the frame of values of this type, unless they have to be converted."""
        return cls(bytes(header)) if len(header) < _LONGEST_FRAME and result_dtype(dtype) == dtype else None

    def read(self, body: Buffer) -> Reading | None:
        size = len(self.header)
        return (body[size:], None, None) if body[:size] == self.header else None

    def around(self, values: Array, echo: None) -> bytes:
        return self.header + values.tobytes()

    def of_answer(self, before: bytes, after: bytes) -> Frame:
        return BinaryFrame(before)


@dataclass(frozen=True, slots=True)
class JsonFrame:
    """The text before and after a flat list of numbers."""

    before: bytes
    after: bytes
    float32s: struct.Struct | None  # packs them, unless they stay float64
    answers_flat: bool

    @classmethod
    def of(cls, text: bytes, values: Array, answers_flat: bool = False) -> Self | None:
        """Return the frame of a valid body, if one list under `data` holds all its values."""
        found = _DATA.search(text) if _has_once(text, b'"data"') and values.dtype.char in "fd" else None
        if not found or len(text) - len(found[1]) >= _LONGEST_FRAME or found[1].count(b",") != values.size - 1:
            return None
        float32s = struct.Struct(f"={values.size}f") if values.dtype.char == "f" else None
        return cls(text[: found.start(1)], text[found.end(1) :], float32s, answers_flat)

    def read(self, body: Buffer) -> Reading | None:
        start, end = len(self.before), len(body) - len(self.after)
        if body[:start] != self.before or body[end:] != self.after:
            return None
        if (values := flat_numbers(bytes(body[start:end]))) is None:
            return None
        try:
            return self.float32s.pack(*values.cast("d")) if self.float32s else values, None, None
        except (struct.error, OverflowError):
            return None

    def around(self, values: Array, echo: None) -> bytes:
        return self.before + dump_few(values.ravel() if self.answers_flat else values) + self.after

    def of_answer(self, before: bytes, after: bytes) -> Frame:
        return replace(self, before=before, after=after)


@dataclass(frozen=True, slots=True)
class FrameWithId:
    """A JSON frame with one more gap, for an `id` that the answer repeats."""

    without_id: JsonFrame
    place: int  # of the id in an answer

    @classmethod
    def of(cls, text: bytes, values: Array) -> Self | None:
        """Return the frame of a valid body that has an id."""
        found = _ID.search(text) if _has_once(text, b'"id"') else None
        frame = found and JsonFrame.of(_without(found), values, answers_flat=True)
        return cls(frame, 0) if frame else None

    def read(self, body: Buffer) -> Reading | None:
        if (found := _ID.search(bytes(body))) and (reading := self.without_id.read(_without(found))):
            return reading[0], found[1], None
        return None

    def around(self, values: Array, echo: bytes) -> bytes:
        text = self.without_id.around(values, None)
        return text[: self.place] + echo + text[self.place :]

    def of_answer(self, before: bytes, after: bytes) -> Frame:
        found = _ID.search(before)
        assert found
        return FrameWithId(replace(self.without_id, before=_without(found), after=after), found.start(1))


def _has_once(text: bytes, name: bytes) -> bool:
    """Say whether a search for this name can find only the field itself. An escape could spell it in another way."""
    return text.count(name) == 1 and b"\\" not in text


def _without(found: re.Match[bytes]) -> bytes:
    """Return the searched text with its id left empty."""
    return found.string[: found.start(1)] + found.string[found.end(1) :]
