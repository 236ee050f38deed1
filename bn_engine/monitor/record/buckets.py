"""Time buckets of a layer's traffic and statistics, which widen with age."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Protocol, TypeVar

from bn_core.arrays import Floats
from bn_core.profile.profile import Profile
from bn_core.profile.quantiles import Quantiles
from bn_core.steps import DAY, HOUR
from bn_engine.backends.sampling import CHANCE
from bn_engine.monitor.record.series import PLAIN, Series, within_limits

LONGEST_WINDOW = 30 * DAY


class Tier(NamedTuple):
    width: int  # seconds a bucket; each divides the next
    age: int  # when its buckets merge into the next tier's, or are dropped from the last
    span: int  # seconds a summary, which is far larger than a bucket's moments
    points: int  # of a summary


TIERS = (
    Tier(1, 20, 1, 48),
    Tier(10, 600, 10, 24),
    Tier(60, 2 * HOUR, 300, 24),
    Tier(600, 6 * HOUR, HOUR // 2, 24),
    Tier(1200, DAY, 2 * HOUR, 24),
    Tier(DAY // 2, LONGEST_WINDOW, DAY // 2, 24),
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
    traffic: Profile | None
    series: Series = PLAIN
    served_at: float = 0
    tagged_version: int | None = None  # that its tag held last, if its pin is a tag

    @property
    def rows(self) -> int:
        return self.traffic.rows if self.traffic else 0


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

    A series has quantiles only once in each span. They go with the span's last bucket, which every window that touches
    the span includes.
    """
    channels, merged = buckets[0].statistics.shape[1], list[Bucket]()
    for _, span in by_slot(buckets, span_in_tier(tier, channels)):
        names = within_limits(bucket for bucket in span if bucket.traffic)
        quantiles: defaultdict[Series, list[Quantiles]] = defaultdict(list)
        latest: dict[Series, Bucket] = {}
        for start, slot in by_slot(span, width_in_tier(tier, channels)):
            by_series: defaultdict[Series, list[Profile]] = defaultdict(list)
            newest: dict[Series, Bucket] = {}
            for bucket in sorted(slot, key=lambda bucket: bucket.served_at):
                if bucket.traffic:
                    series = names[bucket.series]
                    by_series[series].append(bucket.traffic.without(Quantiles))
                    quantiles[series] += filter(None, [bucket.traffic.quantiles])
                    newest[series] = bucket
            last, end = max(slot, key=lambda bucket: bucket.version), max(bucket.ends_at for bucket in slot)
            idle = replace(last, tier=tier, starts_at=start, ends_at=end, traffic=None)
            busy = {
                x: replace(
                    idle,
                    traffic=Profile.merged(own),
                    series=x,
                    served_at=newest[x].served_at,
                    tagged_version=newest[x].tagged_version,
                )
                for x, own in by_series.items()
            }
            merged += busy.values() or [idle]
            latest |= busy
        for series, bucket in latest.items():
            thinned = Quantiles.joined(quantiles[series], TIERS[tier].points, CHANCE.random())
            bucket.traffic = bucket.traffic and bucket.traffic.having(thinned)
    return merged
