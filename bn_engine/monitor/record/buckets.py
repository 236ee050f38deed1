"""Time buckets of a layer's traffic and statistics, which widen with age."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Protocol, TypeVar

from bn_engine.arrays import Floats
from bn_engine.monitor.record.series import within_limits
from bn_engine.monitor.record.traffic import Series, Traffic
from bn_engine.sampling import CHANCE
from bn_engine.summary import Summary

_HOUR, _DAY = 3600, 24 * 3600
LONGEST_WINDOW = 30 * _DAY


class Tier(NamedTuple):
    width: int  # seconds a bucket; each divides the next
    age: int  # when its buckets merge into the next tier's, or are dropped from the last
    span: int  # seconds a summary, which is far larger than a bucket's moments
    points: int  # of a summary


TIERS = (
    Tier(1, 20, 1, 48),
    Tier(10, 600, 10, 24),
    Tier(60, 2 * _HOUR, 300, 24),
    Tier(600, 6 * _HOUR, _HOUR // 2, 24),
    Tier(1200, _DAY, 2 * _HOUR, 24),
    Tier(_DAY // 2, LONGEST_WINDOW, _DAY // 2, 24),
)
_CHANNELS_AT_FULL_DETAIL = 4096


@dataclass(slots=True)
class Bucket:
    name: str
    first_version: int
    tier: int
    starts_at: int
    ends_at: int
    version: int  # the layer's version at the bucket's end,
    batch_shift: float | None
    statistics: Floats  # and its running mean and variance then, [2, C]
    traffic: Traffic | None


def width_in_tier(tier: int, channels: int) -> int:
    """Return a bucket's seconds. Wider layers get wider buckets, so that a series' history stays near 128 MiB."""
    return TIERS[tier].width << ((channels - 1) // _CHANNELS_AT_FULL_DETAIL).bit_length()


def span_in_tier(tier: int, channels: int) -> int:
    return math.lcm(TIERS[tier].span, width_in_tier(tier, channels))


class _Dated(Protocol):
    starts_at: int


_Item = TypeVar("_Item", bound=_Dated)


def by_slot(buckets: Iterable[_Item], seconds: int) -> Iterator[tuple[int, list[_Item]]]:
    """Yield the start and the buckets of each stretch of so many seconds, oldest first."""
    in_order = sorted(buckets, key=lambda bucket: bucket.starts_at)
    for slot, members in groupby(in_order, key=lambda bucket: bucket.starts_at // seconds):
        yield slot * seconds, list(members)


def coarsened(buckets: Sequence[Bucket], tier: int) -> list[Bucket]:
    """Merge one layer's buckets into those of `tier`: one for each series and stretch of time.

    A series has one summary for each span. It goes with the span's last bucket, which every window that
    touches the span includes.
    """
    channels, merged = buckets[0].statistics.shape[1], []
    for _, span in by_slot(buckets, span_in_tier(tier, channels)):
        names = within_limits(bucket.traffic for bucket in span if bucket.traffic)
        summaries: defaultdict[Series, list[Summary]] = defaultdict(list)
        latest: dict[Series, Traffic] = {}
        for start, group in by_slot(span, width_in_tier(tier, channels)):
            totals: dict[Series, Traffic] = {}
            for traffic in (bucket.traffic for bucket in group if bucket.traffic):
                series = names[traffic.series]
                totals.setdefault(series, Traffic.empty(channels, series)).absorb(traffic)
                summaries[series] += [traffic.summary] if traffic.summary else []
            last, end = max(group, key=lambda bucket: bucket.version), max(bucket.ends_at for bucket in group)
            whole = replace(last, tier=tier, starts_at=start, ends_at=end, traffic=None)
            merged += [replace(whole, traffic=total) for total in totals.values()] or [whole]
            latest |= totals
        for series, parts in summaries.items():
            latest[series].summary = Summary.merged(parts, TIERS[tier].points, CHANCE.random()) if parts else None
    return merged
