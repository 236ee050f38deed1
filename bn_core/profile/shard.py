"""A profile as callers write it, and as JSON carries it."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class Shard:
    """The moments of a part of a batch, which was measured elsewhere."""

    count: ArrayLike
    mean: ArrayLike
    var: ArrayLike
    samples: int | None = None
    missing: ArrayLike | None = None
    points: Any = None

    def document(self) -> dict[str, Any]:
        """Return the fields that are set, as a request has them."""
        return {field: value for field, value in vars(self).items() if value is not None}
