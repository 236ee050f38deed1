"""The steps of a file that lack rows only because the clocks were changed."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime
from functools import cache, partial
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from bn_core.arrays import Array
from bn_core.steps import HOUR, WEEK

QUARTER = 900  # seconds. Every zone's offset is a multiple of it


class Occupancy(NamedTuple):
    """When a file has rows."""

    quarters: Array  # the start of each quarter of an hour that has any, in order
    is_wall_clock: bool  # whether times came without a zone
    zone: str | None  # that they were taken to be in

    def has_rows(self, start: int, seconds: int = HOUR) -> bool:
        first, end = np.searchsorted(self.quarters, [start, start + seconds])
        return bool(first < end)


class _Change(NamedTuple):
    at: int  # in UTC
    before: int  # the offsets
    after: int


def steps_cut_short(rows: Occupancy, step: int) -> set[int]:
    """Return the start of each step whose lack of rows some zone's change of the clocks explains."""
    first, last = int(rows.quarters[0]), int(rows.quarters[-1])
    zones = [rows.zone] if rows.zone else available_timezones()
    starts: set[int] = set()
    for change in {change for zone in zones for change in _changes(zone, first, last)}:
        hour = _lost_hour(rows, change)
        if hour is not None and not rows.has_rows(hour) and rows.has_rows(hour - HOUR) and rows.has_rows(hour + HOUR):
            starts.update(range(hour // step * step, hour + HOUR, step))
        start = change.at // step * step
        if change.after < change.before and step > HOUR:
            starts.update(each for each in (start, start + step) if _is_leapt(rows, each, step))
    return starts


def _lost_hour(rows: Occupancy, change: _Change) -> int | None:
    """Without a zone, wall clocks skip an hour in spring. With one, autumn's repeated hour all counts in the first."""
    if not rows.is_wall_clock or (change.after > change.before) == bool(rows.zone):
        return None
    return change.at if rows.zone else change.at + change.before


def _is_leapt(rows: Occupancy, start: int, step: int) -> bool:
    """Whether rows that came in the last hour of each step now come in the first hour of the next, past this one."""
    came_late = rows.has_rows(start - HOUR) and not rows.has_rows(start - step)
    return came_late and rows.has_rows(start + step) and not rows.has_rows(start + step - HOUR)


def _changes(zone: str, first: int, last: int) -> Iterator[_Change]:
    clocks = ZoneInfo(zone)

    @cache
    def offset(time: int) -> int:
        ahead = datetime.fromtimestamp(time, clocks).utcoffset()
        return int(ahead.total_seconds()) if ahead else 0

    def has_offset(expected: int, time: int) -> bool:
        return offset(time) == expected

    for week in range(first, last, WEEK):
        if (after := offset(week + WEEK)) != offset(week):
            quarters = range(week, week + WEEK + 1, QUARTER)
            at = quarters[bisect_left(quarters, True, key=partial(has_offset, after))]
            yield _Change(at, offset(week), after)
