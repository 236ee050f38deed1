"""A pretrained network under `follow` and `watch`, against a server in real time."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from bn_client import Client
from bn_client.torch import follow, publish, watch
from tests.support.photos import network, photos
from tests.support.programs import eventually
from tests.support.server import bnserve, environment

pytestmark = pytest.mark.slow


@contextmanager
def serving(model, frames):
    def serve():
        while not done.wait(0.2):
            model(frames[torch.randperm(len(frames))[:16]])

    done, thread = threading.Event(), threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_bad_import_is_blamed_on_the_statistics_and_its_pasted_advice_ends_the_incident(server, tmp_path):
    torch.manual_seed(0)
    model, frames, name = network(), photos(256, seed=0), "served-model"
    good = {key: x.clone() for key, x in model.state_dict().items()}
    bad = good | {"blocks.1.0.bn1.running_var": good["blocks.1.0.bn1.running_var"] / 100}
    bad["blocks.3.0.bn2.running_var"] = 1.5 * good["blocks.3.0.bn2.running_var"]  # too slight to open an incident
    torch.save(bad, tmp_path / "bad.pt")
    variables = environment(url=server.url)
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    with Client(server.url) as client:
        publish(model, client, name, baseline=frames.split(32))
        client.patch_alarm(name, model=True, step=2, learning=600)  # wrong statistics need no learning
        with follow(model, client, name), watch(model, client, name, source="cam7"), serving(model, frames):
            eventually(lambda: client.alarm(name, model=True).feeds)
            assert bnserve("import", tmp_path / "bad.pt", "--prefix", name, url=server.url).returncode == 0
            [incident] = eventually(lambda: client.incidents(name))
            assert (incident.kind, incident.source, incident.reasons) == ("statistics", None, ["statistics"])
            assert incident.channels[0].layer == f"{name}.blocks.1.0.bn1"
            subprocess.run(incident.advice[0].command, shell=True, env=variables, check=True, capture_output=True)
            eventually(lambda: [each.state for each in client.incidents(name)] == ["ended"], timeout=60)
    torch.testing.assert_close(model.state_dict(), good, rtol=0, atol=0)
