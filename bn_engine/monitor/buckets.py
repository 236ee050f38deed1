"""Time buckets of a layer's traffic and statistics, which widen with age."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from bn_engine.arrays import Floats
from bn_engine.monitor.traffic import Traffic

LONGEST_WINDOW = 24 * 3600


class Tier(NamedTuple):
    width: int  # seconds a bucket; each divides the next
    age: int  # when its buckets merge into the next tier's, or are dropped from the last


TIERS = (Tier(1, 20), Tier(10, 600), Tier(60, 7200), Tier(600, LONGEST_WINDOW))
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
    """Wider layers get proportionally wider buckets, so that no layer's history outgrows about 64 MiB."""
    return TIERS[tier].width << ((channels - 1) // _CHANNELS_AT_FULL_DETAIL).bit_length()


def total_traffic(buckets: Iterable[Bucket], channels: int) -> Traffic:
    total = Traffic.empty(channels)
    for bucket in buckets:
        if bucket.traffic:
            total.absorb(bucket.traffic)
    return total


def coarsened(buckets: Sequence[Bucket], tier: int, width: int) -> list[Bucket]:
    """One layer's buckets, merged into ones of `width` seconds, oldest first."""
    merged = []
    in_order = sorted(buckets, key=lambda bucket: bucket.starts_at)
    for slot, members in groupby(in_order, key=lambda bucket: bucket.starts_at // width):
        group = list(members)
        last = max(group, key=lambda bucket: bucket.version)
        traffic = total_traffic(group, last.statistics.shape[1])
        merged.append(
            Bucket(
                last.name,
                last.first_version,
                tier,
                slot * width,
                max(bucket.ends_at for bucket in group),
                last.version,
                last.batch_shift,
                last.statistics,
                traffic if traffic.samples else None,
            )
        )
    return merged
