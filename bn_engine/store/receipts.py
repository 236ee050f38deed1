"""Idempotency keys, each committed with the write that used it."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from bn_engine.store.database import Session, placeholders, run_for_each


class Receipt(NamedTuple):
    fingerprint: bytes
    version: int
    expires_at: float


def read(session: Session, keys: Mapping[str, Collection[str]], now: float) -> dict[str, dict[str, Receipt]]:
    """For each layer, the receipts that it has for its keys."""
    found: dict[str, dict[str, Receipt]] = {}
    wanted = {key for own in keys.values() for key in own}
    sql = f"SELECT * FROM bn_receipts WHERE key IN ({placeholders(len(wanted))}) AND name IN ({{}})"
    for name, key, *receipt in run_for_each(session, sql, [name for name, own in keys.items() if own], [*wanted]):
        if receipt[-1] > now:
            found.setdefault(name, {})[key] = Receipt(*receipt)
    return found


def write(session: Session, receipts: Sequence[tuple[str, str, Receipt]]) -> None:
    session.run_many(
        "INSERT INTO bn_receipts VALUES (?, ?, ?, ?, ?) ON CONFLICT (name, key) DO UPDATE SET "
        "fingerprint = excluded.fingerprint, version = excluded.version, expires_at = excluded.expires_at",
        [(name, key, *receipt) for name, key, receipt in receipts],
    )


def delete_expired(session: Session, now: float, most: int) -> int:
    """Delete up to `most`, so that writers never wait long, and return how many went."""
    rows = session.run(
        "DELETE FROM bn_receipts WHERE expires_at <= ? AND (name, key) IN "
        "(SELECT name, key FROM bn_receipts WHERE expires_at <= ? LIMIT ?) RETURNING 1",
        [now, now, most],
    )
    return len(rows)
