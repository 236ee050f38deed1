"""The store's format. A released migration never changes: a new format is a new entry."""

from bn_core.errors import Unavailable
from bn_engine.errors import SetupError
from bn_engine.store.database import Database, Session

_VERSION_COLUMNS = """
    version BIGINT NOT NULL,
    updated_at DOUBLE PRECISION NOT NULL,
    momentum DOUBLE PRECISION,
    eps DOUBLE PRECISION NOT NULL,
    frozen SMALLINT NOT NULL,
    drift_threshold DOUBLE PRECISION NOT NULL,
    num_batches_tracked BIGINT NOT NULL,
    batch_shift DOUBLE PRECISION,
    checksum {blob} NOT NULL,
    state {blob} NOT NULL"""

MIGRATIONS: list[list[str]] = [
    [
        # A deleted layer keeps its row, with a null config, so that its versions never repeat.
        """CREATE TABLE bn_layers (
            name {name} PRIMARY KEY,
            revision BIGINT NOT NULL,
            version BIGINT NOT NULL,
            oldest_version BIGINT NOT NULL,
            first_version BIGINT NOT NULL,
            created_at DOUBLE PRECISION NOT NULL,
            config TEXT)""",
        f"CREATE TABLE bn_versions (name {{name}} NOT NULL, {_VERSION_COLUMNS}, PRIMARY KEY (name, version))",
        f"""CREATE TABLE bn_snapshots (
            name {{name}} NOT NULL,
            tag {{name}} NOT NULL,
            tagged_at DOUBLE PRECISION NOT NULL,
            {_VERSION_COLUMNS},
            PRIMARY KEY (name, tag))""",
        """CREATE TABLE bn_receipts (
            name {name} NOT NULL,
            key {name} NOT NULL,
            fingerprint {blob} NOT NULL,
            version BIGINT NOT NULL,
            expires_at DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (name, key))""",
        "CREATE INDEX bn_receipts_by_expiry ON bn_receipts (expires_at)",
        """CREATE TABLE bn_buckets (
            name {name} NOT NULL,
            first_version BIGINT NOT NULL,
            tier SMALLINT NOT NULL,
            starts_at BIGINT NOT NULL,
            ends_at BIGINT NOT NULL,
            version BIGINT NOT NULL,
            batch_shift DOUBLE PRECISION,
            samples DOUBLE PRECISION NOT NULL,
            served_at DOUBLE PRECISION NOT NULL,
            pinned_snapshot {name},
            pinned_version BIGINT,
            statistics {blob} NOT NULL,
            traffic {blob})""",
        "CREATE INDEX bn_buckets_by_layer ON bn_buckets (name, ends_at)",
        "CREATE INDEX bn_buckets_by_age ON bn_buckets (tier, ends_at)",
        # Stays empty on PostgreSQL, which has NOTIFY.
        "CREATE TABLE bn_changes (position INTEGER PRIMARY KEY, name {name} NOT NULL, revision BIGINT NOT NULL)",
    ],
    [
        # Versions and snapshots name their baseline by the version that took it.
        """CREATE TABLE bn_baselines (
            name {name} NOT NULL,
            taken_at BIGINT NOT NULL,
            samples BIGINT NOT NULL,
            eps DOUBLE PRECISION NOT NULL,
            checksum {blob} NOT NULL,
            data {blob} NOT NULL,
            PRIMARY KEY (name, taken_at))""",
        *(
            f"ALTER TABLE {table} ADD COLUMN {column}"
            for table in ("bn_versions", "bn_snapshots")
            for column in ("baseline BIGINT", "kind TEXT", "author TEXT")
        ),
        *(
            f"ALTER TABLE bn_buckets ADD COLUMN {column}"
            for column in ("source {name}", "irregular {blob}", "summary {blob}")
        ),
        # Where a layer stands in a model that was put whole.
        *(f"ALTER TABLE bn_layers ADD COLUMN {column}" for column in ("model {name}", "place BIGINT")),
        """CREATE TABLE bn_streams (
            name {name} NOT NULL,
            stream {name} NOT NULL,
            position BIGINT NOT NULL,
            PRIMARY KEY (name, stream))""",
    ],
    [
        # The alarm's settings, as JSON. Each layer of a whole model has the model's.
        "ALTER TABLE bn_layers ADD COLUMN alarm TEXT",
        # Of the weights that a model's statistics were published with.
        *(f"ALTER TABLE {table} ADD COLUMN fingerprint TEXT" for table in ("bn_versions", "bn_snapshots")),
        "ALTER TABLE bn_baselines ADD COLUMN strata {blob}",
        # The version that a rollback brought back.
        "ALTER TABLE bn_versions ADD COLUMN restored BIGINT",
        "CREATE INDEX bn_versions_of_rollbacks ON bn_versions (name, baseline) WHERE kind = 'rollback'",
        # What is left of the rows of deleted layers. See `floors.py`.
        "CREATE TABLE bn_floors (slot BIGINT PRIMARY KEY, height BIGINT NOT NULL)",
        "CREATE INDEX bn_layers_deleted ON bn_layers (created_at) WHERE config IS NULL",
        # One row for each layer or whole model with feeds. Whoever changes those gives it a new `revision`.
        """CREATE TABLE bn_alarms (
            name {name} PRIMARY KEY,
            revision BIGINT NOT NULL,
            identity TEXT,
            judged_until BIGINT NOT NULL,
            due_at BIGINT NOT NULL,
            accepted {blob})""",
        "CREATE INDEX bn_alarms_by_due ON bn_alarms (due_at)",
        # Traffic that waits for its step to end.
        """CREATE TABLE bn_parts (
            name {name} NOT NULL,
            id BIGINT NOT NULL,
            layer {name} NOT NULL,
            first_version BIGINT NOT NULL,
            starts_at BIGINT NOT NULL,
            source {name},
            tag {name},
            key {name},
            sketch {blob} NOT NULL,
            PRIMARY KEY (name, id))""",
        """CREATE TABLE bn_feeds (
            name {name} NOT NULL,
            kind {name} NOT NULL,
            label {name} NOT NULL,
            state TEXT NOT NULL,
            record {blob} NOT NULL,
            PRIMARY KEY (name, kind, label))""",
        # Apart from the feeds, because it is larger and changes about once a day.
        """CREATE TABLE bn_memories (
            name {name} NOT NULL,
            kind {name} NOT NULL,
            label {name} NOT NULL,
            blocks {blob} NOT NULL,
            PRIMARY KEY (name, kind, label))""",
        # A feed's latest usual steps, one a row, so that a step writes only its own.
        """CREATE TABLE bn_trails (
            name {name} NOT NULL,
            kind {name} NOT NULL,
            label {name} NOT NULL,
            slot INTEGER NOT NULL,
            footprint {blob} NOT NULL,
            PRIMARY KEY (name, kind, label, slot))""",
        """CREATE TABLE bn_incidents (
            id {name} PRIMARY KEY,
            name {name} NOT NULL,
            kind {name} NOT NULL,
            label {name} NOT NULL,
            state TEXT NOT NULL,
            starts_at BIGINT NOT NULL,
            ends_at DOUBLE PRECISION,
            details TEXT NOT NULL,
            accepted_by TEXT,
            note TEXT,
            evidence TEXT NOT NULL)""",
        "CREATE INDEX bn_incidents_by_start ON bn_incidents (starts_at, id)",
        "CREATE INDEX bn_incidents_by_name ON bn_incidents (name, starts_at)",
        "CREATE INDEX bn_incidents_by_end ON bn_incidents (ends_at, name)",
        # Each unbroken run of a process, and how far it has stored its traffic.
        """CREATE TABLE bn_runs (
            id BIGINT PRIMARY KEY,
            state TEXT NOT NULL,
            since DOUBLE PRECISION NOT NULL,
            flushed_until DOUBLE PRECISION NOT NULL,
            reports BIGINT NOT NULL)""",
    ],
    [
        # What has happened to the store as a whole. See `marks.py`.
        "CREATE TABLE bn_marks (mark {name} PRIMARY KEY)",
        # Earlier formats show it only where a key with a label has made a version.
        "INSERT INTO bn_marks SELECT 'served with keys' FROM bn_versions WHERE author IS NOT NULL LIMIT 1",
        # Which fit's lesson a version's traffic is held to.
        *(
            f"ALTER TABLE {x} ADD COLUMN lineage BIGINT NOT NULL DEFAULT 0"
            for x in ("bn_versions", "bn_snapshots", "bn_parts")
        ),
        *(
            f"ALTER TABLE bn_incidents ADD COLUMN {x}"
            for x in ("opened_at DOUBLE PRECISION", "ended_by TEXT", "what TEXT")
        ),
        """UPDATE bn_incidents SET opened_at = starts_at, what = CASE WHEN label = '' THEN 'unusual' ELSE label END,
            ended_by = CASE state WHEN 'accepted' THEN 'accepted' WHEN 'ended' THEN 'mended' END""",
    ],
]


def migrate(database: Database, to_format: int | None = None) -> None:
    """Apply, in one transaction, the migrations that the store lacks. By default they lead to this release's format."""
    to_format = to_format or len(MIGRATIONS)
    try:
        with database.writing() as session:
            session.lock_catalog()
            found = stored_format(session, database.label)
            if found < to_format:
                session.run("CREATE TABLE IF NOT EXISTS bn_format (version INTEGER NOT NULL)")
                for migration in MIGRATIONS[found:to_format]:
                    for statement in migration:
                        session.run(statement.format(blob=database.blob_type, name=database.name_type))
                session.run("DELETE FROM bn_format")
                session.run("INSERT INTO bn_format VALUES (?)", [to_format])
    except Unavailable as error:
        raise SetupError("store_unusable", f"cannot open the store {database.label}: {error}") from None


def stored_format(session: Session, label: str) -> int:
    """Return the store's format, or 0 for an empty database."""
    found = int(session.run("SELECT version FROM bn_format")[0][0]) if session.has_table("bn_format") else 0
    if found > len(MIGRATIONS):
        raise SetupError(
            "store_too_new",
            f"the store {label} has format {found}, and this release reads up to "
            f"{len(MIGRATIONS)}; run a newer release, or restore a backup from before the upgrade",
        )
    return found
