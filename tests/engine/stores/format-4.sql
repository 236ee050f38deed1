-- What format 4 adds to format-3.sql.
CREATE TABLE bn_marks (mark TEXT PRIMARY KEY);
INSERT INTO "bn_marks" VALUES('served with keys');
ALTER TABLE bn_versions ADD COLUMN lineage BIGINT NOT NULL DEFAULT 0;
ALTER TABLE bn_snapshots ADD COLUMN lineage BIGINT NOT NULL DEFAULT 0;
ALTER TABLE bn_parts ADD COLUMN lineage BIGINT NOT NULL DEFAULT 0;
ALTER TABLE bn_incidents ADD COLUMN opened_at DOUBLE PRECISION;
ALTER TABLE bn_incidents ADD COLUMN ended_by TEXT;
ALTER TABLE bn_incidents ADD COLUMN what TEXT;
UPDATE bn_incidents SET opened_at = starts_at, what = 'x moved';
UPDATE bn_format SET version = 4;
