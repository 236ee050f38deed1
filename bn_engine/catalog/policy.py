"""How much the store keeps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """How much the store keeps.

    Args:
        retain_versions, retain_seconds: A version is kept while it is among the last so many, or younger than this.
        retain_bytes: The most that one layer's versions may take. This overrides both.
        idempotency_seconds: How long an idempotency key is remembered.
        max_layers, max_snapshots: The most layers, and the most snapshots of one layer.
        max_channels: The most channels of all layers together, since every process holds them in memory.
    >>> Engine("layers.db", policy=Policy(retain_versions=10)).close()
    """

    retain_versions: int = 100
    retain_seconds: float = 60.0
    retain_bytes: int = 64 << 20
    idempotency_seconds: float = 3600.0
    max_layers: int = 10_000
    max_snapshots: int = 1_000
    max_channels: int = 1 << 23
