"""Starting the service and its peers, each alone on the server's core."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.load import API_KEY, SERVER_CORE, Request

PEERS = Path(__file__).with_name("peers")
# The peers' environments and the servers' files. Not the system's temporary directory, which may be in memory.
WORKSPACE = PEERS.parent.parent / ".peers"
KEYED = f"{API_KEY}:admin"  # as the setting `api_keys`

Shapes = Mapping[str, Sequence[int]]  # by model


class Running(NamedTuple):
    port: int
    pid: int


@contextmanager
def service(cores: str = SERVER_CORE, checkout: Path = WORKSPACE.parent, **settings: object) -> Iterator[Running]:
    """A checkout's `bnserve serve` with its defaults, but for `settings`."""
    with scratch() as home:
        port = _free_port()
        variables = {
            f"BN_{name.upper()}": str(value) for name, value in {"port": port, "drain_seconds": 0, **settings}.items()
        }
        variables["PYTHONPATH"] = str(checkout)
        with _running(
            [sys.executable, "-c", "import bn_cli; bn_cli.main()", "serve"], home, port, "/readyz", variables, cores
        ) as running:
            yield running


def checked_out(commit: str) -> Path:
    """Return a folder with this commit's files."""
    git = ["git", "-C", str(PEERS.parent.parent)]
    name = subprocess.check_output([*git, "rev-parse", "--verify", f"{commit}^{{commit}}"], text=True).strip()
    folder = WORKSPACE / name
    if not folder.exists():
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=subprocess.check_output([*git, "archive", name]), check=True)
    return folder


@contextmanager
def web_app(name: str) -> Iterator[Running]:
    with scratch() as home:
        port = _free_port()
        command = [sys.executable, "-m", "uvicorn", f"web_apps:{name}", f"--port={port}", "--lifespan=off"]
        command += ["--no-access-log", "--no-proxy-headers", "--no-server-header"]
        with _running(command, home, port, "/docs") as running:
            yield running


@contextmanager
def onnxruntime() -> Iterator[Running]:
    with scratch() as home:
        port = _free_port()
        command = [sys.executable, "-m", "granian", "onnxruntime_app:app", "--interface=rsgi", f"--port={port}"]
        with _running([*command, "--loop=uvloop", "--http=1", "--no-ws"], home, port, "/") as running:
            yield running


@contextmanager
def mlserver(shapes: Shapes) -> Iterator[Running]:
    venv = environment("mlserver")
    with scratch() as home:
        port = _free_port()
        ports = {"http_port": port, "grpc_port": _free_port(), "metrics_endpoint": None}
        options = {"host": "127.0.0.1", "debug": False, "gzip_enabled": False, "parallel_workers": 0}
        (home / "settings.json").write_text(json.dumps(ports | options))
        for name in shapes:
            (home / name).mkdir()
            model = {"name": name, "implementation": "mlserver_runtime.Runtime"}
            (home / name / "model-settings.json").write_text(json.dumps(model))
        command = [str(venv / "bin/mlserver"), "start", "."]
        with _running(command, home, port, "/v2/models/matrix/ready", {"OTEL_SDK_DISABLED": "true"}) as running:
            yield running


@contextmanager
def triton(shapes: Shapes) -> Iterator[Running]:
    """The Triton server that NVIDIA's PyTriton wheel carries, run directly, with its Python backend."""
    venv = environment("triton")
    [install] = venv.glob("lib/*/site-packages/pytriton/tritonserver")
    ask = "import sysconfig as s; print(s.get_config_var('LIBDIR'), s.get_python_version())"
    libraries, python = subprocess.check_output([venv / "bin/python", "-c", ask], text=True).split()
    with scratch() as home:
        backend = home / "backends/python"
        for part in (install / "backends/python", install / "python_backend_stubs" / python):
            shutil.copytree(part, backend, dirs_exist_ok=True, copy_function=os.symlink)
        for name, shape in shapes.items():
            (home / "models" / name / "1").mkdir(parents=True)
            shutil.copy(PEERS / "triton_backend.py", home / "models" / name / "1/model.py")
            shutil.copy(PEERS / "reference.py", home / "models" / name / "1")
            (home / "models" / name / "config.pbtxt").write_text(_triton_config(shape))
        port = _free_port()
        command = [str(install / "bin/tritonserver"), "--model-repository=models", "--backend-directory=backends"]
        command += ["--http-address=127.0.0.1", f"--http-port={port}", "--http-thread-count=1"]
        command += [f"--allow-{interface}=false" for interface in ("grpc", "metrics", "sagemaker", "vertex-ai")]
        command += ["--disable-auto-complete-config", "--exit-timeout-secs=2"]
        variables = {"LD_LIBRARY_PATH": libraries, "PATH": f"{venv / 'bin'}:{os.environ['PATH']}"}
        with _running(command, home, port, "/v2/health/ready", variables) as running:
            yield running


def _triton_config(shape: Sequence[int]) -> str:
    """Single rows get the dynamic batcher, which hands the backend several requests for one crossing."""
    tensors = [f'{side} {{ name: "{side}" data_type: TYPE_FP32 dims: {[*shape[1:]]} }}' for side in ("input", "output")]
    batching = ["dynamic_batching {}"] if shape[0] == 1 else []
    return "\n".join(
        ['backend: "python"', "max_batch_size: 256", "instance_group { kind: KIND_CPU }", *tensors, *batching]
    )


def environment(peer: str) -> Path:
    """The peers' dependencies conflict with ours and with each other's."""
    directory = WORKSPACE / peer
    if not (directory / "installed").exists():
        print(f"installing {peer} into {directory}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([directory / "bin/pip", "install", "--quiet", "-r", PEERS / f"{peer}.txt"], check=True)
        (directory / "installed").touch()
    return directory


@contextmanager
def scratch() -> Iterator[Path]:
    WORKSPACE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORKSPACE) as directory:
        yield Path(directory)


@contextmanager
def _running(
    command: list[str], home: Path, port: int, ready: str, variables: Mapping[str, str] = {}, cores: str = SERVER_CORE
) -> Iterator[Running]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BN_")}
    with (home / "log").open("w") as log:
        process = subprocess.Popen(
            ["taskset", "-c", cores, *command],
            cwd=home,
            env={
                **inherited,
                "PYTHONPATH": f"{PEERS}{os.pathsep}{WORKSPACE.parent}",
                "OMP_NUM_THREADS": "1",
                **variables,
            },
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 60
        while not _answers(Request(port, ready)):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{(home / 'log').read_text()[-2000:]}")
            time.sleep(0.1)
        yield Running(port, process.pid)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _answers(request: Request) -> bool:
    try:
        request.send("GET")
    except (OSError, RuntimeError):
        return False
    return True


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
