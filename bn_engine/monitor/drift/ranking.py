"""All layers' drift in brief, computed once for however many scrapes and dashboards ask."""

import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from bn_engine.catalog.cache import Cache
from bn_engine.layers.layer import Layer
from bn_engine.monitor.drift.comparison import REASONS
from bn_engine.monitor.drift.model_verdict import LayerShift
from bn_engine.monitor.drift.reports import DEFAULT_WINDOW, Reports
from bn_engine.monitor.drift.verdicts import Drift
from bn_engine.store.database import Row

_MOST_TIME_SHARE = 0.1
_FREE_SECONDS = 0.1
_MOST_CULPRITS = 5
_ROUND_SECONDS = 0.15  # of CPU time, for verdicts that are not overdue yet
_STALEST_SECONDS = 180  # only thousands of busy layers wait that long. Drift pages nobody
_STALEST_SHARE = 0.6  # of a shorter window, so that a verdict's rows and the present window overlap
_MOST_KEPT = 256  # rankings for other windows and prefixes
_VERDICTS_A_LAYER = 5  # in those, on average: enough for the dashboard's windows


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
    reading: LayerShift
    sources: dict[str, LayerShift]
    channel_score: float  # of `channel`, which may well be less than `score`; NaN if it had no values
    channel_reasons: list[str]
    channel_strength: float
    maybe_earlier: bool
    latest_misfit: float | None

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
            float(channels.drifted_strength[culprit]) if drifted else 0.0,
            drift.maybe_earlier,
            drift.latest_misfit,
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
        self._default = _Window()
        self._others: dict[tuple[int, str], _Window] = {}  # by window and prefix, the least recently used first
        self._others_lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "bn-ranking")
        self._closed = False

    @property
    def latest(self) -> Ranking | None:
        """The last ranking of all layers in the default window. Reading it never waits."""
        return self._default.ranking

    def ask(self) -> Future[Ranking]:
        """Rank all layers in the default window. Alerts rest on that, so it has a thread of its own."""
        return self._thread.submit(self.rank, DEFAULT_WINDOW)

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown(cancel_futures=True)

    def last(self, window: int, prefix: str) -> Ranking | None:
        return self._state(window, prefix).ranking

    def reusable(self, window: int, prefix: str) -> Ranking | None:
        """Return the last ranking, if it was too costly to be made again yet."""
        state = self._state(window, prefix)
        return state.ranking if time.monotonic() < state.good_until else None

    def rank(self, window: int, prefix: str = "") -> Ranking:
        """Rank the layers that `prefix` covers. No other layer's traffic is read."""
        if recent := self.reusable(window, prefix):
            return recent
        state, start, cpu_start = self._state(window, prefix), time.monotonic(), time.thread_time()
        layers = {layer.name: layer for layer in self._cache.layers_under(prefix)}
        reach = self._reports.widened(window)
        marks = {
            name: (layers[name].first_version, layers[name].version, self._cache.revision(name), *mark)
            for name, mark in self._reports.marks([*layers.values()], reach).items()
        }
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

        for drift in self._reports.drifts(longest_waiting(), reach):
            name = drift.layer.name
            judged[name] = _Judged(marks[name], start, Ranked.of(drift) if drift.samples else None)
        entries = [known.ranked for known in judged.values() if known.ranked]
        entries.sort(key=lambda entry: (not entry.drifted, -entry.score, entry.layer.name))
        state.judged, state.ranking = judged, Ranking(entries, min(changed.values(), default=start))
        if (spent := time.thread_time() - cpu_start) > _FREE_SECONDS:
            state.good_until = start + min(spent / _MOST_TIME_SHARE, _most_age(window))
        return state.ranking

    def _state(self, window: int, prefix: str) -> _Window:
        if window == DEFAULT_WINDOW and not prefix:
            return self._default
        with self._others_lock:
            state = self._others.pop((window, prefix), None) or _Window()
            room = _VERDICTS_A_LAYER * self._cache.layer_count
            while len(self._others) >= _MOST_KEPT or sum(len(x.judged) for x in self._others.values()) > room:
                del self._others[next(iter(self._others))]
            self._others[window, prefix] = state
        return state


def _most_age(window: int) -> float:
    """Return the age at which a verdict must be renewed: 3 minutes for a five-minute window, 24 for a day's."""
    return max(min(_STALEST_SHARE * window, _STALEST_SECONDS), window / 60)
