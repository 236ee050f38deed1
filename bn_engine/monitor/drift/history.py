"""A layer's drift step by step, in a size that grows with neither the layer nor the window."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bn_core.arrays import Floats
from bn_engine.layers.layer import CURRENT, Pin
from bn_engine.monitor.drift.assessment import assess
from bn_engine.monitor.drift.comparison import Comparison, compare
from bn_engine.monitor.drift.deviations import Deviations, Reference
from bn_engine.monitor.drift.explanation import Explanation, explain
from bn_engine.monitor.drift.verdicts import Drift
from bn_engine.monitor.drift.window import Window
from bn_engine.monitor.record.bucket_rows import Stretch
from bn_engine.monitor.record.buckets import by_slot, span_in_tier, width_in_tier

_MOST_POINTS = 120
_MOST_BANDS = 64
_DEFAULT_CHANNELS = 8
_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 3600, 7200, 21_600, 43_200)


class Point(NamedTuple):
    starts_at: int
    span: tuple[int, int]  # the part of the step in which anything happened
    version: int
    batch_shift: float | None
    samples: int  # those that the report covers
    all_samples: int  # also those of the other pins
    score: float | None
    drifted: bool
    statistics: Floats  # this and `channels` are of the followed channels alone
    channels: Comparison
    band_scores: Floats
    band_strengths: Floats  # of the drifted channels
    band_channels: list[int]  # the worst of each


class DriftHistory(NamedTuple):
    drift: Drift
    step: int
    channels: list[int]
    bands: range  # the first channel of each
    points: list[Point]
    explanation: Explanation | None  # if one channel was asked for


def history(window: Window, seconds: float, channels: list[int] | None) -> DriftHistory:
    """Return a window's report and its points, which follow these channels or else the worst few."""
    [drift] = assess([window])
    explanation = explain(window, drift, channels[0]) if channels and len(channels) == 1 else None
    if channels is None:
        worst_first = np.lexsort([-np.nan_to_num(drift.channels.score), ~drift.channels.drifted])
        channels = sorted(worst_first[:_DEFAULT_CHANNELS].tolist())
    width = drift.layer.config.num_features
    bands = range(0, width, math.ceil(width / _MOST_BANDS))
    step = _step(window.stored, seconds, width)
    return DriftHistory(drift, step, channels, bands, list(_points(window, drift, step, channels, bands)), explanation)


def _points(window: Window, drift: Drift, step: int, channels: list[int], bands: range) -> Iterator[Point]:
    """Hold each step's traffic against the version that its pin led to then, or else against its time's statistics."""
    reference = window.versions.reference(drift.reference)
    width = drift.layer.config.num_features
    judged = set(window.held_against(drift.reference))
    summarized: defaultdict[tuple[int, int], list[Stretch]] = defaultdict(list)
    for stretch in window.stored if reference.quantiles else ():
        if stretch in judged and stretch.has_quantiles:
            summarized[_span(stretch, width)].append(stretch)
    for start, group in list(by_slot(window.stored, step))[-_MOST_POINTS:]:
        last = max(group, key=lambda stretch: stretch.version)
        served = [stretch for stretch in group if stretch in judged]
        statistics = last.statistics()
        against = reference.serving(statistics) if drift.pin == CURRENT else _of_then(window, served) or reference
        deviations = Deviations(against, (stretch.traffic(with_quantiles=False) for stretch in served))
        for span in {_span(stretch, width) for stretch in served}:  # older quantiles stand for several steps
            for stretch in summarized[span]:
                deviations.add_quantiles(stretch.traffic().quantiles)
        compared = compare(deviations)
        yield Point(
            starts_at=start,
            span=(group[0].starts_at, max(stretch.ends_at for stretch in group)),
            version=last.version,
            batch_shift=last.batch_shift,
            samples=deviations.rows,
            all_samples=sum(stretch.rows for stretch in group),
            score=compared.worst_score,
            drifted=compared.any_drifted,
            statistics=statistics[:, channels],
            channels=compared.part(channels),
            band_scores=np.fmax.reduceat(compared.score, bands),
            band_strengths=np.fmax.reduceat(compared.drifted_strength, bands),
            band_channels=_worst_of_each(compared, bands),
        )


def _of_then(window: Window, served: Sequence[Stretch]) -> Reference | None:
    """Return the reference of the version that served these pinned rows last, if that is still known."""
    number = max(served, key=lambda stretch: stretch.served_at).serving_version if served else None
    if number is None:
        return None
    version, pin = window.versions.resolve(Pin(version=number))
    return None if pin == CURRENT else window.versions.reference(version)


def _worst_of_each(compared: Comparison, bands: range) -> list[int]:
    band = np.arange(bands.stop) // bands.step
    in_order = np.lexsort([-np.nan_to_num(compared.score), -compared.drifted_strength, band])
    return in_order[bands].tolist()  # type: ignore[no-any-return]


def _step(stored: Sequence[Stretch], window: float, channels: int) -> int:
    """Return the seconds for a point: as few as the buckets allow.

    A young layer is not squeezed into one step of a long window.
    """
    widest = max((width_in_tier(stretch.tier, channels) if stretch.tier else 1 for stretch in stored), default=1)
    extent = stored[-1].ends_at - stored[0].starts_at if stored else window
    least = math.ceil(extent / (_MOST_POINTS - 1))  # the first and the last step may be parts
    return next((step for step in _STEPS if step >= least and step % widest == 0), -(-least // widest) * widest)


def _span(stretch: Stretch, channels: int) -> tuple[int, int]:
    return stretch.tier, stretch.starts_at // span_in_tier(stretch.tier, channels)
