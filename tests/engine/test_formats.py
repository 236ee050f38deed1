"""A store of each format, as the release that introduced it wrote one, opens whole."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from bn_engine import Engine, Pin
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.layers.batch import Batch
from bn_engine.monitor.live import saving, subjects
from bn_engine.monitor.record import bucket_rows as buckets
from bn_engine.operations import alarms, incidents
from bn_engine.store import marks, migrations, open_store
from bn_engine.store.database import placeholders
from bn_engine.store.incidents import Filter
from bn_engine.store.migrations import MIGRATIONS

EVER = 10**10  # seconds, so that a report reaches back to when the stores were written


def load(store, version):
    """Each later store holds the earlier ones' layers too. PostgreSQL gets the same rows in its own schema."""
    files = ["format-3.sql", "format-4.sql"] if version == 4 else [f"format-{version}.sql"]
    script = "".join((Path(__file__).parent / "stores" / file).read_text("utf-8") for file in files)
    on_postgres = store.startswith("postgres")
    with (
        closing(sqlite3.connect(":memory:" if on_postgres else store)) as source,
        pytest.MonkeyPatch.context() as patch,
    ):
        source.executescript(script)
        if on_postgres:
            patch.setattr(migrations, "MIGRATIONS", MIGRATIONS[:version])
            tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT IN ('bn_format', 'bn_changes')"
            with closing(open_store(store)) as target, target.writing() as session:
                for (table,) in source.execute(tables):
                    for row in source.execute(f"SELECT * FROM {table}"):
                        session.run(f"INSERT INTO {table} VALUES ({placeholders(len(row))})", row)


def assert_whole(engine):
    layer = engine.layer("features")
    with engine.database.reading() as session:
        [bucket] = [each for each in buckets.read(session, layer, 0) if each.samples]
    assert (bucket.traffic().moments.mean.tolist(), bucket.series.pin) == ([2, 20], Pin("prod"))
    drift = engine.reports.drift("features", EVER)
    assert (drift.samples, drift.reference.version, drift.channels.missing_rate.tolist()) == (1, 1, [0, 0])
    assert (layer.version, layer.config.feature_names, layer.config.frozen) == (3, ("age", "größe"), True)
    assert layer.state.table.tolist() == [[1, 10], [1.5, 100.5], [2, 3], [-1, 1], [2, 2], [1, 1]]
    assert (layer.config.eps, engine.layer("features", Pin("prod")).config.eps) == (0.25, 1e-5)
    assert engine.layer("features", Pin(version=0)).state.running_mean.tolist() == [0, 0]
    assert engine.observe("features", [[1.0, 10.0], [3.0, 30.0]], key="first") == 1
    assert engine.create("deleted", num_features=1).version == 1


def assert_the_alarm_is_whole(engine):
    [head] = alarms.heads(engine, "alarmed", False)
    assert head.alarm == AlarmSettings(60, 600, ("y",), None, True)
    assert dict(alarms.feeds(engine, [head], 10).feeds) == {
        ("whole", ""): "watching",
        ("source", "cam"): "watching",
        ("source", "new"): "learning",
    }
    with engine.database.reading() as session:
        subject = subjects.subject_of(engine.cache, [head])
        timeline = saving.load(session, engine.database.reading, subject)
    [incident] = incidents.search(engine, Filter(), 10)
    assert timeline.feeds["whole", ""].docket.incidents[0].id(subject) == incident.id
    assert (incident.state, incident.details["reasons"]) == ("open", ["mean"])
    [course] = timeline.feeds["whole", ""].docket.incidents[0].evidence.courses
    [pictured] = json.loads(incidents.evidence(engine, incident.id))["channels"]
    assert (len(course.steps), pictured["before"]["mean"] < 110 < pictured["during"]["mean"]) == (14, True)
    assert len(timeline.feeds["source", "cam"].trail.latest(24)) == 12

    def unusual(mean):
        rows = Batch(np.random.default_rng(0).normal([mean, 5], [10, 1], (200, 2)), head.layer.config)
        return alarms.unusual(engine, head.layer, engine.normalizer.measure(rows).profile())

    assert (unusual(100), unusual(140)) == ([[], []], [["mean"], []])
    engine.commit(incidents.accept(engine, incident, None))
    assert unusual(140) == [[], []]


@pytest.fixture(autouse=True)
def _keep_old_history(monkeypatch):
    monkeypatch.setattr("bn_engine.monitor.record.recorder.Recorder.thin", lambda *_: None)
    monkeypatch.setattr("bn_engine.monitor.live.evaluator.Evaluator.catch_up", lambda *_: None)


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_a_released_format_opens(store, version):
    load(store, version)
    with Engine(store, device="cpu") as engine:
        assert_whole(engine)
        if version >= 2:
            profile = engine.layer("watched", Pin("prod")).baseline.profile
            assert (profile.rows, profile.quantiles.points.tolist()) == (30, [[*range(30)]])
            channels = engine.reports.drift("watched", EVER, source="cam").channels
            assert (channels.missing_rate, channels.distance > 0) == (0.25, True)
        if version >= 3:
            assert_the_alarm_is_whole(engine)
        if version >= 4:
            with engine.database.reading() as session:
                assert marks.has(session, marks.SERVED_WITH_KEYS)


@pytest.mark.parametrize(
    ("version", "dying_in", "share"), [(1, 1, 0.1), (1, 1, 1), (1, 2, 0.5), (2, 2, 0.1), (2, 2, 1), (3, 3, 0.5)]
)
def test_a_kill_in_mid_migration_loses_nothing(store, version, dying_in, share):
    load(store, version)
    statements = round(share * len(MIGRATIONS[dying_in]))
    program = f"""
import os, signal
from bn_engine.store import migrations, open_store
def dying(steps=migrations.MIGRATIONS[{dying_in}][:{statements}]):
    yield from steps
    os.kill(os.getpid(), signal.SIGKILL)
migrations.MIGRATIONS[{dying_in}] = dying()
open_store({store!r})"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    with Engine(store, device="cpu") as engine:
        assert_whole(engine)
