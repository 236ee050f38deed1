"""The parts of a measured table that its groups do not give: its categories, and how its columns move together."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from bn_core.profile.categories import LONGEST_VALUE, MOST_CATEGORIES, MOST_VALUES, Categories, Watchlist, watchlist_of
from bn_core.profile.relations import MOST_RELATED, POINTS, Copies, Relations
from bn_engine.layers.config import StrictSchema
from bn_engine.layers.state import MAX_COUNT

Count = Annotated[int, Field(ge=0, lt=MAX_COUNT, strict=True)]
CategoryName = Annotated[str, Field(min_length=1, max_length=256, strict=True)]
Values = Annotated[
    list[Annotated[str, Field(max_length=LONGEST_VALUE)]], Field(max_length=4 * MOST_VALUES, fail_fast=True)
]
Column = tuple[CategoryName, Count, Count, Count, Count, Values, Annotated[list[Count], Field(fail_fast=True)]]


class CategoriesBody(StrictSchema):
    watchlist: dict[CategoryName, Values | None] = Field(max_length=MOST_CATEGORIES)
    steps: dict[int, Annotated[list[Column], Field(max_length=MOST_CATEGORIES, fail_fast=True)]] = Field(fail_fast=True)

    @model_validator(mode="after")
    def _add_up(self) -> Self:
        for name, rows, missing, neighbours, repeats, values, counts in (x for own in self.steps.values() for x in own):
            if len(values) != len(counts) or missing + sum(counts) > rows or not repeats <= neighbours <= rows:
                raise ValueError(f"the counts of the category {name!r:.60} do not add up")
        return self

    def wanted(self) -> Watchlist:
        return watchlist_of(self.watchlist)

    def parts(self) -> dict[int, Categories]:
        """Return each step's part, without the values that may not be told."""
        wanted, parts = self.wanted(), {start: Categories(own) for start, own in self.steps.items()}
        return {start: told for start, own in parts.items() if (told := Categories.of(own.counts(), wanted))}


class RelationsBody(StrictSchema):
    rows: Count = Field(ge=1)
    sampled: Count = Field(ge=1)
    pairs: list[Annotated[int, Field(ge=-128, le=127)]] = Field(max_length=MOST_RELATED**2, fail_fast=True)
    points: list[Annotated[list[float | None], Field(min_length=POINTS, max_length=POINTS)]] = Field(
        min_length=2, max_length=MOST_RELATED, fail_fast=True
    )

    @model_validator(mode="after")
    def _has_each_pair(self) -> Self:
        if 2 * len(self.pairs) != len(self.points) * (len(self.points) - 1):
            raise ValueError("relations need one number for each pair of channels")
        return self

    def part(self) -> Relations:
        return Relations(self.rows, self.sampled, np.array(self.pairs, np.int8), np.array(self.points, np.float64))


class CopiesBody(StrictSchema):
    rows: Count = Field(ge=1)
    seen: Count
    estimate: float = Field(ge=0, allow_inf_nan=False)

    def part(self) -> Copies:
        return Copies(self.rows, self.seen, min(max(self.estimate, self.seen), self.rows))
