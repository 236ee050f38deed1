"""Baselines as rows. Each is stored once, however many versions and snapshots have it."""

from itertools import accumulate

import numpy as np
import xxhash

from bn_engine.baseline import Baseline, Profile
from bn_engine.moments import Moments
from bn_engine.state import MAX_COUNT
from bn_engine.store.database import Session, placeholders
from bn_engine.summary import Summary


def insert(session: Session, name: str, baseline: Baseline) -> None:
    """As rows of float64: count, mean, squares, missing, the statistics' two, then any weight, noise and points."""
    samples, moments, missing, summary = baseline.profile
    ranks = [summary.weight, summary.noise, summary.points.T] if summary else []
    data = np.vstack([moments.table, missing, baseline.statistics, *ranks]).astype("<f8").tobytes()
    row = [name, baseline.taken_at, min(samples, MAX_COUNT), baseline.eps, xxhash.xxh3_64_digest(data), data]
    session.run(f"INSERT INTO bn_baselines VALUES ({placeholders(6)})", row)


def read(session: Session, name: str, taken_at: int, channels: int) -> Baseline | None:
    """None if it is absent or damaged."""
    sql = "SELECT samples, eps, checksum, data FROM bn_baselines WHERE name = ? AND taken_at = ?"
    for samples, eps, checksum, data in session.run(sql, [name, taken_at]):
        if isinstance(data, bytes) and xxhash.xxh3_64_digest(data) == checksum:
            rows = np.frombuffer(data, "<f8").reshape(-1, channels)
            summary = Summary(rows[8:].T.copy(), rows[6].copy(), rows[7].copy()) if len(rows) > 6 else None
            profile = Profile(samples, Moments(rows[:3].copy()), rows[3].copy(), summary)
            return Baseline(taken_at, profile, rows[4:6].copy(), eps)
    return None


def delete_unused(session: Session, name: str, in_use: int) -> None:
    unused = "NOT EXISTS (SELECT 1 FROM {} WHERE name = bn_baselines.name AND baseline = bn_baselines.taken_at)"
    session.run(
        f"DELETE FROM bn_baselines WHERE name = ? AND taken_at <> ? AND {unused.format('bn_snapshots')} "
        f"AND {unused.format('bn_versions')}",
        [name, in_use],
    )


def oldest_affordable(session: Session, name: str, most_bytes: int) -> int:
    """The first version whose baselines, with all later ones, fit. The last two always stay, for a rollback."""
    sizes = session.run("SELECT taken_at, LENGTH(data) FROM bn_baselines WHERE name = ? ORDER BY taken_at DESC", [name])
    affordable = max(sum(total <= most_bytes for total in accumulate(size for _, size in sizes)), 2)
    return int(sizes[affordable - 1][0]) if len(sizes) > affordable else 0
