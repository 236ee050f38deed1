"""A profile as callers write it, and as JSON carries it."""

from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import ArrayLike

# How a sender's statistics differ from its version's, the worst first. It runs in train mode, something has changed
# them behind its watcher, or it has just replaced them on purpose.
Alteration = Literal["training", "changed", "renewed"]


@dataclass(frozen=True, eq=False)
class Shard:
    """The moments of a part of a batch, which was measured elsewhere.

    Args:
        count: The number of values: one number, or one for each channel.
        mean, var: Each channel's mean and biased variance.
        samples: The number of rows, where that differs from `count`, as with images.
        missing: The number of missing values. By default, what a channel has fewer than the fullest, or than `samples`.
        points: Up to 256 ascending quantiles for each channel, which let drift see a change of shape.
    >>> version = client.moments("sensors", [Shard(len(rows), rows.mean(axis=0), rows.var(axis=0))])
    """

    count: ArrayLike
    mean: ArrayLike
    var: ArrayLike
    samples: int | None = None
    missing: ArrayLike | None = None
    points: Any = None

    def document(self) -> dict[str, Any]:
        """Return the fields that are set, as a request has them.

        >>> Shard(2, [0.5], [0.25]).document()
        {'count': 2, 'mean': [0.5], 'var': [0.25]}
        """
        return {field: value for field, value in vars(self).items() if value is not None}
