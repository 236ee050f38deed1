"""What a query can say about how its body is read."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from bn_engine.layers.config import StrictSchema
from bn_tables.options import CsvOptions, character_set, decimal_name, separator_name

RowCount = Annotated[int, Field(ge=0, le=10_000)]


class FormatQuery(StrictSchema):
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
    short_rows: Literal["error", "pad"] = Field(
        default="error", description="CSV: whether a row with too few cells is refused, or lacks its last values."
    )
    comment: str | None = Field(
        default=None, min_length=1, max_length=8, description="CSV: leave out the lines that start with this."
    )
    na: str | None = Field(default=None, max_length=64, description="CSV: one more word for a missing value.")
    encoding: Annotated[str, AfterValidator(character_set)] | None = Field(
        default=None, description="CSV: the character set. By default the Content-Type's, or UTF-8."
    )

    @cached_property
    def csv(self) -> CsvOptions:
        return CsvOptions(**self.model_dump(include=FormatQuery.model_fields.keys() - {"extra"}, exclude_none=True))
