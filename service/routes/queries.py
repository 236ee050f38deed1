"""Path and query parameters."""

import math
from functools import cached_property
from typing import Annotated, Literal

from fastapi import Path
from pydantic import AfterValidator, Field

from bn_engine.config import NAME_PATTERN, Model
from bn_engine.layer import Pin
from service.tables.options import CsvOptions, character_set, decimal_name, separator_name

_NAME_SCHEMA = {"pattern": f"^{NAME_PATTERN}$"}  # the engine enforces it, in better words

LayerName = Annotated[str, Path(examples=["features"], json_schema_extra=_NAME_SCHEMA)]
TagName = Annotated[str, Path(examples=["prod"], description="Not all digits.", json_schema_extra=_NAME_SCHEMA)]
Version = Annotated[int, Field(ge=0, lt=2**63)]
RowCount = Annotated[int, Field(ge=0, le=10_000)]


class LayerQuery(Model):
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


class FormatQuery(Model):
    extra: Literal["error", "ignore"] = Field(
        default="error", description="What to do with columns that the layer lacks."
    )
    separator: Annotated[str, AfterValidator(separator_name)] | None = Field(
        default=None, description="CSV: `comma`, `semicolon`, `tab`, `pipe` or `space`. Found from the text by default."
    )
    decimal: Annotated[str, AfterValidator(decimal_name)] | None = Field(
        default=None, description="CSV: `point` or `comma`. Found from the numbers by default."
    )
    header_row: RowCount | None = Field(default=None, description="CSV: the row of names, from 1; 0 if there is none.")
    skip_rows: RowCount = Field(default=0, description="CSV: rows under the header to leave out, such as units.")
    footer_rows: RowCount | None = Field(
        default=None, description="CSV: rows at the end to leave out, such as totals; 0 if the last row is data."
    )
    empty_rows: Literal["skip", "keep"] = Field(
        default="skip", description="CSV: whether a row of bare separators is left out, or is a row of missing values."
    )
    na: str | None = Field(default=None, max_length=64, description="CSV: one more word for a missing value.")
    encoding: Annotated[str, AfterValidator(character_set)] | None = Field(
        default=None, description="CSV: the character set. By default the Content-Type's, or UTF-8."
    )

    @cached_property
    def csv(self) -> CsvOptions:
        return CsvOptions(
            self.separator,
            self.decimal,
            self.header_row,
            self.skip_rows,
            self.footer_rows,
            self.empty_rows,
            self.na,
            self.encoding or "utf-8",
        )


class ClipQuery(Model):
    clip: float | None = Field(default=None, gt=0, description="Bound the output to ± this.")

    @cached_property
    def bound(self) -> float:
        return self.clip or math.inf
