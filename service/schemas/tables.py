"""A measured table as a request's body: the whole as a shard, and its groups by step and key as tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, ValidationError

from bn_core.arrays import MAX_FEATURES, Array
from bn_core.errors import InvalidInput, excerpt
from bn_core.profile.accumulator import check_history
from bn_core.profile.groups import ANY, Groups
from bn_core.profile.moments import COUNT, SQUARES
from bn_core.profile.quantiles import MOST_CHANNELS, MOST_POINTS
from bn_core.profile.shard import Shard
from bn_core.steps import LONGEST_STEP, SHORTEST_STEP
from bn_engine.catalog.cache import Cache
from bn_engine.errors import explain
from bn_engine.layers.config import LayerConfig, StrictSchema
from bn_engine.layers.state import MAX_COUNT
from bn_engine.operations.measured_table import MeasuredTable
from service.codecs import media_type_of, unsupported_media_type
from service.codecs.json_arrays import parsed_bytes
from service.codecs.safetensors import SAFETENSORS, read_tensors
from service.http.call import Call
from service.schemas.shards import ShardBody
from service.schemas.table_parts import CategoriesBody, CopiesBody, RelationsBody

MEASURED_TABLE = {
    "requestBody": {
        "required": True,
        "description": "The tensor `table`, and perhaps `start`, `key`, `rows`, `moments`, `sampled` and `sample`.",
        "content": {SAFETENSORS.media_type: {"schema": {"type": "string", "format": "binary"}}},
    }
}

_WHOLE_NUMBERS = ("start", "key", "rows", "sampled")
_GROUP_FIELDS = (*_WHOLE_NUMBERS, "moments", "sample")
_MOST_KEYS = 20_000
_BYTES_A_POINT = 32  # padded, sorted and merged
_BYTES_A_NUMBER = 48  # in float64, in its part of the groups, in a sample while that is thinned, and as a point
_BYTES_A_CELL = 1024  # to measure one channel of one step, and to hold the blocks of a feed's steps
_FARTHEST_TIME = 10**10  # in seconds from 1970, either way


class _Head(StrictSchema):
    config: LayerConfig
    whole: ShardBody
    keys: list[Annotated[str, Field(min_length=1)]] = Field(default=[], max_length=_MOST_KEYS, fail_fast=True)
    step: int | None = Field(default=None, ge=SHORTEST_STEP, le=LONGEST_STEP, strict=True)
    unchosen: list[NonNegativeInt] = Field(default=[], max_length=MAX_FEATURES, fail_fast=True)
    categories: CategoriesBody | None = None
    relations: RelationsBody | None = None
    copies: CopiesBody | None = None


def read_table(call: Call, cache: Cache, name: str) -> MeasuredTable:
    """Return the checked table in a request's body. `name` is that of its layer."""
    content_type = call.headers.get(b"content-type", b"")
    if media_type_of(content_type) != SAFETENSORS.media_type:
        raise unsupported_media_type(content_type, [SAFETENSORS.media_type])
    tensors = dict(read_tensors(call.body))
    if tensors.keys() not in ({"table"}, {"table", *_GROUP_FIELDS}):
        expected = f"the tensor 'table', with all or none of {list(_GROUP_FIELDS)}"
        raise InvalidInput("invalid_value", f"expected {expected}; got {excerpt(list(tensors))}")
    head = _read_head(call, tensors.pop("table"))
    channels = head.config.num_features
    call.reserve(min(channels, MOST_CHANNELS) * MOST_POINTS * _BYTES_A_POINT)
    if tensors:
        _check_shapes(tensors, channels)
        call.reserve(_BYTES_A_NUMBER * sum(tensor.size for tensor in tensors.values()))
        tensors = {field: x.astype(np.int64 if field in _WHOLE_NUMBERS else np.float64) for field, x in tensors.items()}
        _check_groups(tensors, head)
    names = [cache.key_layer(name, key) for key in head.keys]
    groups = Groups.of_tensors(tensors, names, head.unchosen) if tensors else None
    if head.relations and len(head.relations.points) != channels:
        raise InvalidInput("shape_mismatch", f"relations need {channels} channels, got {len(head.relations.points)}")
    categories = head.categories.parts() if head.categories else {}
    groups = groups and replace(groups, categories=categories)
    table = MeasuredTable.of(head.config, Shard(**dict(head.whole)), groups, head.step)._replace(
        watchlist=head.categories.wanted() if head.categories else {},
        parts=(categories.get(0), *(each.part() for each in (head.relations, head.copies) if each)),
    )
    if (table.history is None) != (head.step is None):
        raise InvalidInput("invalid_value", "a table has a step if, and only if, some of its groups have a start")
    if table.history:
        check_history(len(table.history.starts), channels)
        call.reserve(int(np.bincount(table.history.keys - ANY).max()) * channels * _BYTES_A_CELL)
    return table


def _read_head(call: Call, text: Array) -> _Head:
    call.reserve(parsed_bytes(document := text.tobytes()))
    try:
        return _Head.model_validate_json(document)
    except ValidationError as error:
        raise InvalidInput("invalid_value", f"in the tensor 'table', {explain(error)}") from None


def _check_shapes(tensors: Mapping[str, Array], channels: int) -> None:
    groups = tensors["start"].size
    shapes = {**dict.fromkeys(_WHOLE_NUMBERS, (groups,)), "moments": (groups, 3, channels)}
    for field, shape in {**shapes, "sample": (tensors["sample"].size // channels, channels)}.items():
        if tensors[field].shape != shape:
            raise InvalidInput("shape_mismatch", f"{field} needs shape {[*shape]}, got {[*tensors[field].shape]}")
    for field in _WHOLE_NUMBERS:
        if tensors[field].dtype.kind not in "iu":
            raise InvalidInput("unsupported_dtype", f"{field} must hold integers, got {tensors[field].dtype}")


def _check_groups(tensors: Mapping[str, Array], head: _Head) -> None:
    starts, keys, rows, sampled, moments, sample = (tensors[field] for field in _GROUP_FIELDS)
    counts = moments[:, COUNT]
    is_a_start = (starts % (head.step or 1) == 0) & (starts > -_FARTHEST_TIME) & (starts < _FARTHEST_TIME)
    rules = {
        "each of unchosen must be a channel": max(head.unchosen, default=0) < head.config.num_features,
        "the keys must be distinct": len(set(head.keys)) == len(head.keys),
        f"each start must be a multiple of the step, or {ANY}": is_a_start | (starts == ANY),
        f"each key must be a place in keys, or {ANY}": (keys >= ANY) & (keys < len(head.keys)),
        "each group must have a start or a key": (starts != ANY) | (keys != ANY),
        "each start must come once for a key": len(np.unique([starts, keys], axis=1)[0]) == len(starts),
        "rows must be from 1 to 2**53 in all": (rows > 0) & (rows.sum(dtype=float) < MAX_COUNT),
        "sampled must be from 0 to rows": (sampled >= 0) & (sampled <= rows),
        "sampled must add up to the sample's rows": sampled.sum() == len(sample),
        "moments must be finite": np.isfinite(moments),
        "squares must not be negative": moments[:, SQUARES] >= 0,
        "each count must be whole, from 0 to rows": (counts >= 0)
        & (counts <= rows[:, None])
        & (counts.round() == counts),
        "the sample must not be infinite": ~np.isinf(sample),
    }
    for rule, holds in rules.items():
        if not np.all(holds):
            raise InvalidInput("invalid_value", f"in a table, {rule}")
