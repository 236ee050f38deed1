"""One layer's summarized traffic on its way into buckets, within the limits on its series."""

from bn_engine.layer import Pin
from bn_engine.monitor.record.gathering import Pile
from bn_engine.monitor.record.series import SeriesLimit
from bn_engine.monitor.record.traffic import Series, Traffic


class Piles:
    def __init__(self) -> None:
        self._limit = SeriesLimit()
        self._piles: dict[Series, Pile] = {}

    def __len__(self) -> int:
        return len(self._piles)

    def add(self, series: Series, traffic: Traffic) -> None:
        """Take over some traffic. If it names both a tag and a version, drift holds it against the version."""
        if series.pin.snapshot is not None and series.pin.version is not None:
            series = Series(Pin(version=series.pin.version), series.source)
        traffic.series = self._limit.admit(series)
        if traffic.series in self._piles:
            self._piles[traffic.series].add(traffic)
        else:
            self._piles[traffic.series] = Pile(traffic)

    def finished(self, points: int) -> list[Traffic]:
        return [pile.finished(points) for pile in self._piles.values()]
