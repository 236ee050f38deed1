"""How much the store keeps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    # A version is kept while it is among the last `retain_versions` or younger than `retain_seconds`,
    # unless that takes the layer past `retain_bytes`.
    retain_versions: int = 100
    retain_seconds: float = 60.0
    retain_bytes: int = 64 << 20
    idempotency_seconds: float = 3600.0
    max_layers: int = 10_000
    max_snapshots: int = 1_000
    max_channels: int = 1 << 23  # of all layers together, since every process holds them in memory
