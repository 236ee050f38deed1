"""A table's history as a request's body: its rows' moments and samples, grouped by step and key."""

from collections.abc import Mapping

import numpy as np
import orjson

from bn_engine.alarm_settings import LONGEST_STEP, SHORTEST_STEP
from bn_engine.arrays import Array
from bn_engine.errors import InvalidInput, excerpt
from bn_engine.layer import Layer
from bn_engine.moments import COUNT, SQUARES
from bn_engine.monitor.alarm.replay import NO_KEY, History, check_size
from bn_engine.monitor.record.grouped_rows import Groups
from bn_engine.names import key_layer
from bn_engine.state import MAX_COUNT
from service.codecs import media_type_of, unsupported_media_type
from service.codecs.safetensors import SAFETENSORS, read_tensors
from service.http.call import Call

HISTORY = {
    "requestBody": {
        "required": True,
        "description": "The tensors `step`, `start`, `key`, `rows`, `moments`, `sampled`, `sample` and `keys`.",
        "content": {SAFETENSORS.media_type: {"schema": {"type": "string", "format": "binary"}}},
    }
}

_WHOLE_NUMBERS = ("start", "key", "rows", "sampled")
_FIELDS = ("step", *_WHOLE_NUMBERS, "moments", "sample", "keys")
_BYTES_A_CELL = 1024  # to measure one channel of one step, and to hold the blocks of a feed's steps
_FARTHEST_TIME = 10**10  # in seconds from 1970, either way


def read_history(call: Call, layer: Layer) -> tuple[History, int]:
    """Return the checked history in a request's body, and the length of its steps in seconds."""
    content_type = call.headers.get(b"content-type", b"")
    if media_type_of(content_type) != SAFETENSORS.media_type:
        raise unsupported_media_type(content_type, [SAFETENSORS.media_type])
    tensors = read_tensors(call.body)
    channels = layer.config.num_features
    _check_shapes(tensors, channels)
    step = int(tensors["step"][0])
    if not SHORTEST_STEP <= step <= LONGEST_STEP:
        raise InvalidInput("invalid_value", f"step must be from {SHORTEST_STEP} to {LONGEST_STEP} seconds, got {step}")
    call.reserve(8 * sum(tensor.size for tensor in tensors.values()) + 100 * tensors["keys"].size)
    labels = _labels(tensors["keys"], layer.name)
    check_size(len(tensors["start"]), len(labels), channels)
    starts, keys, rows, sampled = (tensors[field].astype(np.int64) for field in _WHOLE_NUMBERS)
    moments, sample = (tensors[field].astype(np.float64) for field in ("moments", "sample"))
    counts = moments[:, COUNT]
    for rule, holds in {
        "each start must be a multiple of the step": (starts % step == 0) & (np.abs(starts) < _FARTHEST_TIME),
        f"each key must be a place in keys, or {NO_KEY}": (keys >= NO_KEY) & (keys < len(labels)),
        "each step must come once for a key": len(np.unique([starts, keys], axis=1)[0]) == len(starts),
        "rows must be from 1 to 2**53 in all": (rows > 0) & (rows.sum(dtype=float) < MAX_COUNT),
        "sampled must be from 0 to rows, and add up to the sample's rows": (
            (sampled >= 0) & (sampled <= rows) & (sampled.sum() == len(sample))
        ),
        "moments must be finite, and their squares not negative": np.isfinite(moments).all(1)
        & (moments[:, SQUARES] >= 0),
        "each count must be from 0 to rows": (counts >= 0) & (counts <= rows[:, np.newaxis]),
        "the sample must not be infinite": ~np.isinf(sample),
    }.items():
        if not np.all(holds):
            raise InvalidInput("invalid_value", f"in a history, {rule}")
    call.reserve(int(np.bincount(keys - NO_KEY).max()) * channels * _BYTES_A_CELL)
    return History(starts, keys, labels, Groups(rows, moments, sampled, sample)), step


def _check_shapes(tensors: Mapping[str, Array], channels: int) -> None:
    if tensors.keys() != set(_FIELDS):
        raise InvalidInput("invalid_value", f"expected the tensors {[*_FIELDS]}, got {excerpt([*tensors])}")
    groups = tensors["start"].size
    if not groups:
        raise InvalidInput("empty_batch", "the history has no steps")
    shapes = {"step": (1,), **dict.fromkeys(_WHOLE_NUMBERS, (groups,))}
    wanted = {**shapes, "moments": (groups, 3, channels), "sample": (tensors["sample"].size // channels, channels)}
    for field, shape in wanted.items():
        if tensors[field].shape != shape:
            raise InvalidInput("shape_mismatch", f"{field} needs shape {[*shape]}, got {[*tensors[field].shape]}")
    for field in shapes:
        if tensors[field].dtype.kind not in "iu":
            raise InvalidInput("unsupported_dtype", f"{field} must hold integers, got {tensors[field].dtype}")


def _labels(text: Array, table: str) -> list[str]:
    try:
        keys = orjson.loads(text.tobytes())
    except orjson.JSONDecodeError:
        keys = None
    if not (isinstance(keys, list) and all(isinstance(key, str) and key for key in keys) and len({*keys}) == len(keys)):
        raise InvalidInput("invalid_value", "keys must be the bytes of a JSON list of distinct texts")
    return [key_layer(table, key).rpartition(".")[2] for key in keys]
