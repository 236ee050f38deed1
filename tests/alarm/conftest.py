import pytest

from tests.alarm.moved_clock import World


@pytest.fixture
def world(tmp_path, monkeypatch):
    with World(str(tmp_path / "store.db"), monkeypatch) as opened:
        yield opened


@pytest.fixture
def any_world(store, monkeypatch):
    """On each kind of store."""
    with World(store, monkeypatch) as opened:
        yield opened
