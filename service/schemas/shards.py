"""Shards as a request's body."""

from typing import Annotated

from pydantic import Field

from bn_core.arrays import MAX_FEATURES
from bn_core.profile.quantiles import MOST_POINTS
from bn_core.profile.shard import Shard
from bn_engine.layers.config import StrictSchema
from bn_engine.layers.state import MAX_COUNT
from service.schemas.layers import COUNTS_SCHEMA, Number, Vector

MOST_SHARDS = 100_000
SHARDS_EXAMPLE = {"shards": [{"count": 2, "mean": [2.0, 20.0, 200.0], "var": [1.0, 100.0, 10000.0]}]}


class ShardBody(StrictSchema):
    count: Annotated[Number | Vector, COUNTS_SCHEMA] = Field(
        description="The values behind each channel: one number, or one a channel."
    )
    mean: Vector
    var: Vector = Field(description="The biased variance.")
    samples: int | None = Field(
        default=None, ge=1, lt=MAX_COUNT, strict=True, description="The rows behind the values; by default, `count`."
    )
    missing: Annotated[Number | Vector | None, COUNTS_SCHEMA] = Field(
        default=None, description="Each channel's missing values; by default, what it has fewer than the fullest."
    )
    points: list[Annotated[list[Number], Field(max_length=MOST_POINTS, fail_fast=True)] | None] | None = Field(
        default=None,
        max_length=MAX_FEATURES,
        fail_fast=True,
        description="For each channel k values, the i-th at the rank (i + ½)/k.",
    )


class Shards(StrictSchema):
    shards: list[ShardBody] = Field(min_length=1, max_length=MOST_SHARDS, fail_fast=True)

    def parts(self) -> list[Shard]:
        return [Shard(**dict(shard)) for shard in self.shards]
