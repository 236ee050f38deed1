"""All layers' drift in brief, computed once for however many scrapes and dashboards ask."""

import threading
import time
from typing import NamedTuple

import numpy as np

from bn_engine.layer import Layer
from bn_engine.monitor.assessment import Drift
from bn_engine.monitor.drift import REASONS
from bn_engine.monitor.model_verdict import Reading
from bn_engine.monitor.reports import Reports

_MOST_TIME_SHARE = 0.1
_FREE_SECONDS = 0.02
_MOST_CULPRITS = 5


class Ranked(NamedTuple):
    layer: Layer
    samples: int
    score: float
    drifted: bool
    since: int | None
    channel: int  # the one to look at
    reasons: dict[str, int]  # how many channels have drifted for each
    culprits: dict[int, float]  # the worst few of those, with their scores
    reading: Reading
    sources: dict[str, Reading]

    @classmethod
    def of(cls, drift: Drift) -> "Ranked":
        channels = drift.channels
        return cls(
            drift.layer,
            drift.samples,
            channels.worst_score or 0.0,
            drift.drifted,
            drift.since,
            channels.culprit,
            {reason: int(n) for reason, n in zip(REASONS, channels.reasons.sum(axis=1), strict=True) if n},
            {c: float(np.nan_to_num(channels.score[c])) for c in channels.culprits[:_MOST_CULPRITS]},
            drift.reading(),
            {source: drift.reading(verdict) for source, verdict in drift.sources.items()},
        )


class DriftRanking:
    """A cheap ranking is always fresh; a costly one is reused, so that it takes a tenth of the time at most."""

    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self._recent: dict[int, tuple[float, list[Ranked]]] = {}  # by window: good until, and the ranking
        self._lock = threading.Lock()

    def get(self, window: int) -> list[Ranked]:
        with self._lock:
            start = time.monotonic()
            self._recent = {seconds: kept for seconds, kept in self._recent.items() if kept[0] > start}
            if window in self._recent:
                return self._recent[window][1]
            ranking = sorted(
                map(Ranked.of, self._reports.all_drift(window)), key=lambda entry: (not entry.drifted, -entry.score)
            )
            end = time.monotonic()
            if end - start > _FREE_SECONDS:
                self._recent[window] = (start + (end - start) / _MOST_TIME_SHARE, ranking)
            return ranking
