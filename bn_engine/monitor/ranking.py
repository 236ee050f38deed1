"""All layers' drift in brief, computed once for however many scrapes and dashboards ask."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from bn_engine.catalog.cache import Cache
from bn_engine.layer import Layer
from bn_engine.monitor.drift.comparison import REASONS
from bn_engine.monitor.drift.model_verdict import Reading
from bn_engine.monitor.drift.verdicts import Drift
from bn_engine.monitor.reports import DEFAULT_WINDOW, Reports
from bn_engine.store.database import Row

_MOST_TIME_SHARE = 0.1
_FREE_SECONDS = 0.1
_MOST_CULPRITS = 5
_ROUND_SECONDS = 0.15  # of CPU time, for verdicts that are not overdue yet
_MOST_WINDOWS = 6


class Ranked(NamedTuple):
    """What the list of all layers keeps of one layer's report."""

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
    channel_score: float  # of `channel`, which may well be less than `score`; NaN if it had no values
    channel_reasons: list[str]
    maybe_earlier: bool

    @classmethod
    def of(cls, drift: Drift) -> "Ranked":
        channels, culprit, drifted = drift.channels, drift.channels.culprit, drift.drifted
        counts = zip(REASONS, channels.reasons.sum(axis=1).tolist(), strict=True) if drifted else ()
        worst = channels.culprits[:_MOST_CULPRITS] if drifted else []
        return cls(
            drift.layer,
            drift.samples,
            channels.worst_score or 0.0,
            drifted,
            drift.since,
            culprit,
            {reason: count for reason, count in counts if count},
            {c: 0.0 if math.isnan(score := float(channels.score[c])) else score for c in worst},
            drift.reading(),
            {source: drift.reading(verdict) for source, verdict in drift.sources.items()},
            float(channels.score[culprit]),
            channels.reasons_of(culprit) if drifted else [],
            drift.maybe_earlier,
        )


class Ranking(NamedTuple):
    layers: list[Ranked]  # those with traffic: the drifted first, then by score
    as_of: float  # on the monotonic clock; no verdict is older

    @property
    def age(self) -> float:
        return time.monotonic() - self.as_of


class _Judged(NamedTuple):
    mark: Row  # changes when the layer or its buckets do
    at: float
    ranked: Ranked | None


@dataclass
class _Window:
    judged: dict[str, _Judged] = field(default_factory=dict)
    ranking: Ranking | None = None
    good_until: float = 0


class DriftRanking:
    """Ranks all layers in rounds.

    A round judges only the layers that have changed, and a costly one is reused for ten times its CPU time.
    """

    def __init__(self, reports: Reports, cache: Cache) -> None:
        self._reports, self._cache = reports, cache
        self._default, self._others = _Window(), dict[int, _Window]()
        # Alerts rest on the default window, so it never waits behind a longer one.
        self._threads = [ThreadPoolExecutor(1, "bn-ranking") for _ in range(2)]
        self._closed = False

    @property
    def latest(self) -> Ranking | None:
        """The last ranking of the default window. Reading it never waits."""
        return self._default.ranking

    def ask(self, window: int = DEFAULT_WINDOW) -> Future[Ranking]:
        return self._threads[window != DEFAULT_WINDOW].submit(self._rank, window)

    def close(self) -> None:
        self._closed = True
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)

    def _rank(self, window: int) -> Ranking:
        state, start, cpu_start = self._state(window), time.monotonic(), time.thread_time()
        if state.ranking and start < state.good_until:
            return state.ranking
        heads, marks, layers = self._cache.heads, {}, {}
        for name, mark in self._reports.marks(window).items():
            if (head := heads.get(name)) and head.layer:
                layers[name], marks[name] = head.layer, (head.layer.first_version, head.revision, *mark)
        judged = {name: x for name, x in state.judged.items() if name in marks and x.mark[0] == marks[name][0]}
        changed = dict.fromkeys(marks.keys() - judged.keys(), -math.inf)
        changed |= {name: known.at for name, known in judged.items() if known.mark != marks[name]}
        overdue, enough = start - _most_age(window), time.thread_time() + _ROUND_SECONDS

        def longest_waiting() -> Iterator[Layer]:
            for name in sorted(changed, key=changed.__getitem__):
                if self._closed or (changed[name] > overdue and time.thread_time() > enough):
                    return
                del changed[name]
                yield layers[name]

        for drift in self._reports.drifts(longest_waiting(), window):
            name = drift.layer.name
            judged[name] = _Judged(marks[name], start, Ranked.of(drift) if drift.samples else None)
        entries = [known.ranked for known in judged.values() if known.ranked]
        entries.sort(key=lambda entry: (not entry.drifted, -entry.score, entry.layer.name))
        state.judged, state.ranking = judged, Ranking(entries, min(changed.values(), default=start))
        if (spent := time.thread_time() - cpu_start) > _FREE_SECONDS:
            state.good_until = start + min(spent / _MOST_TIME_SHARE, _most_age(window))
        return state.ranking

    def _state(self, window: int) -> _Window:
        if window == DEFAULT_WINDOW:
            return self._default
        self._others[window] = state = self._others.pop(window, None) or _Window()
        if len(self._others) > _MOST_WINDOWS:
            del self._others[next(iter(self._others))]
        return state


def _most_age(window: int) -> float:
    """Return the age of the oldest verdict served: 60 s for a five-minute window, 24 minutes for a day's."""
    return max(min(window / 5, 60), window / 60)
