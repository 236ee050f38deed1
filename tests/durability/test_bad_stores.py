"""Disks and stores that fail, and settings that cannot work."""

import os
import resource
import socket
import sqlite3
import struct
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from bn_engine import Engine, SetupError, Unavailable
from bn_engine.store.copying import restore
from tests.support.api import HttpLayer, ok, refused
from tests.support.disks import Disk
from tests.support.postgres import PASSWORD
from tests.support.programs import free_port
from tests.support.server import Server, bnserve


def one_line_failure(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.fixture
def used_store(tmp_path):
    with Engine(tmp_path / "store.db", device="cpu") as engine:
        engine.create("a", num_features=2000)
    return tmp_path / "store.db"


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_disk_that_takes_no_more_gives_503_loses_nothing_and_recovers(tmp_path, rng):
    with Server(tmp_path) as server:
        layer, x = HttpLayer.create(server.http, 500), rng.normal(size=(2, 500))
        process = psutil.Process(server.process.pid)
        process.rlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
        statuses = [(response := layer.post("train", x)).status_code for _ in range(80)]
        acknowledged = statuses.count(200)
        assert 0 < acknowledged < 80
        assert "the store failed" in refused(response, 503)
        assert ok(layer.post("infer", x)).headers["BN-Version"] == str(acknowledged)
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        last = ok(layer.post("observe", x)).json()["version"]
        server.restart()
        assert layer.document()["version"] == last == acknowledged + 1


@pytest.mark.parametrize(
    ("pragma", "code"), [("max_page_count = 1", "store_full"), ("query_only = 1", "store_unavailable")]
)
def test_a_full_or_read_only_store_is_named_and_still_serves(used_store, rng, pragma, code):
    x = rng.normal(size=(2, 2000))
    with Engine(used_store, device="cpu") as engine:
        with engine.database.writing() as session:
            session.run(f"PRAGMA {pragma}")
        with pytest.raises(Unavailable, match=r"full|readonly") as refusal:
            engine.train("a", x)
        assert refusal.value.code == code
        assert engine.infer("a", x) == pytest.approx(x, rel=1e-4)


def scramble(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 600)


def execute(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(sql)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: scramble(path, 0), "not a database"),
        (lambda path: scramble(path, 32768), "corrupt|malformed"),
        (lambda path: scramble(path, path.read_bytes().index(struct.pack("<d", 1) * 100)), "is damaged"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "corrupt|malformed"),
        (lambda path: execute(path, "UPDATE bn_format SET version = 99"), "has format 99"),
        (lambda path: execute(path, "DROP TABLE bn_format"), "another program"),
    ],
    ids=["header", "page", "state", "truncated", "newer", "foreign"],
)
def test_a_bad_store_is_refused_and_left_as_it_is(used_store, damage, words):
    damage(used_store)
    before = used_store.read_bytes()
    with pytest.raises(SetupError, match=words):
        Engine(used_store, device="cpu")
    assert used_store.read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "cuda:63"], "CUDA GPUs are visible"),
        (["--device", "cuda:63", "--workers", "2"], "CUDA GPUs are visible"),
        (["--store", "/dev/null/store.db"], "cannot open the store"),
        (["--store", f"mysql://u:{PASSWORD}@127.0.0.1/db"], "not mysql://"),
        (["--store", f"postgresql://u:{PASSWORD}@127.0.0.1:{{closed}}/db"], "cannot open the PostgreSQL store"),
        (["--store", f"postgresql://u:{PASSWORD}%zz@127.0.0.1:{{closed}}/db"], "malformed"),
        (["--workers", "none"], "--workers (BN_WORKERS)"),
        (["--port", "{taken}"], "in use"),
    ],
)
def test_a_start_that_cannot_work_says_why_in_one_line(tmp_path, flags, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(closed=free_port(), taken=taken.getsockname()[1]) for flag in flags]
        result = bnserve("serve", *flags, cwd=tmp_path, port=free_port())
    assert words in one_line_failure(result)
    assert PASSWORD not in result.stderr


def test_the_backup_commands(used_store, tmp_path):
    backup, restored = tmp_path / "backup.db", tmp_path / "restored.db"
    assert "no store" in one_line_failure(bnserve("backup", backup, store=restored))
    assert "1 layer" in bnserve("backup", backup, store=used_store).stdout
    assert "1 layer" in bnserve("restore", backup, "--store", restored).stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backup.db", "restored.db", "store.db"]
    with Engine(restored, device="cpu") as engine:
        assert engine.layer("a").config.num_features == 2000


def test_a_backup_of_an_old_format_in_a_read_only_folder_restores_and_stays_as_it_is(tmp_path):
    with Disk(16) as disk:
        backup = disk.path / "backup #1?.db"
        with closing(sqlite3.connect(backup)) as connection:
            connection.executescript((Path(__file__).parents[1] / "engine/stores/format-2.sql").read_text())
            connection.execute("PRAGMA journal_mode = WAL")
        before = backup.read_bytes()
        count = restore(backup, str(tmp_path / "first.db"))
        assert ([*disk.path.iterdir()], backup.read_bytes()) == ([backup], before)
        disk.make_read_only()
        assert restore(backup, str(tmp_path / "second.db")) == count > 0
