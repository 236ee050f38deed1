"""A store of each format, as the release that introduced it wrote one, opens whole."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from bn_engine import Engine, Pin
from bn_engine.monitor import bucket_rows as buckets
from bn_engine.store.migrations import MIGRATIONS


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_a_released_format_opens(tmp_path, version):
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        connection.executescript((Path(__file__).parent / f"stores/format-{version}.sql").read_text("utf-8"))
    with Engine(tmp_path / "store.db", device="cpu") as engine:
        layer = engine.layer("features")
        assert (layer.version, layer.config.feature_names, layer.config.frozen) == (3, ("age", "größe"), True)
        assert layer.state.table.tolist() == [[1, 10], [1.5, 100.5], [2, 3], [-1, 1], [2, 2], [1, 1]]
        assert (layer.config.eps, engine.layer("features", Pin("prod")).config.eps) == (0.25, 1e-5)
        assert engine.layer("features", Pin(version=0)).state.running_mean.tolist() == [0, 0]
        assert engine.observe("features", [[1.0, 10.0], [3.0, 30.0]], key="first") == 1
        assert engine.create("deleted", num_features=1).version == 1
        with engine.database.reading() as session:
            [traffic] = [bucket.traffic for bucket in buckets.read(session, layer, 0) if bucket.traffic]
        assert (traffic.moments.mean.tolist(), traffic.pin) == ([2, 20], Pin("prod"))
