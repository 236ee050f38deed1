"""All layers' drift in brief, computed once for however many scrapes and dashboards ask."""

import threading
import time
from typing import NamedTuple

import numpy as np

from bn_engine.layer import Layer
from bn_engine.monitor.drift import REASONS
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
    sources: dict[str, bool]  # whether each has drifted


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
            ranking = sorted(self._assess(window), key=lambda entry: (not entry.drifted, -entry.score))
            end = time.monotonic()
            if end - start > _FREE_SECONDS:
                self._recent[window] = (start + (end - start) / _MOST_TIME_SHARE, ranking)
            return ranking

    def _assess(self, window: int) -> list[Ranked]:
        return [
            Ranked(
                drift.layer,
                drift.samples,
                drift.channels.worst_score or 0.0,
                drift.drifted,
                drift.since,
                drift.channels.culprit,
                {reason: int(n) for reason, n in zip(REASONS, drift.channels.reasons.sum(axis=1), strict=True) if n},
                {c: float(np.nan_to_num(drift.channels.score[c])) for c in drift.channels.culprits[:_MOST_CULPRITS]},
                {source: verdict.drifted for source, verdict in drift.sources.items()},
            )
            for drift in self._reports.all_drift(window)
        ]
