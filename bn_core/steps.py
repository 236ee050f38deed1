"""Spans of time in seconds, and the limits of the step in which traffic is judged."""

from numbers import Real
from typing import Any

from bn_core.errors import InvalidInput, excerpt

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY

SHORTEST_STEP = 2  # a step must outlast the second between two flushes
LONGEST_STEP = WEEK


def check_step(step: Any) -> None:
    if not (isinstance(step, Real) and SHORTEST_STEP <= float(step) <= LONGEST_STEP and float(step).is_integer()):
        raise InvalidInput(
            "invalid_value", f"a step is {SHORTEST_STEP} seconds to 7 days long, in whole seconds; got {excerpt(step)}"
        )
