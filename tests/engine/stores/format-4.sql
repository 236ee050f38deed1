-- What format 4 adds to format-3.sql.
CREATE TABLE bn_marks (mark TEXT PRIMARY KEY);
INSERT INTO "bn_marks" VALUES('served with keys');
UPDATE bn_format SET version = 4;
