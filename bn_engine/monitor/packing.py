"""Records that hold arrays, as bytes: a safetensors file with the arrays, and the other fields as JSON beside them.

A record's field names are part of the store's format. A new field needs a default, and an old one keeps its name.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import (
    AfterValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    TypeAdapter,
    ValidationInfo,
)

from bn_core.arrays import Array
from bn_core.errors import Unavailable
from bn_core.profile.profile import Profile
from bn_engine.store import format_3

T = TypeVar("T")
Upgrade = Callable[[Any, dict[str, Array]], Any]  # turns a record of format 3 into today's, and may add tensors

_RECORDS, _ROWS, _FORMAT_3 = "records", "rows", "fields"  # the tensors that hold JSON
_WORTH_NARROWING = 64  # values. Trying it on fewer costs more than their bytes do
_CONFIG = ConfigDict(ser_json_inf_nan="constants", defer_build=True)


class _Context(NamedTuple):
    tensors: dict[str, Any]  # by name. While packing, each is the list of the arrays that it will hold
    stored_rows: Mapping[str, Sequence[str]]  # the names of the rows of each kind of table, as they were stored,
    rows: Mapping[str, Sequence[str]]  # and as they are today
    sizes: dict[str, int]  # of the tensors so far


def _set_aside(array: Array, info: SerializationInfo) -> list[Any]:
    """Add an array to the tensor of its type, and return that tensor's name, its place there, and its shape.

    It takes float32 if that loses nothing. A tensor for each array would take several times as long.
    """
    context: Any = info.context
    if array.dtype == np.float64 and array.size >= _WORTH_NARROWING:
        narrow = array.astype(np.float32)
        array = narrow if (narrow == array).all() else array
    name = array.dtype.char
    place = context.sizes.get(name, 0)
    context.tensors.setdefault(name, []).append(array)
    context.sizes[name] = place + array.size
    return [name, place, *array.shape]


def _fetch(where: list[Any] | str, info: ValidationInfo) -> Array:
    """Format 3 has a tensor for each array, and gives only its name."""
    context: Any = info.context
    if isinstance(where, str):
        array: Array = context.tensors[where]
    else:
        name, place, *shape = where
        array = context.tensors[name][place : place + math.prod(shape)].reshape(shape)
    return array.astype(np.float64) if array.dtype == np.float32 else array


def by_name(kind: str) -> AfterValidator:
    """Return the annotation of a table whose rows are stored by name. A row that was not stored is NaN, or False."""

    def in_todays_order(table: Array, info: ValidationInfo) -> Array:
        context: Any = info.context
        if context.stored_rows[kind] == context.rows[kind]:
            return table
        stored = dict(zip(context.stored_rows[kind], table, strict=True))
        unknown = np.full_like(table[0], table.dtype != bool and np.nan)
        return np.array([stored.get(name, unknown) for name in context.rows[kind]])

    return AfterValidator(in_todays_order)


def _pack_profile(profile: Profile, info: SerializationInfo) -> dict[str, Any]:
    parts = {
        name: {field: {"tensor": _set_aside(x, info)} if isinstance(x, np.ndarray) else x for field, x in own.items()}
        for name, own in profile.packed().items()
    }
    return {"rows": profile.rows, "parts": parts}


def _unpack_profile(packed: dict[str, Any], info: ValidationInfo) -> Profile:
    parts = {
        name: {field: _fetch(x["tensor"], info) if isinstance(x, dict) else x for field, x in own.items()}
        for name, own in packed["parts"].items()
    }
    return Profile.unpacked(packed["rows"], parts)


# The types of a record's arrays and profiles.
Packed = Annotated[Array, PlainValidator(_fetch), PlainSerializer(_set_aside)]
PackedProfile = Annotated[Profile, PlainValidator(_unpack_profile), PlainSerializer(_pack_profile)]


class Packing(Generic[T]):
    """Packs and unpacks one type of record. `rows` gives the names that `by_name` goes by."""

    def __init__(self, kind: Any, upgrade: Upgrade, rows: Callable[[], Mapping[str, Sequence[str]]] = dict) -> None:
        self._adapter: TypeAdapter[list[T]] = TypeAdapter(list[kind], config=_CONFIG)
        self._upgrade, self._rows = upgrade, rows

    @np.errstate(over="ignore")
    def pack(self, records: list[T]) -> bytes:
        context = _Context({}, {}, {}, {})
        texts = {_RECORDS: self._adapter.dump_json(records, context=context), _ROWS: json.dumps(self._rows()).encode()}
        tensors = {name: np.concatenate(arrays, axis=None) for name, arrays in context.tensors.items()}
        return safetensors.numpy.save(tensors | {name: np.frombuffer(x, np.uint8) for name, x in texts.items()})

    def unpack(self, data: bytes) -> list[T]:
        try:
            tensors = safetensors.numpy.load(data)
            if _FORMAT_3 in tensors:
                records = [self._upgrade(each, tensors) for each in json.loads(tensors[_FORMAT_3].tobytes())]
                text, stored_rows = json.dumps(records).encode(), format_3.ROWS
            else:
                text, stored_rows = tensors[_RECORDS].tobytes(), json.loads(tensors[_ROWS].tobytes())
            return self._adapter.validate_json(text, context=_Context(tensors, stored_rows, self._rows(), {}))
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError):
            raise Unavailable("store_corrupt", "the store is corrupt: an alarm's record is damaged") from None


PROFILES = Packing[Profile](PackedProfile, format_3.profile)
