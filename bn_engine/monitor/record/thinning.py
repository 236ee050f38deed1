"""Merging aged buckets into wider ones, and dropping those past the last tier."""

from bn_engine.catalog.cache import Cache
from bn_engine.monitor.record import bucket_rows
from bn_engine.monitor.record.buckets import TIERS, Bucket, coarsened, span_in_tier
from bn_engine.store.database import Database, Session

_LAYERS_A_TRANSACTION = 100  # writes wait for these transactions, so they stay short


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
    """Thin as many of a layer's buckets as fit in memory, and return which share of that room they took."""
    layer = cache.peek(name)
    channels = layer.config.num_features if layer else 1
    most = bucket_rows.rows_at_once(channels)
    aged = bucket_rows.take(session, name, tier, _cutoff(tier, channels, moment), most)
    if tier + 1 < len(TIERS):
        bucket_rows.insert(session, _promoted(aged, tier + 1))
    return len(aged) / most


def _cutoff(tier: int, channels: int, moment: float) -> int:
    """Return `moment`, rounded down so that a span of the next tier is made once, whole."""
    width = span_in_tier(min(tier + 1, len(TIERS) - 1), channels)
    return int(moment) // width * width


def _promoted(aged: list[Bucket], tier: int) -> list[Bucket]:
    """A deleted layer's last flush can land beside its successor's buckets; only the successor's go on."""
    if not aged:
        return []
    newest = max(aged, key=lambda bucket: bucket.first_version)
    own = [bucket for bucket in aged if bucket.first_version == newest.first_version]
    return coarsened(own, tier)
