"""Idempotency keys, each committed with the write that used it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from bn_engine.store.database import Session, placeholders


class Receipt(NamedTuple):
    fingerprint: bytes
    version: int
    expires_at: float


def read(session: Session, name: str, keys: Collection[str], now: float) -> dict[str, Receipt]:
    rows = session.run(
        "SELECT key, fingerprint, version, expires_at FROM bn_receipts "
        f"WHERE name = ? AND key IN ({placeholders(len(keys))})",
        [name, *keys],
    )
    return {row[0]: Receipt(*row[1:]) for row in rows if row[3] > now}


def write(session: Session, name: str, receipts: Mapping[str, Receipt]) -> None:
    session.run_many(
        "INSERT INTO bn_receipts VALUES (?, ?, ?, ?, ?) ON CONFLICT (name, key) DO UPDATE SET "
        "fingerprint = excluded.fingerprint, version = excluded.version, expires_at = excluded.expires_at",
        [(name, key, *receipt) for key, receipt in receipts.items()],
    )


def delete_expired(session: Session, now: float, most: int) -> int:
    """Delete up to `most`, so that writers never wait long, and return how many went."""
    rows = session.run(
        "DELETE FROM bn_receipts WHERE expires_at <= ? AND (name, key) IN "
        "(SELECT name, key FROM bn_receipts WHERE expires_at <= ? LIMIT ?) RETURNING 1",
        [now, now, most],
    )
    return len(rows)
