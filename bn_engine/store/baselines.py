"""Baselines as rows. Each is stored once, however many versions and snapshots have it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import xxhash

from bn_core.arrays import Floats
from bn_core.profile.moments import Missing, Moments
from bn_core.profile.profile import Profile
from bn_core.profile.quantiles import Quantiles
from bn_engine.layers.baseline import Baseline
from bn_engine.layers.state import MAX_COUNT
from bn_engine.store.database import Session, placeholders


def insert(session: Session, name: str, baseline: Baseline) -> None:
    """As rows of float64: count, mean, squares, missing, the statistics' two, then any weight, noise and points.

    The strata are rows too. Each has its number of points, and then its weight, noise and points.
    """
    profile = baseline.profile
    samples, moments, missing, quantiles = profile.rows, profile.moments, profile.missing, profile.quantiles
    data = _to_bytes([moments.table, missing, baseline.statistics, *(_rows_of(quantiles) if quantiles else ())])
    strata = b"".join(
        _to_bytes([np.full(moments.channels, each.points.shape[1]), *_rows_of(each)]) for each in baseline.strata
    )
    checksum = xxhash.xxh3_64_digest(data + strata)
    row = [name, baseline.taken_at, min(samples, MAX_COUNT), baseline.eps, checksum, data, strata or None]
    session.run(f"INSERT INTO bn_baselines VALUES ({placeholders(7)})", row)


def read(session: Session, name: str, taken_at: int, channels: int) -> Baseline | None:
    """None if it is absent or damaged."""
    sql = "SELECT samples, eps, checksum, data, strata FROM bn_baselines WHERE name = ? AND taken_at = ?"
    for samples, eps, checksum, data, strata in session.run(sql, [name, taken_at]):
        strata = strata or b""
        if isinstance(data, bytes) and isinstance(strata, bytes) and xxhash.xxh3_64_digest(data + strata) == checksum:
            rows = np.frombuffer(data, "<f8").reshape(-1, channels)
            quantiles = _quantiles_of(rows[6:]) if len(rows) > 6 else None
            profile = Profile.of(samples, Moments(rows[:3].copy()), Missing(rows[3].copy()), quantiles)
            return Baseline(taken_at, profile, rows[4:6].copy(), eps, list(_strata_of(strata, channels))).shelved()
    return None


def delete_unused(session: Session, name: str, oldest_version: int) -> None:
    """Delete the baselines of expired versions, unless a retained version or a snapshot still has them.

    A version has such a baseline only by inheriting it from the oldest version, or from a rollback.
    """
    session.run(
        """DELETE FROM bn_baselines WHERE name = ? AND taken_at < ? AND taken_at NOT IN (
            SELECT COALESCE(baseline, -1) FROM bn_versions WHERE name = ? AND version = ?
            UNION ALL SELECT COALESCE(baseline, -1) FROM bn_versions WHERE name = ? AND kind = 'rollback'
            UNION ALL SELECT COALESCE(baseline, -1) FROM bn_snapshots WHERE name = ?)""",
        [name, oldest_version, name, oldest_version, name, name],
    )


def oldest_affordable(session: Session, name: str, most_bytes: int) -> int:
    """The first version whose baselines, with all later ones, fit. The last two always stay, for a rollback."""
    sizes = session.run(
        "SELECT taken_at, LENGTH(data) + COALESCE(LENGTH(strata), 0) FROM bn_baselines "
        "WHERE name = ? ORDER BY taken_at DESC",
        [name],
    )
    affordable = max(sum(total <= most_bytes for total in accumulate(size for _, size in sizes)), 2)
    return int(sizes[affordable - 1][0]) if len(sizes) > affordable else 0


def _rows_of(quantiles: Quantiles) -> list[Floats]:
    return [quantiles.weight, quantiles.noise, quantiles.points.T]


def _to_bytes(rows: Sequence[Floats]) -> bytes:
    return np.vstack(rows).astype("<f8").tobytes()


def _quantiles_of(rows: Floats) -> Quantiles:
    return Quantiles(rows[2:].T.copy(), rows[0].copy(), rows[1].copy())


def _strata_of(data: bytes, channels: int) -> Iterator[Quantiles]:
    rows = np.frombuffer(data, "<f8").reshape(-1, channels)
    while len(rows):
        end = 3 + int(rows[0, 0])
        yield _quantiles_of(rows[1:end])
        rows = rows[end:]
