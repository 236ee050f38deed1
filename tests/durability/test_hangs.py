"""Stores that hang, lock or change their role, rather than fail."""

import logging
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psycopg
import pytest

from bn_engine import Engine, InvalidInput, LayerConfig, SetupError, Unavailable, writes
from bn_engine.store.sqlite import has_wal_reset_bug
from tests.support.api import HttpLayer, ok, refused, scrape, series
from tests.support.postgres import PASSWORD, Postgres
from tests.support.programs import eventually
from tests.support.server import Server

ROWS = [[1.0], [3.0]]
MIB = 1 << 20


def importing(name, mean):
    return writes.update(name, writes.importing({"running_mean": [mean]}))


@pytest.mark.slow
def test_a_frozen_database_refuses_writes_while_inference_scrapes_and_shutdown_go_on(tmp_path):
    batch = np.ones((MIB // 4, 1), np.float32)
    with (
        Postgres() as database,
        Server(tmp_path, store=database.url(), max_inflight_bytes=16 * MIB, shutdown_timeout=2) as server,
        ThreadPoolExecutor(24) as pool,
    ):
        layer = HttpLayer.create(server.http)
        ok(layer.put("snapshots/prod"), 201)
        ok(layer.post("infer", [1], snapshot="prod"))
        with database.frozen():
            waiting = [pool.submit(layer.post, "train", batch) for _ in range(20)]
            waiting += [pool.submit(server.http.get, f"/v1/layers/unknown{n}") for n in range(4)]
            eventually(lambda: sum(write.done() for write in waiting) >= 12)  # the writes' share is full
            ok(layer.post("infer", np.tile(batch, (6, 1)), snapshot="prod"))
            ok(server.http.get("/healthz"))
            assert scrape(server.http)[series("bn_layers")] == 1
            assert not all(write.done() for write in waiting), "all that came while the store was awaited"
            assert {write.result().status_code for write in waiting} == {503}
            for unknown in ("/v1/models/absent", f"/v1/models/{layer.name}?snapshot=absent"):
                refused(server.http.get(unknown), 503)
            ok(server.http.get(f"/v1/models/{layer.name}?snapshot=prod"))
            assert "does not answer" in refused(layer.post("train", ROWS), 503, "store_unavailable")
        eventually(lambda: layer.post("train", ROWS).status_code == 200)
        with database.frozen():
            stuck = pool.submit(layer.post, "train", ROWS)
            eventually(lambda: scrape(server.http)[series("bn_inflight_bytes")])
            server.process.terminate()
            assert server.process.wait(30) in (0, -signal.SIGTERM)
            assert stuck.exception() or stuck.result().status_code >= 500


@pytest.mark.slow
def test_a_locked_row_holds_up_no_other_layer_and_a_frozen_replica_loses_its_lock(postgres):
    url = postgres.new_database()
    with Engine(url) as engine, psycopg.connect(url) as outsider:
        for name in ("locked", "seized", "free"):
            engine.create(name, num_features=1)
        outsider.execute("SELECT 1 FROM bn_layers WHERE name = 'locked' FOR UPDATE")
        # As a replica leaves it that stops within a pipeline: active, where no timeout of the server applies.
        replica = psycopg.connect(url, application_name="batchnorm-service")
        replica.pgconn.enter_pipeline_mode()
        replica.pgconn.send_query_params(b"UPDATE bn_layers SET place = 1 WHERE name = 'seized'", None)
        replica.pgconn.send_flush_request()
        replica.pgconn.flush()
        eventually(lambda: engine.database.held(["seized"]))

        blocked = [engine.writer.submit(importing(name, 1)) for name in ("locked", "seized")]
        assert [engine.observe("free", ROWS) for _ in range(20)] == [*range(1, 21)]
        assert engine.create("new", num_features=1).version == 0
        assert not any(write.done() for write in blocked)
        assert "holds its lock" in str(blocked[0].exception(30))
        assert engine.commit(importing("seized", 2)).layer.state.running_mean == [2]

        in_order = [engine.writer.submit(importing("locked", mean)) for mean in (3, 4)]
        outsider.commit()  # it is no replica, so it was left alone
        assert [write.result().version for write in in_order] == [1, 2]
        replica.close()


def test_a_locked_file_holds_up_only_writes(tmp_path):
    with Server(tmp_path) as server, ThreadPoolExecutor(1) as pool:
        layer = HttpLayer.create(server.http)
        ok(layer.post("infer", ROWS))
        assert layer.drift()["samples"] == 2
        with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None)) as outsider:
            outsider.execute("BEGIN IMMEDIATE")
            write = pool.submit(layer.post, "train", ROWS)
            ok(layer.post("infer", ROWS))
            assert scrape(server.http)[series("bn_store_up")] == 1
            assert layer.drift()["samples"] == 2
            assert not write.done()
        assert ok(write.result()).json()["version"] == 1
        eventually(lambda: [x["samples"] for x in server.http.get("/v1/drift").json()["layers"]] == [4])


def test_a_stall_does_not_freeze_the_ranking(tmp_path, monkeypatch):
    with Engine(tmp_path / "store.db") as engine:
        engine.create("a", num_features=1)
        marks = engine.reports.marks
        with monkeypatch.context() as patch:
            patch.setattr(engine.reports, "marks", lambda *asked: threading.Event().wait(0.5) or marks(*asked))
            assert engine.ranking.ask().result().layers == []
        engine.infer("a", ROWS)
        assert [entry.samples for entry in engine.ranking.ask().result().layers] == [2]


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_of_another_encoding_applies_a_retry_once_and_reopens(postgres, encoding):
    url = postgres.new_database(f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    for _ in range(2):
        with Engine(url) as engine:
            engine.create("a", feature_names=["größe"])
            assert [engine.observe("a", ROWS, key="k") for _ in range(2)] == [1, 1]
            if encoding == "LATIN1":
                with pytest.raises(InvalidInput, match="encoding"):
                    engine.commit(writes.create("b", LayerConfig(feature_names=["温度"])))


def test_writes_follow_the_host_that_takes_them(postgres):
    def set_read_only(server, value):
        with psycopg.connect(server.url(), autocommit=True) as admin:
            admin.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            admin.execute("SELECT pg_reload_conf()")

    def writes_succeed():
        try:
            return engine.create("b", num_features=1)
        except Unavailable:
            return False

    name = postgres.new_database().rpartition("/")[2]
    Engine(postgres.url(name)).close()
    with Postgres() as first:
        with psycopg.connect(first.url(), autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name}")
        both = f"postgresql://bn:{PASSWORD}@127.0.0.1:{first.port},127.0.0.1:{postgres.port}/{name}"
        with Engine(both) as engine:
            assert engine.database.label.endswith(f"{first.port}/{name}")
            set_read_only(first, "on")
            eventually(lambda: read_only(first))
            eventually(writes_succeed)
        with Engine(both) as engine:
            assert engine.layer("b").version == 0
            assert engine.database.label.endswith(f"{postgres.port}/{name}")


def read_only(server):
    with psycopg.connect(server.url()) as connection:
        return connection.execute("SHOW transaction_read_only").fetchone() == ("on",)


def test_a_sqlite_too_old_is_refused_in_words(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(SetupError, match=r"needs 3\.35"):
        Engine(tmp_path / "store.db")
    assert not list(tmp_path.iterdir())


def test_sharing_a_file_warns_once_where_sqlite_has_the_wal_reset_bug(tmp_path, monkeypatch, caplog):
    for version in [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 52, 0), (3, 44, 5), (3, 45, 9), (3, 51, 2)]:
        monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
        assert has_wal_reset_bug() == (version in [(3, 44, 5), (3, 45, 9), (3, 51, 2)])
    with caplog.at_level(logging.WARNING), Engine(tmp_path / "store.db") as engine:
        engine.create("a", num_features=1)
        engine.observe("a", ROWS)
        assert not caplog.text
        with Engine(tmp_path / "store.db") as other:
            other.observe("a", ROWS)
        engine.observe("a", ROWS)
        engine.observe("a", ROWS)
    assert caplog.text.count("WAL-reset") == 1


def test_a_slow_query_is_not_taken_for_a_stopped_server(postgres, monkeypatch):
    monkeypatch.setattr("bn_engine.store.postgres.SILENCE_SECONDS", 1)
    with Engine(postgres.new_database()) as engine:
        eventually(lambda: engine.database._heard_at)
        with engine.database.reading() as session:
            assert session.run("SELECT 1 FROM pg_sleep(1.5)") == [(1,)]
