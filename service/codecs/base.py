"""What a tensor format has to provide."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from bn_core.arrays import MAX_RANK, Array
from bn_core.columns import Features, find_roles
from bn_core.errors import InvalidInput, excerpt
from bn_core.profile.categories import Carried
from bn_engine.layers.config import LayerConfig
from bn_tables.keys import KeyColumn
from service.codecs.frames import Frame
from service.codecs.options import FormatQuery
from service.errors import RequestError
from service.reply import Buffer

BYTES_PER_KEY_CELL = 160  # as a Python object, beside its text
_LARGEST_EXTENT = 1 << 40
_MOST_EMPTY_LISTS = 1 << 16  # they take no bytes in the request, but would in a JSON answer


@dataclass(slots=True)
class Decoding:
    config: LayerConfig
    fields: Sequence[str]  # the tensors that the route takes
    options: FormatQuery
    reserve: Callable[[int], None]  # to be called before allocating in proportion to the body
    content_type: bytes = b""
    key: str | None = None  # the column that groups the rows
    categories: tuple[str, ...] = ()  # the columns that are watched, and are no channels


@dataclass(slots=True)
class Payload:
    """A request's tensors, which may be views of its body, and what the answer has to mirror."""

    tensors: dict[str, Array]
    table: bool = False  # rows are samples, whatever the layer's axis
    layout: Any = None  # the decoder's note to the encoder, such as flat JSON or the order of columns
    narrower: Mapping[int, np.dtype[Any]] | None = None  # by channel, the columns that were widened to join the rest
    keys: KeyColumn | None = None
    frame: Frame | None = None  # set if the next body's values can be read without decoding
    categories: Carried | None = None


@dataclass(slots=True)
class Answer:
    tensors: Mapping[str, Array | None]
    version: int
    config: LayerConfig
    request: Payload

    def rows(self) -> Array:
        """The one tensor, for a format that holds tables."""
        [array] = self.tensors.values()
        assert array is not None
        return array.reshape(-1, self.config.num_features)


@dataclass(frozen=True, slots=True)
class Codec:
    media_type: str
    decode: Callable[[Buffer, Decoding], Payload]
    encode: Callable[[Answer], Sequence[Buffer]]
    binary: bool = True
    named_tensors: bool = False  # it can carry several
    tables_only: bool = False
    answer_bytes_per_value: int = 0  # beyond the output's own memory


def checked_shape(shape: object, field: str) -> tuple[int, ...]:
    """A shape that a request claims. Even an empty tensor's must be one that NumPy can index."""
    if (
        not isinstance(shape, list | tuple)
        or len(shape) > MAX_RANK
        or not all(type(size) is int and size >= 0 for size in shape)
        or math.prod(filter(None, shape)) > _LARGEST_EXTENT
        or (0 in shape and extent(shape) > _MOST_EMPTY_LISTS)
    ):
        raise InvalidInput(
            "shape_mismatch", f"the shape of {field} must be up to 8 sizes, none negative or vast; got {excerpt(shape)}"
        )
    return tuple(shape)


def extent(shape: Sequence[int]) -> int:
    """The number of values, or of empty lists if there are none."""
    return math.prod(shape) or math.prod(takewhile(bool, shape))


def view_as(memory: Buffer, dtype: np.dtype[Any], shape: tuple[int, ...], field: str) -> Array:
    """The bytes as an array, without a copy, if there are exactly as many as the shape claims."""
    expected = math.prod(shape) * dtype.itemsize
    if len(memory) != expected:
        raise RequestError(
            "malformed_body", f"{field} is {dtype.name} {[*shape]}, which takes {expected} bytes; got {len(memory)}"
        )
    return np.ndarray(shape, dtype, memory)


def memory_of(array: Array) -> Buffer:
    if array.nbytes < 4096:  # so little is quicker to copy than to view
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def key_place(config: LayerConfig, header: Sequence[str], key: str) -> int:
    return find_roles(header, Features(config.feature_names, config.num_features), key=key)["key"]


def answer_columns(config: LayerConfig, asked: dict[int, str]) -> dict[int, str]:
    """Return each channel's name in an answer: the request's, in its order and spelling, and then those it lacked."""
    names = config.feature_names or [str(channel) for channel in range(config.num_features)]
    return asked | {channel: name for channel, name in enumerate(names) if channel not in asked}
