"""Path and query parameters."""

import math
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Self

from fastapi import Path
from pydantic import AfterValidator, Field, model_validator

from bn_core.names import NAME_PATTERN
from bn_engine.layers.config import StrictSchema
from bn_engine.layers.layer import Pin
from bn_engine.operations.conditions import Offsets


def _in_utc(time: datetime) -> datetime:
    """A time without a zone is UTC."""
    if not _FIRST_YEAR <= time.year <= _LAST_YEAR:
        raise ValueError(f"a time lies in the years {_FIRST_YEAR} to {_LAST_YEAR}, got {time.year}")
    return time if time.tzinfo else time.replace(tzinfo=UTC)


_FIRST_YEAR, _LAST_YEAR = 1000, 9998  # so that no zone takes a time past what Python can hold
_NAME_SCHEMA = {"pattern": f"^{NAME_PATTERN}$"}  # the engine enforces it, in better words

LayerName = Annotated[str, Path(examples=["features"], json_schema_extra=_NAME_SCHEMA)]
ModelName = Annotated[str, Path(examples=["resnet"], json_schema_extra=_NAME_SCHEMA)]
TagName = Annotated[str, Path(examples=["prod"], description="Not all digits.", json_schema_extra=_NAME_SCHEMA)]
StreamName = Annotated[str, Path(examples=["orders-0"], json_schema_extra=_NAME_SCHEMA)]
Position = Annotated[int, Field(ge=0, lt=2**53)]
Time = Annotated[datetime, AfterValidator(_in_utc)]
Version = Annotated[int, Field(ge=0, lt=2**63)]


class LayerQuery(StrictSchema):
    min_version: Version = Field(
        default=0, description="See at least this version, even just after another process made it."
    )


class ReadQuery(LayerQuery):
    snapshot: str | None = Field(default=None, description="Use the version that this tag holds.")
    version: Version | None = Field(default=None, description="Use this version.")

    @cached_property
    def pin(self) -> Pin:
        return Pin(self.snapshot, self.version)


class WriteQuery(LayerQuery):
    if_version: Version | None = Field(default=None, description="Answer 409 unless the layer is at this version.")


class ClipQuery(StrictSchema):
    clip: float | None = Field(default=None, gt=0, description="Bound the output to ± this.")

    @cached_property
    def bound(self) -> float:
        return self.clip or math.inf


class SourceQuery(StrictSchema):
    source: str | None = Field(default=None, description="The camera, site or caller that this traffic is from.")


class RecordQuery(SourceQuery):
    record: bool = Field(default=True, description="Whether the batch counts towards drift.")


class StreamQuery(StrictSchema):
    stream: str | None = Field(default=None, description="Apply only if this stream is new or stands at `from`.")
    start: Position | None = Field(default=None, alias="from", description="The position of the batch's first record.")
    to: Position | None = Field(default=None, description="The position after its last, where the stream then stands.")

    @model_validator(mode="after")
    def _all_three_or_none(self) -> Self:
        if 0 < [self.stream, self.start, self.to].count(None) < 3:
            raise ValueError("stream, from and to go together")
        return self

    @cached_property
    def offsets(self) -> Offsets | None:
        return None if self.stream is None else Offsets(self.stream, self.start or 0, self.to or 0)
