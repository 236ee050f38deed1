import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import psycopg

from tests.support.programs import eventually, free_port, require_program

PASSWORD = "hunter2-never-logged"


class Postgres:
    """A PostgreSQL server of its own, on loopback."""

    def __init__(self, standby_of=None):
        self._primary = standby_of
        debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
        self._bin = Path(require_program("initdb", os.pathsep.join([*debian, os.environ["PATH"]]))).resolve().parent
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self.port = free_port()

    def __enter__(self):
        self._home = Path(tempfile.mkdtemp(prefix="bn-postgres-"))
        (self._home / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._home, self._user)
        if self._primary:
            self._run("pg_basebackup", "-d", self._primary.url(), "--write-recovery-conf", "--checkpoint=fast")
        else:
            self._run("initdb", "-U", "bn", "--auth=password", "--pwfile=password", "-E", "UTF8")
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._home)

    def start(self):
        arguments = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._process = subprocess.Popen(
            [self._bin / "postgres", *arguments], cwd=self._home, user=self._user, stderr=subprocess.DEVNULL
        )
        eventually(self._is_up, timeout=60)

    def kill(self):
        """kill -9 of every one of its processes, so that the next start has to recover from the log."""
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGSTOP)  # so that it forks no more
            children = psutil.Process(self._process.pid).children()
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self._process.kill()
            self._process.wait()
            eventually(lambda: not any(map(is_alive, children)))

    @contextlib.contextmanager
    def frozen(self):
        """SIGSTOP for every one of its processes. Connections stay open, and nothing answers."""
        self._process.send_signal(signal.SIGSTOP)
        children = psutil.Process(self._process.pid).children()
        try:
            _signal_all(children, signal.SIGSTOP)
            yield
        finally:
            _signal_all([*children, self._process], signal.SIGCONT)

    def promote(self):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            assert connection.execute("SELECT pg_promote()").fetchone() == (True,)

    def own(self, folder):
        if self._user:
            shutil.chown(folder, self._user)

    def url(self, database="postgres"):
        return f"postgresql://bn:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        name = f"bn_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def _run(self, program, *arguments):
        command = [self._bin / program, "-D", "data", "--no-sync", *arguments]
        subprocess.run(command, cwd=self._home, user=self._user, check=True, capture_output=True)

    def _is_up(self):
        assert self._process.poll() is None, "PostgreSQL did not start"
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True


def _signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
