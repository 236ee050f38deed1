"""Arrow's streaming format: one column a channel, each of which keeps its type."""

import struct
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import BFLOAT16
from bn_tables.names import answer_columns, match_columns
from service.codecs.base import Answer, Codec, Decoding, Payload
from service.errors import RequestError
from service.reply import Buffer

_BYTES_PER_ROW = 96  # one column at a time, on its way from a dictionary or a decimal


class _Layout(NamedTuple):
    names: dict[int, str]  # by channel, in the request's order


def decode(body: Buffer, decoding: Decoding) -> Payload:
    import pyarrow as pa

    if body[:6] == b"ARROW1":
        raise RequestError("malformed_body", "the body is an Arrow file; send the stream format (ipc.new_stream)")
    try:
        return _read(body, decoding)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise RequestError("malformed_body", f"the body is not an Arrow stream: {str(error)[:200]}") from None


def _read(body: Buffer, decoding: Decoding) -> Payload:
    import pyarrow as pa

    from bn_tables.arrow_claims import claims_of
    from bn_tables.columns import copy_column, float_type, is_pandas_index

    config, claims = decoding.config, claims_of(memoryview(body))
    decoding.reserve(claims.memory)
    reader = pa.ipc.open_stream(pa.py_buffer(body), options=pa.ipc.IpcReadOptions(use_threads=False))
    fields = [*reader.schema]
    while fields and is_pandas_index(fields[-1].name) and fields[-1].name not in (config.feature_names or ()):
        fields.pop()
    columns = match_columns(config, [field.name for field in fields], ignore_extra=decoding.options.extra == "ignore")
    dtypes = {channel: float_type(fields[place]) for place, channel in columns.items()}
    dtype = np.result_type(*set(dtypes.values()))
    decoding.reserve(claims.rows * (config.num_features * dtype.itemsize + _BYTES_PER_ROW))
    values, start = np.full((claims.rows, config.num_features), np.nan, dtype), 0
    for batch in reader:
        rows = values[start : start + batch.num_rows]
        start += batch.num_rows
        batch.select([*columns]).validate(full=True)
        for place, channel in columns.items():
            copy_column(batch.column(place), rows[:, channel])
    layout = _Layout({channel: fields[place].name for place, channel in columns.items()})
    narrower = {channel: own for channel, own in dtypes.items() if own != dtype}
    return Payload({decoding.fields[0]: values}, table=True, layout=layout, narrower=narrower)


def encode(answer: Answer) -> list[Buffer]:
    import pyarrow as pa

    from bn_tables.columns import to_column

    rows, layout, narrower = answer.rows(), answer.request.layout, answer.request.narrower or {}
    if rows.dtype == BFLOAT16:  # which Arrow lacks
        rows = rows.astype(np.float32)
    names = answer_columns(answer.config, layout.names if isinstance(layout, _Layout) else {})
    columns = [to_column(rows[:, channel].astype(narrower.get(channel, rows.dtype))) for channel in names]
    batch, sink = pa.RecordBatch.from_arrays(columns, [*names.values()]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return [memoryview(sink.getvalue()).cast("B")]


ARROW = Codec(
    "application/vnd.apache.arrow.stream",
    decode,
    encode,
    tables_only=True,
    answer_bytes_per_value=25,  # the columns, and a stream that grows by doubling
)
