"""Finding the last version of a layer whose statistics were still good. Drift and incidents both ask here."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from bn_core.arrays import Floats
from bn_core.errors import NotFound
from bn_engine.catalog.cache import Cache
from bn_engine.layers.layer import Layer, Pin
from bn_engine.monitor.score import misfit
from bn_engine.tuning import TUNING

_SNAPSHOTS_TRIED = 8  # each costs a read of the store


def kept_version(cache: Cache, name: str, version: int) -> Layer | None:
    """Return a version, if it is still retained or a snapshot holds it."""
    with suppress(NotFound):
        return cache.get(name, cache.lasting(name, Pin(version=version)))
    return None


def last_good(
    cache: Cache, bad: Layer, traffic: Floats, good: Floats, hints: Iterable[int], channels: Any = slice(None)
) -> Layer | None:
    """Return the last version before `bad` that fits these channels of the traffic about as well as `good` does.

    The traffic and the good statistics are each a mean and a σ. Each try reads the store. So the search leaps back
    ever farther, also trying the `hints` and the latest snapshots, and then bisects the last leap.
    """

    def if_good(number: int) -> Layer | None:
        layer = kept_version(cache, bad.name, number)
        return layer if layer and _fits(layer, bad, traffic, good, channels) else None

    earlier = range(bad.first_version, bad.version)
    leaps = {bad.version - 2**power for power in range(len(earlier).bit_length())}
    tries, first_bad = {*leaps, *hints, *_tagged(cache, bad), earlier.start}, bad.version
    for number in sorted(filter(earlier.__contains__, tries), reverse=True):
        found = if_good(number)
        while found and first_bad - found.version > 1:
            middle = (found.version + first_bad) // 2
            later = if_good(middle)
            found, first_bad = later or found, first_bad if later else middle
        if found:
            return found
        first_bad = number
    return None


def good_snapshot(cache: Cache, bad: Layer, good: Floats) -> Layer | None:
    """Return the latest tagged version that is as good as these statistics, even if it came after `bad`."""
    held = (kept_version(cache, bad.name, number) for number in reversed(_tagged(cache, bad)))
    return next((layer for layer in held if layer and _fits(layer, bad, good, good, slice(None))), None)


@np.errstate(all="ignore")
def _fits(layer: Layer, bad: Layer, traffic: Floats, good: Floats, channels: Any) -> bool:
    worse = misfit(traffic, layer.yardstick) - misfit(traffic, good)
    return not (worse > TUNING.blame.close_fit * bad.config.drift_threshold)[channels].any()


def _tagged(cache: Cache, layer: Layer) -> list[int]:
    return sorted({held.version for held in cache.heads[layer.name].tags.values()})[-_SNAPSHOTS_TRIED:]
