"""How many pins and sources a layer's traffic is told apart by."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from bn_engine.layers.layer import CURRENT, Pin


class Series(NamedTuple):
    """The pin that some traffic asked for, and the source that sent it."""

    pin: Pin = CURRENT
    source: str | None = None


PLAIN = Series()
OTHER_SOURCES = "_other"  # no source or tag can have this name
OTHER_PINS = Pin(OTHER_SOURCES)

_MOST_PINS = 16
_MOST_SOURCES = 100
_MOST_SERIES = 200


class SeriesLimit:
    """Bounds a layer's series. The first pins and sources to come keep their names, and the rest are pooled."""

    def __init__(self) -> None:
        self._pins: set[Pin] = set()
        self._sources: set[str] = set()
        self._admitted: set[Series] = set()

    def admit(self, series: Series) -> Series:
        if series in self._admitted:
            return series
        pin, source = series
        if source is not None and source != OTHER_SOURCES:
            if len(self._sources) < _MOST_SOURCES:
                self._sources.add(source)
            source = source if source in self._sources else OTHER_SOURCES
        if len(self._pins) < _MOST_PINS and pin != OTHER_PINS:
            self._pins.add(pin)
        if pin not in self._pins and pin != CURRENT:
            pin = OTHER_PINS
        if len(self._admitted) >= _MOST_SERIES and source and Series(pin, source) not in self._admitted:
            source = OTHER_SOURCES
        self._admitted.add(admitted := Series(pin, source))
        return admitted


class Counted(Protocol):
    series: Series

    @property
    def rows(self) -> int: ...


def within_limits(traffic: Iterable[Counted]) -> dict[Series, Series]:
    """Return what each series counts under, when the busiest keep their names and the rest are pooled."""
    rows: dict[Series, int] = {}
    for stretch in traffic:
        rows[stretch.series] = rows.get(stretch.series, 0) + stretch.rows
    if len(rows) == 1:
        return {series: series for series in rows}
    limit = SeriesLimit()
    return {series: limit.admit(series) for series in sorted(rows, key=rows.__getitem__, reverse=True)}
