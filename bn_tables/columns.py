"""Arrow columns to NumPy and back.

These go through buffers, because PyArrow's own conversions import pandas wherever it is installed.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from bn_engine.arrays import Array, result_dtype
from bn_engine.errors import InvalidInput, excerpt

FLOAT64: np.dtype[Any] = np.dtype(np.float64)


def is_numeric(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind))


def is_pandas_index(name: str) -> bool:
    return name.startswith("__index_level_")


def pandas_indices(schema: pa.Schema) -> set[str]:
    """The columns that hold a data frame's index, named or not."""
    indices = {name for name in schema.names if is_pandas_index(name)}
    with suppress(ValueError, TypeError, KeyError, RecursionError):  # the note may be anyone's
        indices |= {name for name in schema.pandas_metadata["index_columns"] if isinstance(name, str)}
    return indices


def key_cells(column: pa.Array | pa.ChunkedArray, name: str) -> list[Any]:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if not (pa.types.is_integer(kind) or pa.types.is_null(kind) or "string" in str(kind).partition("<")[0]):
        raise InvalidInput(
            "invalid_value", f"the key {excerpt(name)} must be text or integers, got {excerpt(str(kind))}"
        )
    cells: list[Any] = []
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        if pa.types.is_dictionary(chunk.type):  # decoded, one long key would be copied for every row
            words = chunk.dictionary.to_pylist()
            cells += [None if index is None else words[index] for index in chunk.indices.to_pylist()]
        else:
            cells += chunk.to_pylist()
    return cells


def float_type(field: pa.Field) -> np.dtype[Any]:
    """The type that a column comes back in."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_null(kind) or pa.types.is_decimal(kind):
        return FLOAT64
    if not is_numeric(kind):
        raise InvalidInput(
            "unsupported_dtype", f"column {excerpt(field.name)} must hold numbers, got {excerpt(str(field.type))}"
        )
    return result_dtype(_numpy_type(kind))


def copy_column(column: pa.Array | pa.ChunkedArray, target: Array) -> None:
    """Write a numeric column over `target`, with NaN for null."""
    start = 0
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        part = target[start : start + len(chunk)]
        start += len(chunk)
        if pa.types.is_dictionary(chunk.type):
            chunk = chunk.dictionary_decode()
        if chunk.null_count == len(chunk):
            part[:] = np.nan
            continue
        if pa.types.is_decimal(chunk.type):
            chunk = chunk.cast(pa.string()).cast(pa.float64())  # the direct cast does not round correctly
        validity, data = chunk.buffers()
        end = chunk.offset + len(chunk)
        with np.errstate(invalid="ignore"):
            part[:] = np.frombuffer(data, _numpy_type(chunk.type), end)[chunk.offset :]
        if chunk.null_count:
            present = np.unpackbits(np.frombuffer(validity, np.uint8), count=end, bitorder="little")
            part[present[chunk.offset :] == 0] = np.nan


def to_column(values: Array) -> pa.Array:
    """Floats as a column, with null for NaN."""
    values = np.ascontiguousarray(values)
    missing = np.isnan(values)
    validity = pa.py_buffer(np.packbits(~missing, bitorder="little")) if missing.any() else None
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(values)])


def text_array(texts: list[str]) -> pa.Array:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(texts), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    )


def text_scalar(text: str) -> pa.Scalar:
    return text_array([text])[0]


def _numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.bit_width // 8}")
