"""Numbers and times as an incident's sentence writes them."""

import math
from datetime import UTC, datetime

_MOST_DIGITS = 12


def number(value: float, apart_by: float = math.inf, digits: int = 3) -> str:
    """Write a number with a few digits, or with as many as it takes to tell it from one that is so far away."""
    if value and apart_by > 0 and math.isfinite(value) and abs(value) > apart_by:
        digits = min(max(digits, math.ceil(math.log10(abs(value) / apart_by)) + 2), _MOST_DIGITS)
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.{_MOST_DIGITS}g}"


def percent(share: float) -> str:
    return f"{number(100 * share, digits=2)}%"


def at_most(share: float) -> str:
    return f"a usual {percent(share)} at most" if share else "none"


def utc(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"
