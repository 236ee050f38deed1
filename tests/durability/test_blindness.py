"""When traffic cannot be stored or judged, everything says so, and the traffic waits."""

import resource
import time
from contextlib import ExitStack, contextmanager

import psutil
import psycopg
import pytest

from bn_engine import Engine, Unavailable
from bn_engine.monitor.live import runs
from bn_engine.monitor.record import bucket_rows
from tests.support.api import HttpLayer, ok, refused, scrape, series
from tests.support.disks import Disk
from tests.support.programs import eventually
from tests.support.server import Server

# A bucket must fit neither in a page that the store has already, nor in the 160 KiB that PostgreSQL's autovacuum
# frees at any moment by deleting pg_internal.init.
CHANNELS = 1024


@contextmanager
def full_sqlite_disk(request, tmp_path):
    with Disk(32) as disk, Server(tmp_path, store=disk.path / "store.db") as server:
        yield server, disk.fill, disk.empty


@contextmanager
def full_postgres_disk(request, tmp_path):
    """The tables' disk. With its log's disk full, PostgreSQL stops, which is an outage like any other."""
    postgres = request.getfixturevalue("postgres")
    with Disk(64) as disk, psycopg.connect(postgres.url(), autocommit=True) as admin:
        postgres.own(disk.path)
        admin.execute(f"CREATE TABLESPACE small LOCATION '{disk.path}'")
        store = postgres.new_database("TABLESPACE small")
        with Server(tmp_path, store=store) as server:
            yield server, disk.fill, disk.empty
        admin.execute(f"DROP DATABASE {store.rpartition('/')[2]} WITH (FORCE)")
        admin.execute("DROP TABLESPACE small")


@contextmanager
def limit_on_file_size(request, tmp_path):
    with Server(tmp_path) as server:

        def limit(size):
            psutil.Process(server.process.pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        yield server, lambda: limit(1 << 16), lambda: limit(resource.RLIM_INFINITY)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [full_sqlite_disk, full_postgres_disk, limit_on_file_size])
def test_a_store_without_room_is_an_alarm_and_the_traffic_is_stored_afterwards(request, tmp_path, rng, fault):
    with fault(request, tmp_path) as (server, break_it, mend_it):
        layer, blind = (
            HttpLayer.create(server.http, CHANNELS, "model.layer"),
            series("bn_monitor_blind", task="storing"),
        )
        assert scrape(server.http)[blind] == 0
        break_it()
        for _ in range(3):
            ok(layer.post("infer", rng.normal(5, 1, (100, CHANNELS))))
            for path in ("/v1/layers/model.layer/drift", "/v1/layers/model.layer/history", "/v1/models/model/drift"):
                assert "the store failed" in refused(server.http.get(path), 503, "monitor_blind")
            time.sleep(0.7)
        refused(server.http.get("/v1/drift"), 503, "monitor_blind")
        metrics = scrape(server.http)
        assert (metrics[blind], series("bn_drifted", layer=layer.name) in metrics) == (1, False)
        mend_it()
        eventually(lambda: scrape(server.http)[blind] == 0)
        assert (layer.drift()["samples"], layer.drift()["drifted"]) == (300, True)
        log = server.log.read_text()
        assert (log.count("the monitor is blind"), log.count("the monitor sees again")) == (1, 1)


def test_a_bug_in_storing_is_an_alarm_too(tmp_path, rng, monkeypatch, caplog):
    with Engine(tmp_path / "store.db") as engine:
        engine.create("a", num_features=1)
        monkeypatch.setattr(bucket_rows, "insert", None)
        assert "TypeError" in eventually(lambda: engine.blindness.why("storing"))
        with pytest.raises(Unavailable, match="no verdict"):
            engine.reports.drift("a")
        assert "Traceback" in caplog.text


def test_a_replica_knows_when_another_stores_nothing(tmp_path, rng, monkeypatch):
    def refuse(*_):
        raise Unavailable("store_full", "no room")

    monkeypatch.setattr(runs, "_STALLED_SECONDS", 3)
    with ExitStack() as stack:
        healthy, stalled = (stack.enter_context(Engine(tmp_path / "store.db")) for _ in range(2))
        healthy.create("a", num_features=1)
        with monkeypatch.context() as broken:
            broken.setattr(stalled.recorder.steps, "due", refuse)
            assert "has stopped storing" in eventually(lambda: healthy.blindness.why("storing"))
            with healthy.database.reading() as session:
                assert session.run("SELECT COUNT(*) FROM bn_runs")[0][0] <= 3
        eventually(lambda: not healthy.blindness.why("storing"))


def test_traffic_that_waits_for_the_store_takes_level_memory(tmp_path, rng, monkeypatch):
    def refuse(*_):
        raise Unavailable("store_full", "no room")

    with Engine(tmp_path / "store.db") as engine:
        engine.create("a", num_features=4)
        with monkeypatch.context() as broken:
            broken.setattr(bucket_rows, "insert", refuse)
            for _ in range(1000):
                engine.infer("a", rng.normal(size=(50, 4)), source="cam")
                assert not engine.housekeeper.flush()
            with engine.recorder._flushing:
                [buckets], [arrivals] = engine.recorder._unsent.values(), engine.recorder.steps._unsent.values()
                assert (len(buckets), len(arrivals) < 15) == (1, True)
        assert engine.reports.drift("a").samples == 50_000
