"""NumPy's .npy, read and written without copying the values, and never unpickled."""

import io
import warnings
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from bn_core.arrays import BFLOAT16, result_dtype
from service.codecs.base import Answer, Codec, Decoding, Payload, checked_shape, memory_of, view_as
from service.codecs.frames import BinaryFrame
from service.errors import RequestError
from service.reply import Buffer

_LONGEST_HEADER = 4096


def decode(body: Buffer, decoding: Decoding) -> Payload:
    memory = memoryview(body)
    length_ends = 10 if len(body) > 6 and body[6] == 1 else 12
    start = length_ends + int.from_bytes(memory[8:length_ends], "little")
    header = memory[: min(start, _LONGEST_HEADER)].tobytes()
    shape, fortran_order, dtype = _read_header(header)
    array = view_as(memory[start:], dtype, shape[::-1] if fortran_order else shape, "the array")
    if fortran_order:
        return Payload({decoding.fields[0]: array.T})
    return Payload({decoding.fields[0]: array}, frame=BinaryFrame.of(header, dtype))


def encode(answer: Answer) -> list[Buffer]:
    [array] = answer.tensors.values()
    assert array is not None
    if array.dtype == BFLOAT16:  # which the format cannot name
        array = array.astype(np.float32)
    return [_write_header(array.shape, array.dtype), memory_of(array)]


@lru_cache(1024)  # parsing a header takes longer than normalizing a row, and callers repeat theirs
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(header)
    try:
        major, _ = npy_format.read_magic(stream)
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, dtype = read(stream)
    except Exception as error:  # the header is a Python literal, and can fail in all the ways of one
        raise RequestError("malformed_body", f"the body is not an .npy array: {str(error)[:200]}") from None
    result_dtype(dtype)
    return checked_shape(shape, "the array"), fortran_order, dtype


@lru_cache(1024)
def _write_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    stream = io.BytesIO()
    npy_format.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return stream.getvalue()


NPY = Codec("application/x-npy", decode, encode)
