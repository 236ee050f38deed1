import os

# Two workers and their servers share the cores, and torch's idle threads would spin on them.
os.environ["OMP_NUM_THREADS"] = "1"
# The tests start hundreds of processes, each of which would compile the source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support.api import HttpLayer  # noqa: E402
from tests.support.postgres import Postgres  # noqa: E402
from tests.support.server import Server  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--http-protocol", default="builtin", choices=["builtin", "uvicorn"], help="of every server")
    parser.addoption("--offline", action="store_true", help="for compose: build no image, and leave Grafana out")


def pytest_configure(config):
    Server.http_protocol = config.getoption("--http-protocol")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with default settings for the whole run. Tests keep apart by their layers' names."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def http(server):
    return server.http


@pytest.fixture(scope="session")
def new_layer(http):
    return partial(HttpLayer.create, http)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """The location of a new, empty store of each kind."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return str(tmp_path / "store.db")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
