"""Merging aged buckets into wider ones, and dropping those past the last tier."""

from collections import defaultdict
from collections.abc import Mapping

from bn_engine.catalog.cache import Cache
from bn_engine.monitor.record import bucket_rows
from bn_engine.monitor.record.bucket_rows import Stretch
from bn_engine.monitor.record.buckets import TIERS, Bucket, coarsened, span_in_tier
from bn_engine.monitor.record.series import OTHER_PINS, OTHER_SOURCES, PLAIN, Series, within_limits
from bn_engine.store.database import Database, Session

_LAYERS_A_TRANSACTION = 100  # writes wait for these transactions, so they stay short
_MOST_LISTED = 100_000  # of one span's buckets: 200 series from a dozen processes


def thin(database: Database, cache: Cache, now: float) -> None:
    for tier, (_, age, _, _) in enumerate(TIERS):
        with database.reading() as session:
            names = bucket_rows.names_older_than(session, tier, _cutoff(tier, 1, now - age))
        while names:
            with database.writing() as session:
                load = 0.0
                while names and load < 1:
                    share = _thin_layer(session, cache, names[-1], tier, now - age)
                    load += share + 1 / _LAYERS_A_TRANSACTION
                    if share < 1:
                        names.pop()


def _thin_layer(session: Session, cache: Cache, name: str, tier: int, moment: float) -> float:
    """Thin about as many of a layer's buckets as fit in memory, and return which share of that room they took."""
    layer = cache.peek(name)
    channels = layer.config.num_features if layer else 1
    most, until = bucket_rows.rows_at_once(channels), _cutoff(tier, channels, moment)
    aged = bucket_rows.aged(session, name, tier, until, most)
    if len(aged) < most or tier + 1 == len(TIERS):
        _promote(session, aged, tier + 1, most, {})
        return len(aged) / most
    # There are too many to hold at once. Cut off by age, each series would be left in several pieces.
    span = span_in_tier(tier + 1, channels)
    aged = bucket_rows.aged(session, name, tier, min(-(-aged[0].ends_at // span) * span, until), _MOST_LISTED)
    names, taken = within_limits(stretch for stretch in aged if stretch.samples), 0
    for own in _by_series(aged, names):
        _promote(session, own, tier + 1, most, names)
        taken += len(own)
        if taken >= most and names.get(own[0].series) == own[0].series and not _is_pooled(own[0].series):
            break
    return max(taken / most, 1)


def _by_series(aged: list[Stretch], names: Mapping[Series, Series]) -> list[list[Stretch]]:
    """Return the buckets that merge into each series. The pooled series come first.

    They are done in the first transaction, or a later one would find room for their members to keep their names.
    """
    groups: defaultdict[Series, list[Stretch]] = defaultdict(list)
    for stretch in aged:  # one without traffic only has statistics, which any series can carry
        groups[names[stretch.series] if stretch.samples else next(iter(names.values()), PLAIN)].append(stretch)
    return [groups[series] for series in sorted(groups, key=lambda series: not _is_pooled(series))]


def _is_pooled(series: Series) -> bool:
    return series.pin == OTHER_PINS or series.source == OTHER_SOURCES


def _promote(session: Session, aged: list[Stretch], tier: int, most: int, names: Mapping[Series, Series]) -> None:
    """Replace buckets with their merged ones in `tier`, holding `most` at a time. Past the last tier they just go.

    A deleted layer's last flush can land beside its successor's buckets; only the successor's go on.
    """
    newest = max((stretch.first_version for stretch in aged), default=0)
    merged: list[Bucket] = []
    for start in range(0, len(aged), most):
        own = [each for each in bucket_rows.take(session, aged[start : start + most]) if each.first_version == newest]
        for bucket in own:
            bucket.series = names.get(bucket.series, bucket.series)
        if own and tier < len(TIERS):
            merged = coarsened([*merged, *own], tier)
    bucket_rows.insert(session, merged)


def _cutoff(tier: int, channels: int, moment: float) -> int:
    """Return `moment`, rounded down so that a span of the next tier is made once, whole."""
    width = span_in_tier(min(tier + 1, len(TIERS) - 1), channels)
    return int(moment) // width * width
