"""Baselines' points go to temporary files once there are many, and read the same from there."""

import resource
import signal
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pytest

from bn_engine import Engine
from bn_engine.layers import baseline
from bn_engine.layers.shelf import Shelf

MIB = 1 << 20


def points(seed, channels=64):
    return np.random.default_rng(seed).standard_normal((channels, 256))


def is_in_a_file(array):
    return not array.flags.owndata


def test_arrays_stay_in_memory_while_there_is_room():
    shelf = Shelf(2 * points(0).nbytes)
    kept = [shelf.keep(points(seed)) for seed in range(3)]
    assert [*map(is_in_a_file, kept)] == [False, False, True]
    del kept[0]
    assert not is_in_a_file(shelf.keep(points(3)))


def test_a_slot_is_used_again_but_not_while_a_view_of_it_lives():
    shelf, chance, views = Shelf(0), np.random.default_rng(0), {}
    addresses = set()
    for seed in range(300):
        channels = int(chance.choice([3, 5, 64]))
        kept = shelf.keep(points(seed, channels))
        addresses.add(kept.ctypes.data)
        views[chance.integers(10)] = kept[1:2], seed, channels
        shelf.release_memory()
        for view, own_seed, own_channels in views.values():
            np.testing.assert_array_equal(view, points(own_seed, own_channels)[1:2])
    assert len(addresses) <= 3 * 12


@pytest.mark.parametrize("room", [0, MIB])
def test_an_array_is_kept_only_once(room):
    shelf = Shelf(room)
    kept = shelf.keep(points(0))
    assert all(shelf.keep(kept) is kept for _ in range(20))


FORKING = """
import os
import numpy as np
from bn_engine.layers.shelf import Shelf

shelf = Shelf(0)
shelf.follow_forks()
keep = lambda value: shelf.keep(np.full((64, 256), value))
inherited, freed = keep(1.0), keep(0.0)
del freed
done, say_done = os.pipe()
if not os.fork():
    os.read(done, 1)
    own = [keep(2.0) for _ in range(3)]
    os._exit(0 if (inherited == 1).all() else 1)
del inherited
own = [keep(3.0) for _ in range(3)]
os.write(say_done, b".")
print(os.wait()[1], np.unique(own).tolist())
"""


def test_the_sides_of_a_fork_keep_their_own_arrays():
    assert subprocess.check_output([sys.executable, "-c", FORKING], text=True) == "0 [3.0]\n"


def test_pages_that_were_read_are_given_back():
    shelf = Shelf(0)
    kept = [shelf.keep(np.ones((1024, 256))) for _ in range(32)]
    assert sum(array.sum() for array in kept) == 32 * 1024 * 256

    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if "(deleted)" in each.path or "#" in each.path)

    before = resident()
    shelf.release_memory()
    assert before - resident() >= 64 * MIB


@pytest.mark.parametrize("trouble", ["no folder", "no room"])
def test_without_a_file_they_stay_in_memory_with_one_warning(trouble, tmp_path, monkeypatch, caplog):
    shelf, limits = Shelf(0), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    if trouble == "no folder":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    else:
        first = [shelf.keep(points(0, 1024)) for _ in range(64)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (sum(each.nbytes for each in first) + 1000, limits[1]))
    try:
        kept = [shelf.keep(points(seed)) for seed in range(2)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_array_equal(kept, [points(0), points(1)])
    assert caplog.text.count("baselines stay in memory") == 1


def test_drift_is_judged_the_same_by_a_shelved_baseline(tmp_path, monkeypatch):
    normal, live = points(0, 8).T, points(1, 8).T[:40] * [1, 1, 1, 1, 1, 1, 1, 9]
    with Engine(tmp_path / "store.db") as engine:
        engine.create("a", num_features=8)
        engine.put_baseline("a", normal)
        engine.infer("a", live)
        expected = engine.reports.drift("a")
    monkeypatch.setattr(baseline, "SHELF", Shelf(0))
    with Engine(tmp_path / "store.db") as engine:
        report = engine.reports.drift("a")
    assert is_in_a_file(report.baseline.profile.quantiles.points)
    assert report.channels.culprits == expected.channels.culprits == [7]
    np.testing.assert_array_equal(report.channels.distance, expected.channels.distance)
