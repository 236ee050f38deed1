"""safetensors: a JSON header, then the values. The library's reader and writer would copy every tensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from bn_core.arrays import BFLOAT16, Array
from bn_core.errors import InvalidInput, excerpt
from service.codecs.base import Answer, Codec, Decoding, Payload, checked_shape, memory_of, view_as
from service.errors import RequestError
from service.reply import Buffer

_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LONGEST_HEADER = 1 << 16


def read_tensors(body: Buffer) -> dict[str, Array]:
    length = int.from_bytes(body[:8], "little")
    if length > min(len(body) - 8, _LONGEST_HEADER):
        raise _malformed(f"its header claims {length} bytes, in a body of {len(body)}")
    values = memoryview(body)[8 + length :]
    try:
        header = orjson.loads(bytes(body[8 : 8 + length]))
        entries = [
            (*entry["data_offsets"], name, entry["dtype"], entry["shape"])
            for name, entry in header.items()
            if name != "__metadata__"
        ]
        entries.sort(key=lambda entry: entry[:2])
        tensors, position = {}, 0
        for start, end, name, dtype, shape in entries:
            if start != position or end < start:  # outputs overwrite inputs, so no two may share memory
                raise _malformed(f"tensor {excerpt(name)} does not start where the one before it ends")
            if dtype not in _DTYPES:
                raise InvalidInput("unsupported_dtype", f"expected one of {[*_DTYPES]}, got {excerpt(dtype)}")
            tensors[name] = view_as(values[start:end], _DTYPES[dtype], checked_shape(shape, name[:60]), name[:60])
            position = end
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _malformed("its header is not JSON that gives each tensor's dtype, shape and data_offsets") from None
    if position != len(values):
        raise _malformed(f"its tensors take {position} bytes, and {len(values)} follow the header")
    return tensors


def write_tensors(tensors: Mapping[str, Array | int | None], version: int) -> list[Buffer]:
    """Nulls are left out. The widest type goes first, so that every tensor is aligned."""
    arrays = [(name, np.asarray(value)) for name, value in tensors.items() if value is not None]
    arrays.sort(key=lambda item: -item[1].itemsize)
    header: dict[str, object] = {"__metadata__": {"version": str(version)}}
    position = 0
    for name, array in arrays:
        offsets = [position, position := position + array.nbytes]
        header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": offsets}
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *(memory_of(array) for _, array in arrays)]


def decode(body: Buffer, decoding: Decoding) -> Payload:
    tensors = read_tensors(body)
    if tensors.keys() != set(decoding.fields):
        raise InvalidInput("invalid_value", f"expected the tensors {[*decoding.fields]}, got {excerpt([*tensors])}")
    return Payload(tensors)


def encode(answer: Answer) -> list[Buffer]:
    return write_tensors(answer.tensors, answer.version)


def _malformed(reason: str) -> RequestError:
    return RequestError("malformed_body", f"the body is not safetensors: {reason}")


SAFETENSORS = Codec("application/x-safetensors", decode, encode, named_tensors=True)
