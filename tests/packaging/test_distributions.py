"""Both distributions, installed as users would and run away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.api import HttpLayer, unique_name
from tests.support.programs import require_program
from tests.support.server import Server

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ["bn_cli", "bn_client", "bn_core", "bn_engine", "bn_tables", "service"]


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's sources."""
    copy, git = tmp_path_factory.mktemp("source"), require_program("git")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, copy / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy"]):
        run(git, *arguments, cwd=copy)
    return copy


def test_the_light_client_installs_from_git_and_from_a_wheel_and_calls_the_service(source, server, tmp_path):
    pip, python = [sys.executable, "-m", "pip"], tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    run(*pip, "wheel", "--no-deps", f"git+{source.as_uri()}#subdirectory=bn_client", cwd=tmp_path)
    [wheel] = tmp_path.glob("batchnorm_client-*.whl")
    run(*pip, "--python", python, "install", wheel, cwd=tmp_path)
    program = f"""
import importlib.util, bn_client
with bn_client.Client({server.url!r}) as client:
    name = client.create({unique_name()!r}, 1, eps=3.0).name
    print(client.infer(name, [[4.0]]))
print([m for m in ("torch", "numba", "pyarrow", "fastapi", "bn_engine") if importlib.util.find_spec(m)])"""
    assert run(python, "-I", "-c", program, cwd=tmp_path).split() == ["[[2.]]", "[]"]
    assert sum(path.lstat().st_size for path in (tmp_path / "venv").rglob("*")) < 120 << 20


def test_the_full_distribution_serves_from_a_read_only_installation_without_a_home(source, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, source, cwd=tmp_path)
    for folder in [path.parent for path in site.rglob("__init__.py")]:
        (folder / "__pycache__").touch()  # a file in a folder's place stops even root from writing
    launcher = ["env", "-C", tmp_path, "-u", "NUMBA_CACHE_DIR", "-u", "XDG_CACHE_HOME", "HOME=/dev/null"]
    launcher += [f"PYTHONPATH={site}"]
    where = run(*launcher, sys.executable, "-c", "import bn_client; print(bn_client.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(site)
    with Server(tmp_path, launcher=launcher) as server:
        layer = HttpLayer.create(server.http, eps=3)
        assert layer.output("infer", [[4]]) == [[2]]
        assert layer.name in run(*launcher, site / "bin/bnserve", "layers", "--url", server.url, cwd=tmp_path)
    assert "NUMBA_CACHE_DIR" in server.log.read_text()
