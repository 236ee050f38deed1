"""Commands that only read a store leave it as an older release wrote it."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from bn_engine import Engine
from bn_engine.store import read_only
from bn_engine.store.migrations import MIGRATIONS
from tests.engine.test_formats import assert_whole, load
from tests.support.server import bnserve


def format_of(store):
    with read_only(str(store)) as (_, found):
        return found


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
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
