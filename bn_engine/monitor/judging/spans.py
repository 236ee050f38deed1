"""The range in which a share of a step's rows has stayed.

Shares are compared as angles, the arcsine of their root. An angle's noise depends only on the number of rows.
"""

import math
from dataclasses import dataclass

# They were set on the benchmark's tuning tables.
_LEAST_ANGLE = 0.05  # the least change that counts
_RANGE_SHARE, _SHORT_HISTORY = 0.1, 6.0  # of the learnt range is in each margin, and more after few steps
_CHANCE = 2.5  # standard errors of a learnt step are put down to chance, so that small steps do not widen the range
_ERRORS = 4.0  # standard errors of the judged step are in each margin


@dataclass
class Span:
    low: float = 1  # the least and the greatest share
    high: float = 0
    floor: float = math.pi / 2  # the angles that some step has surely been below and above
    ceiling: float = 0
    mean: float = 0  # of the angles
    steps: int = 0

    def take(self, share: float, rows: float) -> None:
        angle, chance = _angle(share), _CHANCE * _noise(rows)
        self.low, self.high, self.steps = min(self.low, share), max(self.high, share), self.steps + 1
        self.floor, self.ceiling = min(self.floor, angle + chance), max(self.ceiling, angle - chance)
        self.mean += (angle - self.mean) / self.steps

    def distance(self, share: float) -> float:
        """Return how far a share lies beyond the range. It is negative within."""
        return max(share - self.high, self.low - share)

    def is_exceeded_by(self, share: float, rows: float) -> bool:
        return share > self.high and self.is_left_by(share, rows)

    def is_left_by(self, share: float, rows: float) -> bool:
        if not self.steps or self.low <= share <= self.high:
            return False
        floor, ceiling = min(self.floor, self.mean), max(self.ceiling, self.mean)
        widening = (ceiling - floor) * _RANGE_SHARE * (1 + _SHORT_HISTORY / math.sqrt(self.steps))
        margin = _LEAST_ANGLE + widening + _ERRORS * _noise(rows)
        return not floor - margin <= _angle(share) <= ceiling + margin


def _angle(share: float) -> float:
    return math.asin(math.sqrt(share))


def _noise(rows: float) -> float:
    return 0.5 / math.sqrt(rows)
