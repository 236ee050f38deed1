"""Arrow columns to NumPy and back.

These go through buffers, because PyArrow's own conversions import pandas wherever it is installed.
"""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from bn_core.arrays import FLOAT64, Array, result_dtype
from bn_core.columns import BOOLEANS, EMPTY, INDEX
from bn_core.errors import InvalidInput, excerpt
from bn_core.profile.categories import Cells


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Return the type of a dictionary's values, or any other type itself."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def is_numeric(kind: pa.DataType) -> bool:
    kind = plain_type(kind)
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind))


def is_pandas_index(name: str) -> bool:
    return name.startswith("__index_level_")


def pandas_indices(schema: pa.Schema) -> set[str]:
    """The columns that hold a data frame's index, named or not."""
    indices = {name for name in schema.names if is_pandas_index(name)}
    with suppress(ValueError, TypeError, KeyError, RecursionError):  # the note may be anyone's
        indices |= {name for name in schema.pandas_metadata["index_columns"] if isinstance(name, str)}
    return indices


def retyped_metadata(source: pa.Schema, fields: list[pa.Field]) -> dict[bytes, bytes]:
    """A schema's metadata for new fields. pandas has to learn which of its columns now hold another type of number."""
    metadata = dict(source.metadata or {})
    changed = {
        new.name: new.type
        for old, new in zip(source, fields, strict=False)
        if old.type != new.type and (pa.types.is_floating(new.type) or pa.types.is_integer(new.type))
    }
    if changed and source.pandas_metadata:
        pandas = source.pandas_metadata
        for column in pandas["columns"]:
            if column["field_name"] in changed:
                kind = _numpy_type(changed[column["field_name"]]).name
                column |= {"pandas_type": kind, "numpy_type": kind, "metadata": None}
        metadata[b"pandas"] = json.dumps(pandas).encode()
    return metadata


def extension_of(field: pa.Field) -> str:
    """Return the name of a field's extension type, whether or not this process knows the type. Empty if it has none."""
    noted = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    return str(getattr(field.type, "extension_name", noted))


def non_numeric_fields(schema: pa.Schema) -> dict[int, str]:
    """The columns that are no features unless they are named, each with the reason."""
    indices, reasons = pandas_indices(schema), {}
    for place, field in enumerate(schema):
        if field.name in indices and is_numeric(field.type) and not extension_of(field):
            reasons[place] = INDEX
        elif pa.types.is_boolean(plain_type(field.type)):
            reasons[place] = BOOLEANS
        elif pa.types.is_null(plain_type(field.type)):
            reasons[place] = EMPTY
        elif extension := extension_of(field):  # such as a period, stored as a count
            reasons[place] = f"of type {excerpt(extension)}"
        elif not is_numeric(field.type):
            reasons[place] = f"of type {excerpt(str(field.type))}"
    return reasons


def key_cells(column: pa.Array | pa.ChunkedArray, name: str) -> list[Any]:
    kind = plain_type(column.type)
    if not (pa.types.is_integer(kind) or pa.types.is_null(kind) or is_text(kind)):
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


def is_text(kind: pa.DataType) -> bool:
    return "string" in str(plain_type(kind)).partition("<")[0]


def cells_of(column: pa.Array | pa.ChunkedArray, name: str = "") -> Cells:
    """Return a category's column. A dictionary is not decoded, since one long value would be copied for every row."""
    kind = plain_type(column.type)
    if not (
        is_text(kind)
        or is_numeric(kind)
        or pa.types.is_boolean(kind)
        or pa.types.is_null(kind)
        or pa.types.is_temporal(kind)
    ):
        raise InvalidInput(
            "invalid_value", f"the category {excerpt(name)} must be text or numbers, got {excerpt(str(kind))}"
        )
    if "view" in str(kind):  # Polars' text, which few of Arrow's functions take
        column = column.cast(pa.large_string())
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    encoded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    words, codes = encoded.dictionary, np.empty(len(column))
    copy_column(encoded.indices, codes)

    def look_up(places: Array) -> list[Any]:
        return [words[place].as_py() if place < len(words) else None for place in places.tolist()]

    return Cells(np.nan_to_num(codes, nan=len(words)).astype(np.intp), look_up)


def float_type(field: pa.Field) -> np.dtype[Any]:
    """The type that a column comes back in."""
    kind = plain_type(field.type)
    if pa.types.is_null(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind):
        return FLOAT64
    if not is_numeric(kind):
        raise InvalidInput(
            "unsupported_dtype", f"column {excerpt(field.name)} must hold numbers, got {excerpt(str(field.type))}"
        )
    return result_dtype(_numpy_type(kind))


def copy_column(column: pa.Array | pa.ChunkedArray, target: Array) -> None:
    """Write a column of numbers or booleans over `target`, with NaN for null."""
    start = 0
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        part = target[start : start + len(chunk)]
        start += len(chunk)
        if pa.types.is_dictionary(chunk.type):
            chunk = chunk.dictionary_decode()
        if chunk.null_count == len(chunk):
            part[:] = np.nan
            continue
        if pa.types.is_boolean(chunk.type):
            chunk = chunk.cast(pa.uint8())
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
