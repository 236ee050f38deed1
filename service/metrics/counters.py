"""One process's counts, as plain numbers: prometheus_client's own would cost a tenth of a small request."""

import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from bn_engine.catalog.cache import Cache
from bn_engine.layers.layer import Layer
from service.errors import STATUS

UNKNOWN_OPERATION = "unknown"
BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)

# A tally maps each family to its rows, [*labels, value], and can be sent as JSON. Rows about a layer start
# with its name and first version; a histogram's last label is the index of a bucket, or of the sum.
Tally = dict[str, list[list[Any]]]
SUM = len(BOUNDS) + 1

_NO_LAYER = ("", 0)
_TICKS_BETWEEN_SWEEPS = 60


class Counters:
    def __init__(self, cache: Cache, batches: Mapping[str, int]) -> None:
        self._cache, self._batches = cache, batches
        self._requests: defaultdict[tuple[str, int, str, int], int] = defaultdict(int)
        self._samples: defaultdict[tuple[str, int, str], float] = defaultdict(float)
        self._refused_at: dict[tuple[str, int, str, int], float] = {}  # on the monotonic clock, which workers share
        self._rejected = dict.fromkeys(STATUS, 0)
        self._durations: defaultdict[str, list[float]] = defaultdict(_empty_histogram)
        self._commits = _empty_histogram()
        self._samples_lock = threading.Lock()  # the only counts that several threads add to
        self._earlier_batches = Counter(cpu=0)  # a dead worker's
        self._ticks = 0

    def start_at_zero(self, paths: Mapping[str, str]) -> None:
        """Series that exist from the start show their first increase, and stray requests add none."""
        self._requests.setdefault((*_NO_LAYER, "metrics", 200), 0)
        for operation, path in {UNKNOWN_OPERATION: "{name}", **paths}.items():
            self._durations.setdefault(operation, _empty_histogram())
            if "{name}" in path:
                self._requests.setdefault((*_NO_LAYER, operation, 404), 0)

    def count_request(self, layer: Layer | None, operation: str, status: int, code: str | None, seconds: float) -> None:
        name, first_version = (layer.name, layer.first_version) if layer else _NO_LAYER
        self._requests[name, first_version, operation, status] += 1
        _observe(self._durations[operation], seconds)
        if code:
            self._rejected[code] += 1
            self._refused_at[name, first_version, operation, status] = time.monotonic()

    def count_samples(self, layer: Layer, mode: str, samples: int) -> None:
        with self._samples_lock:
            self._samples[layer.name, layer.first_version, mode] += samples

    def count_commit(self, seconds: float) -> None:
        _observe(self._commits, seconds)

    def forget_deleted_layers(self) -> None:
        """Scrapes leave their series out at once; this frees the memory, now and then."""
        self._ticks += 1
        if self._ticks % _TICKS_BETWEEN_SWEEPS == 0:
            with self._samples_lock:
                self._sweep(self._requests)
                self._sweep(self._refused_at)
                self._sweep(self._samples)

    def tally(self) -> Tally:
        with self._samples_lock:
            samples = [[*labels, value] for labels, value in self._samples.items()]
        batches = self._earlier_batches.copy()
        batches.update(dict(self._batches))
        return {
            "requests": [[*labels, value] for labels, value in self._requests.items()],
            "refusals": [[*labels, self._requests[labels], at] for labels, at in self._refused_at.items()],
            "samples": samples,
            "batches": [[*item] for item in batches.items()],
            "rejected": [[code, value] for code, value in self._rejected.items()],
            "durations": [[name, *slot] for name, counts in self._durations.items() for slot in enumerate(counts)],
            "commits": [[*slot] for slot in enumerate(self._commits)],
        }

    def resume(self, tally: Tally) -> None:
        """Go on from a dead worker's counts."""
        self._requests.update({tuple(labels): value for *labels, value in tally["requests"]})
        self._refused_at.update({tuple(labels): at for *labels, _, at in tally["refusals"]})
        self._samples.update({tuple(labels): value for *labels, value in tally["samples"]})
        self._earlier_batches.update(dict(tally["batches"]))
        for code, value in tally["rejected"]:
            self._rejected[code] = value
        for operation, slot, value in tally["durations"]:
            self._durations[operation][slot] = value
        self._commits = [value for _, value in tally["commits"]]

    def _sweep(self, counts: dict[Any, Any]) -> None:
        for labels in list(counts):
            layer = self._cache.peek(labels[0])
            if labels[0] and (layer is None or layer.first_version != labels[1]):
                del counts[labels]


def _empty_histogram() -> list[float]:
    return [0.0] * (SUM + 1)


def _observe(histogram: list[float], seconds: float) -> None:
    histogram[bisect_left(BOUNDS, seconds)] += 1
    histogram[SUM] += seconds
