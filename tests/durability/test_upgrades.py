"""Backups and restores, also of the stores that older releases wrote."""

import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from bn_engine import Engine
from bn_engine.store import marks, open_store, read_only
from bn_engine.store.migrations import MIGRATIONS
from tests.engine.test_formats import assert_whole, load
from tests.support.server import BNSERVE, bnserve


def format_of(store):
    with read_only(str(store)) as (_, found):
        return found


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
@pytest.mark.slow
def test_a_backup_keeps_its_format_and_only_a_restore_migrates(store, tmp_path, version, monkeypatch):
    monkeypatch.setattr("bn_engine.monitor.record.recorder.Recorder.thin", lambda *_: None)
    load(store, version)
    backup, restored = tmp_path / "backup.db", tmp_path / "restored.db"
    before = Path(store).read_bytes() if Path(store).exists() else None
    assert bnserve("backup", backup, store=store).returncode == 0
    assert before is None or Path(store).read_bytes() == before
    assert bnserve("restore", backup, store=restored).returncode == 0
    assert [*map(format_of, (store, backup, restored))] == [version, version, len(MIGRATIONS)]
    with Engine(restored, device="cpu") as engine:
        assert_whole(engine)


def test_a_backup_sees_what_a_running_server_has_only_logged(tmp_path):
    with Engine(tmp_path / "live.db", device="cpu") as engine:
        engine.create("a", num_features=1)
        assert bnserve("backup", tmp_path / "backup.db", store=tmp_path / "live.db").returncode == 0
    with closing(sqlite3.connect(tmp_path / "backup.db")) as backup:
        assert backup.execute("SELECT name FROM bn_layers").fetchall() == [("a",)]


def test_a_backup_goes_through_a_pipe_and_one_that_is_cut_short_is_refused(tmp_path):
    load(str(tmp_path / "live.db"), 3)

    def command(name, store, given=b""):
        return subprocess.run([*BNSERVE, name, "-", "--store", tmp_path / store], input=given, capture_output=True)

    backup = command("backup", "live.db").stdout
    for part in (b"", backup[: len(backup) // 2], backup[:-4096]):
        refusal = command("restore", "restored.db", part)
        assert (refusal.returncode, b"standard input" in refusal.stderr) == (1, True)
    assert command("restore", "restored.db", backup).returncode == 0
    with Engine(tmp_path / "restored.db", device="cpu") as engine:
        assert engine.layer("features").version == 3


@pytest.mark.parametrize("author", [None, "ops"])
def test_an_older_store_counts_as_served_with_keys_if_a_labelled_key_made_a_version(tmp_path, author):
    load(store := str(tmp_path / "store.db"), 3)
    with closing(sqlite3.connect(store)) as connection, connection:
        connection.execute("UPDATE bn_versions SET author = ?", [author])
    with closing(open_store(store)) as database, database.reading() as session:
        assert marks.has(session, marks.SERVED_WITH_KEYS) == bool(author)


@pytest.mark.skipif(os.getuid() != 0, reason="it takes root to act as another user")
def test_a_backup_that_cannot_be_read_is_refused_for_its_permission(tmp_path):
    load(str(backup := tmp_path / "backup.db"), 3)
    backup.chmod(0o600)
    os.chown(backup, 1234, 1234)
    without_privileges = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    command = [*without_privileges, *BNSERVE, "restore", backup, "--store", tmp_path / "restored.db"]
    assert "has no permission to read" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_restore_fills_an_empty_store_that_has_been_served_with_keys(store, tmp_path):
    load(str(backup := tmp_path / "backup.db"), 4)
    with closing(open_store(store)) as database, database.writing() as session:
        marks.add(session, marks.SERVED_WITH_KEYS)
    assert bnserve("restore", backup, store=store).returncode == 0


def test_a_damaged_baseline_is_neither_backed_up_nor_restored(tmp_path):
    load(str(damaged := tmp_path / "damaged.db"), 4)
    with closing(sqlite3.connect(damaged)) as connection, connection:
        connection.execute("UPDATE bn_baselines SET checksum = x'00'")
    assert bnserve("backup", tmp_path / "backup.db", store=damaged).returncode == 1
    assert bnserve("restore", damaged, store=tmp_path / "restored.db").returncode == 1
