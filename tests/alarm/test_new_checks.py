"""A new check is one file, and needs no migration."""

import json
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import json, sys
import numpy as np, pytest
if sys.argv[2] == "new":
    import tests.alarm.loose
from tests.alarm.moved_clock import World

rng = np.random.default_rng(0)

def send(steps, shuffled=False, scale=1):
    for _ in range(steps):
        x = rng.normal(size=400)
        world.engine.infer("a", np.column_stack([x * scale, rng.permutation(x) if shuffled else x]))
        world.skip(60)

with pytest.MonkeyPatch.context() as monkeypatch:
    world = World(sys.argv[1], monkeypatch)
    world.now = float(sys.argv[3]) or world.now
    with world:
        if sys.argv[2] == "old":
            world.create()
            send(20)
        else:
            send(2)
            send(1, shuffled=True)  # the new check has not learnt yet,
            send(1, scale=100)  # but the old ones still judge
            send(30)
            send(1, shuffled=True)
        print(json.dumps([world.now, [each.details["summary"] for each in world.incidents()]]))
"""


def test_a_new_check_with_its_own_part_learns_in_an_old_store_while_the_others_go_on_judging(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-c", PROGRAM, tmp_path / "store.db", *map(str, arguments)]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    now, incidents = run("old", 0)
    assert incidents == []
    _, [scaled, shuffled] = run("new", now)
    assert scaled.startswith("In a, x has values")
    assert "follows its neighbour in" in shuffled
