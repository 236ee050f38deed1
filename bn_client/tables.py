"""pandas, Polars and Arrow tables as Arrow streams, and back. None of them is imported until one is passed."""

import io
import sys
from typing import Any

from bn_client.arrays import is_instance
from bn_client.errors import InvalidInput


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


def write(table: Any) -> bytes:
    import pyarrow as pa

    if is_instance(table, "pandas", "DataFrame"):
        table = pa.Table.from_pandas(table, preserve_index=False)
    elif is_instance(table, "polars", "DataFrame"):
        table = table.to_arrow()
    stream = io.BytesIO()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write(table)
    return stream.getvalue()


def read(content: bytes, sent: Any) -> Any:
    import pyarrow as pa

    table = pa.ipc.open_stream(content).read_all()
    if is_instance(sent, "pandas", "DataFrame"):
        return table.to_pandas().set_axis(sent.index)
    if is_instance(sent, "polars", "DataFrame"):
        return sys.modules["polars"].from_arrow(table)
    return table
