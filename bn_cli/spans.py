"""Spans of time as commands take and print them: 90s, 5m, 1h or 7d."""

import argparse
import re

_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def span(text: str) -> int:
    """Return a span's seconds. This is a type for argparse."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([dhms])", text.strip().lower())
    seconds = float(match[1]) * _UNITS[match[2]] if match else None
    if text.strip() == "0":
        return 0
    if seconds is None or abs(seconds - round(seconds)) > 1e-6:
        raise argparse.ArgumentTypeError(f"expected whole seconds with a unit, as in 90s, 5m, 1h or 7d; got {text!r}")
    return round(seconds)


def written(seconds: int) -> str:
    """Return a span in the largest unit that divides it."""
    unit = next(unit for unit, size in _UNITS.items() if seconds % size == 0)
    return f"{seconds // _UNITS[unit]}{unit}"
