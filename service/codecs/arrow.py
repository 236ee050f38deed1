"""Arrow's streaming format: one column a channel, each of which keeps its type."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bn_core.arrays import BFLOAT16
from bn_core.columns import Features, find_categories
from bn_core.profile.categories import SENT_NOTE, Carried, Tally, counts_of
from bn_tables.keys import KeyColumn, distinct_keys
from service.codecs.base import BYTES_PER_KEY_CELL, Answer, Codec, Decoding, Payload, answer_columns, key_place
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

    from bn_core.arrow import cells_of, copy_column, float_type, is_pandas_index, key_cells, pandas_indices
    from bn_tables.arrow.claims import claims_of

    config, claims = decoding.config, claims_of(memoryview(body))
    decoding.reserve(claims.memory)
    reader = pa.ipc.open_stream(pa.py_buffer(body), options=pa.ipc.IpcReadOptions(use_threads=False))
    fields, indices = [*reader.schema], pandas_indices(reader.schema)
    key = None if decoding.key is None else key_place(config, reader.schema.names, decoding.key)
    # A layer without names takes a named index by position, if it needs it to fill its channels.
    spare = config.feature_names or len(fields) - (key is not None) > config.num_features
    indices -= {*(config.feature_names or ())} if spare else {name for name in indices if not is_pandas_index(name)}
    categories, tally = find_categories(reader.schema.names, decoding.categories, key), Tally()
    places = [x for x, field in enumerate(fields) if x != key and x not in categories and field.name not in indices]
    names, ignore_extra = [fields[place].name for place in places], decoding.options.extra == "ignore"
    columns = {places[at]: channel for at, channel in Features.of(vars(config)).require(names, ignore_extra).items()}
    dtypes = {channel: float_type(fields[place]) for place, channel in columns.items()}
    dtype = np.result_type(*set(dtypes.values()))
    decoding.reserve(claims.rows * (config.num_features * dtype.itemsize + _BYTES_PER_ROW))
    values, start = np.full((claims.rows, config.num_features), np.nan, dtype), 0
    key_chunks = []
    for batch in reader:
        if key is not None:
            batch.column(key).validate(full=True)
            key_chunks.append(batch.column(key))
        rows = values[start : start + batch.num_rows]
        start += batch.num_rows
        batch.select([*columns, *categories]).validate(full=True)
        tally.add({name: counts_of(cells_of(batch.column(place), name)) for place, name in categories.items()})
        for place, channel in columns.items():
            copy_column(batch.column(place), rows[:, channel])
    layout = _Layout({channel: fields[place].name for place, channel in columns.items()})
    narrower = {channel: own for channel, own in dtypes.items() if own != dtype}
    payload = Payload({decoding.fields[0]: values}, table=True, layout=layout, narrower=narrower)
    payload.categories = _without_blanked(tally, reader.schema.metadata or {}, decoding)
    if key is not None:
        column, name = pa.chunked_array(key_chunks, fields[key].type), fields[key].name
        decoding.reserve(claims.rows * BYTES_PER_KEY_CELL + 2 * column.nbytes)
        distinct, codes = distinct_keys(key_cells(column, name), name)
        payload.keys = KeyColumn(name, sum(place < key for place in columns), distinct, codes, column)
    return payload


def _without_blanked(tally: Tally, notes: Mapping[bytes, bytes], decoding: Decoding) -> Carried:
    """A client blanks the text that it takes for extra, which says nothing of a category. It notes what it has sent."""
    note = notes.get(SENT_NOTE.encode())
    if note is None and decoding.options.extra != "ignore":
        return tally
    sent = (note or b"").decode(errors="replace").split("\0")
    return {name: counts for name, counts in tally.items() if counts.present or name in sent}


def encode(answer: Answer) -> list[Buffer]:
    import pyarrow as pa

    from bn_core.arrow import to_column

    rows, layout, narrower = answer.rows(), answer.request.layout, answer.request.narrower or {}
    if rows.dtype == BFLOAT16:  # which Arrow lacks
        rows = rows.astype(np.float32)
    names = answer_columns(answer.config, layout.names if isinstance(layout, _Layout) else {})
    columns = [to_column(rows[:, channel].astype(narrower.get(channel, rows.dtype))) for channel in names]
    header = [*names.values()]
    if keys := answer.request.keys:
        original = keys.original
        if original is None:
            whole = all(type(key) is int and abs(key) < 2**63 for key in keys.distinct)
            original = pa.array(
                keys.cells() if whole else [*map(str, keys.cells())], pa.int64() if whole else pa.string()
            )
        columns.insert(keys.place, original)
        header.insert(keys.place, keys.name)
    table, sink = pa.Table.from_arrays(columns, header), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        for batch in table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]:
            writer.write_batch(batch)
    return [memoryview(sink.getvalue()).cast("B")]


ARROW = Codec(
    "application/vnd.apache.arrow.stream",
    decode,
    encode,
    tables_only=True,
    answer_bytes_per_value=25,  # the columns, and a stream that grows by doubling
)
