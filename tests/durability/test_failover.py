"""What stands between a server and PostgreSQL: a silent host, a standby that is promoted, a pooler."""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from bn_engine import Engine, SetupError
from tests.support.api import HttpLayer, ok
from tests.support.postgres import PASSWORD, Postgres
from tests.support.programs import eventually, free_port, require_program
from tests.support.server import Server, bnserve

ROWS = [[1.0], [3.0]]


def url_of(*ports, database="postgres"):
    return f"postgresql://bn:{PASSWORD}@{','.join(f'127.0.0.1:{port}' for port in ports)}/{database}"


@contextlib.contextmanager
def pgbouncer(postgres, mode):
    program, port = require_program("pgbouncer", f"{os.environ['PATH']}{os.pathsep}/usr/sbin"), free_port()
    with tempfile.TemporaryDirectory(prefix="bn-pgbouncer-") as home:
        postgres.own(home)
        Path(home, "users").write_text(f'"bn" "{PASSWORD}"')
        Path(home, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = plain\nauth_file = users\npool_mode = {mode}\n"
        )
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=home, user=user) as process:
            try:
                eventually(lambda: answers(url_of(port), "SELECT 1"))
                yield port
            finally:
                process.kill()


def answers(url, sql):
    with contextlib.suppress(psycopg.Error), psycopg.connect(url) as connection:
        return connection.execute(sql).fetchone()[0]


def test_a_pooler_that_loses_notices_is_refused_and_one_that_passes_them_works(postgres):
    database = postgres.new_database().rpartition("/")[2]
    with pgbouncer(postgres, "transaction") as port, pytest.raises(SetupError, match="pooler in transaction mode"):
        Engine(url_of(port, database=database))
    with (
        pgbouncer(postgres, "session") as port,
        Engine(url_of(port, database=database)) as pooled,
        Engine(postgres.url(database)) as direct,
    ):
        direct.create("a", num_features=1)
        assert eventually(lambda: pooled.cache.peek("a")).version == 0


def test_a_silent_first_host_delays_only_the_first_connection(postgres):
    database = postgres.new_database().rpartition("/")[2]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with Engine(url_of(silent.getsockname()[1], postgres.port, database=database)) as engine:
            engine.create("a", num_features=1)
            engine.train("a", ROWS)
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


@pytest.mark.slow
def test_after_a_standby_is_promoted_old_and_new_servers_and_backup_work(tmp_path):
    with Postgres() as primary, Postgres(standby_of=primary) as standby:
        store = url_of(primary.port, standby.port)
        with Server(tmp_path, store=store) as old:
            layer = HttpLayer.create(old.http)
            ok(layer.post("train", ROWS))
            eventually(lambda: answers(standby.url(), "SELECT MAX(version) FROM bn_layers"))
            with primary.frozen():
                standby.promote()
                eventually(lambda: layer.post("train", ROWS, {"Idempotency-Key": "once"}).status_code == 200, 60)
                with Server(tmp_path, store=store) as new:
                    ok(HttpLayer(new.http, layer.name).post("train", ROWS))
                    eventually(lambda: layer.document()["version"] == 3)
                backup = bnserve("backup", tmp_path / "backup.db", store=store)
                assert backup.returncode == 0, backup.stderr
    with Engine(tmp_path / "backup.db") as restored:
        assert restored.layer(layer.name).state.num_batches_tracked == 3
