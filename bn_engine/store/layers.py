"""Layers, their versions and their snapshots as rows."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash

from bn_core.errors import Unavailable
from bn_engine.layers.alarm_settings import DEFAULT_ALARM, AlarmSettings
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.layer import Layer
from bn_engine.layers.state import State
from bn_engine.store import baselines
from bn_engine.store.database import Row, Session, placeholders, run_for_each

_COLUMNS = (
    "version, updated_at, momentum, eps, frozen, drift_threshold, num_batches_tracked, batch_shift, checksum, state, "
    "baseline, kind, author, fingerprint, lineage"
)
_MOVING = ("revision", "version", "oldest_version", "model", "place", "alarm")  # what any commit can change in a head
_UPDATE_HEAD = f"UPDATE bn_layers SET {', '.join(f'{column} = ?' for column in _MOVING)} WHERE name = ?"


class Tag(NamedTuple):
    version: int
    tagged_at: float


class VersionSummary(NamedTuple):
    version: int
    updated_at: float
    num_batches_tracked: int
    batch_shift: float | None
    kind: str | None
    by: str | None
    restored: int | None


class Place(NamedTuple):
    """In a model that was put whole."""

    model: str
    depth: int


class Head(NamedTuple):
    """All that is current about a name. Its `revision` rises with every commit, also one that only tags."""

    name: str
    revision: int
    version: int  # the last one used, also after a deletion
    oldest_version: int
    layer: Layer | None  # None if deleted or never created
    created_config: LayerConfig | None
    tags: Mapping[str, Tag]
    place: Place | None = None
    alarm: AlarmSettings = DEFAULT_ALARM

    @classmethod
    def unused(cls, name: str) -> "Head":
        return cls(name, 0, -1, 0, None, None, {})

    @property
    def watched_as(self) -> str:
        """The name of the alarm that takes this layer's traffic: its whole model's, or its own."""
        return self.place.model if self.place else self.name


def revisions(session: Session) -> dict[str, int]:
    return dict(session.run("SELECT name, revision FROM bn_layers"))


def revisions_in(session: Session, model: str) -> dict[str, int]:
    """Of the model's layers, deleted ones included. A slash is the next character after a dot."""
    sql = "SELECT name, revision FROM bn_layers WHERE name = ? OR (name >= ? AND name < ?)"
    return dict(session.run(sql, [model, f"{model}.", f"{model}/"]))


def members(session: Session, model: str) -> list[str]:
    """Return the names of the model's layers, without the deleted ones."""
    sql = "SELECT name FROM bn_layers WHERE (name = ? OR (name >= ? AND name < ?)) AND config IS NOT NULL ORDER BY name"
    return [name for (name,) in session.run(sql, [model, f"{model}.", f"{model}/"])]


def lock(session: Session, names: Iterable[str]) -> dict[str, int]:
    """Wait for the layers' other writers, and return their revisions. One order for all prevents deadlocks."""
    sql = f"SELECT name, revision FROM bn_layers WHERE name IN ({{}}) ORDER BY name {session.row_lock}"
    return dict(run_for_each(session, sql, sorted(names)))


def whole_models(session: Session, names: Sequence[str]) -> list[str]:
    """Those of the names that a model was put under."""
    return [
        name for (name,) in run_for_each(session, "SELECT DISTINCT model FROM bn_layers WHERE model IN ({})", names)
    ]


def count(session: Session) -> int:
    """Both counts take only an index."""
    sql = "SELECT (SELECT COUNT(*) FROM bn_layers) - (SELECT COUNT(*) FROM bn_layers WHERE config IS NULL)"
    return int(session.run(sql)[0][0])


def require_intact(session: Session) -> None:
    """Verify each layer's current version, in a store of any format."""
    sql = (
        "SELECT l.name, l.version, v.checksum, v.state FROM bn_layers l "
        "LEFT JOIN bn_versions v ON v.name = l.name AND v.version = l.version WHERE l.config IS NOT NULL"
    )
    with closing(session.stream(sql)) as rows:
        for name, version, checksum, state in rows:
            _require_checksum(name, version, checksum, state)


def read_head(session: Session, name: str, known: Head | None = None) -> Head:
    """`known`, an earlier reading, saves loading the same baseline again."""
    rows = session.run(
        "SELECT revision, version, oldest_version, first_version, created_at, config, model, place, alarm "
        "FROM bn_layers WHERE name = ?",
        [name],
    )
    if not rows:
        return Head.unused(name)
    revision, version, oldest_version, first_version, created_at, config_json, model, depth, alarm = rows[0]
    if config_json is None:
        return Head(name, revision, version, oldest_version, None, None, {})
    try:
        config = LayerConfig.model_validate_json(config_json)
    except ValueError:
        raise _corrupt(name, version) from None
    origin = Layer(name, first_version, first_version, config, State.initial(0), created_at, created_at)
    if known and known.layer and known.revision <= revision:
        origin = replace(origin, baseline=known.layer.baseline)
    layer = read_version(session, origin, version)
    if layer is None:
        raise _corrupt(name, version)
    tags = session.run("SELECT tag, version, tagged_at FROM bn_snapshots WHERE name = ?", [name])
    place = model and Place(model, depth)
    held = {tag: Tag(*rest) for tag, *rest in tags}
    return Head(name, revision, version, oldest_version, layer, config, held, place, AlarmSettings.from_json(alarm))


def read_version(session: Session, sibling: Layer, version: int) -> Layer | None:
    """Another version of `sibling`, if it is retained or some snapshot holds it."""
    for table in ("bn_versions", "bn_snapshots"):
        sql = f"SELECT {_COLUMNS} FROM {table} WHERE name = ? AND version = ? LIMIT 1"
        if rows := session.run(sql, [sibling.name, version]):
            return _from_row(session, sibling, rows[0])
    return None


def list_versions(session: Session, name: str, limit: int, below: int) -> list[VersionSummary]:
    rows = session.run(
        # A version that learnt from no batch only carries an earlier one's score, for the metrics.
        "SELECT version, updated_at, num_batches_tracked, "
        "CASE WHEN kind IS NULL OR kind IN ('train', 'observe', 'moments') THEN batch_shift END, "
        "kind, author, restored FROM bn_versions "
        "WHERE name = ? AND version < ? ORDER BY version DESC LIMIT ?",
        [name, below, limit],
    )
    return [VersionSummary(*row) for row in rows]


def first_version_since(session: Session, name: str, moment: float) -> int | None:
    sql = "SELECT version FROM bn_versions WHERE name = ? AND updated_at >= ? ORDER BY version LIMIT 1"
    rows = session.run(sql, [name, moment])
    return int(rows[0][0]) if rows else None


def insert_heads(session: Session, heads: Iterable[Head]) -> None:
    """Store the heads of layers that have just been created. A name may still have the row of a deleted one."""
    configs: dict[int, str] = {}  # a table's keys all share one
    rows = []
    for head in heads:
        assert head.layer
        assert head.created_config
        if id(head.created_config) not in configs:
            configs[id(head.created_config)] = head.created_config.model_dump_json()
        origin = (head.layer.first_version, head.layer.created_at, configs[id(head.created_config)])
        rows.append((head.name, *origin, *_moving_fields(head)))
    columns = ("first_version", "created_at", "config", *_MOVING)
    session.run_many(
        f"INSERT INTO bn_layers (name, {', '.join(columns)}) VALUES ({placeholders(1 + len(columns))}) "
        f"ON CONFLICT (name) DO UPDATE SET {', '.join(f'{column} = excluded.{column}' for column in columns)}",
        rows,
    )


def update_heads(session: Session, heads: Iterable[Head]) -> None:
    session.run_many(_UPDATE_HEAD, [(*_moving_fields(head), head.name) for head in heads])


def revision(session: Session, name: str) -> int:
    rows = session.run("SELECT revision FROM bn_layers WHERE name = ?", [name])
    return int(rows[0][0]) if rows else 0


def delete_layers(session: Session, names: Sequence[str], now: float) -> None:
    """Each keeps a row without a config, whose `created_at` becomes the time of its deletion."""
    list(run_for_each(session, "UPDATE bn_layers SET config = NULL, created_at = ? WHERE name IN ({})", names, [now]))
    for table in ("bn_versions", "bn_snapshots", "bn_receipts", "bn_buckets", "bn_baselines", "bn_streams"):
        list(run_for_each(session, f"DELETE FROM {table} WHERE name IN ({{}})", names))


def insert_versions(session: Session, layers: Sequence[Layer]) -> None:
    sql = f"INSERT INTO bn_versions (name, restored, {_COLUMNS}) VALUES ({placeholders(17)})"
    session.run_many(sql, [(layer.name, layer.restored, *_to_row(layer)) for layer in layers])
    for layer in layers:
        if layer.baseline and layer.baseline.taken_at == layer.version:
            baselines.insert(session, layer.name, layer.baseline)


def delete_versions_before(session: Session, name: str, version: int) -> None:
    session.run("DELETE FROM bn_versions WHERE name = ? AND version < ?", [name, version])


def insert_snapshot(session: Session, layer: Layer, tag: str, tagged_at: float) -> None:
    sql = f"INSERT INTO bn_snapshots (name, tag, tagged_at, {_COLUMNS}) VALUES ({placeholders(18)})"
    session.run(sql, (layer.name, tag, tagged_at, *_to_row(layer)))


def delete_snapshot(session: Session, name: str, tag: str) -> None:
    session.run("DELETE FROM bn_snapshots WHERE name = ? AND tag = ?", [name, tag])


def _moving_fields(head: Head) -> Row:
    alarm = None if head.alarm is DEFAULT_ALARM else head.alarm.to_json()
    return head.revision, head.version, head.oldest_version, *(head.place or (None, None)), alarm


def _to_row(layer: Layer) -> Sequence[object]:
    config, state = layer.config, layer.state.table.astype("<f8", copy=False).tobytes()
    return (
        layer.version,
        layer.updated_at,
        config.momentum,
        config.eps,
        int(config.frozen),
        config.drift_threshold,
        layer.state.num_batches_tracked,
        layer.batch_shift,
        xxhash.xxh3_64_digest(state),
        state,
        layer.baseline and layer.baseline.taken_at,
        layer.kind,
        layer.by,
        layer.fingerprint,
        layer.lineage,
    )


def _from_row(session: Session, sibling: Layer, row: Row) -> Layer:
    version, updated_at, momentum, eps, frozen, drift_threshold, tracked, batch_shift, checksum, blob = row[:10]
    taken_at, kind, by, fingerprint, lineage = row[10:]
    _require_checksum(sibling.name, version, checksum, blob)
    settings = {"momentum": momentum, "eps": eps, "frozen": bool(frozen), "drift_threshold": drift_threshold}
    config = sibling.config.model_copy(update=settings)
    state = State(np.frombuffer(blob, "<f8").reshape(-1, config.num_features), tracked)
    baseline = None if taken_at is None else sibling.baseline
    if taken_at is not None and not (baseline and baseline.taken_at == taken_at):
        baseline = baselines.read(session, sibling.name, taken_at, config.num_features)
        if baseline is None:
            raise _corrupt(sibling.name, version)
    return Layer(
        sibling.name,
        version,
        sibling.first_version,
        config,
        state,
        sibling.created_at,
        updated_at,
        batch_shift,
        baseline,
        kind,
        by,
        fingerprint,
        lineage,
    )


def _require_checksum(name: str, version: int, checksum: bytes, state: object) -> None:
    if not isinstance(state, bytes) or xxhash.xxh3_64_digest(state) != checksum:
        raise _corrupt(name, version)


def _corrupt(name: str, version: int) -> Unavailable:
    return Unavailable(
        "store_corrupt", f"the store is corrupt: version {version} of layer {name!r} is damaged; restore a backup"
    )
