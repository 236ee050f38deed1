"""A tensor request's way in and its answer's way out, whatever the formats."""

from collections.abc import Mapping, Sequence

import numpy as np

from bn_core.arrays import Array, result_dtype
from bn_core.columns import mismatch
from bn_core.errors import excerpt
from bn_engine.layers.batch import Batch
from bn_engine.layers.config import LayerConfig
from bn_tables.keys import KeyColumn
from service.codecs import negotiate
from service.codecs.base import Answer, Decoding, extent
from service.codecs.options import FormatQuery
from service.errors import RequestError
from service.http.call import Call
from service.libraries import PYARROW
from service.reply import Reply

DATA = ("data",)


class TensorBody:
    """Whatever could refuse the answer is settled here, before a write commits."""

    __slots__ = ("_answer_codec", "_config", "_payload", "batches", "categories", "frame", "keys")

    def __init__(
        self,
        call: Call,
        config: LayerConfig,
        options: FormatQuery,
        fields: Sequence[str] = DATA,
        answers: bool = True,
        key: str | None = None,
        categories: tuple[str, ...] = (),
    ) -> None:
        headers = call.headers
        content_type = headers.get(b"content-type", b"")
        codec, answer_codec = negotiate(content_type, headers.get(b"accept", b""), len(fields) > 1)
        if codec.tables_only or answer_codec.tables_only:
            PYARROW.require()
        self._config, self._answer_codec = config, answer_codec
        self._payload = payload = codec.decode(
            call.body, Decoding(config, fields, options, call.reserve, content_type, key, categories)
        )
        self.batches = [as_batch(call, payload.tensors[name], config, payload.table) for name in fields]
        self.categories = payload.categories
        self.frame = payload.frame if answer_codec is codec else None
        if payload.narrower and answer_codec is codec:
            self.batches[0].narrower = payload.narrower
        if key is not None and not payload.keys:
            if self.batches[0].values.size:
                raise mismatch(f"with a key, the body is JSON records, CSV or Arrow that has the column {excerpt(key)}")
            payload.keys = KeyColumn(key, 0, [], np.empty(0, np.intp))
        self.keys = payload.keys
        if answers and payload.keys:
            if answer_codec.binary and not answer_codec.tables_only:
                raise RequestError("not_acceptable", f"{answer_codec.media_type} cannot hold the key column")
            names = sum(map(len, config.feature_names or ())) + 16 * config.num_features
            longest = max((len(str(each)) for each in payload.keys.distinct), default=0)
            call.reserve(len(payload.keys.codes) * (names + len(payload.keys.name) + 6 * longest + 16))
        if answers:
            shape = self.batches[0].values.shape
            if answer_codec.tables_only and not (payload.table or len(shape) == 1 or _is_rows(shape, config)):
                raise RequestError(
                    "not_acceptable", f"{answer_codec.media_type} holds rows of channels, not shape {[*shape]}"
                )
            if answer_codec.answer_bytes_per_value:
                call.reserve(extent(shape) * answer_codec.answer_bytes_per_value)

    def reply(self, tensors: Mapping[str, Array | None], version: int) -> Reply:
        codec = self._answer_codec
        return Reply(codec.encode(Answer(tensors, version, self._config, self._payload)), codec.media_type.encode())


def as_batch(call: Call, array: Array, config: LayerConfig, table: bool = False) -> Batch:
    """The request's own memory where that will do, and otherwise a copy that the budget has room for."""
    dtype = result_dtype(array.dtype)
    if dtype != array.dtype or not array.flags.carray:
        call.reserve(array.size * dtype.itemsize)
    return Batch(array, config, overwrite=True, table=table)


def _is_rows(shape: tuple[int, ...], config: LayerConfig) -> bool:
    return len(shape) == 2 and config.axis in (1, -1)
