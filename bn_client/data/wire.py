"""Request and answer bodies. A body is a copy, so a retry sends the same bytes whatever became of the caller's."""

import io
import json
import math
from collections.abc import AsyncIterator, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import httpx
import numpy as np
from numpy.lib import format as npy_format

from bn_client.data import records, tables
from bn_client.data.arrays import like, to_array
from bn_client.data.frames import Frame
from bn_core.arrays import BFLOAT16, Array
from bn_core.columns import BOOLEANS, find_categories
from bn_core.profile.categories import NO_CATEGORIES, Cells, Pseudonyms, Watchlist, value_of

JSON = "application/json"
NPY = "application/x-npy"
SAFETENSORS = "application/x-safetensors"
ARROW = "application/vnd.apache.arrow.stream"

_PIECE = 1 << 19
_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Body(NamedTuple):
    media_type: str
    content: bytes


class Pieces(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body, a piece at a time. Given it whole, httpx copies all that is left after each partial send."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __iter__(self) -> Iterator[bytes]:
        return (self._content[start : start + _PIECE] for start in range(0, len(self._content), _PIECE))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


def json_body(document: Mapping[str, Any]) -> Body:
    return Body(JSON, json.dumps(document, default=_plain, separators=(",", ":")).encode())


def has_text(batch: Any, key: str | None) -> bool:
    """Say whether a batch has a column, besides its key, that could be a category and would otherwise not be sent."""
    if records.are_records(batch):
        return records.hold_text(records.listed_records(batch), key)
    if not tables.is_table(batch):
        return False
    frame = Frame.of(batch)
    return any(
        frame.why_not_numbers(x) not in (None, BOOLEANS) and not tables.is_key(name, key)
        for x, name in enumerate(frame.names)
    )


def batch_body(batch: Any, key: str | None = None, watchlist: Watchlist = NO_CATEGORIES) -> Body:
    """`key` names the column that holds the rows' keys, if there is one."""
    if tables.is_table(batch):
        frame = Frame.of(batch) if watchlist else None
        found = find_categories(frame.names, list(watchlist)) if frame else {}
        sent = {
            frame.names[x]: (name, _sent(frame.cells(x), watchlist[name]))
            for x, name in found.items()
            if frame and not tables.is_key(name, key)
        }
        return Body(ARROW, tables.write(batch, key, sent))
    if records.are_records(batch):
        return Body(JSON, records.write(records.listed_records(batch), key, watchlist))
    array = to_array(batch, "the batch")
    if array.dtype == BFLOAT16:  # which npy cannot name
        return tensors_body({"data": array})
    header = io.BytesIO()
    npy_format.write_array_header_1_0(header, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape})
    return Body(NPY, b"".join([header.getvalue(), _memory_of(array)]))


def _sent(cells: Cells, known: frozenset[str] | None) -> list[str | None]:
    values = [*map(value_of, cells.look_up(np.arange(cells.codes.max(initial=-1) + 1)))]
    values = values if known is not None else [*map(Pseudonyms().of, values)]
    return [values[code] for code in cells.codes.tolist()]


def read_batch(response: httpx.Response, sent: Any) -> Any:
    """The output, as the kind of thing that was sent."""
    media_type, content = response.headers["content-type"], response.content
    if records.are_records(sent):
        return records.read(content, sent)
    if media_type == ARROW:
        return tables.read(content, sent)
    if media_type == SAFETENSORS:
        return like(sent, read_tensors(content)["data"])
    stream = io.BytesIO(content)
    npy_format.read_magic(stream)
    shape, _, dtype = npy_format.read_array_header_1_0(stream)
    return like(sent, _array_at(content, stream.tell(), dtype, shape))


def tensors_body(tensors: Mapping[str, Any]) -> Body:
    """safetensors, with the widest type first so that every tensor is aligned."""
    arrays = {name: to_array(value, name) for name, value in tensors.items()}
    header, parts, position = {}, [], 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        dtype = array.dtype if array.dtype == BFLOAT16 else array.dtype.newbyteorder("<")
        offsets = [position, position := position + array.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": array.shape, "data_offsets": offsets}
        parts.append(_memory_of(array.astype(dtype, copy=False)))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return Body(SAFETENSORS, b"".join([len(text).to_bytes(8, "little"), text, *parts]))


def read_tensors(content: bytes) -> dict[str, Array]:
    start = 8 + int.from_bytes(content[:8], "little")
    return {
        name: _array_at(content, start + entry["data_offsets"][0], _DTYPES[entry["dtype"]], entry["shape"])
        for name, entry in json.loads(content[8:start]).items()
        if name != "__metadata__"
    }


def _array_at(content: bytes, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    return np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape).copy()  # callers write to it


def _memory_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _plain(value: Any) -> Any:
    """Arrays, tensors, NumPy's scalars and pandas' columns, for JSON."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"expected numbers, text or lists of them, got {type(value).__name__}")
    return value.tolist()


def time_parameter(time: datetime | float | None) -> str | float | None:
    """Return a time as the server takes it. A number is seconds since 1970."""
    return time.isoformat() if isinstance(time, datetime) else time
