import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from tests.support.programs import eventually, free_port

BNSERVE = [sys.executable, "-m", "bn_cli"]


def environment(**settings):
    """This process's environment, with exactly these BN_* variables."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BN_")}
    return inherited | {f"BN_{name.upper()}": str(value) for name, value in settings.items()}


def bnserve(*arguments, cwd=None, **settings):
    """Run a command to its end."""
    command = [*BNSERVE, *map(str, arguments)]
    return subprocess.run(command, env=environment(**settings), cwd=cwd, capture_output=True, text=True, timeout=120)


class Server:
    """`bnserve serve` on loopback. It keeps its port and store through `kill` and `start`."""

    http_protocol = "builtin"

    def __init__(self, directory, *, launcher=(), **settings):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.settings = {
            "store": Path(directory) / "store.db",
            "port": self.port,
            "http_protocol": self.http_protocol,
            **settings,
        }
        self.log = Path(directory) / f"server-{self.port}.log"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.launcher = launcher
        self.process = None

    def start(self, wait=True):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self.launcher, *BNSERVE, "serve"],
                env=environment(**self.settings),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self.wait_until_up() if wait else self

    def wait_until_up(self):
        eventually(self._is_up, timeout=120)
        return self

    def kill(self):
        """kill -9, workers included."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        os.killpg(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGCONT)

    def restart(self):
        self.kill()
        self.start()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()
        self.http.close()

    def _is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/healthz").status_code == 200

    def workers(self):
        """The live worker processes of a server with several."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if "spawn_main" in " ".join(child.cmdline()):
                    found.append(child)
        return found
