"""Records that hold arrays, as bytes: a safetensors file with the arrays, and the other fields as JSON beside them.

A record's field names are part of the store's format. A new field needs a default, and an old one keeps its name.
"""

from typing import Annotated, Any, Generic, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import ConfigDict, PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter, ValidationInfo

from bn_engine.arrays import Array
from bn_engine.errors import Unavailable

T = TypeVar("T")

_FIELDS = "fields"
_CONFIG = ConfigDict(ser_json_inf_nan="constants")


@np.errstate(over="ignore")
def _set_aside(array: Array, info: SerializationInfo) -> str:
    """Put an array among the file's tensors and return its name. It takes float32 if that loses nothing."""
    tensors: Any = info.context
    if array.dtype == np.float64:
        narrow = array.astype(np.float32)
        array = narrow if (narrow == array).all() else array
    name = str(len(tensors))
    tensors[name] = np.ascontiguousarray(array)
    return name


def _fetch(name: str, info: ValidationInfo) -> Array:
    tensors: Any = info.context
    array: Array = tensors[name]
    return array.astype(np.float64) if array.dtype == np.float32 else array


Packed = Annotated[Array, PlainValidator(_fetch), PlainSerializer(_set_aside)]  # the type of a record's arrays


class Packing(Generic[T]):
    """Packs and unpacks one type of record."""

    def __init__(self, kind: type[T]) -> None:
        self._adapter: TypeAdapter[list[T]] = TypeAdapter(list[kind], config=_CONFIG | {"defer_build": True})  # type: ignore[valid-type]

    def pack(self, records: list[T]) -> bytes:
        tensors: dict[str, Array] = {}
        fields = self._adapter.dump_json(records, context=tensors)
        return safetensors.numpy.save(tensors | {_FIELDS: np.frombuffer(fields, np.uint8)})

    def unpack(self, data: bytes) -> list[T]:
        try:
            tensors = safetensors.numpy.load(data)
            return self._adapter.validate_json(tensors[_FIELDS].tobytes(), context=tensors)
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError):
            raise Unavailable("store_corrupt", "the store is corrupt: an alarm's record is damaged") from None
