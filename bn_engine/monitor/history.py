"""A layer's drift step by step, in a size that grows with neither the layer nor the window."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.layer import CURRENT
from bn_engine.monitor.assessment import Assessment, Drift
from bn_engine.monitor.bucket_rows import Stretch
from bn_engine.monitor.buckets import by_slot, span_in_tier, width_in_tier
from bn_engine.monitor.drift import Comparison, compare
from bn_engine.monitor.evidence import Evidence
from bn_engine.monitor.explanation import Explanation, explain

_MOST_POINTS = 120
_MOST_BANDS = 64
_DEFAULT_CHANNELS = 8
_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 3600, 7200, 21_600, 43_200)


class Point(NamedTuple):
    starts_at: int
    span: tuple[int, int]  # the part of the step in which anything happened
    version: int
    batch_shift: float | None
    samples: int
    score: float | None
    drifted: bool
    statistics: Floats  # this and `channels` are of the followed channels alone
    channels: Comparison
    band_scores: Floats


class History(NamedTuple):
    drift: Drift
    step: int
    channels: list[int]
    bands: range  # the first channel of each
    points: list[Point]
    explanation: Explanation | None  # if one channel was asked for


def history(assessment: Assessment, stored: Sequence[Stretch], window: float, channels: list[int] | None) -> History:
    """Each point's traffic is held against the pinned version, or else against its own time's statistics."""
    drift = assessment.of_window(stored)
    explanation = explain(assessment, drift, stored, channels[0]) if channels and len(channels) == 1 else None
    if channels is None:
        worst_first = np.lexsort([-np.nan_to_num(drift.channels.score), ~drift.channels.drifted])
        channels = sorted(worst_first[:_DEFAULT_CHANNELS].tolist())
    width = drift.layer.config.num_features
    bands, step = range(0, width, -(-width // _MOST_BANDS)), _step(stored, window, width)
    reference, judged, points = assessment.reference(drift.reference), {*assessment.judged(drift)}, []
    spans: defaultdict[tuple[int, int], list[Stretch]] = defaultdict(list)
    for stretch in stored if reference.summary else ():
        spans[_span(stretch, width)] += [stretch] if stretch in judged and stretch.summarized else []
    for start, group in [*by_slot(stored, step)][-_MOST_POINTS:]:
        last, served = max(group, key=lambda stretch: stretch.version), [each for each in group if each in judged]
        statistics = last.statistics()
        against = reference.serving(statistics) if drift.pin == CURRENT else reference
        evidence = Evidence(against, (each.traffic(summarized=False) for each in served))
        # An older summary spans several steps, and each of them is judged by it.
        for span in {_span(each, width) for each in served}:
            for stretch in spans[span]:
                evidence.add_summary(stretch.traffic().summary)
        compared, busy = compare(evidence), (group[0].starts_at, max(each.ends_at for each in group))
        verdict = evidence.traffic.rows, compared.worst_score, bool(compared.drifted.any())
        followed = statistics[:, channels], compared.part(channels), np.fmax.reduceat(compared.score, bands)
        points.append(Point(start, busy, last.version, last.batch_shift, *verdict, *followed))
    return History(drift, step, channels, bands, points, explanation)


def _step(stored: Sequence[Stretch], window: float, channels: int) -> int:
    """As fine as the buckets allow. A young layer is not squeezed into one step of a long window."""
    widest = max((width_in_tier(stretch.tier, channels) if stretch.tier else 1 for stretch in stored), default=1)
    extent = stored[-1].ends_at - stored[0].starts_at if stored else window
    least = math.ceil(extent / (_MOST_POINTS - 1))  # the first and the last step may be parts
    return next((step for step in _STEPS if step >= least and step % widest == 0), -(-least // widest) * widest)


def _span(stretch: Stretch, channels: int) -> tuple[int, int]:
    return stretch.tier, stretch.starts_at // span_in_tier(stretch.tier, channels)
