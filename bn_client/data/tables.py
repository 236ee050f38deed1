"""pandas, Polars and Arrow tables as Arrow streams, and back. None of them is imported until one is passed."""

import importlib
import io
import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from bn_client.data.arrays import is_instance
from bn_core.columns import loosely
from bn_core.errors import InvalidInput
from bn_core.profile.categories import SENT_NOTE


def is_table(value: object) -> bool:
    if is_instance(value, "pandas", "Series"):  # as an array it would lose its names, and be matched by position
        raise InvalidInput(
            "invalid_value", "a Series could be a row or a column; pass a DataFrame, such as frame.iloc[[0]]"
        )
    return (
        is_instance(value, "pandas", "DataFrame")
        or is_instance(value, "polars", "DataFrame")
        or is_instance(value, "pyarrow", "Table", "RecordBatch")
    )


def pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError:
        raise ImportError("this table is handled as Arrow, which needs `pip install pyarrow`") from None
    return pyarrow


def arrow() -> Any:
    """Return `bn_core.arrow`, which loads PyArrow."""
    pyarrow()
    return importlib.import_module("bn_core.arrow")


def write(table: Any, key: str | None, categories: Mapping[str, tuple[str, list[str | None]]]) -> bytes:
    """`categories` has, by column, each category's name and the values to send."""
    pa, note = pyarrow(), {SENT_NOTE: "\0".join(name for name, _ in categories.values())}
    if is_instance(table, "pandas", "DataFrame"):
        names = _names(table)
        columns = [from_pandas(column, is_key(str(label), key)) for label, column in table.items()]
    else:
        table = table.to_arrow() if is_instance(table, "polars", "DataFrame") else table
        names, columns = table.column_names, table.columns
        if indices := arrow().pandas_indices(table.schema):
            note["pandas"] = json.dumps({"index_columns": sorted(indices)})
    # The server ignores or refuses any other column by its name and type alone, so ids and text stay here.
    columns = [
        column if _may_be_a_feature(column.type) or is_key(name, key) else pa.nulls(len(column), column.type)
        for name, column in zip(names, columns, strict=True)
    ]
    columns = [
        pa.array(categories[x][1], pa.string()) if x in categories else own
        for x, own in zip(names, columns, strict=True)
    ]
    table, stream = pa.Table.from_arrays(columns, names, metadata=note), io.BytesIO()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return stream.getvalue()


def read(content: bytes, sent: Any) -> Any:
    import pyarrow as pa

    reader = pa.ipc.open_stream(content)
    if is_instance(sent, "pyarrow", "RecordBatch"):
        return pa.concat_batches(list(reader))
    table = reader.read_all()
    if is_instance(sent, "pandas", "DataFrame"):
        return _to_pandas(table, sent)
    if is_instance(sent, "polars", "DataFrame"):
        return sys.modules["polars"].from_arrow(table)
    return table


def is_key(name: str, key: str | None) -> bool:
    return key is not None and loosely(name) == loosely(key)


def _may_be_a_feature(kind: Any) -> bool:
    return bool(arrow().is_numeric(kind) or pyarrow().types.is_boolean(arrow().plain_type(kind)))


def _names(frame: Any) -> list[str]:
    return [str(label) for label in frame.columns]


def from_pandas(column: Any, holds_keys: bool = False) -> Any:
    pa = pyarrow()
    if is_instance(column.dtype, "pandas", "SparseDtype"):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, np.dtype) and not column.dtype.isnative:
        column = column.astype(column.dtype.newbyteorder("="))
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # mixed objects, which matter only if the layer wants the column
        return pa.array(_keys_as_text(column), pa.string()) if holds_keys else pa.nulls(len(column), pa.string())


def _keys_as_text(column: Any) -> list[str | None]:
    """Arrow has no column of both, and 7 and "7" are one key."""
    keys: list[str | None] = []
    for row, (cell, missing) in enumerate(zip(column, column.isna(), strict=True)):
        if not missing and (isinstance(cell, bool) or not isinstance(cell, str | int | np.integer)):
            raise InvalidInput(
                "invalid_value", f"the key {column.name!r} in row {row} must be text or an integer, got {cell!r:.60}"
            )
        keys.append(None if missing else str(cell))
    return keys


def restore_keys(answer: Any, sent: Any, key: str) -> None:
    """pandas' keys may have travelled as text."""
    if is_instance(sent, "pandas", "DataFrame"):
        for label, column in sent.items():
            if is_key(str(label), key):
                answer[label] = column.array


def _to_pandas(table: Any, sent: Any) -> Any:
    """With the caller's index, and its labels, which need not be text."""
    names = _names(sent)
    frame = table.rename_columns([str(place) for place in range(table.num_columns)]).to_pandas()
    frame.index = sent.index
    if table.column_names == names:
        frame.columns = sent.columns
    else:
        labels = dict(zip(names, sent.columns, strict=True))
        frame.columns = [labels.get(name, name) for name in table.column_names]
    return frame
